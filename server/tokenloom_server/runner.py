"""Runs the router's steps on one rank."""

from tokenloom_common.decoding import Decoding, Sampling
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.config import LOGIT_ROWS
from tokenloom_server.models.transformer import Transformer
from tokenloom_server.ops.interface import Backend, Drawn, Span
from tokenloom_server.sampler import Sampler


class StepRunner:
    def __init__(self, model: Transformer, backend: Backend, sampler: Sampler | None) -> None:
        """Only rank 0 has a sampler."""
        self._model = model
        self._backend = backend
        self._sampler = sampler
        self._tables: dict[int, list[int]] = {}

    def run(self, step: wire.Step) -> wire.Result | None:
        tokens, spans, logit_rows = self._lay_out(step)
        draws = self._sampler.draws(step) if self._sampler else []
        if tokens:
            self._model.forward(tokens, spans)
        drawn: list[Drawn | None] = []
        for start in range(0, len(logit_rows), LOGIT_ROWS):
            logits = self._model.logits(logit_rows[start : start + LOGIT_ROWS])
            if self._sampler:
                drawn += self._backend.sample(logits, draws[start : start + LOGIT_ROWS])
        return self._sampler.result(step, drawn) if self._sampler else None

    def warm_up(self) -> None:
        """Touch every weight, thread and gather once, so that a fault shows before a caller's request does."""
        admit = wire.Admit(tokens=[0], prompt_length=1, decoding=Decoding(Sampling(temperature=1)).to_json())
        self.run(wire.Step(admit=[admit], spans=[wire.Span(tokens=[0], new_blocks=[0], sample=True)]))
        self.run(wire.Step(drop=[admit.sequence]))

    def _lay_out(self, step: wire.Step) -> tuple[list[int], list[Span], list[int]]:
        """The step's tokens as flat rows, its spans with whole block tables, and the rows that need logits."""
        for id in step.drop:
            del self._tables[id]
        for admit in step.admit:
            self._tables[admit.sequence] = []
        tokens: list[int] = []
        spans: list[Span] = []
        logit_rows: list[int] = []
        for span in step.spans:
            table = self._tables[span.sequence]
            table += span.new_blocks
            spans.append(Span(span.start, len(span.tokens), table))
            logit_rows += range(len(tokens), len(tokens) + span.score)
            tokens += span.tokens
            if span.sample:
                logit_rows.append(len(tokens) - 1)
        return tokens, spans, logit_rows
