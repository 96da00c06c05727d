"""Speculation: which sequences get draft tokens before a step, and where those come from.

A draft token is accepted only if it is the very token that is drawn there, so nothing here can change the output.
"""

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.config import Speculation
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.scheduler.batch import Batch
from tokenloom_router.scheduler.sequence import Sequence
from tokenloom_router.scheduler.speculation.acceptance import AcceptanceRate, best_length
from tokenloom_router.scheduler.speculation.step_times import StepTimes

_FIRST_CHANCE = 0.7
_MOST_FORCED = 64  # For one sequence in a step.
_FORCING_SECONDS = 0.02  # For the masks of a step's forced tokens, which are computed on the event loop.
_STATES_PER_FORCED = 4


class Drafter:
    def __init__(self, speculation: Speculation) -> None:
        self._speculation = speculation
        self._acceptance = AcceptanceRate()  # Of all sequences.
        self._times = StepTimes(speculation.cheap_rows)
        self._chosen: list[Sequence] | None = None  # None until they are chosen for the next step.
        self._drafting_rows = 0  # What the draft model may still compute before that step.

    def plan(self, batch: Batch, rows: int, prefill_budget: int) -> wire.Step | None:
        """A step of at most `rows` for the draft model, or None once the drafts are complete."""
        if self._chosen is None:
            self._chosen = self._choose(batch, prefill_budget)
            self._drafting_rows = prefill_budget + sum(one.draft.wanted for one in self._chosen)
        step, catching_up = wire.Step(draft=True), False
        for sequence in self._chosen:
            draft = sequence.draft
            if sequence.id not in batch.running or len(draft.tokens) >= draft.wanted:
                continue
            if not self._speculation.draft_model:
                sequence.propose(draft.look_up(sequence.tokens))
                continue
            batch.find_drafted(sequence)
            # One at a time, since the next may share its prefix.
            behind = len(sequence.tokens) - draft.computed > 2 * BLOCK_TOKENS
            if (room := min(rows, self._drafting_rows)) > 0 and not (behind and catching_up):
                count, catching_up = batch.add_draft_span(step, sequence, room), catching_up or behind
                rows, self._drafting_rows = rows - count, self._drafting_rows - count
        return step if step.spans else None

    def commit(self, batch: Batch, step: wire.Step, result: wire.Result) -> None:
        for span, outcome in zip(step.spans, result.spans, strict=True):
            if (sequence := batch.running.get(span.sequence)) is None:
                continue
            batch.mark_drafted(sequence, span.start)
            if outcome.sampled:
                sequence.propose([outcome.sampled[0].id])
            elif span.sample:
                sequence.draft.wanted, sequence.draft.barred = 0, True

    def attach(self, step: wire.Step, rows: int) -> bool:
        """Give up to `rows` draft tokens to the step's spans, and drop the rest. Returns whether it may have."""
        chosen = {sequence.id: sequence for sequence in self._chosen or ()}
        for span in step.spans if chosen else ():
            if sequence := chosen.get(span.sequence):
                drafted = sequence.draft.tokens[: max(rows, 0)]
                if states := sequence.tables.states:
                    del drafted[states.plan_drafts(span, len(drafted)) :]
                span.tokens.extend(drafted)
                span.draft_tokens.extend(drafted)
                span.masks.extend(sequence.draft.masks[: len(drafted)])
                rows -= len(drafted)
        self.reset()
        return bool(chosen)

    def rests(self, batch: Batch) -> bool:
        """In a large step, no row is cheap enough for a draft token that may be rejected."""
        return self._chosen is None and len(batch.running) >= self._times.cheap_rows

    def record_time(self, step: wire.Step, seconds: float) -> None:
        if self._speculation.timed:
            self._times.add(sum(len(span.tokens) for span in step.spans), seconds)

    def count(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        if not sequence.draft.forced:
            for rate in self._acceptance, sequence.draft.acceptance:
                rate.add(drafted, accepted)

    def reset(self) -> None:
        for sequence in self._chosen or ():
            sequence.draft.clear(len(sequence.tokens) - 1)
        self._chosen = None

    def _choose(self, batch: Batch, forced_rows: int) -> list[Sequence]:
        running, rests = batch.running.values(), self.rests(batch)
        chosen = self._draft_forced(batch, forced_rows)
        if rests:
            return chosen
        rows = sum(one.remaining + len(one.draft.tokens) for one in running)
        cost = rows / self._times.cheap_rows + self._speculation.draft_cost
        return chosen + [one for one in running if not one.draft.forced and self._wants_draft(batch, one, cost)]

    def _draft_forced(self, batch: Batch, rows: int) -> list[Sequence]:
        """Tokens that a grammar forces are sure to be accepted, so they earn their rows in a step of any size."""
        if batch.states.size:  # Each borrows a slot, and would evict a snapshot for it.
            rows = min(rows, max(self._speculation.tokens, batch.states.size // _STATES_PER_FORCED))
        chosen, seconds = [], 0.0
        for sequence in batch.running.values():
            if not (matcher := sequence.choice.matcher):
                continue
            draft, length = sequence.draft, len(sequence.tokens)
            draft.wanted = min(_room(sequence), rows, _MOST_FORCED) if seconds < _FORCING_SECONDS else 0
            sequence.propose(draft.forced_tokens(matcher))
            seconds += draft.seconds
            draft.forced = bool(draft.tokens) and batch.reserve(sequence, length + len(draft.tokens))
            if draft.forced:
                draft.wanted, rows = len(draft.tokens), rows - len(draft.tokens)
                chosen.append(sequence)
            else:
                draft.clear(draft.computed)
        return chosen

    def _wants_draft(self, batch: Batch, sequence: Sequence, cost: float) -> bool:
        draft, speculation, length = sequence.draft, self._speculation, len(sequence.tokens)
        if (room := _room(sequence)) <= 0:
            return False
        most = min(speculation.tokens, room)
        if speculation.draft_model:
            most = min(most, speculation.draft_context - length)
        # A draft model fares much alike on every sequence. N-grams depend on whether this very one repeats itself.
        prior = self._acceptance.chance(_FIRST_CHANCE) if speculation.draft_model else _FIRST_CHANCE
        wanted, saving = best_length(draft.acceptance.chance(prior), cost, most)
        if wanted and speculation.draft_model:
            # It must first read what it has missed. Every running stream waits for that, and only this one gains.
            batch.find_drafted(sequence)
            steps = (length - draft.computed) * speculation.draft_cost / self._times.cheap_rows
            if steps * len(batch.running) > (room + 1) * saving:
                return False
        draft.wanted = wanted if wanted and batch.reserve(sequence, length + wanted) else 0
        return draft.wanted > 0


def _room(sequence: Sequence) -> int:
    """For how many draft tokens."""
    choice = sequence.choice
    if sequence.remaining != 1 or not choice.generated or sequence.draft.barred or sequence.mask is None:
        return 0
    if choice.matcher and not choice.matcher.quick:
        return 0
    return sequence.request.max_new_tokens - choice.generated - 1
