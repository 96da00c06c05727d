"""Quantized weights: against transformers, and against themselves on other batches and shards."""

import re

import peft
import pytest
import torch

import checkpoints
import packed
from checkpoints import edit_tensors
from comparing import alone, assert_same, assert_within_the_inputs_rounding, in_a_crowd, served
from embedded import Embedded, verify
from families import OPTIONS
from peft_adapters import make
from servers import SMOL
from tokenloom_cli.loading import model, support
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Quantize, Settings
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.checkpoints.formats import open_checkpoint
from tokenloom_model.checkpoints.interface import stored_rows
from tokenloom_model.parameters import Source
from tokenloom_server import balancing
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.quantized import Quantized

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
SQUEEZED = "--num-shard", 3, "--max-batch-prefill-tokens", 19, "--max-batch-total-tokens", 320
GPT2 = checkpoints.GPT2_SIZES | {"n_embd": 80, "n_inner": 96}
NEOX = checkpoints.NEOX | {"hidden_size": 96, "intermediate_size": 144}


def read(folder, source, outputs):
    checkpoint = open_checkpoint(folder, model_folder.read_config(folder))
    return Quantized.of(checkpoint.codes(source.name, stored_rows(source, outputs)))


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("llama", packed.SIZES, {"method": "gptq", "act_order": "shared"}),
        ("llama", packed.SIZES, {"method": "awq", "group_size": 64}),
        ("llama", packed.SIZES, {"method": "gptq", "bits": 8, "group_size": -1, "format": "gptq_v2"}),
        ("llama", packed.SIZES, {"method": "gptq", "group_size": 16, "act_order": "own"}),
        ("gpt2", GPT2, {"method": "gptq"}),
        ("gpt_neox", NEOX, {"method": "gptq"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if "method" in value else "",
)
def test_a_published_kind_matches_transformers_on_1_and_3_shards(family, sizes, options, tmp_path):
    oracle = checkpoints.random_model(family, sizes)
    folder = packed.save(oracle, tmp_path, **options)
    with Embedded(folder) as server:
        assert server.info().quantization == f"{options['method']}-int{options.get('bits', 4)}"
        expected = alone(server)
        assert_within_the_inputs_rounding(server, oracle)
    with Embedded(folder, "--quantize", options["method"], *SQUEEZED) as server:
        assert_same(in_a_crowd(server), expected)
        assert_within_the_inputs_rounding(server, oracle)


@pytest.mark.parametrize(
    "options",
    [
        *({"method": "gptq", "bits": bits, "format": format} for bits in (2, 4, 8) for format in ("gptq", "gptq_v2")),
        *({"method": "gptq", "group_size": size, "act_order": "own"} for size in (16, 64)),
        *({"method": "awq", "group_size": size} for size in (16, 128, -1)),
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_stored_code_is_read_exactly_from_any_slice(options, tmp_path):
    oracle = checkpoints.random_model("llama", packed.SIZES | {"num_hidden_layers": 1})
    folder = packed.save(oracle, tmp_path, **options)
    names = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up")]
    sources, outputs = [Source(names[0], start=3), Source(names[1], run=5, gap=4)], slice(6, 41)
    parts = [read(folder, source, outputs) for source in sources]
    rows = [oracle.get_parameter(one.name)[[one.stored(at) for at in range(6, 41)]] for one in sources]
    assert torch.cat([part.values() for part in parts]).equal(torch.cat(rows))


def test_a_list_of_groups_that_was_left_as_zeros_is_not_believed(tmp_path):
    oracle = checkpoints.random_model("llama", packed.SIZES | {"num_hidden_layers": 1})
    folder, name = packed.save(oracle, tmp_path, "gptq"), "model.layers.0.mlp.up_proj."
    edit_tensors(folder, lambda tensors: tensors[name + "g_idx"].zero_())
    assert Quantized.values(read(folder, Source(name + "weight"), slice(0, 80))).equal(
        oracle.get_parameter(name + "weight")
    )
    checkpoints.edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "desc_act": True})
    with pytest.raises(FatalError, match="does not name exactly the 5 groups"):
        read(folder, Source(name + "weight"), slice(0, 80))
    edit_tensors(folder, lambda tensors: tensors.pop(name + "g_idx"))
    with pytest.raises(FatalError, match="sets desc_act"):
        read(folder, Source(name + "weight"), slice(0, 80))


@pytest.mark.parametrize(
    ("family", "bits"),
    [("llama", 4), ("mixtral", 8), ("llama", 8), ("t5", 4), ("gpt2", 4)],
)
def test_quantizing_at_load_is_exact_with_adapters_on_shards(family, bits, tmp_path):
    base = checkpoints.random_model(family)
    arguments = [checkpoints.save(base, tmp_path / "base"), "--quantize", f"int{bits}"]
    if family == "llama":  # The oracle's weights become those that the codes stand for.
        backend = NativeBackend("portable", torch.float32, 1, spin=False)
        sharing_inputs = [[base.lm_head]]
        for attention, mlp in ((layer.self_attn, layer.mlp) for layer in base.model.layers):
            sharing_inputs += [attention.q_proj, attention.k_proj, attention.v_proj], [attention.o_proj]
            sharing_inputs += [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]
        for modules in sharing_inputs:
            own = max(bits, 6) if modules == [base.lm_head] else bits
            samples = (one.weight.data[balancing.sampled_rows(one.out_features)] for one in modules)
            gains = balancing.input_gains(samples) if own == 4 else None
            for one in modules:
                one.weight.data = backend.quantize(one.weight.data, own, gains).values()
    targets = ["q_proj", "v_proj", "o_proj"] if family == "mixtral" else "all-linear"
    oracle = make(base, tmp_path / "lora", peft.LoraConfig(r=5, lora_alpha=3, target_modules=targets))
    arguments += ["--lora-adapters", f"lora={tmp_path / 'lora'}"]
    with Embedded(*arguments) as server:
        expected = alone(server, "lora")
        if family == "llama":
            assert_within_the_inputs_rounding(server, oracle, "lora")
        (held,) = server.logs("Holding")
        assert held["weight_bytes"] < held["model_bytes"] == 4 * base.num_parameters()
    with Embedded(*arguments, *SQUEEZED, "--speculate", 3) as server:
        assert_same(in_a_crowd(server, "lora"), expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "t5"])
def test_an_int8_cache_is_near_the_plain_one_and_exact(family, tmp_path):
    folder = checkpoints.save(checkpoints.random_model(family, **OPTIONS.get(family, {})), tmp_path)
    with Embedded(folder) as server:
        plain, size = alone(server)[0], server.plan.model.footprint.token_bytes
    with Embedded(folder, "--kv-cache-dtype", "int8", "--speculate", 0) as server:
        expected = alone(server)
        assert (server.info().kv_cache_dtype, server.plan.model.footprint.token_bytes < size / 2) == ("int8", True)
    found, right = (one.choices[0].tokens[0].logprob for one in (expected[0], plain))
    assert 0 < abs(found - right) < 0.05
    with Embedded(folder, "--kv-cache-dtype", "int8", *SQUEEZED) as server:
        assert_same(in_a_crowd(server, crowd=8), expected)


@pytest.fixture(scope="module")
def text(smol):
    return " ".join(smol.generate("Once upon a time", max_new_tokens=400, temperature=1, seed=1).text.split())


@pytest.mark.parametrize(
    ("flags", "most", "share"),
    [("--quantize int8 --kv-cache-dtype int8", 0.01, 0.55), ("--quantize int4", 0.2, 0.33)],
)
def test_a_real_model_loses_little(flags, most, share, smol, text):
    with Embedded(SMOL, *flags.split()) as server:
        assert server.info().fingerprint != smol.info().fingerprint
        assert server.log("Holding")["weight_bytes"] < share * 2 * server.plan.model.form.parameter_count()
        assert (served(smol, text)[1] - served(server, text)[1]).mean().exp() - 1 < most


@pytest.mark.parametrize("kind", ["int4", "gptq"])
def test_verify_reports_the_cost(kind, tmp_path):
    original = checkpoints.save(checkpoints.random_model("llama", packed.SIZES), tmp_path / "original")
    arguments, unquantized = [original, "--quantize", kind, "--kv-cache-dtype", "int8"], None
    if kind == "gptq":
        quantized = packed.save(checkpoints.random_model("llama", packed.SIZES), tmp_path / "gptq", "gptq")
        arguments, unquantized = [quantized], str(original)
    (tmp_path / "text").write_text("\ufeffThe mill ground nine sacks.\r\n" * 40, newline="")
    passed, table = verify(*arguments, text=tmp_path / "text", unquantized=unquantized)
    assert passed, table
    quantized, plain, cost = (
        float(re.search(rf"{row}[^│]*│ (\S+?)%? ", table)[1])
        for row in ("Perplexity on", "Perplexity, unquantized", "Rise in perplexity")
    )
    assert quantized != plain
    assert cost == pytest.approx(100 * (quantized / plain - 1), abs=0.01)


@pytest.mark.parametrize(
    ("options", "quantize", "message"),
    [
        ({"quant_method": "bitsandbytes"}, None, "quant_method 'bitsandbytes'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, None, "format 'marlin-24'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"u": 1}}, None, "no rotations"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, None, "sparsity"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, None, "quant_algo 'W4A8_AWQ'"),
        ({"load_in_4bit": True}, None, "quant_method None"),
        ({"quant_method": "gptq", "bits": 3}, None, "bits 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, None, "format 'marlin'"),
        ({"quant_method": "gptq", "group_size": "128"}, None, "group_size '128'"),
        ({"quant_method": "awq", "version": "GEMV"}, None, "format 'gemv'"),
        ({"quant_method": "awq"}, Quantize.int8, "already quantized"),
        (None, Quantize.gptq, "needs a checkpoint of that kind"),
    ],
)
def test_a_kind_that_cannot_be_served_is_refused_by_name(options, quantize, message):
    with pytest.raises(FatalError, match=message):
        support.find_family({"model_type": "llama", "quantization_config": options}, Settings("", quantize=quantize))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": None}, "has no quantization_config"),
        ({"quantization_config": {"quant_method": "gptq"}}, "has shape"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 64}}, r"qzeros has shape \[\d, \d+\]"),
        ({"intermediate_size": 160}, "config.json implies"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(changes, message, tmp_path):
    folder = packed.save(checkpoints.random_model("llama", packed.SIZES), tmp_path, "awq")
    checkpoints.edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        model.load(folder, Settings(""))
