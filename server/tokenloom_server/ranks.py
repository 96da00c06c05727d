"""One start of a host's ranks, as the fork server sees it."""

import os
import secrets
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

from tokenloom_common import logs
from tokenloom_common.child import Parent, ending, run_child
from tokenloom_common.errors import FatalError, OutOfMemoryError
from tokenloom_server.config import Down, Network, RankReady, ShardConfig, Up

if TYPE_CHECKING:
    from tokenloom_server.shard import Shard

# The router and the other ranks may see a dying rank's socket close before its pipe does, and only the pipe tells why.
_DYING_SECONDS = 0.25
_CHECK_SECONDS = 0.25
_FIRST_LOG_SLOT = 3  # After the launcher's, the router's and the fork server's.


@dataclass
class _Rank:
    name: str
    pid: int
    pipe: Connection
    ready: RankReady | None = None
    status: int | None = None

    def reap(self) -> int:
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status


class Ranks:
    """Entering forks them, and leaving ends them all."""

    def __init__(
        self, config: ShardConfig, network: Network | None, launcher: Parent, loaded: Mapping[int, "Shard"]
    ) -> None:
        self._config = config
        self._network = network
        self._launcher = launcher
        self._loaded = loaded
        self._token = secrets.token_hex(16)
        self._ranks: list[_Rank] = []

    def __enter__(self) -> Self:
        # Where the ranks of a single host meet. It has no name, so nothing can clean it away.
        meeting = os.memfd_create("rendezvous") if self._config.settings.shards > 1 and not self._network else None
        for index, rank in enumerate(self._config.settings.own_ranks):
            ours, theirs = Pipe()
            if not (pid := os.fork()):
                for link in ours, self._launcher.connection, *(other.pipe for other in self._ranks):
                    link.close()
                self._config.bind(rank)
                logs.after_fork(f"shard {rank}", _FIRST_LOG_SLOT + index)
                run_child(Parent(theirs), f"shard {rank}", partial(self._serve, rank, meeting))
            theirs.close()
            self._ranks.append(_Rank(f"shard {rank}", pid, ours))
        if meeting is not None:
            os.close(meeting)
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self._ranks:
            if rank.status is None:
                os.kill(rank.pid, signal.SIGKILL)
        for rank in self._ranks:
            rank.reap()
            rank.pipe.close()

    def watch(self) -> Down:
        """Tells the launcher when they are up. Returns when one fails, or the launcher has something to say."""
        pipes = [rank.pipe for rank in self._ranks]
        while True:
            starting = not all(rank.ready for rank in self._ranks)
            heard = wait([self._launcher.connection, *pipes], _CHECK_SECONDS if starting else None)
            if stopping := self._launcher.connection in heard:
                wait(pipes, _DYING_SECONDS)
            if down := self._hear() or (starting and self._stopped()):
                return down
            if stopping:
                return Down()
            if starting and len(ready := [rank.ready for rank in self._ranks if rank.ready]) == len(pipes):
                self._launcher.send(Up([one.address for one in ready], self._token, min(one.blocks for one in ready)))

    def _hear(self) -> Down | None:
        """When one rank dies, the others' complaints are only the effect, though they may come first."""
        deaths: list[Down] = []
        complaints: list[Down] = []
        unfailed = list(self._ranks)
        while unfailed:
            heard = wait([rank.pipe for rank in unfailed], _DYING_SECONDS if complaints and not deaths else 0)
            if not (rank := next((rank for rank in unfailed if rank.pipe in heard), None)):
                break
            try:
                message = rank.pipe.recv()
            except (EOFError, OSError):
                deaths.append(Down(ending(rank.name, rank.reap()), killed=rank.status == -signal.SIGKILL))
                unfailed.remove(rank)
                continue
            if isinstance(message, FatalError):
                complaints.append(Down(str(message), isinstance(message, OutOfMemoryError)))
                unfailed.remove(rank)
            else:
                rank.ready = message
        return max(deaths + complaints, key=lambda down: (down.out_of_memory, down.killed), default=None)

    def _stopped(self) -> Down | None:
        """Until they are all up, the router cannot ping them."""
        for rank in self._ranks:
            pid, status = os.waitpid(rank.pid, os.WNOHANG | os.WUNTRACED) if rank.status is None else (0, 0)
            if pid and os.WIFSTOPPED(status):
                return Down(f"{rank.name} was stopped while it started")
            if pid:  # Its pipe will say so next.
                rank.status = os.waitstatus_to_exitcode(status)
        return None

    def _serve(self, rank: int, meeting: int | None, parent: Parent) -> NoReturn:
        from tokenloom_server.rank import serve  # `main` says when this has been imported already.

        place = self._network or Path(f"/proc/self/fd/{meeting}")
        serve(self._config, rank, self._loaded.get(rank), place, self._token, parent)
