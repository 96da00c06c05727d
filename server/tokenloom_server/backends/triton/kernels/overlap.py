"""From Hopper on, a kernel may start while the one before it still runs: programmatic dependent launch.

Every kernel has the constant OVERLAP. If it is set, each program must wait before it touches anything but weights, and
before it returns, since the next kernel waits only for this one.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow() -> None:
    """For a short kernel: lets the next one start, and waits for the last."""
    gdc_launch_dependents()
    gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor, size: tl.tensor) -> None:
    """So many bytes from each address, into the L2 cache. Both are multiples of 16."""
    instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
    tl.inline_asm_elementwise(instruction, "=r,l,r", [addresses, size], tl.int32, is_pure=False, pack=1)
