"""Runs the router's steps on one rank."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Protocol

import torch.distributed as dist

from tokenloom_common.decoding import Decoding, Sampling
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.adapters import Adapters
from tokenloom_server.backends.interface import Backend, Span
from tokenloom_server.sampler import Sampler, sampled_after
from tokenloom_server.transformer import DraftHead, Transformer
from tokenloom_server.vision.inputs import Tiles

Answer = Callable[[], wire.Result]


class Runner(Protocol):
    def start(self, step: wire.Step) -> Answer | None:
        """Only rank 0 has an answer. Calling it waits for the device, and the next step may start before then."""


def warm_up(runner: Runner, cache_groups: int, encoder_decoder: bool, draft: bool, pools: bool) -> wire.Result | None:
    """Touch every weight, thread and gather once, so that a fault shows before a caller's request does."""
    admit = wire.Admit(tokens=[0], prompt_length=1, decoding=Decoding(Sampling(temperature=1)).to_json())
    if encoder_decoder:
        admit.MergeFrom(wire.Admit(source=[0], encode=True))
    blocks = [wire.NewBlocks(group=group, blocks=[group]) for group in range(cache_groups)]
    span = wire.Span(tokens=[0], sample=True, pool=pools, saves=[wire.StateSave(end=1)])
    answer = runner.start(wire.Step(admit=[admit], new_blocks=blocks, spans=[span]))
    if draft:
        runner.start(wire.Step(spans=[wire.Span(tokens=[0, 0], sample=True)], draft=True))
    if not pools:
        runner.start(wire.Step(drop=[admit.sequence]))
    return answer() if answer else None


class _Sequence:
    def __init__(self, admit: wire.Admit, cache_groups: int) -> None:
        self.admit = wire.Admit()
        self.admit.CopyFrom(admit)  # A part of a message keeps all of it alive, pixels included.
        self.tables = [array("i") for _ in range(cache_groups)]
        # Every step reads these, and a message's fields are slow to read.
        self.adapter, self.slot, self.source_length = admit.adapter, admit.slot, len(admit.source)
        self.tiles = self.admit.tiles


class Sequences:
    """What a rank keeps between steps: the running sequences, and the adapters."""

    def __init__(self, adapters: Adapters, cache_groups: int) -> None:
        self._adapters, self._cache_groups = adapters, cache_groups
        self.running: dict[int, _Sequence] = {}

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            del self.running[id]

    def apply(self, step: wire.Step) -> None:
        if step.HasField("load"):
            self._adapters.receive(step.load)
            if dist.is_initialized():
                dist.barrier()  # So that a crash on any rank is seen to be this step's.
        for adapter in step.unload:
            self._adapters.unload(adapter)
        self.forget(step.drop)
        for admit in step.admit:
            self.running[admit.sequence] = _Sequence(admit, self._cache_groups)
        for new in step.new_blocks:
            self.running[new.sequence].tables[new.group].extend(new.blocks)


class StepRunner:
    """Rows that share an adapter are laid side by side, so that its factors are read once for them all."""

    def __init__(
        self, model: Transformer, draft: Transformer | DraftHead | None, backend: Backend, sampler: Sampler | None
    ) -> None:
        """Only rank 0 has a sampler."""
        self._model = model
        self._draft = draft
        self._backend = backend
        self._sampler = sampler
        self._sequences = Sequences(model.adapters, model.cache_groups)

    def start(self, step: wire.Step) -> Answer | None:
        self._sequences.apply(step)
        assert self._backend.latest is None or all(admit.slot < len(self._backend.latest) for admit in step.admit)
        if self._model.images:
            self._model.images.apply(step)
        self._encode(step)
        model = self._draft if step.draft and self._draft else self._model
        logit_rows = self._decode(step, model)
        draws, read = self._sampler.draws(step) if self._sampler else ([], None)
        drawn, most = [], self._backend.logit_rows
        for start in range(0, len(logit_rows), most):
            logits = model.logits(logit_rows[start : start + most])
            if read:
                drawn.append(self._backend.sample(logits, draws[start : start + most]))
        if logit_rows and self._backend.latest is not None and dist.is_initialized():
            dist.broadcast(self._backend.latest, 0)
        if not read:
            return None
        # A step that draws nothing must wait too, or the router would take it for survived, and run on ahead.
        wait = None if drawn else self._backend.fence()

        def answer() -> wire.Result:
            if wait:
                wait()
            return read(chain(*drawn))

        return answer

    def _encode(self, step: wire.Step) -> None:
        tokens: list[int] = []
        spans: list[Span] = []
        for admit in sorted((admit for admit in step.admit if admit.encode), key=lambda admit: admit.adapter):
            one = self._sequences.running[admit.sequence]
            spans.append(Span(0, len(admit.source), one.tables, len(admit.source), admit.adapter))
            tokens += admit.source
        if tokens:
            self._model.encode(tokens, spans)

    def _decode(self, step: wire.Step, model: Transformer | DraftHead) -> list[int]:
        """Returns the rows that need logits, in the order of the step's spans."""
        draft, headed, recurrent = step.draft, isinstance(model, DraftHead), self._model.recurrent
        running, placed = self._sequences.running, []
        for at, span in enumerate(step.spans):
            one = running[span.sequence]
            placed.append((not (span.sample or span.score), one.adapter, at, span, one))
        tokens: list[int] = []
        spans: list[Span] = []
        tiles: list[Tiles] = []
        logit_rows: list[Sequence[int]] = [()] * len(placed)
        for _, adapter, at, span, one in sorted(placed):
            first_row = len(tokens)
            if headed and not span.start:  # The first token has no hidden state before it.
                span = wire.Span(start=1, tokens=span.tokens[1:], sample=span.sample)
            if span.carried:
                tokens.append(~one.slot)
                logit_rows[at] = (first_row,)
            else:
                tokens += span.tokens
                sampled = range(len(tokens) - len(sampled_after(step, span)), len(tokens))
                logit_rows[at] = [*range(first_row, first_row + span.score), *sampled]
            if length := len(tokens) - first_row:
                state, saves = (span.state, [(to.end, to.slot) for to in span.saves]) if recurrent else (0, ())
                values = span.start, length, one.tables, one.source_length, 0 if draft else adapter, state, saves
                spans.append(tuple.__new__(Span, values))  # Its constructor would add a Python call.
                tiles.append(one.tiles)
        if draft:
            tokens = [min(token, model.vocab_size - 1) for token in tokens]
        if tokens:
            model.forward(tokens, spans, sum(map(bool, logit_rows)), tiles)
        return list(chain.from_iterable(logit_rows))
