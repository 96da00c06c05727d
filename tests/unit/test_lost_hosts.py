"""A host that leaves while the shards first start, at each moment that the event loop can tell apart."""

import asyncio
from contextlib import asynccontextmanager
from unittest import mock

import pytest

from embedded import plan_of, settings_of
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.runtime.shards import supervisor
from tokenloom_router.runtime.shards.hosts import Hosts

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
        await asyncio.wait_for(task, 30)
        assert shards.up

    return start


@pytest.mark.parametrize("stays", range(6))
@pytest.mark.parametrize("away", [0, 20])
def test_it_is_waited_for(stays, away, starting):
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
