"""What the backend asks of a CUDA device, and the CPU that stands in for one. No copy here waits for the device."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import psutil
import torch
import triton
from torch import Tensor

from tokenloom_server.backends.triton.interpreter import fix_order

# For the driver's context, the graphs to come, and the sampler's scratch.
_RESERVED_BYTES = 3 << 29
_MOST_COMPILERS = 16
_TIMINGS = 4


class Device:
    """The CPU, under Triton's interpreter."""

    def __init__(
        self, place: torch.device, processors: int = 2, shared_memory: int = 1 << 20, capability: int = 0
    ) -> None:
        self.place = place
        self.processors = processors
        self.shared_memory = shared_memory  # The most that one program may have, in bytes.
        self.name = ""  # Of a device whose times are worth measuring.
        self.hopper = capability >= 90  # Or later. It then has a copy engine for tiles, and overlaps kernels.
        self._only_compile = False
        if place.type == "cpu":
            fix_order()
        # Rows of padding hold anything, and NumPy would say so.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=r"triton\.|numpy\.")

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        # Left to fuse a product with a sum, the compiler may do so in one variant of a kernel and not in another.
        options = {"enable_fp_fusion": False, "launch_pdl": self.hopper, "OVERLAP": self.hopper}
        kernel.run(*arguments, grid=grid, warmup=self._only_compile, **constants, **options)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """In this block a launch only compiles its kernel, on other threads."""
        self._only_compile = True
        try:
            with ThreadPoolExecutor(min(_MOST_COMPILERS, os.cpu_count() or 1)) as pool, triton.AsyncCompileMode(pool):
                yield
        finally:
            self._only_compile = False

    def seconds(self, work: Callable[[], None]) -> float:
        """That the device takes for these launches, with no wait for the host."""
        raise NotImplementedError

    def reachable(self, tensor: Tensor) -> Tensor:
        """A copy in the host's memory that the device can read in place."""
        return tensor.clone()

    def upload(self, tensor: Tensor, target: Tensor) -> None:
        target.copy_(self.reachable(tensor), non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Calling the result waits for the work queued so far, and for none that is queued later."""
        copy = tensor.clone()
        return lambda: copy

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` has run once, and allocates nothing. The result repeats its launches, with the same arguments."""
        return work

    def spare_bytes(self, fraction: float) -> int:
        """What is free, of the `fraction` of all memory that this process may take."""
        memory = psutil.virtual_memory()
        return int(min(memory.available, fraction * memory.total))


class Cuda(Device):
    def __init__(self, place: torch.device) -> None:
        found = triton.runtime.driver.active.utils.get_device_properties(place.index)
        major, minor = torch.cuda.get_device_capability(place)
        super().__init__(place, found["multiprocessor_count"], found["max_shared_mem"], 10 * major + minor)
        self.name = torch.cuda.get_device_name(place)
        self._stream = torch.cuda.Stream(place)  # type: ignore[no-untyped-call]

    def seconds(self, work: Callable[[], None]) -> float:
        replay, stream = self.record(work), torch.cuda.current_stream()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMINGS + 1)]  # type: ignore[no-untyped-call]
        for mark in marks:
            replay()
            stream.record_event(mark)
        stream.synchronize()
        return float(min(start.elapsed_time(end) for start, end in pairwise(marks))) / 1e3

    def reachable(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()  # torch reuses this memory only once a copy from it has ended.

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # NCCL's watchdog queries events from a thread of its own, which the default mode takes for an error.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    def spare_bytes(self, fraction: float) -> int:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return int(min(free, fraction * total - torch.cuda.memory_reserved())) - _RESERVED_BYTES
