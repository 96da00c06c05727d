"""How ranks see each other's columns of an activation."""

import mmap
import os

import torch
import torch.distributed as dist
from torch import Tensor

from tokenloom_common.errors import FatalError
from tokenloom_model.sharding import length
from tokenloom_server.backends.cpu.backend import NativeProgram
from tokenloom_server.backends.interface import Backend, Program

_ROW_ALIGNMENT = 32
_TRIAL_SIZE = 16
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Its name before torch 2.13.


class Exchange:
    """The exchange of a lone rank, which already has every column."""

    def __init__(self, backend: Backend, rank: int = 0, ranks: int = 1) -> None:
        self._backend = backend
        self.rank = rank
        self.ranks = ranks

    def buffer(self, rows: int, columns: int, dtype: torch.dtype, gathered: bool = False) -> Tensor:
        """A buffer for activations. Rows start on cache lines, and at least one zero follows each."""
        allocate = self._allocate_gathered if gathered else self._backend.zeros
        return allocate(rows, (columns // _ROW_ALIGNMENT + 1) * _ROW_ALIGNMENT, dtype)[:, :columns]

    def _allocate_gathered(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return self._backend.zeros(rows, columns, dtype)

    def gather(self, program: Program, buffer: Tensor, parts: list[slice], slots: int = 1) -> None:
        """Record that each rank has written its part of the columns, and now needs them all.

        Each of the step's rows has `slots` rows of the buffer.

        Other ranks may go on reading `buffer` until their next gather, so it must not be written before then.
        """

    def check(self) -> None:
        """Once the backend has started. Raises a FatalError if a gather does not bring every rank's columns."""


class CollectiveExchange(Exchange):
    """All-gathers through torch.distributed."""

    def __init__(self, backend: Backend, rank: int, ranks: int) -> None:
        super().__init__(backend, rank, ranks)
        self._staging: dict[tuple[int, torch.dtype], Tensor] = {}  # So that a step allocates nothing.
        self._trial, parts = backend.program(), [slice(at * _TRIAL_SIZE, (at + 1) * _TRIAL_SIZE) for at in range(ranks)]
        self._sent = self.buffer(_TRIAL_SIZE, _TRIAL_SIZE, torch.float32)
        self._received = self.buffer(_TRIAL_SIZE, ranks * _TRIAL_SIZE, torch.float32)
        self._trial.scale(self._sent, self._received[:, parts[rank]])
        self.gather(self._trial, self._received, parts)

    def check(self) -> None:
        """Twice, since a graph that kept the values of its capture would pass once."""
        for first in 1, 1 + self.ranks:
            self._sent.fill_(first + self.rank)
            self._trial.run([0])
            if self._received[0].tolist() != [first + at for at in range(self.ranks) for _ in range(_TRIAL_SIZE)]:
                raise FatalError(f"the start's check failed: a gather gave shard {self.rank} wrong values")

    def gather(self, program: Program, buffer: Tensor, parts: list[slice], slots: int = 1) -> None:
        widest = max(map(length, parts))
        if (key := (len(buffer) * widest, buffer.dtype)) not in self._staging:
            self._staging[key] = self._backend.zeros(1 + self.ranks, *key).flatten()
        staging = self._staging[key]

        def all_gather(step_rows: int) -> None:
            rows = step_rows * slots
            staged = staging[: (1 + self.ranks) * rows * widest].view(-1, rows, widest)
            own, received = staged[0], staged[1:]
            own[:, : length(parts[self.rank])] = buffer[:rows, parts[self.rank]]
            _all_gather(received.flatten(0, 1), own)
            if parts[-1].stop == self.ranks * widest:  # The parts are equal, and one copy does for all.
                buffer[:rows, : parts[-1].stop].view(rows, self.ranks, widest).copy_(received.transpose(0, 1))
                return
            for part, columns in zip(parts, received, strict=True):
                buffer[:rows, part] = columns[:, : length(part)]

        program.call(all_gather)


class SharedMemory:
    """An anonymous file, so the size of /dev/shm does not matter. Its first page is the ranks' barrier."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("tokenloom")

    def reset(self) -> None:
        """Ranks that were killed may have left it waiting."""
        os.pwrite(self.fd, bytes(mmap.PAGESIZE), 0)


class SharedMemoryExchange(Exchange):
    """Gathered buffers live in memory that the ranks share, so a gather copies nothing: it is a barrier.

    Every rank allocates the same buffers in the same order, and so finds them at the same offsets.
    """

    def __init__(self, backend: Backend, rank: int, ranks: int, memory: SharedMemory, timeout: float) -> None:
        super().__init__(backend, rank, ranks)
        self._fd = memory.fd
        self._timeout = timeout
        self._end = 0
        self._barrier = self._allocate_gathered(1, mmap.PAGESIZE, torch.uint8)

    def _allocate_gathered(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = -(-rows * columns * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            os.posix_fallocate(self._fd, self._end, size)  # Fails now, where a first touch would raise SIGBUS.
        except OSError as error:
            raise MemoryError from error
        memory = mmap.mmap(self._fd, size, offset=self._end)
        self._end += size
        return torch.frombuffer(memory, dtype=dtype, count=rows * columns).view(rows, columns)

    def gather(self, program: Program, buffer: Tensor, parts: list[slice], slots: int = 1) -> None:
        assert isinstance(program, NativeProgram)
        program.barrier(self._barrier, self.ranks, self._timeout)
