"""Every kernel compiles to a binary that fits its GPU."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import checkpoints
import compressing
import packed
from families import OPTIONS
from gpu.compiling import SHARED_MEMORY
from servers import extended
from tokenloom_server.backends.triton import kernels

# Heads as in real models, and other sizes as divisible as theirs: the binaries are then the same.
REAL = checkpoints.LLAMA | {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
REAL |= {"num_attention_heads": 8, "num_hidden_layers": 1}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "num_experts": 8, "moe_intermediate_size": 512, "num_experts_per_tok": 2}
LATENT = {"num_key_value_heads": 2, "num_attention_heads": 2, "first_k_dense_replace": 0, "n_routed_experts": 32}
LATENT |= {"moe_intermediate_size": 64, "q_lora_rank": 64, "head_dim": 64}


def printed(*command):
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "cwd": Path(__file__).parents[1]}
    result = subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr[-6000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def compiled(capability, folder, *options):
    binaries = printed("gpu.compiling", str(capability), folder, *options)
    assert all(one["elf"] and one["shared"] <= SHARED_MEMORY[capability] for one in binaries), binaries
    return binaries


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_multiplies_on_tensor_cores_while_it_loads(capability, tmp_path):
    model = checkpoints.random_model("qwen3_next", REAL, **HYBRID)
    folder = checkpoints.save(model.bfloat16(), tmp_path)
    binaries = compiled(capability, folder, "brief")
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    public = set(re.findall(r"@triton.jit.*\ndef ([a-z]\w+)", source)) - {"activate", "tanh", "follow", "prefetch"}
    assert {one["name"] for one in binaries} == public
    multiplying = [one for one in binaries if one["name"] in ("product", "product_by_runs", "attend")]
    assert all((one["wgmma"] or one["mma.sync"]) and one["cp.async"] for one in multiplying), multiplying
    # Only a product's narrowest tiles are too small for Hopper's own instruction.
    assert all(one["wgmma"] == (capability == 90) for one in multiplying if one["name"] != "product"), multiplying


@pytest.mark.parametrize("weights", ["bfloat16", extended("int4")])
def test_an_8b_models_kernels_fill_an_h100_and_neither_spill_nor_stall(weights):
    (found,) = printed("gpu.large_model", weights)
    assert {one["name"] for one in found["binaries"]} == {"product", "write_cache", "attend"}
    assert [one for one in found["binaries"] if one["spilled"] or one["serialized"]] == []
    assert found["fewest_programs"] >= 128


@pytest.mark.parametrize("capability", [extended(80), extended(86), extended(90)])
@pytest.mark.parametrize(
    ("family", "sizes", "dtype", "options"),
    [
        ("llama", REAL, torch.bfloat16, ["adapters"]),
        ("llama", REAL | {"head_dim": 64}, torch.float16, ["int4", "small cache"]),
        ("mixtral", REAL, torch.bfloat16, ["int8", "small cache"]),
        ("gemma2", REAL | {"head_dim": 256, "num_hidden_layers": 2}, torch.bfloat16, []),
        ("llama", REAL, torch.float32, []),
        ("bloom", None, torch.float16, []),
        ("t5", None, torch.float32, []),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_each_option_compiles(family, sizes, dtype, options, capability, tmp_path):
    model = checkpoints.random_model(family, sizes, **{} if family == "llama" else OPTIONS[family])
    assert compiled(capability, checkpoints.save(model.to(dtype), tmp_path), *options)


@pytest.mark.parametrize("capability", [extended(80), extended(90)])
@pytest.mark.parametrize(
    ("family", "options", "write"),
    [
        ("deepseek_v3", LATENT, partial(compressing.in_fp8, block=[128, 128])),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 64}, compressing.in_mxfp4),
        ("llama", {}, compressing.in_modelopt_nvfp4),
        ("gemma4_text", OPTIONS["gemma4"] | {"head_dim": 256, "global_head_dim": 512}, checkpoints.save),
    ],
    ids=["fp8", "mxfp4", "nvfp4", "gemma4"],
)
def test_newer_families_and_formats_compile(family, options, write, capability, tmp_path):
    write(checkpoints.random_model(family, REAL, **options), tmp_path)
    assert compiled(capability, tmp_path, "bfloat16")


@pytest.mark.extended
def test_wide_heads_in_float32_fit_or_are_refused(tmp_path):
    folder = checkpoints.save(checkpoints.random_model("llama", REAL | {"head_dim": 256}), tmp_path)
    assert compiled(90, folder)
    with pytest.raises(AssertionError, match="heads of 256 in float32 are too wide for this GPU"):
        compiled(80, folder)


@pytest.mark.parametrize("capability", [extended(80), extended(90)])
def test_act_order_compiles(capability, tmp_path):
    folder = packed.save(checkpoints.random_model("llama", packed.SIZES).half(), tmp_path, "gptq", act_order="shared")
    assert compiled(capability, folder)
