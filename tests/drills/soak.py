"""Mixed, cancelled and invalid requests for a long time, and the scheduler's cost with a long queue."""

import asyncio
import random
import sys
import time
from collections import Counter

import grpc
import httpx2
import psutil

from servers import PATIENCE, SMOL, Server, chat, eventually, request
from simulation import Simulation
from tokenloom.v1 import generation_pb2_grpc as pb_grpc

CLIENTS = 24
rng = random.Random(0)
WORDS = "the mill river ground seven sacks of wheat Zürich 東京 😀 and then it rained".split()  # noqa: SIM905


def any_request():
    text = "A long opening that many share. " * rng.choice([0, 0, 10]) + " ".join(
        rng.choices(WORDS, k=rng.randint(1, 60))
    )
    fields = {"max_new_tokens": rng.randint(1, 48), "priority": rng.randint(-1, 1)}
    fields |= rng.choice(
        [
            {},
            {"temperature": 1, "top_p": 0.9, "n": 2},
            {"top_logprobs": 5, "prompt_logprobs": True},
            {"stop": ["e ", "the"], "repetition_penalty": 1.2},
            {"regex": f"[a-z ]{{1,{rng.randint(20, 27)}}}"},
            {"json_object": True},
            {"resume": {"choices": [{"ids": [300]}]}},
            rng.choice([{"top_p": 2}, {"model": str(rng.random())}, {"regex": "("}, {"n": 10**6}]),
        ]
    )
    return request(chat(text) if rng.random() < 0.3 else text, **fields)


async def call(stub, http):
    """Returns how it ended."""
    metadata, way = [("x-tenant-id", str(rng.randrange(5)))], rng.random()
    patience = rng.random() if rng.random() < 0.25 else PATIENCE
    try:
        async with asyncio.timeout(patience):
            if way < 0.3:
                body = {
                    "prompt": " ".join(rng.choices(WORDS, k=30)),
                    "stream": way < 0.15,
                    "n": rng.choice([1, 1, 1, 0]),
                }
                return f"HTTP {(await http.post('/v1/completions', json=body, headers=metadata)).status_code}"
            if way < 0.5:
                await stub.Generate(any_request(), metadata=metadata, timeout=rng.choice([None, None, 1]))
            else:
                async for _ in stub.GenerateStream(any_request(), metadata=metadata):
                    pass
    except TimeoutError:
        assert patience < PATIENCE, "a request hung"
        return "cancelled"
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def own_bytes(process):
    """Without the pages of files, which the kernel drops as it likes, and which could hide a leak."""
    memory = process.memory_info()
    return memory.rss - memory.shared


async def soak(server, minutes):
    stub, endings = pb_grpc.TextGenerationStub(grpc.aio.insecure_channel(server.address)), Counter()
    http = httpx2.AsyncClient(base_url=server.url, timeout=None, trust_env=False)
    processes, end = (
        [psutil.Process(server.process.pid), *server.children[:1], *server.ranks],
        time.monotonic() + 60 * minutes,
    )

    async def client():
        while time.monotonic() < end:
            endings.update([await call(stub, http)])

    clients, sizes = asyncio.gather(*(client() for _ in range(CLIENTS))), []
    for minute in range(1, minutes + 1):
        await asyncio.sleep(60)
        sizes.append([own_bytes(process) / 1e6 for process in processes])
        print(
            f"Minute {minute}, MB in the launcher, router and shards:",
            *(f"{size:.1f}" for size in sizes[-1]),
            flush=True,
        )
    await clients
    print(dict(endings))
    expected = "OK cancelled INVALID_ARGUMENT NOT_FOUND DEADLINE_EXCEEDED RESOURCE_EXHAUSTED".split()  # noqa: SIM905
    assert endings.keys() <= {*expected, "HTTP 200", "HTTP 400"}
    return sum(sizes[-1]) / sum(sizes[minutes // 6]) - 1


def scheduler_seconds(queue):
    """For a step and for a request that comes and goes, with a pool that 32 sequences fill. The best of five."""
    simulation, best = Simulation(32 * 16, 512), float("inf")
    scheduler = simulation.scheduler
    for number in range(queue):
        simulation.add(rng.choices(range(50), k=200), 10**4, tenant=str(number % 4), priority=number % 3)
    for _ in range(5):
        spent = 0
        for _ in range(100):
            start = time.perf_counter()
            scheduler.release(*simulation.add([1] * 200, 1, tenant="0"))
            step = scheduler.plan()
            spent += time.perf_counter() - start
            result = simulation.shard.run(step)
            start = time.perf_counter()
            scheduler.commit(step, result)
            spent += time.perf_counter() - start
        best = min(best, spent / 100)
    return best


def main(minutes=30):
    usual, long = scheduler_seconds(128), scheduler_seconds(1280)
    print(f"The scheduler takes {1e6 * usual:.0f} µs a step with 128 requests, and {1e6 * long:.0f} µs with 1,280")
    with Server(SMOL, "--num-shard", 2) as server:
        growth = asyncio.run(soak(server, minutes))
        eventually(lambda: server.metrics()["tgi_batch_current_size"] == 0)
        seen, blocks = server.metrics(), server.info().limits.max_batch_total_tokens // 16
        free, cached, held = (seen[f"tokenloom_kv_blocks {state}"] for state in ("free", "cached", "held"))
        print(f"Memory grew by {growth:.2%} after minute {minutes // 6 + 1}")
        print(f"Of {blocks} blocks, {free:.0f} are free, {cached:.0f} cached and {held:.0f} held")
        assert (free + cached, held, seen["tgi_queue_size"], seen["tokenloom_shard_restarts_total"]) == (
            blocks,
            0,
            0,
            0,
        )
        assert {log["level"] for log in server.logs()} == {"INFO"}
    assert growth < 0.02
    assert long <= 10 * usual


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
