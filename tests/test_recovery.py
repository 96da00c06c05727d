"""Shards that die or hang."""

import asyncio
import os
import random
import signal
from pathlib import Path

import grpc
import pytest

from comparing import PROMPT
from drills import chaos
from faults.sitecustomize import GREEDY, MOST_ROWS, POISON
from servers import PATIENCE, SMOL, Server, bits, eventually, extended, refusal, request, stream_bits
from simulation import Simulation
from tokenloom_common.config import Adapter
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.request import LoadedAdapter
from tokenloom_router.residency import Residency

FAULTY = {"PYTHONPATH": str(Path(__file__).with_name("faults"))}


@pytest.mark.parametrize("exchange", ["--shared-memory", extended("--no-shared-memory")])
def test_streams_keep_their_bits_through_kills_and_stops(smol, exchange):
    faults = [(signal.SIGKILL, signal.SIGKILL), (signal.SIGSTOP, None)]
    with Server(SMOL, "--num-shard", 2, "--step-timeout", 8, "--max-batch-prefill-tokens", 512, exchange) as server:
        shaken, _ = chaos.run(server, 48, faults, random.Random(0))
        assert server.metrics()["tokenloom_shard_restarts_total"] >= 3
    assert "SIGKILL" in server.logs("Restarting")[0]["message"]
    assert shaken == chaos.run(smol, 48)[0]


def test_a_request_that_crashes_the_shards_fails_alone_and_one_that_lacks_memory_goes_on(tiny, tiny_folder):
    fields = {"max_new_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": True}
    with Server(tiny_folder, env=FAULTY) as server:
        (rank,) = server.ranks
        rank.suspend()  # So that they all meet in a step.
        innocents = [server.stream([at + 5], **fields) for at in range(3)]
        guilty = server.stub.Generate.future(request([POISON, 5, 6], n=2), timeout=PATIENCE)
        eventually(lambda: server.metrics()["tgi_queue_size"] + server.metrics()["tgi_batch_current_size"] == 5)
        rank.resume()
        assert (guilty.code(), "crashed the shards twice" in guilty.details()) == (grpc.StatusCode.INTERNAL, True)
        for at, stream in enumerate(innocents):
            assert stream_bits(stream) == stream_bits(tiny.stream([at + 5], **fields))
        assert [log["pause"] for log in server.logs("Restarting")][:2] == [0, 1]

        large = {"prompt": [GREEDY, *PROMPT[: MOST_ROWS + 49]], "max_new_tokens": 5, "prompt_logprobs": True}
        assert bits(server.generate(**large)) == bits(tiny.generate(**large))
        assert server.logs("Restarting")[-1]["message"].endswith("steps now have at most 100 tokens")


def test_when_restarts_keep_failing_callers_are_told_and_the_server_ends(tiny_copy):
    with Server(tiny_copy, "--max-restarts", 3, "--step-timeout", 3) as server:
        os.utime(tiny_copy / "model.safetensors", (0, 0))
        server.ranks[0].suspend()  # While idle, so that only a ping can tell.
        assert server.log("Restarting")["message"].endswith("shard 0 stopped answering")
        assert (server.probes("liveness"), server.probes("readiness")) == ((True, 200), (False, 503))
        assert refusal(server.generate, "a").code() == grpc.StatusCode.UNAVAILABLE
        assert "has changed since the server started, and its output would too; gave up" in server.failure()
    assert [log["pause"] for log in server.logs("Restarting")] == [0, 1, 2]


def test_the_routers_death_ends_the_server(tiny_folder):
    with Server(tiny_folder) as server:
        server.children[0].kill()
        assert "router was ended by SIGKILL" in server.failure()


@pytest.mark.extended
def test_shards_that_crash_on_every_step_end_the_server_without_blaming_everyone(tiny_folder):
    with Server(tiny_folder, "--max-restarts", 2, env=FAULTY) as server:
        calls = [server.stub.Generate.future(request([POISON]), timeout=PATIENCE)]
        assert calls[0].code() == grpc.StatusCode.INTERNAL
        calls = [server.stub.Generate.future(request([POISON]), timeout=PATIENCE) for _ in range(4)]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
        assert "gave up after 2 restarts" in server.failure()


def test_adapters_come_back_after_a_crash_but_a_new_one_that_crashes_twice_is_refused():
    async def scenario():
        residency, gone = Residency(lambda: None), []
        good, bad = (LoadedAdapter(id, Adapter("", "", "")) for id in (1, 2))
        loads = [asyncio.ensure_future(residency.load(adapter)) for adapter in (good, bad)]
        await asyncio.sleep(0)
        for refused in False, True:
            residency.confirm(step := residency.next_change())
            assert step.load[0].adapter == good.id
            assert residency.restart(residency.next_change()) == refused
        await loads[0]
        with pytest.raises(InvalidArgumentError, match="crashes the shards"):
            await loads[1]

        step = residency.next_change()
        residency.unload(good, lambda: gone.append(good))
        residency.confirm(step)
        assert not gone, "a shard may have been reading its files"
        residency.confirm(residency.next_change())
        assert (gone, residency.settled) == ([good], True)

    asyncio.run(scenario())


def crash_at(simulation, guilty, position):
    """Runs until `guilty` is blamed. Returns how many sequences each crashed step had."""
    sizes = []
    while guilty.id in simulation.open:
        step = simulation.plan()
        if any(span.sequence == guilty.id and span.start + len(span.tokens) > position for span in step.spans):
            sizes.append(len(step.spans))
            assert simulation.crash(step) in ([], [guilty])
        else:
            simulation.finish(step)
    return sizes


@pytest.mark.parametrize("position", [0, 50, 75])
@pytest.mark.parametrize("place", [0, 3])
def test_blame_takes_two_crashes_alone_at_one_position(position, place):
    simulation = Simulation(40, 32)
    crowd = [simulation.add([at] * (70 if at == place else 5), 60)[0] for at in range(6)]
    sizes = crash_at(simulation, crowd[place], position)
    assert sizes[-2:] == [1, 1]
    assert sizes.count(1) == 2
    simulation.drain()
    assert [one.generated == 60 for one in crowd] == [at != place for at in range(6)]


def test_crashes_at_different_positions_blame_no_one():
    simulation = Simulation(40, 32)
    (only,) = simulation.add([1] * 5, 20)
    for _ in range(10):
        assert not simulation.crash(simulation.plan())
        simulation.step()
    simulation.drain()
    assert only.generated == 20


def test_steps_shrink_until_they_fit_and_a_lone_token_that_does_not_is_blamed():
    simulation = Simulation(40, 64)
    (only,) = simulation.add([1] * 40, 2)
    rows = []
    while only.id in simulation.open:
        step = simulation.plan()
        rows.append(len(step.spans[0].tokens))
        simulation.crash(step, out_of_memory=True)
    assert rows == [40, 20, 10, 5, 2, 1, 1]
    assert simulation.scheduler.step_rows == simulation.rows


def test_it_is_the_larger_of_two_steps_in_flight_that_is_halved():
    simulation = Simulation(400, 4096, ahead=True)
    simulation.add([1] * 4000, 9)
    assert not simulation.crash(simulation.plan(), out_of_memory=True)
    assert ([len(step.spans[0].tokens) for step in simulation.steps], simulation.scheduler.step_rows) == (
        [4000, 1],
        2000,
    )
    simulation.drain()


def test_steps_grow_again_and_more_slowly_when_that_fails():
    def steps_until_grown():
        simulation.crash(simulation.plan(), out_of_memory=True)
        rows, before = simulation.scheduler.step_rows, len(simulation.steps)
        while simulation.scheduler.step_rows == rows:
            simulation.step()
        return len(simulation.steps) - before

    simulation = Simulation(400, 64)
    simulation.add([1], 700, n=8)
    assert [steps_until_grown(), steps_until_grown()] == [100, 400]
