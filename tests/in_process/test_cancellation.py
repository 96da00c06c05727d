"""Callers that leave, and callers that are slow."""

import asyncio
import random
import uuid

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

import kserve
from fake_router import ENDLESS, running, until
from servers import request
from tokenloom import AsyncClient
from tokenloom.v1 import generation_pb2_grpc as pb_grpc


async def abandon(router, stub, way, prompt, leave, deadline=0.2):
    """Start an endless request, and leave it in one of the ways that callers do."""
    text, address = "A" * len(prompt), router.listeners.bound.grpc_address
    if way.startswith("/"):
        path, *stream = way.split()
        bodies = {
            "/": {"inputs": text},
            "/v1/completions": {"prompt": prompt, "max_tokens": ENDLESS - 100},
            "/v1/chat/completions": {"messages": [{"role": "user", "content": text}]},
        }
        _, writer = await router.post(path, stream=bool(stream), **bodies[path])
        await leave()
        writer.close()
    elif way.startswith("kserve"):
        triton = kserve.Stub(grpc.aio.insecure_channel(address))
        endless = kserve.infer(text_input=text, max_tokens=ENDLESS - 100, stream=way != "kserve")
        call = triton.ModelInfer(endless) if way == "kserve" else triton.ModelStreamInfer()
        if way != "kserve":
            await call.write(endless)
        await leave()
        if way == "kserve stop":
            await call.write(kserve.infer(stop=True))
            while not kserve.is_final((await call.read()).infer_response):
                pass
            await call.done_writing()
            assert await call.code() == grpc.StatusCode.OK
        call.cancel()
    elif way == "client":
        async with AsyncClient(address).stream(prompt):
            await leave()
    elif way == "deadline":
        # A tenant of its own, since behind a long queue it would be refused.
        call = stub.Generate(request(prompt), timeout=deadline, metadata=[("x-tenant-id", uuid.uuid4().hex)])
        await leave()
        assert await call.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    else:
        call = (stub.GenerateStream if way == "stream" else stub.Generate)(request(prompt))
        await leave()
        call.cancel()


WAYS = ["unary", "stream", "deadline", "client", "kserve", "kserve stream", "kserve stop"]
WAYS += [path + stream for path in ("/", "/v1/completions", "/v1/chat/completions") for stream in ("", " stream")]


def test_200_requests_cancelled_at_random_moments_leave_nothing_behind():
    async def scenario():
        rng = random.Random(0)
        async with running() as router:
            stub, pool = router.stub(), router.scheduler.pool
            leave = lambda: asyncio.sleep(rng.random() * 0.4)  # noqa: E731
            await asyncio.gather(
                *(abandon(router, stub, rng.choice(WAYS), [1] * rng.randint(1, 90), leave) for _ in range(200))
            )
            await until(lambda: router.scheduler.idle and not router.shard.sequences)
            assert router.steps > 0
            assert (pool.held, pool.free + pool.cached) == (0, pool.size)
            assert len((await stub.Generate(request([1], n=256, max_new_tokens=1))).choices) == 256, "a place leaked"

    asyncio.run(scenario())


def test_work_stops_within_two_steps():
    async def scenario(way):
        async with running() as router:

            async def leave():
                await until(lambda: router.steps > 0)
                router.unpaused.clear()

            await abandon(router, router.stub(), way, [1], leave, deadline=3)
            await until(lambda: router.scheduler.pool.held == 0)
            before = router.steps
            router.unpaused.set()
            await until(lambda: router.scheduler.idle and not router.shard.sequences)
            assert router.steps - before <= 2

    for way in WAYS:
        asyncio.run(scenario(way))


def test_a_full_queue_refuses_without_waiting_for_a_step():
    async def scenario():
        async with running(places=3) as router:
            router.unpaused.clear()
            stub = router.stub()
            held = stub.Generate(request([1], n=3, max_new_tokens=2))
            await until(lambda: router.scheduler.pool.held)

            call = stub.Generate(request([1]))
            assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            retry = error_details_pb2.RetryInfo()
            assert (await rpc_status.aio.from_call(call)).details[0].Unpack(retry)
            assert retry.retry_delay.seconds > 0
            reader, writer = await router.post(prompt=[1])
            head = await reader.readuntil(b"\r\n\r\n")
            writer.close()
            assert head.startswith(b"HTTP/1.1 429")
            assert b"retry-after" in head

            router.unpaused.set()
            await held
            assert (await stub.Generate(request([1], max_new_tokens=2))).choices

    asyncio.run(scenario())


def test_a_client_that_stops_reading_holds_up_no_one_and_loses_nothing():
    async def scenario():
        async with running() as router:
            # A tiny window, so that the server's writes really block.
            stalled = router.stub(("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024))
            fields = {"n": 8, "max_new_tokens": 300, "logprobs": True}
            stream = stalled.GenerateStream(request([1], **fields))
            await until(lambda: router.steps >= 300)
            whole = await router.stub().Generate(request([1], **fields))
            assert "".join([message.text async for message in stream if message.index == 0]) == whole.text

    asyncio.run(scenario())


def test_a_client_that_pings_through_a_long_silent_call_completes():
    async def scenario():
        async with running() as router:
            router.unpaused.clear()
            stub = router.stub(("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0))
            call = stub.Generate(request([1], max_new_tokens=1))
            await asyncio.sleep(20)
            router.unpaused.set()
            assert (await call).choices

    asyncio.run(scenario())


def test_an_old_connection_is_retired_and_its_open_call_goes_on():
    async def scenario():
        async with running(max_connection_age=0.5) as router:
            router.unpaused.clear()
            channel = grpc.aio.insecure_channel(router.listeners.bound.grpc_address)
            await channel.channel_ready()
            call = pb_grpc.TextGenerationStub(channel).Generate(request([1], max_new_tokens=1))
            await channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            await asyncio.sleep(1)
            router.unpaused.set()
            assert (await call).choices

    asyncio.run(scenario())
