"""`python -m gpu.compiling CAPABILITY FOLDER [int4|int8] [adapters] [bfloat16] [brief]` compiles for an absent GPU.

The model runs on torch's meta device, which holds no values, so a tensor that was left on the host shows too. It prints
a line of JSON for each binary. If `brief`, products have only their thinnest and their largest tiles.
"""

import contextlib
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu.interpreter.shortcuts import skip_checks
from operations import transformer
from tokenloom_cli.loading import model
from tokenloom_common.config import Limits
from tokenloom_common.decoding import GREEDY
from tokenloom_common.settings import Dtype, Quantize, Settings
from tokenloom_server.backends.interface import Draw, Span
from tokenloom_server.backends.triton import tuning
from tokenloom_server.backends.triton.backend import TritonBackend
from tokenloom_server.backends.triton.device import Device

# The most for one program, by compute capability.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 90: 232_448}


def compile_launches(capability):
    """From now on a launch only compiles. Returns the binaries, as they come."""
    target, binaries, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def compile(kernel, *arguments, grid, warmup, **constants):
        assert all(one.is_meta for one in arguments if torch.is_tensor(one)), f"{kernel} has a tensor on the host"
        assert all(0 < size < 2**16 for size in grid[1:])
        binary = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        binaries[binary.hash] = binary

    triton.JITFunction.run = compile
    torch.Tensor.equal = lambda *_: True  # So every tile is allowed.
    skip_checks()  # They need values.
    return binaries


def absent_gpu(capability):
    device = Device(torch.device("meta"), 132, SHARED_MEMORY[capability], capability)
    device.spare_bytes, device.compiling = lambda _: 1 << 40, contextlib.nullcontext
    return device


def main(capability, folder, options):
    binaries = compile_launches(capability)
    if "brief" in options:
        tuning.CLASSES = tuning.CLASSES[0], tuning.CLASSES[-1]
        tuning.Variant.classes = [(1, 16), (4096, 4096)]
    quantize = next((Quantize(option) for option in options if option.startswith("int")), None)
    loaded = model.load(
        folder, Settings(str(folder), quantize=quantize, dtype=Dtype("bfloat16" if "bfloat16" in options else "auto"))
    )
    limits, dtype = Limits(599, 600, 4096, 4096, 64, 599, 599, 2), getattr(torch, loaded.dtype)
    capped = replace(loaded.form, architecture=replace(loaded.form.architecture, logit_cap=30))  # For every kernel.
    groups = len(loaded.footprint.cache_groups)
    backend = TritonBackend(absent_gpu(capability), dtype, limits, 4800, "adapters" in options, groups, 1, [1, 32])
    served, _ = transformer(capped, backend, limits, int8_cache="small cache" in options)
    backend.finish_loading()
    backend.start(40)
    draw = Draw(GREEDY, 0, np.zeros(1, np.int32), 1, [], None)
    backend.sample(served.logits([0]), [draw])

    warm = len(binaries)
    for rows in 1, 16, 17, 300:
        spans = [Span(48, rows, [range(40)] * groups, 33, saves=[(48 + rows, 0)])] * (1 + rows // 100)
        served.forward([0] * rows * len(spans), spans, len(spans))
        backend.sample(served.logits([0] * min(rows, 256)), [draw._replace(top_logprobs=rows)] * min(rows, 256))
    assert len(binaries) == warm, "a request would wait for the compiler"
    for binary in binaries.values():
        facts = {"name": binary.name, "shared": binary.metadata.shared, "elf": binary.asm["cubin"][:4] == b"\x7fELF"}
        facts |= {word: word in binary.asm["ptx"] for word in ("wgmma", "mma.sync", "cp.async")}
        print(json.dumps(facts))


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
