"""The cache events of the real scheduler over a fake shard, and their delivery on real sockets."""

import asyncio
import random

import pytest
import zmq
from loguru import logger

from cache_subscriber import Index, Subscriber
from embedded import settings_of
from servers import PATIENCE, extended
from simulation import Simulation, history
from tokenloom_common.errors import FatalError
from tokenloom_router.telemetry.cache_events import publisher
from tokenloom_router.telemetry.cache_events.index import CacheIndex
from tokenloom_router.telemetry.cache_events.masks import Masks

SECRET = "sixteen-characters"


def in_pool(simulation):
    """The path of each block in the first cache group, with its encoder's source."""
    found = {}
    for sequence in simulation.sequences:
        request = sequence.request
        start = request.adapter.contents.name if request.adapter else "model", request.cache_salt
        for block in range(len(sequence.tokens) // 16):
            if simulation.scheduler.pool.find(key := sequence.keys.of_tokens(block) + bytes(2)) is not None:
                found[key] = (*start, *sequence.tokens[: 16 * block + 16]), tuple(request.source)
    return sorted(path for path, _ in set(found.values()))


class Watched:
    def __init__(self, simulation, secret=None, plain_tokens=True):
        self.simulation, self.index = simulation, Index()
        self.source = CacheIndex(secret, plain_tokens, lambda: None)
        simulation.scheduler.observe(self.source)

    def read(self):
        while not self.source.all_taken:
            self.index.apply("model", self.source.take_events(5))
        return sorted(self.index.paths.values())

    def run(self, *prompts, **fields):
        for prompt in prompts:
            self.simulation.add(prompt, 1, **fields)
            self.simulation.drain()
        self.read()


@pytest.mark.parametrize("seeds", [range(25), extended(range(25, 1000))])
def test_an_index_of_the_events_equals_the_pool_after_every_step(seeds):
    """Through evictions, preemptions and crashes, with windows, drafts, adapters and several tenants."""
    seen = []

    def prepare(simulation):
        seen.append(watched := Watched(simulation))
        rng = random.Random(len(seen))

        def check():
            if rng.random() < 0.02:  # As for a new subscriber.
                watched.source.start_over()
            assert watched.read() == in_pool(simulation)

        simulation.after_step = check

    for seed in seeds:
        history(seed, prepare)
    assert sum(one.index.removals > 0 and one.simulation.crashed for one in seen) > len(seeds) / 5


def test_a_prompt_stays_until_its_last_tenant_has_lost_it():
    watched, prompt = Watched(Simulation(6, 64)), [1] * 33
    watched.run(prompt, tenant="a")
    watched.run(prompt, tenant="b")
    watched.run([2] * 49)
    assert (watched.simulation.scheduler.pool.cached, watched.index.hit("model", prompt)) == (5, 32)
    watched.run([3] * 49)
    assert watched.index.hit("model", prompt) == 0


def test_masked_ids_are_those_of_the_render_routes_and_show_no_token():
    watched, prompt = Watched(Simulation(20, 64), SECRET, plain_tokens=False), [7] * 50
    watched.run(prompt, tenant="a")
    masked = Masks(SECRET.encode()).of_prompt(prompt)
    assert (len(masked), watched.index.hit("model", masked)) == (50, 48)
    assert len(set(masked[:48]) - {7}) == 48, "equal tokens or equal blocks show as such"
    assert watched.index.hit("model", Masks(b"another secret").of_prompt(prompt)) == 0
    watched.run(prompt, cache_salt="private")
    assert len({id for path in watched.read() for id in path[2:]}) == 96, "a salted prompt shows as the same"
    assert {path[1] for path in watched.read()} == {""}


def test_by_default_there_are_no_ids_and_tenants_have_no_hash_in_common():
    watched = Watched(Simulation(20, 64), plain_tokens=False)
    for tenant in "ab":
        watched.run([7] * 50, tenant=tenant, cache_salt="private")
    assert watched.read() == [("model", "")] * 6


def test_with_plain_tokens_the_salt_is_where_llm_d_looks_for_it():
    watched = Watched(Simulation(20, 8))
    watched.run([7] * 50, cache_salt="salt")
    assert [watched.index.hit("model", [7] * 50, salt) for salt in ("salt", "")] == [48, 0]


def test_a_backlog_that_outgrows_the_index_is_replaced_by_it():
    watched = Watched(simulation := Simulation(101, 2000))
    watched.read()
    for token in range(30):
        simulation.add([token] * 1600, 0)
        simulation.drain()
    assert watched.read() == in_pool(simulation)
    assert (watched.index.clearings, watched.index.removals) == (2, 0)


def publishing(test, endpoint="tcp://*:0"):
    """Runs `test` with a publisher and its endpoint."""

    async def run():
        lines = []
        handler = logger.add(lambda line: lines.append(line.record["extra"]))
        flags = "--kv-events-endpoint", endpoint, "--kv-events-plain-tokens"
        events = publisher.Publisher(settings_of(*flags), "127.0.0.1:3000")
        logger.remove(handler)
        try:
            async with asyncio.timeout(PATIENCE):
                await test(events, next(line["kv_events_endpoint"] for line in lines if line))
        finally:
            await events.close()

    asyncio.run(run())


async def until_equal(subscriber, simulation):
    expected = in_pool(simulation)
    while subscriber.read() or not subscriber.clearings or sorted(subscriber.paths.values()) != expected:  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def cache(simulation, *prompts):
    for prompt in prompts:
        simulation.add(prompt, 0)
        simulation.drain()


def test_a_late_subscriber_gets_the_index_and_new_weights_clear_it():
    old, new = Simulation(20, 64), Simulation(20, 64)

    async def test(events, endpoint):
        events.watch("model", old.scheduler)
        cache(old, [1] * 40)
        await asyncio.sleep(0.05)
        with Subscriber(endpoint) as subscriber:
            await until_equal(subscriber, old)
            assert (subscriber.topic, len(subscriber.paths)) == ("kv@127.0.0.1:3000@model", 2)
            events.watch("model", new.scheduler)
            cache(new, [2] * 50)
            cache(old, [3] * 40)
            await until_equal(subscriber, new)

    publishing(test)


def test_it_connects_to_a_subscriber_that_listens_and_clears_its_index_at_the_end():
    simulation = Simulation(20, 64)

    async def test(events, _):
        events.watch("model", simulation.scheduler)
        cache(simulation, [1] * 40)
        await until_equal(subscriber, simulation)

    with Subscriber() as subscriber:
        publishing(test, subscriber.endpoint)
        subscriber.until(lambda: not subscriber.paths)


def test_a_subscriber_that_stops_reading_holds_up_nothing_and_misses_nothing(monkeypatch):
    monkeypatch.setattr(publisher, "_QUEUED_MESSAGES", 2)
    monkeypatch.setattr(publisher, "_STUCK_MILLISECONDS", 1000 * PATIENCE)
    simulation, refused = Simulation(101, 2000), []

    async def test(events, endpoint):
        events._socket.sndbuf, send = 4096, events._try_to_send
        events._socket.unbind(endpoint)
        events._socket.bind("tcp://127.0.0.1:0")  # Only now does the small buffer count.
        events._try_to_send = lambda payload: send(payload) or refused.append(payload)
        events.watch("model", simulation.scheduler)
        with Subscriber(events._socket.getsockopt_string(zmq.LAST_ENDPOINT), rcvhwm=1, rcvbuf=4096) as subscriber:
            await until_equal(subscriber, simulation)
            for token in range(1000):
                cache(simulation, [1000 + token] * 1600)
                await asyncio.sleep(0.02)
                if len(refused) > 1:
                    break
            assert refused, "the queue never filled"
            await until_equal(subscriber, simulation)

    publishing(test)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("5557", r"must be tcp://\*:PORT"),
        ("tcp://*:70000", r"must be tcp://\*:PORT"),
        ("tcp://llm-d:0", r"must be tcp://\*:PORT"),
        ("tcp://0.0.0.0:5557", r"to listen, give tcp://\*:5557"),
        ("tcp://*:5557 --kv-events-secret short", "at least 16 characters"),
        (f"tcp://*:5557 --kv-events-secret {SECRET} --kv-events-plain-tokens", "not both"),
        ("tcp://*:5557 --kv-events-replica a@b", "may not have an @"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(flags, cause):
    with pytest.raises(FatalError, match=cause):
        settings_of("--kv-events-endpoint", *flags.split())
