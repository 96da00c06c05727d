"""Decides what each step computes.

There is no prefill phase and no decode phase: a step closes the gap between each sequence's tokens and
how many of them are computed. The tenant that has had the fewest tokens lately goes first, and a tenant's
sequences go by priority and then by age.

A step may be planned while the last is in flight. A token that is still being drawn is then named by its position.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Self

from tokenloom_common.cache import BLOCK_TOKENS, ONE_GROUP, CacheGroup, growing
from tokenloom_common.config import Deployment, Speculation, most_sequences
from tokenloom_common.images import ImageSetup
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.errors import GenerationError, RequestError
from tokenloom_router.output.choice import Update
from tokenloom_router.requests.grammars.matcher import Matcher
from tokenloom_router.scheduler.batch import Batch
from tokenloom_router.scheduler.cache.observer import CacheObserver
from tokenloom_router.scheduler.cache.pool import BlockPool
from tokenloom_router.scheduler.cache.tiles import TileCache
from tokenloom_router.scheduler.crashes import Crashes
from tokenloom_router.scheduler.sequence import Sequence
from tokenloom_router.scheduler.speculation.drafter import Drafter
from tokenloom_router.scheduler.tenants import Tenant, Tenants

Events = list[tuple[Sequence, Update | RequestError]]

# A new request waits out the step in flight, so steps are short while tenants share the server. Below this many
# rows, reading the weights takes much of a step's time.
_SHORT_STEP = 128
# A tenant with this many times another's usage sits out the steps of that one's prompts.
_FLOODING = 4
# With fewer rows, a step would spend its time reading the weights and the prompt's keys.
_LEAST_CHUNK = 64
_MOST_HELD_UP = 0.25  # The share of the running sequences that may sit out a step that is planned ahead.


@dataclass
class _Plan:
    """A step, and what is left of it."""

    rows: int
    prompt_rows: int
    shared: bool
    step: wire.Step = field(default_factory=wire.Step)
    # Once a tenant waits for blocks, each after it may hold only as many as it does, or a part of the rest.
    block_ceiling: float = math.inf

    @property
    def open(self) -> bool:
        return min(self.rows, self.prompt_rows) > 0


class Scheduler:
    def __init__(
        self,
        blocks: int,
        prefill_budget: int,
        streams: int,
        groups: tuple[CacheGroup, ...] = ONE_GROUP,
        paged: bool = True,
        speculation: Speculation | None = None,
        doubling_depth: int = 0,
        states: int = 0,
        images: tuple[ImageSetup, int] | None = None,
    ) -> None:
        """The shards' buffers hold `prefill_budget` rows and `streams` more, and `most_sequences(streams)` sequences.

        If their cache is not `paged`, blocks only count its memory: none is shared, and no prompt is cut. A model
        with recurrent layers has slots for so many `states`. `images` are the arguments of a `TileCache`.
        """
        self._paged, self._states = paged, states
        self.tiles = TileCache(*images) if images else None
        # A part of the slots for states is left to snapshots, or a busy server would lose its whole prefix cache.
        self._most_running = min(most_sequences(streams), states - states // 4 or math.inf)
        self._doubling_depth = doubling_depth or math.inf
        self._reach = max(group.window or math.inf for group in growing(groups))
        if speculation and speculation.draft_model:  # It shares the first table, lags behind, and may see farther.
            assert not groups[0].window
        self._groups = groups
        self._windowed = any(group.window for group in groups)
        self._drafter = speculation and Drafter(speculation)
        self._prefill_budget = prefill_budget
        self._short_step = min(prefill_budget, max(_SHORT_STEP, prefill_budget // 8))
        self._observer: CacheObserver | None = None
        self._batch = self._new_batch(blocks)
        self._tenants = Tenants(half_life=4 * max(prefill_budget, streams), grain=self._short_step)
        self._crashes = Crashes(prefill_budget + streams)
        self._sequences: dict[int, Sequence] = {}
        self._matchers: dict[Sequence, Matcher] = {}
        self._drafting = False  # Whether the last step has draft tokens, so that its sequences' lengths are unknown.
        self._sat_out = 0  # Rows computed since a step last had room for every tenant.
        self.preemptions = self.draft_tokens = self.accepted_draft_tokens = 0

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        limits, groups, text = deployment.limits, deployment.cache_groups, deployment.text
        return cls(
            limits.max_batch_total_tokens // BLOCK_TOKENS * len(growing(groups)),
            limits.max_batch_prefill_tokens,
            limits.max_concurrent_requests,
            groups,
            paged=deployment.paged,
            images=(text.images, deployment.work_per_token) if text.images else None,
            doubling_depth=deployment.doubling_depth,
            speculation=deployment.speculation,
            states=limits.state_slots,
        )

    @property
    def pool(self) -> BlockPool:
        return self._batch.pool

    @property
    def states(self) -> BlockPool:
        return self._batch.states

    @property
    def pool_tokens(self) -> int:
        return self.tokens_in(self.pool.size)

    def tokens_in(self, blocks: int) -> int:
        """How many tokens so many blocks would hold in every layer."""
        return blocks // len(growing(self._groups)) * BLOCK_TOKENS

    @property
    def running(self) -> int:
        return len(self._batch.running)

    @property
    def waiting(self) -> int:
        return len(self._sequences) - self.running

    @property
    def step_rows(self) -> int:
        return self._crashes.rows

    @property
    def idle(self) -> bool:
        return not (self._sequences or self._batch.dropped)

    @property
    def can_plan_ahead(self) -> bool:
        """Whether there is a step to plan before the one in flight is answered.

        A sequence that must wait for the answer then gets a token only in every other step. So if many must, all do.
        """
        batch = self._batch
        if not self._crashes.calm or (self._drafter and (self._drafting or not self._drafter.rests(batch))):
            return False
        held_up = sum(not one.carries and one.computed >= len(one.tokens) for one in batch.running.values())
        if held_up > _MOST_HELD_UP * len(batch.running):
            return False
        # A sequence preempted for its carried token would lose that token, fit again without it, and never get further.
        if not batch.can_grow:
            return False
        return self.waiting > 0 or any(one.remaining for one in batch.running.values())

    @property
    def unmasked(self) -> dict[Sequence, Matcher]:
        """`plan` passes over these, or stops admitting at them, until they have their masks."""
        return {sequence: matcher for sequence, matcher in self._matchers.items() if matcher.mask is None}

    def line_of(self, tenant: str) -> list[Sequence]:
        """Those that wait, in order."""
        found = self._tenants.active.get(tenant)
        return found.waiting if found else []

    def observe(self, observer: CacheObserver | None) -> None:
        """In place of the last one. It is told that the cache is empty, and then of every change."""
        self._observer = observer
        self._batch.observe(observer)

    def resize_pool(self, blocks: int) -> None:
        """To what shards that have just started hold."""
        assert not self._batch.running
        self._batch = self._new_batch(blocks)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.id] = sequence
        self._tenants.wake(sequence.request.tenant).waiting.enter(sequence)
        if matcher := sequence.choice.matcher:
            self._matchers[sequence] = matcher

    def release(self, sequence: Sequence) -> None:
        """The one way out, for a sequence that finished, failed or was cancelled. Safe to repeat, and in mid-step."""
        self._crashes.forget(sequence.id)
        if self._sequences.pop(sequence.id, None):
            tenant = self._tenant_of(sequence)
            (tenant.running if sequence.id in self._batch.running else tenant.waiting).leave(sequence)
            self._tenants.rest_if_empty(tenant)
            self._matchers.pop(sequence, None)
            self._batch.drop(sequence)

    def plan(self) -> wire.Step:
        drafter = None if self._crashes.isolated else self._drafter
        budget = self._short_step if self._tenants.shared else self._prefill_budget
        if drafter and (step := drafter.plan(self._batch, self._crashes.rows, budget)):
            return step
        self._batch.awaiting.append({})
        self._batch.states.start_step()
        if self.tiles:
            alone = {id: self._sequences[id] for id in self._crashes.isolated[:1]}
            self.tiles.start_step(alone or self._batch.running)
        tenants, shared = self._tenants.start_step(), self._tenants.shared
        plan = _Plan(self._crashes.rows, self._short_step if shared else self._prefill_budget, shared)
        if self._windowed:
            self._batch.release_behind_windows()
        if isolated := self._crashes.isolated:
            self._plan_alone(plan, self._sequences[isolated[0]])
        else:
            # First, because a sequence that has a span cannot be preempted: others may share its unwritten blocks.
            for sequence in [sequence for tenant in tenants for sequence in tenant.running]:
                while sequence.id in self._batch.running and not self._batch.grow(sequence):
                    self._preempt(self._most_dispensable(tenants))
            self._plan_tenants(plan, tenants)
        if drafter:
            self._drafting = drafter.attach(plan.step, plan.rows)
            for span in plan.step.spans if self._drafting else ():
                self._tenants.charge(self._tenant_of(self._sequences[span.sequence]), len(span.draft_tokens))
        plan.step.drop.extend(self._batch.dropped)
        self._batch.dropped.clear()
        return plan.step

    def record_time(self, step: wire.Step, seconds: float) -> None:
        if self._drafter:
            self._drafter.record_time(step, seconds)

    def commit(self, step: wire.Step, result: wire.Result) -> Events:
        events: Events = []
        if self._drafter and step.draft:
            self._drafter.commit(self._batch, step, result)
            return events
        self._crashes.survived(step)
        awaiting = self._batch.awaiting.popleft()
        for span, outcome in zip(step.spans, result.spans, strict=True):
            if sequence := awaiting.get(span.sequence):
                self._commit_span(sequence, span, outcome, events)
        return events

    def _commit_span(self, sequence: Sequence, span: wire.Span, outcome: wire.SpanResult, events: Events) -> None:
        if span.draft_tokens and not outcome.sampled:
            # A draft token whose values are not finite spoils the rows before it in its block. A plain step can tell.
            sequence.computed, sequence.draft.barred = span.start, True
            if sequence.tables.states:  # Its state has gone past that point.
                self._preempt(sequence)
            return
        ended = _collect(sequence, sequence.accept(span, outcome), events)
        if self._drafter and outcome.sampled:
            self.draft_tokens += len(span.draft_tokens)
            self.accepted_draft_tokens += len(outcome.sampled) - 1
            self._drafter.count(sequence, len(span.draft_tokens), len(outcome.sampled) - 1)
            if span.draft_tokens:
                self._batch.count_computed(sequence, len(sequence.tokens) - 1)
        self._batch.publish_known(sequence)
        if ended:
            self.release(sequence)

    def commit_held(self, sequence: Sequence) -> Events:
        """Once its grammar has consumed the token that it holds."""
        events: Events = []
        if _collect(sequence, sequence.accept_held(), events):
            self.release(sequence)
        return events

    def restart(self, in_flight: Collection[wire.Step], out_of_memory: bool) -> Events:
        """The shards have lost all that they held. Returns the failure of the sequence to blame, if there is one."""
        unanswered = _as_one(in_flight)
        for sequence in list(self._batch.running.values()):
            self._requeue(sequence)
        self._batch = self._new_batch(self.pool.size)
        if self.tiles:
            self.tiles.clear()
        if self._drafter:
            self._drafter.reset()
        # Running alone, and so without drafts, it would be cleared, and might then crash the shards in the same way.
        for span in unanswered.spans:
            if (unanswered.draft or span.draft_tokens) and span.sequence in self._sequences:
                self._sequences[span.sequence].draft.barred = True
        divisible = self._paged or len(unanswered.spans) > 1
        rows = max((sum(len(span.tokens) for span in step.spans) for step in in_flight), default=0)
        blamed = None if out_of_memory and divisible and self._crashes.shrink(rows) else self._crashes.blame(unanswered)
        for id in {span.sequence for span in unanswered.spans} - self._sequences.keys():
            self._crashes.forget(id)
        if blamed not in self._sequences:
            return []
        self.release(sequence := self._sequences[blamed])
        return [(sequence, GenerationError("the request crashed the shards twice at one position, running alone"))]

    def _new_batch(self, blocks: int) -> Batch:
        batch = Batch(blocks, self._groups, self._prefill_budget, self._paged, self._states)
        batch.observe(self._observer)
        return batch

    def _plan_alone(self, plan: _Plan, sequence: Sequence) -> None:
        if sequence.mask is None:
            return
        running = self._batch.running
        while not (self._batch.grow(sequence) if sequence.id in running else self._admit(plan, sequence)):
            self._preempt(next(other for other in reversed(running.values()) if other is not sequence))
        self._add_span(plan, self._tenant_of(sequence), sequence)

    def _plan_tenants(self, plan: _Plan, tenants: list[Tenant]) -> None:
        flooding, rows = math.inf, plan.rows
        for at, tenant in enumerate(tenants):
            if tenant.usage > flooding and self._sat_out < self._prefill_budget:
                self._sat_out += rows - plan.rows
                return
            usage = tenant.usage
            if self._plan_tenant(plan, tenants, at):
                flooding = min(flooding, _FLOODING * (usage + self._short_step))
        self._sat_out = 0

    def _plan_tenant(self, plan: _Plan, tenants: list[Tenant], at: int) -> bool:
        """Returns whether it has a part of a prompt in the step."""
        tenant, done, admitting, prompting = tenants[at], 0, True, False
        running, waiting = tenant.running, tenant.waiting
        while True:
            # Room is left only if every earlier prompt is fully planned, so the next can share all their blocks.
            if admitting and waiting and plan.open and (done == len(running) or waiting[0].rank < running[done].rank):
                admitting = self._admit_next(plan, tenants, at)
            if done == len(running):
                return prompting
            prompting |= self._add_span(plan, tenant, running[done])
            done += 1

    def _admit_next(self, plan: _Plan, tenants: list[Tenant], at: int) -> bool:
        """It takes room from its tenant's lesser priorities, and from heavier tenants that would still have more."""
        tenant = tenants[at]
        sequence = tenant.waiting[0]
        if sequence.mask is None or self._batch.awaits_state(sequence):
            return False
        needed = self._batch.needed_blocks(sequence)
        if plan.block_ceiling < math.inf and tenant.blocks + needed > plan.block_ceiling:
            return False
        while not self._admit(plan, sequence):
            richest = max(tenants[at + 1 :], key=lambda other: other.blocks, default=None)
            busiest: list[Sequence] = max((other.running for other in tenants[at + 1 :]), key=len, default=[])
            wanted = tenant.blocks + needed
            if self._out_of_slots and len(busiest) > len(tenant.running) + 1:
                self._preempt(busiest[-1])
            elif richest and richest.running and richest.blocks - richest.running[-1].tables.count >= wanted:
                self._preempt(richest.running[-1])
            elif tenant.running and tenant.running[-1].request.priority > sequence.request.priority:
                self._preempt(tenant.running[-1])
            else:
                spare = (self.pool.size - wanted) // max(1, len(tenants) - 1)
                plan.block_ceiling = min(plan.block_ceiling, max(tenant.blocks, spare))
                return False
        return True

    @property
    def _out_of_slots(self) -> bool:
        """A sequence with recurrent layers may need two: its own, and the snapshot that it starts from."""
        return self.running == self._most_running or (self._states > 0 and self.states.available < 2)

    def _admit(self, plan: _Plan, sequence: Sequence) -> bool:
        if self.running == self._most_running or not self._batch.admit(plan.step, sequence):
            return False
        tenant = self._tenant_of(sequence)
        tenant.waiting.leave(sequence)
        tenant.running.enter(sequence)
        return True

    def _add_span(self, plan: _Plan, tenant: Tenant, sequence: Sequence) -> bool:
        """Returns whether it added a part of a prompt."""
        new = not sequence.started
        # Decoding is free of the budget, so a long prompt slows running streams but never starves them.
        if (remaining := sequence.remaining) == 1 and not new:
            if plan.rows > 0 and sequence.mask is not None:
                self._batch.add_span(plan.step, sequence, 1)
                plan.rows -= 1
                if plan.shared:  # A short step stays short, however many streams there are.
                    plan.prompt_rows -= 1
                self._tenants.charge(tenant, 1)
            return False
        # Deep in a long prompt, attention takes most of a token's time, and running streams would wait ever longer.
        weight = 1 + min(sequence.computed, self._reach) / self._doubling_depth
        affordable = max(int(plan.prompt_rows / weight), min(plan.prompt_rows, _LEAST_CHUNK))
        count = min(remaining, plan.rows, affordable)
        if count <= 0 or sequence.mask is None:
            return False
        count = count if self._paged else remaining
        if self.tiles and sequence.request.tiles:
            rows = plan.rows if plan.step.spans else math.inf
            # The tower loses nothing by short steps, so it takes them whenever another sequence would wait.
            budget = min(plan.prompt_rows, self._short_step) if self.running > 1 else plan.prompt_rows
            end, spent = self.tiles.reach(plan.step, sequence, sequence.computed + count, budget, rows)
            count, plan.prompt_rows = end - sequence.computed, budget - spent if spent else plan.prompt_rows
            self._tenants.charge(tenant, spent)
            if not count:  # If it spent nothing, it waits for others to finish with their tiles.
                return spent > 0
        self._batch.add_span(plan.step, sequence, count)
        # A source cannot be cut, so the last one may go over the budget.
        cost = count + (len(sequence.request.source) if new and sequence.tables.encode else 0)
        plan.rows -= count
        if sequence.computed < len(sequence.tokens):  # A prompt that is cut short leaves no room for a later one.
            plan.prompt_rows = 0
        else:
            plan.prompt_rows -= cost + int(count * (weight - 1))
        self._tenants.charge(tenant, cost)
        return True

    def _most_dispensable(self, tenants: list[Tenant]) -> Sequence:
        """The last sequence of the tenant that holds the most blocks beyond its first sequence's.

        If every tenant has only one, it is the youngest of those. So one sequence is never preempted: the oldest among
        each tenant's first. Validation admits only what could finish alone in an empty pool, so that one always ends.
        """
        holding = (tenant for tenant in tenants if tenant.running)
        return max(holding, key=lambda one: (one.blocks - one.running[0].tables.count, one.running[0].id)).running[-1]

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        tenant = self._tenant_of(sequence)
        self._batch.drop(sequence)
        tenant.running.leave(sequence)
        tenant.waiting.enter(sequence)

    def _tenant_of(self, sequence: Sequence) -> Tenant:
        return self._tenants.active[sequence.request.tenant]


def _collect(sequence: Sequence, updates: Iterable[Update], events: Events) -> bool:
    """Returns whether the sequence has ended."""
    ended = False
    try:
        for update in updates:
            events.append((sequence, update))
            ended = update.finish is not None
    except RequestError as error:
        events.append((sequence, error))
        ended = True
    return ended


def _as_one(steps: Iterable[wire.Step]) -> wire.Step:
    """Either of two steps may have caused a crash. Steps go singly after one, so that a second tells more."""
    spans, draft = dict[int, wire.Span](), False
    for step in steps:
        # The tower's work is laid on the sequence that waits for it, at its tile's first token.
        spans |= {
            one.sequence: wire.Span(sequence=one.sequence, start=one.tile.start, tokens=[0]) for one in step.encode
        }
        spans, draft = spans | {span.sequence: span for span in step.spans}, step.draft
    return wire.Step(spans=spans.values(), draft=draft)
