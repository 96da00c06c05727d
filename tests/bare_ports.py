"""The router's ports alone, in this process, on the loop that a server uses."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx2
import uvloop

from servers import PATIENCE
from tokenloom_common.settings import Settings
from tokenloom_router.api.listeners import Listeners


@asynccontextmanager
async def _open(fields):
    listeners = Listeners(replace(Settings(port=0, grpc_port=0, payload_limit=1 << 20), **fields), lifecycle=None)
    await listeners.open()
    try:
        async with asyncio.timeout(PATIENCE):
            yield listeners
    finally:
        await listeners.close()


def with_ports(scenario, **fields):
    """Runs `scenario(bound)`, which may block, beside ports with these fields of `Settings`. No model is loaded."""

    async def run():
        async with _open(fields) as listeners:
            return await asyncio.to_thread(scenario, listeners.bound)

    return uvloop.run(run())


def client(address):
    return httpx2.Client(base_url=f"http://{address}", timeout=PATIENCE, trust_env=False)
