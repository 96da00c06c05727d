"""Each family and each option that changes the maths, from a random checkpoint, against transformers."""

import pytest

import checkpoints
from comparing import PROMPT, alone, assert_accurate, assert_same, in_a_crowd, served
from servers import Server, extended, launcher
from tokenloom_server.models.families import FAMILIES


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


WINDOW = {"sliding_window": 37}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 160}
GEMMA = ALTERNATING | {"query_pre_attn_scalar": 30, "attention_bias": True}
LONGROPE = {"head_dim": 13, "original_max_position_embeddings": 160} | rope(
    "longrope", partial_rotary_factor=0.5, short_factor=[1.0, 1.2, 1.5], long_factor=[1.0, 3.0, 8.0]
)
OPTIONS = {
    "bart": {"scale_embedding": True, "pad_token_id": 0},
    "bloom": {},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA,
    "gemma3_text": GEMMA
    | {
        "rope_parameters": {
            "sliding_attention": rope("default", rope_theta=50.0)["rope_parameters"],
            "full_attention": rope("linear", factor=4.0)["rope_parameters"],
        }
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    "gpt_bigcode": {},
    "gpt_neox": rope("default", partial_rotary_factor=0.5),
    "llama": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "mistral": WINDOW,
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2},
    "phi3": WINDOW | {"head_dim": 13} | rope("default", partial_rotary_factor=0.5),
    "qwen2": ALTERNATING | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen3": rope("yarn", **SCALED),
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45, "mlp_only_layers": [1]},
    "starcoder2": WINDOW,
    "t5": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


# Experts, one KV head and an encoder split in ways of their own. `make test` runs the other families on one shard.
ON_ONE_SHARD = [family for family in FAMILIES if family not in ("qwen3_moe", "gpt_bigcode", "t5")]
CASES = [
    extended(family, shards) if shards == 2 or family in ON_ONE_SHARD else (family, shards)
    for family in FAMILIES
    for shards in (2, 3)
]


@pytest.mark.parametrize(("family", "shards"), CASES)
def test_a_family_is_accurate_and_exact_on_any_shards(family, shards, tmp_path, record_property):
    model = checkpoints.random_model(family, **OPTIONS[family])
    folder = checkpoints.save(model, tmp_path, max_shard_size="200KB")
    with Server(folder) as server:
        record_property("largest_error", assert_accurate(server, model))
        expected = alone(server)
        assert server.info().sliding_window == (37 if family in ("mistral", "phi3", "starcoder2") else 0)
    pool = 320 if model.config.is_encoder_decoder else 288
    flags = ["--no-shared-memory"] if shards == 2 else ["--max-batch-total-tokens", pool]
    with Server(folder, "--num-shard", shards, "--max-batch-prefill-tokens", 29, *flags) as server:
        assert_same(in_a_crowd(server), expected)


TORCH = ["--backend", "torch"]
VARIANTS = {
    **{family: (family, OPTIONS[family], []) for family in ON_ONE_SHARD},
    "dynamic scaling": ("llama", rope("dynamic", factor=4.0), []),
    "yarn past the config's context": (
        "qwen2",
        {"max_position_embeddings": 160} | rope("yarn", **SCALED),
        ["--max-total-tokens", 640],
    ),
    "llama3 scaling": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED), []),
    "yarn's options": (
        "llama",
        rope("yarn", beta_fast=8, mscale=2.0, mscale_all_dim=0.5, truncate=False, **SCALED),
        [],
    ),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}, []),
    "gpt_bigcode with every KV head": ("gpt_bigcode", {"multi_query": False}, []),
    "gpt_neox in series": (
        "gpt_neox",
        OPTIONS["gpt_neox"] | {"use_parallel_residual": False, "attention_bias": False},
        [],
    ),
    "bloom with a normed residual": ("bloom", {"apply_residual_connection_post_layernorm": True}, ["--num-shard", 2]),
    "the first t5 on torch": ("t5", {}, TORCH),
    "llama on torch": ("llama", OPTIONS["llama"], [*TORCH, "--num-shard", 4]),
    "gpt2 on torch": ("gpt2", {}, TORCH),
    "gemma2 on torch": ("gemma2", OPTIONS["gemma2"], TORCH),
    "qwen3_moe on torch": ("qwen3_moe", OPTIONS["qwen3_moe"] | {"norm_topk_prob": True}, TORCH),
}
REPEATS = "gpt2 on torch", "gemma2 on torch", "qwen3_moe on torch"


@pytest.mark.parametrize("variant", [extended(one) if one in REPEATS else one for one in VARIANTS])
def test_options_that_change_the_maths(variant, tmp_path):
    family, options, flags = VARIANTS[variant]
    model = checkpoints.random_model(family, **options)
    with Server(checkpoints.save(model, tmp_path), "--max-batch-prefill-tokens", 128, *flags) as server:
        assert_accurate(server, model)
        assert ("exact" in server.info().features) == ("torch" not in flags)


def test_longrope_is_fixed_by_the_operators_limit(tmp_path):
    model = checkpoints.random_model("phi3", **LONGROPE)
    folder = checkpoints.save(model, tmp_path)
    with Server(folder) as short, Server(folder, "--max-total-tokens", 640) as long:
        assert short.info().limits.max_total_tokens == 160
        assert_accurate(long, model)
        assert_accurate(short, model, PROMPT[:100])
        assert short.info().fingerprint != long.info().fingerprint
        assert served(long, PROMPT[:100])[1].equal(served(long, PROMPT)[1][:99])


@pytest.mark.extended
def test_verify_passes_a_sound_model_in_half_precision(tmp_path):
    model = checkpoints.random_model("gemma3_text", **OPTIONS["gemma3_text"]).bfloat16()
    result = launcher("verify", checkpoints.save(model, tmp_path))
    assert (result.returncode, result.stdout.count("pass")) == (0, 4), result.stdout + result.stderr
    assert "3 shards" in result.stdout


def test_verify_reports_a_miss(tiny_copy):
    """With two sets of weights in a folder, transformers reads the single file and the server the index."""
    other = checkpoints.random_model()
    other.model.norm.weight.data *= 1.01
    single = (tiny_copy / "model.safetensors").read_bytes()
    checkpoints.save(other, tiny_copy, max_shard_size="200KB")
    (tiny_copy / "model.safetensors").write_bytes(single)
    result = launcher("verify", tiny_copy, "--max-shards", 1)
    assert (result.returncode, result.stdout.count("MISS"), result.stdout.count("pass")) == (1, 1, 1), result.stderr
