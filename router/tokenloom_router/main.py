"""The router process. The launcher starts it."""

import asyncio
import signal

import uvloop

from tokenloom_common.child import Launcher
from tokenloom_common.config import BLOCK_TOKENS, Deployment, Listen, Serving
from tokenloom_router.adapters import Adapters
from tokenloom_router.engine import Engine
from tokenloom_router.listeners import Listeners
from tokenloom_router.scheduler.blocks import BlockPool
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.service import Service
from tokenloom_router.shards import Shards


async def route(launcher: Launcher) -> None:
    listeners = Listeners(launcher.receive(Listen))
    await listeners.open()
    launcher.send(listeners.bound)

    deployment = await asyncio.to_thread(launcher.receive, Deployment)
    limits = deployment.limits
    shards = Shards(deployment.shards, deployment.step_timeout)
    pool = BlockPool(limits.max_batch_total_tokens // BLOCK_TOKENS)
    scheduler = Scheduler(pool, limits.max_batch_prefill_tokens, deployment.window, paged=not deployment.fallback)
    engine = Engine(scheduler, shards.run)
    await shards.connect()

    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)

    async def serve() -> None:
        adapters = Adapters(engine, launcher)
        for adapter in deployment.adapters:
            await adapters.add(adapter)
        await listeners.offer(await asyncio.to_thread(Service, deployment, engine, adapters))
        launcher.send(Serving())
        await asyncio.Future()

    tasks = [asyncio.ensure_future(work) for work in (engine.run(), shards.watch(), serve(), terminated.wait())]
    ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await listeners.close()
    await asyncio.gather(*ended)


def main(launcher: Launcher) -> None:
    uvloop.run(route(launcher))
