"""The real engine and scheduler over a fake shard, one step at a time, with what must hold after every step."""

import random
import types
from contextlib import ExitStack, suppress

import fake_shard
from tokenloom_common.cache import BLOCK_TOKENS, ONE_GROUP, CacheGroup, blocks_for
from tokenloom_common.config import Adapter, Speculation, most_sequences
from tokenloom_common.decoding import Decoding
from tokenloom_common.images import ImageSetup
from tokenloom_router.output.choice import Choice, Finish
from tokenloom_router.output.generation import Generation
from tokenloom_router.requests.images.tiles import Tile
from tokenloom_router.requests.request import LoadedAdapter, Request
from tokenloom_router.runtime.engine import Engine
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.telemetry.metrics import Metrics

WITH_ENCODER = CacheGroup(), CacheGroup(cross=True)


class _Call(Generation):
    """Stands where a caller's handler would read."""

    def __init__(self, simulation, request):
        super().__init__("", [Choice(request, index) for index in range(request.n)], False, 0, None)
        self._simulation, self._stack, self.error = simulation, ExitStack(), None
        self._tokens = [[] for _ in self.outputs]
        self.sequences = self._stack.enter_context(simulation.engine.generate(self, None))

    def deliver(self, update):
        self._tokens[update.choice] += (token.id for token in update.tokens)
        if update.finish:
            sequence = self._simulation.open.pop(self.sequences[update.choice].id)
            check_output(sequence, self._tokens[update.choice], update.finish, self._simulation.groups)

    def fail(self, error):
        self.error = error
        self._forget()

    def cancel(self):
        self._forget()
        self._stack.close()

    def _forget(self):
        for sequence in self.sequences:
            self._simulation.open.pop(sequence.id, None)


class Simulation:
    def __init__(
        self,
        blocks,
        budget,
        groups=ONE_GROUP,
        paged=True,
        streams=128,
        speculation=None,
        miss_every=0,
        depth=0,
        ahead=False,
        states=0,
        images=None,
    ):
        self.scheduler = Scheduler(
            blocks, budget, streams, groups, paged, speculation, depth, states, images and (images, 4)
        )
        self.engine = Engine(self.scheduler, Metrics(bool, bool, int), steps_in_flight=2 if ahead else 1)
        self.budget, self.rows, self.groups, self.paged = budget, budget + streams, groups, paged
        self.slots, self._tables = most_sequences(streams), {}
        self.shard = fake_shard.FakeShard(groups, miss_every, bool(states), images)
        self.sequences, self.open, self.steps, self.calls = [], {}, [], {}
        self.crashed, self._kinds, self.most_held = False, set(), 0
        self._in_flight, self._waiting = [], None
        self.after_step = lambda: None  # A further check.

    def add(self, prompt, max_new_tokens, **fields):
        call = _Call(self, Request(prompt, max_new_tokens, **fields))
        self._kinds.add((call.request.tenant, call.request.priority))
        for sequence in call.sequences:
            self.sequences.append(sequence)
            self.open[sequence.id], self.calls[sequence.id] = sequence, call
        return call.sequences

    def cancel(self, index):
        if self.open:
            self.calls[list(self.open)[index % len(self.open)]].cancel()

    def crash(self, out_of_memory=False):
        """In the middle of a step. Returns the sequences that failed for it."""
        self.plan()
        self._waiting.close()
        self.shard = fake_shard.FakeShard(self.groups, self.shard.miss_every, self.shard.recurrent, self.shard.images)
        self.crashed = True
        self._in_flight, self._waiting, before = [], None, dict(self.open)
        self.engine.recover(out_of_memory)
        return [sequence for id, sequence in before.items() if id not in self.open]

    def plan(self):
        """Runs the engine until it waits for the shard. Returns the step that it waits for."""
        if not self._waiting:
            self._waiting = self.engine.step(self)
            self._waiting.send(None)
        return self._in_flight[0]

    def step(self, cancel_meanwhile=None, tamper=None):
        step = self.plan()
        result = self.shard.run(self._in_flight.pop(0))
        if step.draft:
            self._check_draft(step, result)
        if tamper:
            tamper(result)
        if cancel_meanwhile is not None:
            self.cancel(cancel_meanwhile)
        waiting, self._waiting = self._waiting, None
        with suppress(StopIteration):
            waiting.send(result)
            raise AssertionError("the engine waits for a second answer")
        pool = self.scheduler.pool
        assert all(one.free + one.cached + one.held == one.size for one in (pool, self.scheduler.states))
        assert pool.held == len({block for sequence in self.open.values() for block in sequence.tables.held})
        self.after_step()

    @types.coroutine
    def receive(self):
        return (yield)

    async def send(self, step):
        self._in_flight.append(step)
        self.steps.append(step)
        self.most_held = max(self.most_held, self.scheduler.pool.held)
        planned = {span.sequence for span in step.spans}
        assert planned <= self.open.keys(), "an ended sequence is still computed"
        assert len(planned) == len(step.spans)
        self._check_bounds(step)
        behind = len(self._in_flight) > 1  # Then the oldest may be waiting for its last answer.
        assert planned or step.encode or not self.open or behind, "nothing moves"
        if step.draft:
            assert sum(len(span.tokens) for span in step.spans) <= self.rows
            return
        if len(self._kinds) == 1 and not self.crashed:
            oldest = self.open.get(min(self.open, default=0))
            at_a_tile = oldest and any(tile.start <= oldest.computed < tile.end for tile in oldest.request.tiles)
            assert not oldest or oldest.id in planned or at_a_tile or (behind and not oldest.remaining), (
                "the oldest is held up"
            )
            assert min(self.open, default=0) not in step.drop or min(self.open) in {a.sequence for a in step.admit}
        if self.paged:
            assert sum(len(span.tokens) for span in step.spans) <= self.rows
            known = [len(span.tokens) - len(span.draft_tokens) for span in step.spans]
            whole = self.shard.images and self.shard.images.whole_tiles  # Such a tile may take the streams' rows too.
            assert whole or sum(count for count in known if count > 1) <= self.budget
        else:
            whole = {(admit.sequence, 0, len(admit.tokens)) for admit in step.admit}
            assert whole <= {(span.sequence, span.start, len(span.tokens)) for span in step.spans}
        # The encoder's buffers hold the budget and one more source.
        assert sum([len(admit.source) for admit in step.admit if admit.encode][:-1]) < self.budget

    def _check_bounds(self, step):
        """What a shard's fixed buffers are sized for, beside the rows."""
        assert len(step.spans) <= self.slots
        for admit in step.admit:
            assert admit.slot < self.slots
            self._tables[admit.sequence] = [0] * len(self.groups)
        for new in step.new_blocks:
            assert max(new.blocks) < self.scheduler.pool.size
            self._tables[new.sequence][new.group] += len(new.blocks)
        for span in step.spans:
            request = self.open[span.sequence].request
            # Validation keeps this within the total, by which block tables and position tables are sized.
            longest, end = len(request.prompt) + request.max_new_tokens, span.start + len(span.tokens)
            assert span.score <= len(span.tokens)
            assert not (span.carried and request.decoding.no_repeat_ngram_size)
            assert end <= longest
            for group, blocks in zip(self.groups, self._tables[span.sequence], strict=True):
                least, most = (len(request.source),) * 2 if group.cross else (end, longest)
                assert blocks_for(least) <= blocks <= blocks_for(most)

    def _check_draft(self, step, result):
        """The draft model's cache must be as sound as the other, or its drafts would quietly get worse."""
        for span, outcome in zip(step.spans, result.spans, strict=True):
            if span.sample and (one := self.open.get(span.sequence)):
                tokens = one.tokens + list(span.draft_tokens)
                right = fake_shard.next_token(_context(one, tokens, self.groups), one.choice.index)
                assert outcome.sampled[0].id == right + self.shard.misses_at(len(tokens))

    def drain(self):
        for _ in range(20_000):
            if self.scheduler.idle and not self._in_flight:
                break
            self.step()
        assert not self.open
        assert not self.shard.sequences
        assert (self.scheduler.pool.held, self.scheduler.states.held) == (0, 0)

    def computed_tokens(self):
        return sum(len(span.tokens) for step in self.steps for span in step.spans)


def _context(sequence, tokens, groups):
    request = sequence.request
    return fake_shard.context(
        groups,
        fake_shard.with_images(tokens, request.tiles),
        request.adapter.id if request.adapter else 0,
        request.source,
    )


def check_output(sequence, delivered, finish, groups):
    request, choice = sequence.request, sequence.choice
    tokens, reason = list(request.prompt), Finish.LENGTH
    while len(tokens) < len(request.prompt) + request.max_new_tokens and reason is Finish.LENGTH:
        tokens.append(fake_shard.next_token(_context(sequence, tokens, groups), choice.index))
        reason = Finish.EOS_TOKEN if tokens[-1] in request.eos_token_ids else reason
    assert (request.prompt + delivered, finish) == (tokens, reason)
    if request.prompt_logprobs and choice.index == 0:
        scores = (fake_shard.logprob(_context(sequence, tokens[:at], groups)) for at in range(1, len(request.prompt)))
        assert [token[:2] for token in choice.scored] == list(zip(request.prompt, [None, *scores], strict=True))


_LONGEST_PROMPT, _LONGEST_REPLY = 64, 32
_ADAPTERS = None, *(LoadedAdapter(id, Adapter(f"adapter {id}", f"digest {id}")) for id in (1, 2))
_SPECULATIONS = None, Speculation(3), Speculation(20), Speculation(3, cheap_rows=3), Speculation(5, "draft", 0.1, 70)


class _Images(ImageSetup):
    cached_tokens = 25  # So few that tiles are forgotten.


def history(seed, prepare=lambda simulation: None):
    """A random server, and random arrivals, cancellations and crashes. Each output must be the undisturbed one."""
    rng = random.Random(seed)
    paged, budget = rng.random() < 0.85, rng.choice([rng.randint(1, 8), *(rng.randint(1, 80) for _ in range(3))])
    speculation = rng.choice(_SPECULATIONS) if paged else None
    near, far = (CacheGroup(rng.randint(1, 40)) for _ in range(2))
    kinds = [ONE_GROUP, (CacheGroup(), near), (CacheGroup(), near, near)]
    if not (speculation and speculation.draft_model):
        kinds += [(near,), (far, near), WITH_ENCODER]
    groups = rng.choice(kinds) if paged else ONE_GROUP
    # The least that validation allows: the longest request can finish alone.
    least = sum(one.most_blocks(20 if one.cross else _LONGEST_PROMPT + _LONGEST_REPLY, budget) for one in groups)
    images = None
    if paged and groups != WITH_ENCODER and rng.random() < 0.3:
        images = _Images(None, 1, 0, 0, (), min(budget, 20), 3, rng.choice([1, 6]), 0, whole_tiles=rng.random() < 0.5)
    simulation = Simulation(
        least + rng.choice([0, rng.randint(0, 12 * len(groups))]),
        budget,
        groups,
        paged,
        streams=rng.randint(1, 12),
        speculation=speculation,
        miss_every=rng.choice([0, 0, 3]),
        depth=rng.choice([0, 10]) if paged else 0,
        ahead=paged and rng.random() < 0.5,
        states=rng.choice([0, 2, rng.randint(2, 8), 40])
        if paged and groups[0] == CacheGroup() and groups != WITH_ENCODER
        else 0,
        images=images,
    )
    prepare(simulation)
    alike = rng.random() < 0.5
    for move in rng.choices(
        ["add", "run", "cancel", "cancel in mid-step", "crash"], [4, 4, 1, 1, 1], k=rng.randint(5, 30)
    ):
        if move == "add":
            _arrive(simulation, rng, alike)
        elif move == "crash":
            step = simulation.plan()
            if failed := simulation.crash(out_of_memory=rng.random() < 0.3):
                (guilty,) = {one.sequence for one in [*step.spans, *step.encode]}
                assert {one.id for one in failed} <= {one.id for one in simulation.calls[guilty].sequences}
        elif move == "run":
            for _ in range(rng.randint(1, 12)):
                simulation.step()
        elif move == "cancel":
            simulation.cancel(rng.randrange(10))
        else:
            simulation.step(cancel_meanwhile=rng.randrange(10))
    simulation.drain()


def _arrive(simulation, rng, alike):
    # Few distinct prefixes, so that prompts often share blocks.
    prompt = [rng.randint(0, 1)] * rng.randint(0, _LONGEST_PROMPT - 14) + rng.choices(range(3), k=rng.randint(1, 14))
    sources = [[0] * 20, [0] * 19 + [1], [0] * BLOCK_TOKENS]
    tenant, tiles = "a" if alike else rng.choice("aabc"), []
    for start in (start for start in (2, 30) if simulation.shard.images and rng.random() < 0.6):
        key = bytes([rng.randrange(4)]) + tenant.encode()
        if start + (length := max(1, simulation.shard.images.most_tile_tokens - 5 * key[0])) < len(prompt):
            tiles.append(Tile(key, start, 1, length, key))
    simulation.add(
        prompt,
        rng.randint(0, _LONGEST_REPLY),
        n=rng.choice([1, 1, 2, 3]),
        prompt_logprobs=rng.random() < 0.3,
        eos_token_ids=rng.choice([frozenset(), frozenset({7})]),
        adapter=rng.choice(_ADAPTERS),
        tenant=tenant,
        priority=0 if alike else rng.choice([0, 0, -1, 1]),
        source=rng.choice(sources) if simulation.groups == WITH_ENCODER else [],
        tiles=tiles,
        decoding=Decoding(no_repeat_ngram_size=rng.random() < 0.2),  # With a ban, it cannot be carried.
    )
