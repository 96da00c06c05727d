"""A whole server in this process: the real plan, router and shards on real sockets, with threads for processes.

It starts in a fraction of a second. Use `Server` only for what needs processes: signals, restarts and gloo.
"""

import asyncio
import functools
import io
import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict, replace
from unittest import mock

import pytest
import typer.main
import uvloop
from loguru import logger
from tokenloom_launcher import app

from servers import PATIENCE, Calls, Server
from tokenloom_cli.command_line.options import read_settings
from tokenloom_cli.serve import devices
from tokenloom_cli.serve.adapters import AdapterStore
from tokenloom_cli.serve.plan import make_plan
from tokenloom_cli.serve.weight_files import WeightFiles
from tokenloom_cli.verify import command as verify_command
from tokenloom_cli.verify import generation, pooling, trial
from tokenloom_common.config import Bound, Serving
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.main import Router
from tokenloom_router.runtime.link import Link
from tokenloom_server.exchange import SharedMemory
from tokenloom_server.service import ShardService
from tokenloom_server.shard import Shard

SERVE = typer.main.get_command(app).commands["serve"]


def settings_of(*arguments):
    context = SERVE.make_context("serve", list(map(str, arguments)))
    return read_settings(context, context.params)


def plan_of(model, *flags):
    """`model` may also be whole settings."""
    common = "--port", 0, "--grpc-port", 0, "--json-output"
    settings = model if isinstance(model, Settings) else settings_of("--model-id", model, *common, *flags)
    return make_plan(settings, devices.choose(settings, devices.find(settings)))


def serving(model, *flags):
    """In this process, unless the shards need gloo, or a GPU whose memory they would keep."""
    settings = settings_of(*flags)
    needs_gloo = settings.shards > 1 and (not settings.shared_memory or settings.backend)
    return (Server if needs_gloo or settings.device == "cuda" else Embedded)(model, *flags)


def failure(model, *flags):
    """The message with which a start fails."""
    with pytest.raises(FatalError) as caught, Embedded(model, *flags):
        pass
    return str(caught.value)


class Embedded(Calls):
    def __init__(self, model, *flags):
        self._arguments = model, *flags
        self._to_router, self._from_router = queue.SimpleQueue(), queue.SimpleQueue()
        self._services, self._records = [], []

    def __enter__(self):
        with ExitStack() as stack:
            # It also gets the lines of any other server in this process that is being used meanwhile.
            stack.callback(logger.remove, logger.add(lambda line: self._records.append(line.record), level="INFO"))
            self.plan = plan = plan_of(*self._arguments)
            self._store = AdapterStore(plan.settings, plan.model, plan.size)
            adapters = tuple(self._store.at_start(*entry) for entry in plan.settings.lora_adapters)
            deployment = _deployment(plan, adapters)
            self._name, self._plans = deployment.model_id, {deployment.fingerprint: plan}
            self._load()
            stack.callback(self._unload)
            stack.callback(self._start_router())
            self.connect(asdict(self._expect(Bound)))
            stack.callback(self.channel.close)
            self._to_router.put(deployment)
            self._expect(Serving)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def logs(self, start=""):
        lines = ({"level": one["level"].name, "message": one["message"]} | one["extra"] for one in list(self._records))
        return [line for line in lines if line["message"].startswith(start)]

    def log(self, start):
        return self.logs(start)[0]

    def send(self, message):
        """The router's link calls this and `receive`, as it would its launcher's."""
        match message:
            case wire.Order(settle=True):
                pass
            case wire.Order() if message.HasField("prepare"):
                plan = plan_of(replace(self.plan.settings, model_id=message.prepare.weights.source))
                found = replace(_deployment(plan), model_id=self._name)
                self._plans[found.fingerprint] = plan
                prepared = wire.Prepared(id=message.prepare.id, fingerprint=found.fingerprint)
                self._to_router.put(found)
                self._to_router.put(wire.Report(prepared=prepared))
            case wire.Order(start=0):
                self._unload()
                self._to_router.put(wire.Report(start=self._start, down=True))
            case wire.Order():
                self._start, self.plan = message.start, self._plans.get(message.weights.fingerprint, self.plan)
                if not self._services:
                    self._load()
                addresses = [service.address for service in self._services]
                self._to_router.put(wire.Report(start=self._start, addresses=addresses, token="t", blocks=self._blocks))
            case Bound() | Serving():
                self._from_router.put(message)
            case _:
                self._store.handle(message, self._to_router.put)

    def receive(self, _):
        return self._to_router.get()

    def _expect(self, kind):
        if isinstance(message := self._from_router.get(timeout=PATIENCE), Exception):
            raise message
        assert isinstance(message, kind)
        return message

    def _load(self):
        config = self.plan.shard_config
        ranks = range(config.settings.shards)
        assert len(ranks) == 1 or config.settings.shares_memory, "gloo needs processes"
        memory = SharedMemory() if len(ranks) > 1 else None
        shards = [Shard(config, memory, rank) for rank in ranks]
        if memory:
            os.close(memory.fd)
        with ThreadPoolExecutor(len(ranks)) as pool:
            self._blocks = min(pool.map(Shard.start, shards))
        self._services = [ShardService(shard, "t", None) for shard in shards]
        for service in self._services:
            threading.Thread(target=_report_failure, args=(service._failures, service._server), daemon=True).start()

    def _unload(self):
        for service in self._services:
            service._server.stop(None)
            service._failures.put(None)
        self._services = []

    def _start_router(self):
        """Returns what stops it."""
        interrupted = asyncio.Event()

        async def route():
            try:
                await Router(Link(self), self.plan.settings).run(asyncio.Event(), interrupted)
            except Exception as error:
                self._from_router.put(error)

        def stop():
            _loop().call_soon_threadsafe(interrupted.set)
            routing.result(PATIENCE)

        routing = asyncio.run_coroutine_threadsafe(route(), _loop())
        return stop


def _deployment(plan, adapters=()):
    """Steps are not timed, or the machine's load would decide whether a test gets draft tokens."""
    deployment = plan.deployment(WeightFiles(plan.files, 1).digests(), adapters)
    return replace(deployment, speculation=deployment.speculation and replace(deployment.speculation, timed=False))


@functools.cache
def _loop():
    """One for all the routers, since gRPC goes on sending events to a loop after it is closed."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _report_failure(failures, server):
    """A rank's process would end here."""
    if error := failures.get():
        logger.opt(exception=error).error("A step failed")
        server.stop(None)


def verify(model, *flags, text=None, unquantized=None):
    """Whether `launcher verify` passes, and its table, with its servers in this process."""

    @contextmanager
    def trial_server(settings):
        with Embedded(replace(settings, max_restarts=0)) as server:
            yield trial.Stub(server.channel)

    with (
        mock.patch.object(generation, "trial_server", trial_server),
        mock.patch.object(pooling, "trial_server", trial_server),
        redirect_stdout(io.StringIO()) as table,
    ):
        return verify_command.verify(settings_of("--model-id", model, *flags), text, unquantized), table.getvalue()
