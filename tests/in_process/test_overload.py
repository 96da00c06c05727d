"""More work than the server can do: tenants, priorities, deadlines and refusals."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack

import grpc
import pytest

from fake_router import running, until
from servers import PATIENCE, request
from simulation import Simulation
from tokenloom_router.admission.deadlines import ConcurrencyLimits
from tokenloom_router.admission.slots import QueueSlots
from tokenloom_router.errors import OverloadedError

TINY_WINDOW = ("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)  # So that the server's writes block.


def flood(simulation, steps, **tenants):
    """Keeps each tenant's number of requests open, and returns the tokens computed for each."""
    rng, tokens = random.Random(0), Counter()
    for _ in range(steps):
        for name, (count, length) in tenants.items():
            for _ in range(count - sum(one.request.tenant == name for one in simulation.open.values())):
                simulation.add(rng.choices(range(50), k=length), 8, tenant=name)
        owners = {id: one.request.tenant for id, one in simulation.open.items()}
        simulation.step()
        for span in simulation.steps[-1].spans:
            tokens[owners[span.sequence]] += len(span.tokens)
    return tokens


@pytest.mark.parametrize("blocks", [2000, 150])
def test_tenants_that_both_flood_get_equal_tokens_whatever_they_send(blocks):
    tokens = flood(Simulation(blocks, 512), 400, many=(100, 60), few=(8, 400))
    assert 0.8 < tokens["many"] / tokens["few"] < 1.25


@pytest.mark.parametrize("blocks", [2000, 60])
def test_a_light_tenants_prompt_has_the_next_step_to_itself(blocks):
    simulation = Simulation(blocks, 512)
    flood(simulation, 60, heavy=(100, 100))
    (light,) = simulation.add([1] * 100, 8, tenant="light")
    flood(simulation, 1, heavy=(100, 100))
    assert ([span.sequence for span in simulation.steps[-1].spans], light.choice.generated) == ([light.id], 1)
    flood(simulation, 30, heavy=(100, 100))
    assert max(sum(len(span.tokens) for span in step.spans) for step in simulation.steps[-30:]) <= 128 + 16


def test_ever_new_tenants_do_not_starve_an_old_one():
    simulation = Simulation(2000, 128)
    (old,) = simulation.add([1] * 2000, 30, tenant="old")
    for number in range(400):
        simulation.step()
        simulation.add([2] * 128, 1, tenant=str(number))
    assert old.choice.generated


def test_a_better_priority_overtakes_and_preempts_but_only_within_its_tenant():
    simulation = Simulation(8, 500)
    first, second, third = (simulation.add([at] * 50, 10)[0] for at in range(3))
    simulation.step()
    (urgent,) = simulation.add([9] * 50, 10, priority=-1)
    simulation.step()
    assert [one.choice.generated for one in (urgent, first, second, third)] == [1, 2, 1, 0]
    simulation.drain()
    (long,) = simulation.add([1] * 100, 10)
    simulation.step()
    (stranger,) = simulation.add([9] * 50, 10, priority=-100, tenant="other")
    simulation.step()
    assert (long.choice.generated, stranger.choice.generated) == (2, 0)
    simulation.drain()


def test_a_prompt_that_waits_for_most_of_the_pool_holds_up_no_small_one_and_gets_its_turn():
    simulation = Simulation(100, 2048)
    simulation.add([1] * 170, 60, tenant="long")
    simulation.step()
    (large,), (small,) = simulation.add([2] * 1500, 1, tenant="large"), simulation.add([3], 1, tenant="small")
    simulation.step()
    assert (large.choice.generated, small.choice.generated) == (0, 1)
    flood(simulation, 100, small=(20, 20))
    assert large.choice.generated


def test_missed_deadlines_set_a_ceiling_that_rises_again():
    def highest(seconds=10):
        return next(places for places in range(1000) if not ceilings.allows("a", places, seconds))

    ceilings = ConcurrencyLimits()
    ceilings.learn("a", 8, 10, 10)
    ceilings.learn("a", 100, 10, 9)
    assert ceilings.allows("a", 1000, 10)
    for _ in range(50):
        ceilings.learn("a", 100, 10, 10)
    assert (highest(), highest(1), highest(20), ceilings.allows("b", 1000, 10)) == (75, 75, 150, True)
    for _ in range(80):
        ceilings.learn("a", 70, 10, 5)
    assert highest() == 85


def test_calls_that_keep_missing_their_deadlines_are_refused_until_their_tenant_is_idle():
    async def scenario():
        async with running() as router:
            stub, endless = router.stub(), request([1])
            held = stub.Generate(request([1], n=40))
            await until(lambda: router.scheduler.running == 40)
            # A long one, since it counts as missed only if the call's way to the server takes under 3% of it.
            assert await stub.Generate(endless, timeout=8).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            await until(lambda: router.scheduler.running == 40)
            assert "missing their deadlines" in await stub.Generate(endless, timeout=2).details()
            assert await stub.Generate(request([1], max_new_tokens=1))
            held.cancel()
            await until(lambda: router.scheduler.idle)
            held = stub.Generate(request([1], n=40))
            await until(lambda: router.scheduler.running == 40)
            assert await stub.Generate(endless, timeout=1).code() == grpc.StatusCode.DEADLINE_EXCEEDED

    asyncio.run(scenario())


def test_tenants_do_not_share_cached_prefixes(tiny):
    def cached(tenant):
        probe = request([77] * 40, max_new_tokens=1)
        return tiny.stub.Generate(probe, metadata=[("x-tenant-id", tenant)], timeout=PATIENCE).details.cached_tokens

    assert [cached(tenant) for tenant in "abab"] == [0, 0, 32, 32]


def test_a_full_queue_still_gives_each_tenant_its_share_and_has_an_end():
    places = QueueSlots("the queue", 8)

    def admitted(tenant, priority=0):
        try:
            held.enter_context(places.take(1, tenant, priority))
        except OverloadedError:
            return False
        return True

    with ExitStack() as held:
        assert sum(admitted("flood") for _ in range(20)) == 8
        assert sum(admitted("flood", priority) for priority in range(0, -20, -1)) == 4
        assert sum(admitted("second") for _ in range(3)) == 3
        assert not admitted("flood", priority=-100)
        assert sum(admitted(str(number)) for number in range(20)) == 1
    assert places.taken == 0


def test_a_deadline_counts_in_the_queue_and_one_that_the_queue_would_use_up_is_refused():
    async def scenario():
        async with running() as router:
            router.unpaused.clear()
            stub, short = router.stub(), request([1], max_new_tokens=1)
            calls = [stub.Generate(short)]
            await until(lambda: router.scheduler.running)
            assert await stub.Generate(short, timeout=0.3).code() == grpc.StatusCode.DEADLINE_EXCEEDED
            await until(lambda: not router.scheduler.waiting)
            calls.append(stub.Generate(short))
            await until(lambda: router.scheduler.waiting)
            await asyncio.sleep(2)
            hopeless = stub.Generate(short, timeout=3)
            assert await hopeless.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert "deadline" in await hopeless.details()
            calls.append(stub.Generate(request([1], max_new_tokens=1, priority=-1), timeout=3))
            await until(lambda: router.scheduler.waiting == 2)
            router.unpaused.set()
            assert all(reply.choices for reply in await asyncio.gather(*calls))

    asyncio.run(scenario())


def test_streams_that_are_not_read_hold_no_place_and_only_so_many_are_kept():
    async def scenario():
        async with running(places=1) as router:
            streams, fields = [], {"max_new_tokens": 300, "logprobs": True}
            for count in 1, 2, 3:
                streams.append(router.stub(*TINY_WINDOW).GenerateStream(request([1], **fields)))
                await until(lambda: router.steps >= 300 * count and router.scheduler.idle)  # noqa: B023
            whole = await router.stub().Generate(request([1], **fields))
            for stream in streams[1:]:
                assert "".join([message.text async for message in stream]) == whole.text
            with pytest.raises(grpc.RpcError, match="left unread"):
                [message async for message in streams[0]]

    asyncio.run(scenario())
