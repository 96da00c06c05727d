"""Whether the router can feed a GPU: the tokens that it streams for each second of its own CPU time.

The shard answers at once, with two steps in flight. Every token is a gRPC message of its own.
"""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import grpc

import checkpoints
from servers import PATIENCE, Server, request

CLIENTS, PROMPT_TOKENS, NEW_TOKENS, REQUESTS, ROUNDS = 256, 128, 256, 2, 3


async def load(address, rng):
    """Each client has a connection of its own, and leaves the messages unparsed."""

    async def client():
        async with grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            call = channel.unary_stream("/tokenloom.v1.TextGeneration/GenerateStream")
            for _ in range(REQUESTS):
                one = request(rng.choices(range(3, 300), k=PROMPT_TOKENS), max_new_tokens=NEW_TOKENS)
                assert len([message async for message in call(one.SerializeToString(), timeout=PATIENCE)]) == NEW_TOKENS

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


def measure(server, rng):
    router, tokens = server.children[0], CLIENTS * REQUESTS * NEW_TOKENS
    used, start = sum(router.cpu_times()[:2]), time.monotonic()
    asyncio.run(load(server.address, rng))
    used, seconds = sum(router.cpu_times()[:2]) - used, time.monotonic() - start
    print(f"{tokens / used:7,.0f} tokens a CPU second; {tokens / seconds:7,.0f} a second on the clock", flush=True)
    return tokens / used


def main():
    flags = "--device", "cpu", "--backend", "triton", "--cuda-graphs", 0, "--max-batch-prefill-tokens", 4096
    env, rng = {"PYTHONPATH": str(Path(__file__).with_name("instant"))}, random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        checkpoints.save(checkpoints.random_model(), folder)
        with Server(folder, *flags, "--max-concurrent-requests", 2 * CLIENTS, env=env) as server:
            print(f"Median: {statistics.median(measure(server, rng) for _ in range(ROUNDS)):,.0f}")


if __name__ == "__main__":
    main()
