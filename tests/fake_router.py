"""The real router on real sockets, over a fake shard that lets a test count steps and see the pool."""

import asyncio
import json
from contextlib import asynccontextmanager

import grpc

import checkpoints
import fake_shard
from servers import PATIENCE
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_common.config import ChatTemplate, Deployment, Limits, TextSetup
from tokenloom_common.settings import Settings
from tokenloom_router.api.listeners import Listeners
from tokenloom_router.runtime.adapters import Adapters
from tokenloom_router.runtime.engine import Engine
from tokenloom_router.runtime.service import Service
from tokenloom_router.scheduler.scheduler import Scheduler

ENDLESS = 100_000


class Router:
    def __init__(self, places, max_connection_age, steps_in_flight, fingerprint, template):
        self.shard, self.scheduler = fake_shard.FakeShard(), Scheduler(ENDLESS // 16, 64, places)
        self.steps, self._sent, self.pause_after = 0, [], None
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self.listeners = Listeners(
            Settings(port=0, grpc_port=0, payload_limit=1 << 20, max_connection_age=max_connection_age), lifecycle=None
        )
        self.engine = Engine(self.scheduler, self.listeners.metrics, steps_in_flight)
        template = ChatTemplate(template, template, {})
        text = TextSetup(checkpoints.sentencepiece_tokenizer().to_str(), 401, 1, (), {}, (), (), template)
        limits = Limits(ENDLESS - 1, ENDLESS, 64, ENDLESS, places, ENDLESS - 1, ENDLESS - 1)
        deployment = Deployment(
            "fake", "fake", "", "", "fake", "float32", "cpu", 1, "native", "", False, fingerprint, "", limits, text
        )
        self.service = Service(deployment, self.engine, Adapters(self.engine.loaded_adapters, launcher=None))

    async def send(self, step):
        self._sent.append(step)

    async def receive(self):
        await asyncio.sleep(0.001)
        if self.steps == self.pause_after:
            self.unpaused.clear()
        await self.unpaused.wait()
        self.steps += 1
        return self.shard.run(self._sent.pop(0))

    def stub(self, *options):
        return pb_grpc.TextGenerationStub(grpc.aio.insecure_channel(self.listeners.bound.grpc_address, options))

    async def post(self, path="/v1/completions", **body):
        reader, writer = await asyncio.open_connection(*self.listeners.bound.http_address.split(":"))
        content = json.dumps(body)
        headers = f"Host: 127.0.0.1\r\nContent-Length: {len(content)}"
        writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
        return reader, writer


@asynccontextmanager
async def running(
    places=256, max_connection_age=600, steps_in_flight=1, fingerprint="", template=checkpoints.CHAT_TEMPLATE
):
    router = Router(places, max_connection_age, steps_in_flight, fingerprint, template)
    await router.listeners.open()
    router.listeners.gate.open(router.service)
    loop = asyncio.create_task(router.engine.run(router))
    try:
        async with asyncio.timeout(PATIENCE):
            yield router
        assert not loop.done()
    finally:
        loop.cancel()
        await router.listeners.close()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)
