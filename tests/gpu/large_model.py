"""`python -m gpu.large_model [int4]` compiles one layer of Llama 3.1 8B's shapes for an absent H100.

It prints JSON: what the assembler reports of each product and attention that a start could choose, and the fewest
programs in a product of any number of rows.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from gpu.compiling import absent_gpu, compile_launches
from operations import buffer
from tokenloom_common.config import Limits
from tokenloom_model.checkpoints.codes import GROUP, rounded
from tokenloom_server.backends.interface import Attention
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.triton.backend import TritonBackend

DTYPE, ROWS = torch.bfloat16, 4096


def assembled(binary):
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        print(binary.asm["ptx"], file=source, flush=True)
        options = "-v", "--fmad=false", "--gpu-name", "sm_90a", "-o", os.devnull
        command = [triton.knobs.nvidia.ptxas.path, *options, source.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spilled, registers = (int(re.search(one, report)[1]) for one in (r"(\d+) bytes spill stores", r"(\d+) registers"))
    return {"name": binary.name, "spilled": spilled, "registers": registers, "serialized": "are serialized" in report}


def weight(outputs, inputs, quantized):
    if not quantized:
        return torch.empty(outputs, inputs, dtype=DTYPE)
    codes, zeros = (torch.empty(outputs, width, dtype=torch.uint8) for width in (inputs, inputs // GROUP))
    return Quantized(rounded(4), inputs, codes, zeros.half(), zeros, input_gains=torch.ones(inputs))


def main(quantized):
    binaries, device = compile_launches(90), absent_gpu(90)
    one = TritonBackend(device, DTYPE, Limits(8191, 8192, ROWS, 0, 256, ROWS, ROWS), ROWS, adapters=False)
    program, one.tuner._timed = one.program(), lambda _: True
    with device.place:
        x, wide = (buffer(one, torch.empty(ROWS, width), DTYPE) for width in (4096, 14336))
        qkv, residual = (buffer(one, torch.empty(ROWS, width), torch.float32) for width in (6144, 4096))
        program.linear(x, one.matrix(weight(6144, 4096, quantized)), qkv)
        layer = Attention(one.kv_cache(1, one.kv_size(8, 128)), torch.empty(8192, 128), 32, 128, 4, 0, 0.1)
        program.write_cache(qkv[:, 4096:], layer)
        program.attention(qkv[:, :4096], layer, x)
        program.linear(x, one.matrix(weight(4096, 4096, quantized)), residual, add=True)
        program.linear(x, one.matrix(weight(28672, 4096, quantized), gated=True), wide, "silu")
        program.linear(wide, one.matrix(weight(4096, 14336, quantized)), residual, add=True)
    program.compile()
    programs = []
    for variant in one.tuner.variants.values():
        for (fewest, _), tiles in zip(variant.classes, one.tuner._shortlists(variant), strict=True):
            for tile in tiles:
                one.products.multiply(variant.uses[0], tile, fewest)
                programs.append(tile.programs(fewest, variant.uses[0].matrix.outputs))
    with ThreadPoolExecutor(2) as pool:
        print(json.dumps({"binaries": list(pool.map(assembled, binaries.values())), "fewest_programs": min(programs)}))


if __name__ == "__main__":
    main("int4" in sys.argv)
