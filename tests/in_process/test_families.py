"""Each family and each option that changes the maths, from a random checkpoint, against transformers."""

import pytest
from safetensors.torch import load_file

import checkpoints
import encoders
import vision
from comparing import PROMPT, alone, assert_accurate, assert_same, in_a_crowd, served
from embedded import Embedded, serving, verify
from families import LONGROPE, OPTIONS, SCALED, WRAPPERS, rope
from servers import launcher
from tokenloom_model.families.registry import FAMILIES

# Others here already have all the parts of these, so they are only compared with transformers.
ALIKE = {
    *WRAPPERS.keys() - {"gemma4"},
    "gemma4_unified_text",
    "granitemoe",
    "lfm2_moe",
    "ministral",
    "olmo2",
    "qwen2_moe",
}


def test_every_family_has_a_case():
    assert FAMILIES.keys() == {*OPTIONS, *encoders.OPTIONS, *(case.split()[0] for case in vision.CASES)}


@pytest.mark.parametrize("family", sorted(ALIKE))
def test_a_family_like_another_is_accurate(family, tmp_path):
    model = checkpoints.random_model(family, **OPTIONS[family])
    with Embedded(checkpoints.save(model, tmp_path)) as server:
        assert_accurate(server, model)


@pytest.mark.parametrize("family", sorted(OPTIONS.keys() - ALIKE))
def test_a_family_is_accurate_and_exact_on_any_shards(family, tmp_path, record_property):
    model = checkpoints.random_model(family, **OPTIONS[family])
    folder = checkpoints.save(model, tmp_path, max_shard_size="200KB")
    with Embedded(folder) as server:
        record_property("largest_error", assert_accurate(server, model))
        expected = alone(server)
        assert server.info().sliding_window == (37 if family in ("mistral", "phi3", "starcoder2") else 0)
    pool = 320 if model.config.is_encoder_decoder else 288
    setups = [[3, "--max-batch-total-tokens", pool], [2]]
    if family in ("qwen3_moe", "t5"):  # Experts and an encoder gather in ways of their own.
        setups[1].append("--no-shared-memory")
    for flags in setups:
        with serving(folder, "--max-batch-prefill-tokens", 29, "--num-shard", *flags) as server:
            assert_same(in_a_crowd(server, crowd=12), expected)


TORCH = ["--backend", "torch"]
VARIANTS = {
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
    **{
        f"{family} on torch": (family, OPTIONS[family], TORCH)
        for family in ("deepseek_v3", "gemma4_text", "gpt_oss", "nemotron_h", "qwen3_next")
    },
    "granite 4 without experts": (
        "granitemoehybrid",
        OPTIONS["granitemoehybrid"]
        | {
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "mamba_n_groups": 2,
        },
        [],
    ),
    "no attention at all": ("lfm2", {"layer_types": ["conv", "conv"], "use_cache": False}, []),
    "qwen3_moe on torch": ("qwen3_moe", OPTIONS["qwen3_moe"] | {"norm_topk_prob": True}, TORCH),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_that_change_the_maths(variant, tmp_path):
    family, options, flags = VARIANTS[variant]
    model = checkpoints.random_model(family, **options)
    with serving(checkpoints.save(model, tmp_path), "--max-batch-prefill-tokens", 128, *flags) as server:
        assert_accurate(server, model)
        assert ("exact" in server.info().features) == ("torch" not in flags)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe", "mixtral", "nemotron_h", "qwen3_5_moe_text"])
def test_experts_may_be_stored_stacked(family, tmp_path):
    model = checkpoints.random_model(family, **OPTIONS[family])
    with Embedded(checkpoints.save(model, tmp_path, save_original_format=False), "--num-shard", 2) as server:
        assert_accurate(server, model)
    assert any(name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors"))


def test_kimi_k2_is_deepseek_under_another_name(tmp_path):
    model = checkpoints.random_model("deepseek_v3", **OPTIONS["deepseek_v3"] | {"n_group": 1, "topk_group": 1})
    checkpoints.edit_json(checkpoints.save(model, tmp_path) / "config.json", model_type="kimi_k2")
    with Embedded(tmp_path) as server:
        assert_accurate(server, model)


def test_longrope_is_fixed_by_the_operators_limit(tmp_path):
    model = checkpoints.random_model("phi3", **LONGROPE)
    folder = checkpoints.save(model, tmp_path)
    with Embedded(folder) as short, Embedded(folder, "--max-total-tokens", 640) as long:
        assert short.info().limits.max_total_tokens == 160
        assert_accurate(long, model)
        assert_accurate(short, model, PROMPT[:100])
        assert short.info().fingerprint != long.info().fingerprint
        assert served(long, PROMPT[:100])[1].equal(served(long, PROMPT)[1][:99])


def test_verify_passes_a_sound_model_in_half_precision(tmp_path):
    model = checkpoints.random_model("gemma3_text", **OPTIONS["gemma3_text"]).bfloat16()
    passed, table = verify(checkpoints.save(model, tmp_path), "--num-shard", 3)
    assert (passed, table.count("pass"), "3 shards" in table) == (True, 5, True), table


def test_verify_reports_a_miss(tiny_copy):
    """With two sets of weights in a folder, transformers reads the single file and the server the index."""
    other = checkpoints.random_model()
    other.model.norm.weight.data *= 1.01
    single = (tiny_copy / "model.safetensors").read_bytes()
    checkpoints.save(other, tiny_copy, max_shard_size="200KB")
    (tiny_copy / "model.safetensors").write_bytes(single)
    result = launcher("verify", tiny_copy, "--max-shards", 1)
    assert (result.returncode, result.stdout.count("MISS"), result.stdout.count("pass")) == (1, 1, 2), result.stderr
