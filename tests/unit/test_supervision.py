"""Hosts and ranks that are lost at an awkward moment."""

import asyncio
import signal
import threading
from contextlib import asynccontextmanager
from multiprocessing.connection import Pipe
from types import SimpleNamespace
from unittest import mock

import pytest

from embedded import plan_of, settings_of
from servers import PATIENCE
from tokenloom_cli.serve.models import Models
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.runtime.shards import supervisor
from tokenloom_router.runtime.shards.hosts import Hosts
from tokenloom_server import ranks

CLUSTER = "--num-hosts", 2, "--num-shard", 2, "--master-addr", "127.0.0.1", "--cluster-secret", "known to both hosts"


class Launcher:
    """Its ranks come up, or with `failure` they fail. If it `hangs`, they do neither."""

    def __init__(self, hosts, host, failure="", hangs=False):
        self._hosts, self._host, self._failure, self._hangs = hosts, host, failure, hangs
        self.starts = []
        hosts.arrive(host, self._obey)

    def leave(self):
        self._hosts.leave(self._host, self._obey)

    def _obey(self, order):
        if order.start:
            self.starts.append(order.start)
        if not self._hangs:
            down = not order.start or bool(self._failure)
            report = wire.Report(start=self.starts[-1], down=down, failure=self._failure, addresses=["rank"])
            asyncio.get_running_loop().call_soon(self._hosts.report, self._host, report)


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.fixture
def starting(tiny_folder, monkeypatch):
    monkeypatch.setattr(supervisor, "Shards", lambda *_: mock.AsyncMock())
    limits = plan_of(tiny_folder).shard_config.limits

    @asynccontextmanager
    async def start(*flags):
        """Host 0 is there, and waits for the other. The block ends with the start."""
        hosts = Hosts(2)
        shards = supervisor.ShardSupervisor(settings_of(*CLUSTER, *flags), hosts, mock.AsyncMock())
        first, task = Launcher(hosts, 0), asyncio.create_task(shards.first_start(limits))
        await turns(20)
        yield hosts, first
        await asyncio.wait_for(task, PATIENCE)
        assert shards.up

    return start


@pytest.mark.parametrize("stays", range(6))
@pytest.mark.parametrize("away", [0, 20])
def test_a_host_that_leaves_in_any_turn_of_the_first_start_is_waited_for(stays, away, starting):
    async def run():
        async with starting() as (hosts, first):
            lost = Launcher(hosts, 1, hangs=True)
            await turns(stays)
            lost.leave()
            await turns(away)
            back = Launcher(hosts, 1)
        assert back.starts == first.starts[-1:]

    asyncio.run(run())


def test_it_is_waited_for_only_as_often_as_restarts_are_allowed(starting):
    async def run():
        async with starting("--max-restarts", 1) as (hosts, _):
            for _ in range(2):
                lost = Launcher(hosts, 1, hangs=True)
                while not lost.starts:
                    await turns(1)
                lost.leave()

    with pytest.raises(FatalError, match="host 1 is gone; gave up after 1 restarts"):
        asyncio.run(run())


def test_a_load_that_fails_is_not_tried_again(starting):
    async def run():
        async with starting() as (hosts, _):
            Launcher(hosts, 1, failure="a file is damaged")

    with pytest.raises(FatalError, match=r"^a file is damaged$"):
        asyncio.run(run())


@pytest.mark.parametrize("delay", range(6))
def test_a_stop_that_is_cancelled_as_it_ends_is_cancelled(delay):
    """Or the task that restarts the shards would go on, and an update would wait for it for ever."""

    async def run():
        hosts = Hosts(1)
        shards = supervisor.ShardSupervisor(settings_of(), hosts, mock.AsyncMock())
        Launcher(hosts, 0)
        await hosts.start(wire.Order())
        stopping = asyncio.create_task(shards.stop())
        await turns(delay)
        taken = stopping.cancel()
        await asyncio.wait([stopping])
        assert stopping.cancelled() == taken

    asyncio.run(run())


def test_an_update_leaves_a_returning_host_to_read_the_served_weights(tiny_folder, tmp_path):
    sent = []
    models = Models(plan_of(tiny_folder), mock.Mock(), mock.Mock(), sent.append, None)
    models._served.fingerprint = "the first"
    models.obey(wire.Order(start=7, weights={"source": str(tmp_path), "fingerprint": "the second"}))
    models.obey(wire.Order(prepare={"id": 8, "weights": {"source": str(tiny_folder)}}))
    models.obey(wire.Order())
    assert [(one.prepared.id, one.start, one.down) for one in sent] == [(8, 0, False), (0, 7, True)]
    assert "still being read" in sent[0].prepared.failure


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGSEGV])
def test_a_ranks_death_is_the_cause_even_if_another_complains_first(death, monkeypatch):
    monkeypatch.setattr(ranks, "_DYING_SECONDS", PATIENCE)
    (orders, _launcher), (first, survivor), (second, dying) = Pipe(), Pipe(), Pipe()
    watched = ranks.Ranks(mock.Mock(), None, SimpleNamespace(connection=orders), {})
    watched._ranks = [ranks._Rank("shard 0", 0, first, True), ranks._Rank("shard 1", 0, second, True, -death)]
    survivor.send(FatalError("a step failed on shard 0"))
    threading.Timer(0.1, dying.close).start()
    down = watched.watch()
    assert (f"shard 1 was ended by {death.name}" in down.failure, down.killed) == (True, death == signal.SIGKILL)
