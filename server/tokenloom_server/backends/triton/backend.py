"""The backend's face, and its memory."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from loguru import logger
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS, blocks_for
from tokenloom_common.config import Limits, most_sequences
from tokenloom_server.backends.interface import Draw, Drawn, Score
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.torch import kv_cache
from tokenloom_server.backends.triton import checks
from tokenloom_server.backends.triton.attention import Attentions
from tokenloom_server.backends.triton.batch import Batch
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.matrix import Matrix
from tokenloom_server.backends.triton.products import Products
from tokenloom_server.backends.triton.program import Launchers, TritonProgram
from tokenloom_server.backends.triton.rounding import quantize
from tokenloom_server.backends.triton.sampling import GpuSampler
from tokenloom_server.backends.triton.tuning import Tuner

_SPARE_BLOCKS = 4  # A decoder's first tokens are no part of the total, and two tables each round up.


class TritonBackend:
    logit_rows = 256
    looks_up_codes = False

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        limits: Limits,
        rows: int,
        adapters: bool,
        cache_groups: int = 1,
        memory_fraction: float = 1,
        graph_rows: Sequence[int] = (),
    ) -> None:
        """No step has more than `rows`. Without `adapters`, none can be loaded."""
        self.device, self._device = device.place, device
        self.dtype = self.operand_dtype = dtype
        sequences = most_sequences(limits.max_concurrent_requests)
        self.latest: Tensor = torch.zeros(sequences, dtype=torch.int32, device=self.device)
        self._adapters, self._memory_fraction, self._graph_rows = adapters, memory_fraction, graph_rows
        blocks = limits.max_total_tokens // BLOCK_TOKENS + _SPARE_BLOCKS
        self.products = Products(device, dtype, rows, adapters)
        self.tuner = Tuner(device, dtype, self.products)
        attentions = Attentions(device, dtype, blocks * BLOCK_TOKENS)
        self._launchers = Launchers(device, self.products, self.tuner, attentions, self.latest)
        self._cache_groups, self._positions = cache_groups, limits.max_total_tokens
        self._batch = Batch(device, rows, cache_groups, sequences * blocks * cache_groups, self.products.places)
        self._sampler = GpuSampler(device, self.latest, self.logit_rows)
        self._caches: list[Tensor] = []
        self._programs: list[TritonProgram] = []
        self._side_programs: list[TritonProgram] = []
        self._vocabularies: set[int] = set()  # The sizes for which the sampler is checked.
        self._side_batches: dict[int, Batch] = {}

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(rows, columns, dtype=dtype, device=self.device)

    def quantize(self, weight: Tensor, bits: int, input_gains: Tensor | None = None) -> Quantized:
        return quantize(weight, bits, input_gains, self.device)

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False, on_host: bool = False
    ) -> Matrix:
        if on_host:
            return Matrix.pack(weight, bias, gated, lambda tensor: self._device.reachable(tensor.contiguous()))
        return Matrix.pack(weight, bias, gated, partial(Tensor.to, device=self.device, copy=True))

    def adapt(self, matrix: Matrix, adapter: int, down: Tensor, up: Tensor) -> None:
        self.products.adapt(matrix, adapter, down, up)

    def forget(self, matrix: Matrix, adapter: int) -> None:
        self.products.forget(matrix, adapter)

    def kv_size(self, kv_heads: int, head_dim: int, int8: bool = False) -> int:
        return kv_cache.size(kv_heads, head_dim, int8)

    def kv_cache(self, blocks: int, size: int, int8: bool = False) -> Tensor:
        """It has one block until `start`. Kernels take only the address and the stride of a view, which follow it."""
        self._caches.append(torch.empty(1, size, dtype=torch.int8 if int8 else self.dtype, device=self.device))
        return self._caches[-1]

    def program(self) -> TritonProgram:
        self._programs.append(TritonProgram(self._launchers, self._batch))
        return self._programs[-1]

    def side_program(self, rows: int) -> TritonProgram:
        """It is never captured: its steps are large, and may run the host's code."""
        if rows not in self._side_batches:
            self._side_batches[rows] = Batch(self._device, rows, 1, blocks_for(rows), {})
            self._side_batches[rows].blocks = blocks_for(rows)
        self._side_programs.append(TritonProgram(self._launchers, self._side_batches[rows]))
        return self._side_programs[-1]

    def fence(self) -> Callable[[], object]:
        return self._device.download(self.latest[:1])

    def sample(self, logits: Tensor, draws: list[Draw | Score]) -> Iterator[Drawn | None]:
        if logits.shape[1] not in self._vocabularies:  # The start's warm-up comes here first.
            self._vocabularies.add(logits.shape[1])
            checks.check_sampler(self._sampler.start, logits)
        return self._sampler.start(logits, draws)

    def finish_loading(self) -> None:
        programs, start = [*self._programs, *self._side_programs], time.monotonic()
        with self._device.compiling():
            self.tuner.compile()
            for program in programs:
                program.compile()
        self.tuner.tune()
        count = checks.check_kernels(self._launchers, self.dtype, (call for one in programs for call in one.calls))
        if count:
            logger.info(f"Prepared and checked {count} variants of the kernels in {time.monotonic() - start:.1f} s")

    def start(self, blocks: int) -> int:
        for program in self._programs:  # Has NCCL take its buffers.
            program.rehearse(1, self._adapters)
        block_bytes = sum(cache.shape[1] * cache.itemsize for cache in self._caches)
        blocks = min(blocks, max(0, self._device.spare_bytes(self._memory_fraction) // max(1, block_bytes)))
        if blocks >= self._cache_groups:
            self.make_pool(blocks)
            self.capture(self._graph_rows)
            checks.check_graphs(self._programs, self._cache_groups, self._positions)
        return blocks

    def make_pool(self, blocks: int) -> None:
        for cache in self._caches:
            cache.resize_(blocks, *cache.shape[1:])
        self._batch.blocks = blocks

    def capture(self, sizes: Sequence[int]) -> None:
        for program in self._programs:
            program.capture(sizes)
