"""Shards that die or hang."""

import asyncio
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import checkpoints
import draft_heads
import encoders
import vision
from comparing import PROMPT
from drills import chaos
from embedded import Embedded
from faults.sitecustomize import GREEDY, MOST_ROWS, POISON
from peft_adapters import configs, make
from servers import FEIGNING, PATIENCE, UNTIMED, Server, bits, eventually, is_alive, refusal, request, stream_bits
from simulation import Simulation
from tokenloom_common.config import Adapter
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.requests.request import LoadedAdapter
from tokenloom_router.runtime.loaded_adapters import LoadedAdapters
from tokenloom_router.runtime.shards.restarts import RestartPolicy

FAULTY = FEIGNING | {"FAULTY": "1"}


@pytest.mark.parametrize(("exchange", "kills", "stops"), [("--shared-memory", 20, 1), ("--no-shared-memory", 4, 0)])
def test_streams_keep_their_bits_through_kills_and_stops(tiny, tiny_folder, exchange, kills, stops):
    """`make chaos` does the same with a real model, and a thousand kills."""
    faults = [(signal.SIGKILL, signal.SIGKILL), *[(signal.SIGSTOP, None)] * stops, *[(signal.SIGKILL, None)] * kills]
    requests = chaos.requests(streams=8, tokens=200, vocabulary=range(3, 300))
    with Server(tiny_folder, "--num-shard", 2, "--step-timeout", 5, exchange) as server:
        rounds, _ = chaos.run(server, requests, faults, random.Random(0))
        assert server.metrics()["tokenloom_shard_restarts_total"] >= len(faults) + 1
    assert "SIGKILL" in server.logs("Restarting")[0]["message"]
    assert rounds == chaos.run(tiny, requests)[0] * len(rounds)


def test_a_quantized_hybrid_with_its_draft_head_and_a_beam_search_keep_their_bits_through_kills(tmp_path):
    draft_heads.save("qwen3_5_moe_text", tmp_path)
    requests = chaos.requests(streams=3, tokens=200, vocabulary=range(3, 300))
    search = {"num_beams": 3, "max_new_tokens": 200, "ignore_eos": True, "logprobs": True}
    flags = "--quantize", "int4", "--kv-cache-dtype", "int8"
    with Embedded(tmp_path, *flags, "--speculate", 0) as server:
        (calm, _), found = chaos.run(server, requests), bits(server.generate("a", **search))
    with Server(tmp_path, *flags, "--num-shard", 2, env=UNTIMED) as server:
        searching = server.stub.Generate.future(request("a", **search), timeout=PATIENCE)
        rounds, _ = chaos.run(server, requests, [(signal.SIGKILL, None)] * 6, random.Random(0))
        assert (rounds, bits(searching.result())) == (calm * len(rounds), found)
        assert server.metrics()["vllm:spec_decode_num_draft_tokens_total"] > 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes a CPU for each node")
def test_embeddings_keep_their_bits_through_kills_on_a_shard_for_each_numa_node(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    encoders.save(tmp_path)
    texts = [encoders.words(at % 300 + 1, at) for at in range(1500)]
    with Embedded(tmp_path) as server:
        calm = server.embed(texts)
    prefix = "taskset", "--cpu-list", ",".join(map(str, cpus))
    with (
        Server(tmp_path, env=FEIGNING | {"NODE_FOR_EACH_CPU": "1"}, prefix=prefix) as server,
        ThreadPoolExecutor() as pool,
    ):
        call = pool.submit(server.embed, texts)
        for kills, left in enumerate([1400, 1000], 1):
            eventually(lambda: 0 < server.metrics()["tgi_queue_size"] < left)  # noqa: B023
            server.ranks[left % 3 % 2].kill()
            eventually(lambda: len(server.logs("The shards are back")) == kills)  # noqa: B023
        assert (call.result().tobytes(), server.restarts) == (calm.tobytes(), 2)
        for rank, cpu in zip(server.ranks, cpus, strict=True):
            assert {one for thread in rank.threads() for one in os.sched_getaffinity(thread.id)} == {cpu}


def test_streams_about_images_keep_their_bits_through_kills(tmp_path):
    vision.save("qwen3_5", tmp_path)
    requests = chaos.requests(streams=4, tokens=200, vocabulary=range(3, 300))
    for at, one in enumerate(requests):
        one.chat.CopyFrom(vision.asking(vision.picture(90, 50, at), "Compare", vision.picture(30, 70)))
    with Embedded(tmp_path) as server:
        calm, _ = chaos.run(server, requests)
    with Server(tmp_path, "--num-shard", 2, "--max-batch-prefill-tokens", 16) as server:
        rounds, _ = chaos.run(server, requests, [(signal.SIGKILL, None)] * 5, random.Random(0))
        assert rounds == calm * len(rounds)
        assert server.metrics()["tokenloom_image_tiles_encoded_total"] > 5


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


def change_a_weight(folder):
    """The file keeps its size and its time."""
    path = folder / "model.safetensors"
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def after_a_kill(server, process, **fields):
    restarts = len(server.logs("The shards are back"))
    process.kill()
    eventually(lambda: len(server.logs("The shards are back")) > restarts)
    return bits(server.generate("a", **fields))


def test_a_restart_needs_no_file_and_a_new_fork_server_checks_what_it_loads(tiny_folder, tiny_copy, tmp_path):
    make(checkpoints.random_model(), tmp_path / "adapter", configs("llama")["lora"])
    (temporary := tmp_path / "temporary").mkdir()
    flags = "--num-shard", 2, "--lora-adapters", f"a={tmp_path / 'adapter'}"
    with Server(tiny_copy, *flags, env={"TMPDIR": str(temporary)}) as server:
        fields = {"model": "a", "max_new_tokens": 5, "logprobs": True}
        before, fork_server = bits(server.generate("a", **fields)), server.fork_server
        change_a_weight(tiny_copy)
        assert after_a_kill(server, server.ranks[0], **fields) == before
        for folder in tiny_copy, temporary, tmp_path / "adapter":
            shutil.rmtree(folder)
        assert after_a_kill(server, server.ranks[1], **fields) == before
        assert (server.fork_server, len(server.logs("Holding"))) == (fork_server, 2)

        ranks = server.ranks
        shutil.copytree(tiny_folder, tiny_copy, copy_function=shutil.copyfile)
        assert after_a_kill(server, fork_server, **fields) == before
        assert (len(server.logs("Holding")), any(map(is_alive, ranks))) == (4, False)


def test_a_backend_that_loads_again_checks_the_contents_of_its_weights(tiny_folder, tiny_copy):
    with Server(tiny_copy, "--backend", "torch", "--max-restarts", 1) as server:
        before = bits(server.generate("a", max_new_tokens=3))
        shutil.copyfile(tiny_folder / "model.safetensors", tiny_copy / "model.safetensors")
        assert after_a_kill(server, server.ranks[0], max_new_tokens=3) == before
        change_a_weight(tiny_copy)
        server.ranks[0].kill()
        assert "has changed since the server started" in server.failure()


@pytest.mark.parametrize(
    ("events", "pauses"),
    [
        ("....", [0, 1, 2, None]),
        ("..p..", [0, 1, 0, 1, 2]),
        (".b.b.", [0, 0, 1, 2, None]),
        (".b.pb", [0, 0, 1, 0, 0]),
        ("sssss", [0] * 5),
    ],
)
def test_progress_a_first_blame_and_smaller_steps_each_earn_more_restarts(events, pauses):
    policy = RestartPolicy(max_restarts=3)
    assert [policy.pause_after(event == "p", event == "b", event == "s") for event in events] == pauses


def test_when_restarts_keep_failing_callers_are_told_and_the_server_ends(tiny_copy):
    with Server(tiny_copy, "--max-restarts", 3, "--step-timeout", 3) as server:
        change_a_weight(tiny_copy)
        server.fork_server.suspend()
        server.ranks[0].suspend()  # While idle, so that only a ping can tell.
        assert server.log("Restarting")["message"].endswith("shard 0 stopped answering")
        assert (server.probes("liveness"), server.probes("readiness")) == ((True, 200), (False, 503))
        assert refusal(server.generate, "a").code() == grpc.StatusCode.UNAVAILABLE
        assert "has changed since the server started, and its output would too; gave up" in server.failure()
    assert [log["pause"] for log in server.logs("Restarting")] == [0, 1, 2]


def test_an_adapter_is_sent_in_parts_and_from_its_start_after_a_crash():
    async def scenario():
        loaded_adapters, content = LoadedAdapters(lambda: None), random.Random(0).randbytes(9 << 20)
        loading = asyncio.ensure_future(loaded_adapters.load(LoadedAdapter(1, Adapter("", "", 0, 0, "{}", content))))
        await asyncio.sleep(0)
        loaded_adapters.restart(loaded_adapters.next_change())
        parts = []
        while step := loaded_adapters.next_change():
            assert not loading.done()
            parts.append(step.load)
            loaded_adapters.confirm(step)
        await loading
        assert b"".join(part.data for part in parts) == content
        assert [(part.offset >> 20, part.plan) for part in parts] == [(0, ""), (4, ""), (8, "{}")]

    asyncio.run(scenario())


def test_the_routers_death_ends_the_server(tiny_folder):
    with Server(tiny_folder) as server:
        server.router.kill()
        assert "router was ended by SIGKILL" in server.failure()


def test_shards_that_crash_on_every_step_end_the_server_without_blaming_everyone(tiny_folder):
    with Server(tiny_folder, "--max-restarts", 2, env=FAULTY) as server:
        calls = [server.stub.Generate.future(request([POISON]), timeout=PATIENCE)]
        assert calls[0].code() == grpc.StatusCode.INTERNAL
        calls = [server.stub.Generate.future(request([POISON], n=2), timeout=PATIENCE) for _ in range(4)]
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
        assert "gave up after 2 restarts" in server.failure()


def test_adapters_come_back_after_a_crash_but_a_new_one_that_crashes_twice_is_refused():
    async def scenario():
        loaded_adapters, gone = LoadedAdapters(lambda: None), []
        good, bad = (LoadedAdapter(id, Adapter("", "", plan="{}")) for id in (1, 2))
        loads = [asyncio.ensure_future(loaded_adapters.load(adapter)) for adapter in (good, bad)]
        await asyncio.sleep(0)
        for refused in False, True:
            loaded_adapters.confirm(step := loaded_adapters.next_change())
            assert step.load.adapter == good.id
            assert loaded_adapters.restart(loaded_adapters.next_change()) == refused
        await loads[0]
        with pytest.raises(InvalidArgumentError, match="crashes the shards"):
            await loads[1]

        step = loaded_adapters.next_change()
        loaded_adapters.unload(good, lambda: gone.append(good))
        loaded_adapters.confirm(step)
        assert not gone, "the shards still hold it"
        loaded_adapters.confirm(loaded_adapters.next_change())
        assert (gone, loaded_adapters.settled) == ([good], True)

    asyncio.run(scenario())


def crash_at(simulation, guilty, position):
    """Runs until `guilty` is blamed. Returns how many sequences each crashed step had."""
    sizes = []
    while guilty.id in simulation.open:
        step = simulation.plan()
        if any(span.sequence == guilty.id and span.start + len(span.tokens) > position for span in step.spans):
            sizes.append(len(step.spans))
            assert simulation.crash() in ([], [guilty])
        else:
            simulation.step()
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
    assert [one.choice.generated == 60 for one in crowd] == [at != place for at in range(6)]


def test_crashes_at_different_positions_blame_no_one():
    simulation = Simulation(40, 32)
    (only,) = simulation.add([1] * 5, 20)
    for _ in range(10):
        assert not simulation.crash()
        simulation.step()
    simulation.drain()
    assert only.choice.generated == 20


def test_steps_shrink_until_they_fit_and_a_lone_token_that_does_not_is_blamed():
    simulation = Simulation(40, 64)
    (only,) = simulation.add([1] * 40, 2)
    rows = []
    while only.id in simulation.open:
        step = simulation.plan()
        rows.append(len(step.spans[0].tokens))
        simulation.crash(out_of_memory=True)
    assert rows == [40, 20, 10, 5, 2, 1, 1]
    assert simulation.scheduler.step_rows == simulation.rows


def test_it_is_the_larger_of_two_steps_in_flight_that_is_halved():
    simulation = Simulation(400, 4096, ahead=True)
    simulation.add([1] * 4000, 9)
    assert not simulation.crash(out_of_memory=True)
    assert ([len(step.spans[0].tokens) for step in simulation.steps], simulation.scheduler.step_rows) == (
        [4000, 1],
        2000,
    )
    simulation.drain()


def test_steps_grow_again_and_more_slowly_when_that_fails():
    def steps_until_grown():
        simulation.crash(out_of_memory=True)
        rows, before = simulation.scheduler.step_rows, len(simulation.steps)
        while simulation.scheduler.step_rows == rows:
            simulation.step()
        return len(simulation.steps) - before

    simulation = Simulation(400, 64)
    simulation.add([1], 700, n=8)
    assert [steps_until_grown(), steps_until_grown()] == [100, 400]
