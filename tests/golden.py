"""The hashes that every CPU must give, in `golden.json`. `python golden.py --write` renews them.

The weights come from a hash function, so they are the same everywhere. The shard is driven directly, and nothing here
imports transformers or gRPC, so that an emulated processor gets through it quickly.
"""

import hashlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save
from tokenizers import Tokenizer, models

from operations import FORMATS, linear
from tokenloom_common.config import Limits
from tokenloom_common.decoding import GREEDY, Decoding, Sampling
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_model.cache_plan import plan_cache
from tokenloom_model.checkpoints.peft import AdapterPlan, Factors
from tokenloom_model.checkpoints.safetensors import Safetensors
from tokenloom_model.description import Description
from tokenloom_model.families.encoders import describe_modernbert
from tokenloom_model.families.registry import FAMILIES
from tokenloom_model.families.towers import TOWERS, Given
from tokenloom_model.parameters import Source
from tokenloom_model.parts import Dense, Pooler
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.cpu.kernel_paths import supported_paths
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.exchange import Exchange
from tokenloom_server.layers.recorder import Rank
from tokenloom_server.pooling_runner import PoolingRunner
from tokenloom_server.runner import StepRunner
from tokenloom_server.sampler import Sampler
from tokenloom_server.transformer import Transformer
from tokenloom_server.vision.tower import ImageTower
from tokenloom_server.weights import Weights

FILE = Path(__file__).with_name("golden.json")
VOCABULARY, PROMPT, REPLY = 401, 270, 8  # The prompt reaches attention's second stretch of keys.


class _Config(SimpleNamespace):
    layer_types = None


_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 160}
_LLAMA = {
    "vocab_size": VOCABULARY,
    "hidden_size": 78,
    "intermediate_size": 131,
    "num_hidden_layers": 2,
    "head_dim": 22,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 640,
    "rms_norm_eps": 1e-6,
    "rope_parameters": _YARN,
    "hidden_act": "silu",
    "attention_bias": True,
    "tie_word_embeddings": False,
    "sliding_window": 37,
    "mlp_bias": True,
}
# Between them, they use every kernel and every option of one.
CONFIGS = {
    "llama": _LLAMA,
    "gemma2": _LLAMA
    | {"layer_types": ["sliding_attention", "full_attention"], "hidden_activation": "gelu_pytorch_tanh"}
    | {"query_pre_attn_scalar": 30, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "qwen3_moe": _LLAMA
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 45, "norm_topk_prob": True}
    | {"mlp_only_layers": [], "decoder_sparse_step": 1},
    "qwen3_next": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4, "linear_num_key_heads": 1}
    | {"linear_num_value_heads": 2, "linear_key_head_dim": 21, "linear_value_head_dim": 69, "num_experts": 3}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 19, "shared_expert_intermediate_size": 19},
    "nemotron_h": _LLAMA
    | {"layer_types": ["linear_attention", "full_attention", "moe"], "sliding_window": None, "attention_bias": False}
    | {"mamba_hidden_act": "silu", "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "mamba_num_heads": 2}
    | {"n_groups": 2, "ssm_state_size": 21, "mamba_head_dim": 69, "conv_kernel": 4, "use_bias": True}
    | {"use_conv_bias": True, "time_step_limit": (0.1, 9), "n_routed_experts": 6, "n_group": 3, "topk_group": 2}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 19, "moe_shared_expert_intermediate_size": 19}
    | {"moe_latent_size": None, "norm_topk_prob": True, "routed_scaling_factor": 1.7},
    "gpt_oss": _LLAMA
    | {
        "num_hidden_layers": 1,
        "swiglu_limit": 7,
        "swiglu_alpha": 1.702,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
    },
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 77, "n_head": 7, "n_layer": 1, "layer_norm_epsilon": 1e-5}
    | {"tie_word_embeddings": False, "apply_residual_connection_post_layernorm": False},
    "t5": {"vocab_size": VOCABULARY, "d_model": 78, "d_kv": 22, "d_ff": 67, "num_heads": 3, "num_layers": 1}
    | {"num_decoder_layers": 1, "is_gated_act": True, "dense_act_fn": "gelu", "layer_norm_epsilon": 1e-6}
    | {"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "scale_decoder_outputs": True}
    | {"tie_word_embeddings": False},
}
DTYPES = "bfloat16", "float16", "float32"
CASES = {
    **{f"{family} {dtype}": (family, dtype, None) for family in CONFIGS for dtype in DTYPES},
    **{f"llama {dtype} int{bits}": ("llama", dtype, bits) for dtype in DTYPES for bits in (4, 8)},
    "llama in 12 bits, int8 cache": ("llama", "bfloat16", None, True),
    **{f"product {name}": name for name in FORMATS},
    **{f"{kind} {dtype}": (kind, dtype) for kind in ("encoder", "tower") for dtype in ("bfloat16", "float32")},
}
SAMPLINGS = [
    GREEDY,
    Sampling(temperature=1.3, top_k=90, top_p=0.9, min_p=0.003),
    Sampling([(5, 2.0)], repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.2, typical_p=0.8),
]


def _whole(name, shape):
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * int(np.prod(shape))), "<i4").reshape(shape)


def _values(name, shape, dtype):
    return torch.from_numpy((_whole(name, shape) * 2.0**-33 + ("norm.weight" in name)).astype(np.float32)).to(
        getattr(torch, dtype)
    )


def _tensors(shapes, dtype):
    return save({name: _values(name, shape, dtype) for name, shape in shapes.items()})


def _loaded(model, dtype, bits, path):
    shapes = {one.name: one.shape for one in model.parameters()}
    checkpoint = Safetensors.of_memory(bytearray(_tensors(shapes, dtype)))
    description = Description(model, checkpoint, {name: Source(name) for name in shapes}, rounding=bits)
    backend = NativeBackend(path, getattr(torch, dtype), threads=2, spin=False)
    limits = Limits(300, 320, 400, 0, 4, 300, 300, state_slots=3)
    return Weights(description, backend), Rank(backend, Exchange(backend), limits, blocks=200)


def _encoder(dtype, path):
    options = {"layer_types": ["full_attention", "sliding_attention"], "local_attention": 38, "norm_eps": 1e-5}
    options |= {"rope_parameters": dict.fromkeys(options["layer_types"], _YARN), "hidden_activation": "gelu"}
    model, _ = describe_modernbert(_Config(**_LLAMA | options | {"num_attention_heads": 3}, norm_bias=True), None)
    model = replace(model, pooler=Pooler(("mean", "weightedmean", "max"), (Dense(45, "tanh"), Dense(19))))
    text, blocks = [at * at % VOCABULARY for at in range(PROMPT)], {"blocks": range(20)}
    step = wire.Step(admit=[{"tokens": text}], new_blocks=[blocks], spans=[{"tokens": text, "pool": True}])
    return PoolingRunner(*_loaded(model, dtype, None, path), plan_cache(model)).start(step)().spans[0].vector


def _tower(dtype, path):
    sizes = {"hidden_size": 60, "intermediate_size": 51, "depth": 1, "num_heads": 3, "hidden_act": "gelu_pytorch_tanh"}
    sizes |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 49}
    tokens = dict.fromkeys(["image_token_id", "vision_start_token_id", "vision_end_token_id"], 0)
    text = _Config(**_LLAMA)
    config = _Config(model_type="qwen3_5", vision_config=_Config(**sizes), text_config=text, **tokens)
    model = TOWERS["qwen3_5"](Given(config, {}, FAMILIES["llama"](text, None)[0], 15, float)).tower
    pixels = hashlib.shake_128(b"pixels").digest(15 * 64 * 3)
    encode = wire.Encode(tile={"rows": 3, "columns": 5}, pixels=pixels, end=2 * 15)
    return ImageTower(*_loaded(model, dtype, None, path)).run(encode).numpy().tobytes()


def _runner(path, family, dtype, bits, compact=False):
    sizes = {"hidden_size": 76, "intermediate_size": 132, "head_dim": 32} if compact else {}
    model, _ = FAMILIES[family](_Config(**CONFIGS[family] | sizes), None)
    (weights, rank), cache = _loaded(model, dtype, bits, path), plan_cache(model)
    shapes, backend = {one.name: one.shape for one in model.parameters()}, rank.backend
    served = Transformer(weights, replace(rank, int8_cache=compact), cache, VOCABULARY)
    tokenizer = Tokenizer(models.WordLevel({str(id): id for id in range(VOCABULARY)}, "0"))
    runner = StepRunner(served, None, backend, Sampler(tokenizer.to_str(), VOCABULARY))
    adapted = next(name for name in shapes if re.fullmatch(r"\d\.value\.weight", name))
    outputs, inputs = shapes[adapted]
    plan = AdapterPlan({adapted: Factors("down", "up", 0.7)}).to_json()
    lora = _tensors({"down": (19, inputs), "up": (outputs, 19)}, dtype)
    runner.start(wire.Step(load=wire.AdapterPart(adapter=1, data=lora, plan=plan)))
    return runner, len(cache.groups), bool(model.encoder)


def _product(name, path):
    def below(bound, *shape):
        return torch.from_numpy(_whole(f"{name} {bound}", shape) % bound)

    format, spans = FORMATS[name], (20, 256 // FORMATS[name].span)
    codes = below(2**format.bits, 20, 256)
    weight = Quantized(
        format,
        256,
        (codes & 0xF7 if format.float8 else codes).byte(),
        (1 + below(100, *spans)).float().to(getattr(torch, format.scale_dtype)),
        below(64, *spans).to(torch.uint8 if format.nested else torch.float16) if format.offsets else None,
        _values(name, (20, 2), "float16") if format.nested else None,
    )
    out = linear(NativeBackend(path, torch.bfloat16, threads=2, spin=False), _values("x", (7, 256), "float32"), weight)
    return hashlib.sha256(out.numpy().tobytes()).hexdigest()[:16]


def digest(case, path):
    """Of the prompt's logprobs, and of greedy and sampled replies, one of them under an adapter."""
    if CASES[case] in FORMATS:
        return _product(CASES[case], path)
    if other := {"encoder": _encoder, "tower": _tower}.get(CASES[case][0]):
        return hashlib.sha256(other(CASES[case][1], path)).hexdigest()[:16]
    runner, groups, has_encoder = _runner(path, *CASES[case])
    text, step = [at * at % VOCABULARY for at in range(PROMPT)], wire.Step()
    for id, (sampling, length) in enumerate(zip(SAMPLINGS, (PROMPT, 21, 3), strict=True)):
        prompt, source = ([0], text[:length]) if has_encoder else (text[:length], [])
        decoding = replace(Decoding(sampling, seed=id), logprobs=True, top_logprobs=3).to_json()
        admit = {"tokens": prompt, "prompt_length": len(prompt), "source": source, "encode": has_encoder}
        step.admit.add(sequence=id, decoding=decoding, adapter=id % 2, **admit)
        for group in range(groups):
            step.new_blocks.add(sequence=id, group=group, blocks=range(first := 20 * (3 * group + id), first + 20))
        step.spans.add(
            sequence=id, tokens=prompt, score=len(prompt) - 1, sample=True, saves=[{"end": len(prompt), "slot": id}]
        )
    hashed = hashlib.sha256()
    for _ in range(REPLY):
        result, spans, step = runner.start(step)(), step.spans, wire.Step()
        for span, outcome in zip(spans, result.spans, strict=True):
            for token in *outcome.scored, *outcome.sampled:
                hashed.update(repr((token.id, token.logprob, [*token.top_ids], [*token.top_logprobs])).encode())
            start, (token,) = span.start + len(span.tokens), outcome.sampled
            states = {"state": span.sequence, "saves": [{"end": start + 1, "slot": span.sequence}]}
            step.spans.add(sequence=span.sequence, start=start, tokens=[token.id], sample=True, **states)
    return hashed.hexdigest()[:16]


if __name__ == "__main__":
    found = {case: digest(case, supported_paths()[0]) for case in CASES}
    if "--write" in sys.argv:
        FILE.write_text(json.dumps(found, indent=2) + "\n")
    differing = [case for case, expected in json.loads(FILE.read_text()).items() if found[case] != expected]
    print(f"{len(found) - len(differing)} of {len(found)} hashes are the same", *differing, sep="\n")
    sys.exit(bool(differing))
