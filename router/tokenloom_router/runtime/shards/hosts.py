"""Gives the hosts' launchers their orders, and gathers their reports."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.runtime.shards.streams import ShardError

Send = Callable[[wire.Order], None]


class Hosts:
    def __init__(self, count: int) -> None:
        self._count = count
        self._present: dict[int, Send] = {}
        self._start = 0
        self._live: set[int] = set()  # Those that may have ranks.
        self._up: dict[int, wire.Report] = {}
        self._changed = asyncio.Event()
        self.failures: list[wire.Report] = []  # Of the latest start, in order.
        self.lost = False  # Whether a host left while it had ranks of that start.
        self._preparing = 0
        self._prepared: dict[int, wire.Prepared] = {}

    @property
    def absent(self) -> list[int]:
        return [host for host in range(self._count) if host not in self._present]

    @property
    def blocks(self) -> int:
        """The KV blocks that every rank of the latest start has."""
        return min(report.blocks for report in self._up.values())

    def arrive(self, host: int, send: Send) -> None:
        """A host may be back before its last connection is seen to have ended."""
        if earlier := self._present.get(host):
            self.leave(host, earlier)
        self._present[host] = send
        self._changed.set()

    def leave(self, host: int, send: Send) -> None:
        if self._present.get(host) == send:
            del self._present[host]
            self.lost |= host in self._live
            self._prepared.setdefault(host, wire.Prepared(failure=f"host {host} is gone"))
            self._changed.set()
            self.report(host, wire.Report(start=self._start, down=True, failure=f"host {host} is gone"))

    def report(self, host: int, report: wire.Report) -> None:
        if report.HasField("prepared") and report.prepared.id == self._preparing:
            self._prepared[host] = report.prepared
            self._changed.set()
        if report.start != self._start or host not in self._live:
            return
        if report.down:
            self._live.remove(host)
            self.failures += [report] if report.failure else []
        else:
            self._up[host] = report
        self._changed.set()

    async def gather(self) -> None:
        self.failures, self.lost = [], False
        await self._until(lambda: not self.absent)

    async def start(self, order: wire.Order) -> list[tuple[str, str]]:
        """Every host must be present. Returns each rank's address and token."""
        order.start = self._start = time.time_ns()  # Unlike a count, it is new to a host that outlived the last router.
        self._live, self._up = set(self._present), {}
        self.tell(order)
        await self._until(lambda: len(self._up) == self._count or bool(self.failures))
        if self.failures:
            await self.watch()
        reports = (self._up[host] for host in range(self._count))
        return [(address, report.token) for report in reports for address in report.addresses]

    async def prepare(self, prepare: wire.Prepare) -> None:
        """Returns once every host has found the same weights."""
        if self.absent:
            raise ShardError(f"host {self.absent[0]} is gone")
        prepare.id = self._preparing = time.time_ns()
        answers = self._prepared = {}
        self.tell(wire.Order(prepare=prepare))
        await self._until(lambda: len(answers) == self._count or any(one.failure for one in answers.values()))
        for host, answer in answers.items():
            if answer.failure:
                raise ShardError(f"on host {host}, {answer.failure}" if answer.id and host else answer.failure)
        for host, answer in answers.items():
            if answer.fingerprint != answers[0].fingerprint:
                raise ShardError(f"host {host} has found other files there than host 0")

    def tell(self, order: wire.Order) -> None:
        for send in self._present.values():
            send(order)

    async def watch(self) -> NoReturn:
        await self._until(lambda: bool(self.failures))
        raise ShardError(self.failures[0].failure)

    async def stop(self, unload: bool) -> None:
        for host in self._present if unload else self._live:
            self._present[host](wire.Order(unload=unload))
        await self._until(lambda: not self._live)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
