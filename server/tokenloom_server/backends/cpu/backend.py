"""The C++ backend for CPUs. Its output is exact."""

import contextlib
import mmap
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_model.checkpoints.codes import GROUP, rounded
from tokenloom_model.footprint import LOGIT_ROWS
from tokenloom_model.parts import Activation
from tokenloom_server.backends.cpu.kernel_paths import load_kernels
from tokenloom_server.backends.interface import (
    Attention,
    Convolution,
    Draw,
    Drawn,
    Matrix,
    Norm,
    Recurrence,
    Router,
    Routing,
    Score,
    Span,
)
from tokenloom_server.backends.quantized import Quantized

_SLAB_BYTES = 256 << 20


class NativeProgram:
    """Records into a C++ list of operations, so a step runs no Python and holds no GIL."""

    def __init__(self, kernels: ModuleType, pool: Any) -> None:
        self._kernels = kernels
        self._program = kernels.Program(pool)
        self._operands: list[object] = []

    def _record(self, operation: str, *operands: object) -> None:
        self._operands += operands  # C++ keeps only their addresses.
        getattr(self._program, operation)(*operands)

    def embed(self, table: Matrix, out: Tensor) -> None:
        self._record("embed", table, out, False)

    def add_positions(self, table: Matrix, out: Tensor) -> None:
        self._record("embed", table, out, True)

    def select(self, x: Tensor, out: Tensor) -> None:
        self._record("select", x, out)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._record("norm", x, norm, out)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None = None, add: bool = False
    ) -> None:
        self._record("linear", x, matrix, out, self._kernels.Activation[activation or "none"], add)

    def write_cache(self, keys_and_values: Tensor, attention: Attention) -> None:
        self._record("write_cache", keys_and_values, attention)

    def attention(self, queries: Tensor, attention: Attention, out: Tensor) -> None:
        self._record("attention", queries, attention, out)

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        self._record("convolve", x, convolution, out, self._kernels.Activation[convolution.activation or "none"])

    def recur(self, x: Tensor, controls: Tensor, recurrence: Recurrence, out: Tensor) -> None:
        self._record("recur", x, controls, recurrence, out)

    def gate(self, x: Tensor, gate: Tensor, out: Tensor, activation: Activation | None = None) -> None:
        self._record("gate", x, gate, out, self._kernels.Activation[activation or "none"])

    def scale(self, x: Tensor, out: Tensor, factor: float = 1, add: bool = False) -> None:
        self._record("scale", x, out, factor, add)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._record("soft_cap", x, cap)

    def route(self, logits: Tensor, x: Tensor, router: Router, spread: Tensor) -> Routing:
        routing = self._kernels.Routing.of(router)
        self._record("route", logits, x, routing, spread)
        return routing

    def expert_linear(
        self, x: Tensor, matrices: list[Matrix], routing: Routing, out: Tensor, activation: Activation | None = None
    ) -> None:
        self._record("expert_linear", x, matrices, routing, out, self._kernels.Activation[activation or "none"])

    def merge(self, x: Tensor, routing: Routing, out: Tensor, add: bool) -> None:
        self._record("merge", x, routing, out, add)

    def barrier(self, memory: Tensor, ranks: int, timeout: float) -> None:
        """Wait until every rank that shares `memory`, zeroed at first, is here."""
        self._record("barrier", memory, ranks, timeout)

    def call(self, function: Callable[[int], object]) -> None:
        self._record("call", function)

    def run(self, ids: list[int], spans: Sequence[Span] = ()) -> None:
        self._program.run(ids, spans)


class NativeBackend:
    device = torch.device("cpu")
    latest = None
    looks_up_codes = True
    logit_rows = LOGIT_ROWS

    def __init__(
        self, path: str, dtype: torch.dtype, threads: int, spin: bool, sampler_threads: int | None = None
    ) -> None:
        self._kernels = load_kernels(path)
        assert (self._kernels.BLOCK_TOKENS, self._kernels.GROUP) == (BLOCK_TOKENS, GROUP)
        self._pool = self._kernels.Pool(threads, spin)
        self._sampler_pool = self._kernels.Pool(sampler_threads, False) if sampler_threads else self._pool
        # Apart, because a forked rank's first write to a huge page that it shares would break that page up.
        self._weights, self._buffers = _Arena(), _Arena()
        self.dtype = dtype
        self.operand_dtype = dtype if dtype == torch.bfloat16 else torch.float32

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self._buffers.allocate(rows * columns * dtype.itemsize).view(dtype).view(rows, columns)

    def quantize(self, weight: Tensor, bits: int, input_gains: Tensor | None = None) -> Quantized:
        outputs, inputs = weight.shape
        groups = -(-inputs // GROUP)
        codes, zeros = (torch.empty(outputs, columns, dtype=torch.uint8) for columns in (groups * GROUP, groups))
        scales = torch.empty(outputs, groups, dtype=torch.float16)
        self._pool.quantize(weight.contiguous(), bits, input_gains, codes, scales.view(torch.uint8), zeros)
        return Quantized(rounded(bits), inputs, codes, scales, zeros, input_gains=input_gains)

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False, on_host: bool = False
    ) -> Matrix:
        if isinstance(weight, Quantized):
            parts = weight.codes, weight.scales, weight.offsets, weight.outer
            stored = [None if one is None else one.contiguous().view(torch.uint8) for one in parts]
            like = torch.empty(0, 0, dtype=self.dtype)
            return self._pool.pack_codes(weight, *stored, like, bias, gated, self._weights.allocate)
        return self._pool.pack_values(weight.contiguous(), bias, gated, self._weights.allocate)

    def adapt(self, matrix: Matrix, adapter: int, down: Tensor, up: Tensor) -> None:
        matrix.adapt(adapter, down.contiguous(), up.contiguous())

    def forget(self, matrix: Matrix, adapter: int) -> None:
        matrix.forget(adapter)

    def kv_size(self, kv_heads: int, head_dim: int, int8: bool = False) -> int:
        return kv_heads * int(self._kernels.head_block_elements(head_dim, int8))

    def kv_cache(self, blocks: int, size: int, int8: bool = False) -> Tensor:
        return self.zeros(blocks, size, torch.int8 if int8 else self.dtype)

    def program(self) -> NativeProgram:
        return NativeProgram(self._kernels, self._pool)

    def side_program(self, rows: int) -> NativeProgram:
        return self.program()

    def finish_loading(self) -> None:
        self._pool.stop_threads()  # The process may now be forked. They start again when there is work.

    def start(self, blocks: int) -> int:
        return blocks

    def fence(self) -> Callable[[], object]:
        return lambda: None

    def sample(self, logits: Tensor, draws: list[Draw | Score]) -> list[Drawn | None]:
        return list(self._sampler_pool.sample(logits, draws))


class _Arena:
    """Carves slabs of huge pages, which take no memory until they are touched."""

    def __init__(self) -> None:
        self._slabs = [torch.empty(0, dtype=torch.uint8)]
        self._used = 0

    def allocate(self, size: int) -> Tensor:
        if self._used + size > len(self._slabs[-1]):
            self._slabs.append(_map_slab(max(size, _SLAB_BYTES)))
            self._used = 0
        start = self._used
        self._used += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        return self._slabs[-1][start : start + size]


def _map_slab(size: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
