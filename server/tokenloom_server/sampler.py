"""Rank 0's part of a step: what to draw for each sequence, and the text of what was drawn."""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from tokenloom_common.decoding import Decoding
from tokenloom_common.detokenizer import Detokenizer, Vocabulary
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.ops.interface import Draw, Drawn, Score


def noise_key(seed: int, choice: int, position: int) -> int:
    """With a token's id, this is all that its noise depends on, so there is no random state to save."""
    return int.from_bytes(hashlib.blake2b(struct.pack("<QII", seed, choice, position), digest_size=8).digest())


def sampled_after(step: wire.Step, span: wire.Span) -> range:
    """For each row of the span that samples, how many guesses come before what it draws."""
    guesses = len(span.guesses)
    return range(guesses if step.draft else 0, guesses + 1) if span.sample else range(0)


class _Sequence:
    """Derived from an admission alone, so it can be rebuilt after a preemption."""

    def __init__(self, admit: wire.Admit, vocabulary: Vocabulary) -> None:
        self.decoding = Decoding.from_json(admit.decoding)
        self.choice = admit.choice
        self.prompt_length = admit.prompt_length
        self.tokens = np.array(admit.tokens, dtype=np.int32)
        self.virtual = admit.virtual_tokens
        prompt = admit.tokens[self.virtual : self.prompt_length]
        self.detokenizer = Detokenizer(vocabulary, prompt, self.decoding.skip_special_tokens)
        for id in admit.tokens[self.prompt_length :]:
            self.detokenizer.add(id)
        self.bad_endings: dict[tuple[int, ...], list[int]] = {}  # By the tokens that lead up to them.
        for *start, last in self.decoding.bad_words:
            self.bad_endings.setdefault(tuple(start), []).append(last)
        self.bad_start_lengths = set(map(len, self.bad_endings))

    def draw(self, never: list[int], mask: bytes, guesses: Sequence[int] = ()) -> Draw:
        tokens = np.concatenate([self.tokens, guesses], dtype=np.int32) if guesses else self.tokens
        decoding, output = self.decoding, tokens[self.prompt_length :]
        banned = list(never)
        for length in self.bad_start_lengths:
            if length <= len(output):
                banned += self.bad_endings.get(tuple(output[len(output) - length :].tolist()), ())
        if len(output) < decoding.min_new_tokens:
            banned += decoding.end_ids
        key = noise_key(decoding.seed, self.choice, len(tokens))
        top_logprobs = decoding.top_logprobs if decoding.logprobs else None
        history, prompt_length = tokens[self.virtual :], self.prompt_length - self.virtual
        return Draw(decoding.sampling, key, history, prompt_length, banned, top_logprobs, mask)

    def append(self, id: int) -> str:
        self.tokens = np.concatenate([self.tokens, [id]], dtype=np.int32)
        return self.detokenizer.add(id)


class Sampler:
    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        self._vocabulary = Vocabulary(tokenizer)
        self._vocab_size = vocab_size
        # Models often pad their vocabulary with rows that stand for no token.
        self._tokenless = [id for id in range(vocab_size) if tokenizer.id_to_token(id) is None]
        self._sequences: dict[int, _Sequence] = {}

    def draws(self, step: wire.Step) -> list[Draw | Score]:
        """One for each row of the step that needs logits, in order."""
        for id in step.drop:
            del self._sequences[id]
        for admit in step.admit:
            self._sequences[admit.sequence] = _Sequence(admit, self._vocabulary)
        draws: list[Draw | Score] = []
        for span in step.spans:
            sequence = self._sequences[span.sequence]
            if span.score:
                targets = sequence.tokens[span.start + 1 : span.start + 1 + span.score].tolist()
                draws += [Score(target, sequence.decoding.top_logprobs) for target in targets]
            for row, guesses in enumerate(sampled_after(step, span)):
                draws.append(sequence.draw(self._tokenless, _mask(span, row), span.guesses[:guesses]))
        return draws

    def result(self, step: wire.Step, drawn: Iterable[Drawn | None]) -> wire.Result:
        rows = iter(drawn)
        return wire.Result(spans=[self._span_result(step, span, rows) for span in step.spans])

    def _span_result(self, step: wire.Step, span: wire.Span, drawn: Iterator[Drawn | None]) -> wire.SpanResult:
        rows = list(islice(drawn, span.score + len(sampled_after(step, span))))
        for at, guess in enumerate(() if step.draft else span.guesses):
            if not (row := rows[at]) or row[0] != guess:
                del rows[at + 1 :]  # They follow a token that was not drawn.
                break
        tokens = [_token(*row) for row in rows if row]
        if len(tokens) < len(rows):
            if span.sample and self._all_banned(span):
                return wire.SpanResult(all_banned=True)
            return wire.SpanResult(error="the model's logits for this request are not finite")
        for token in () if step.draft else tokens[span.score :]:
            token.text = self._sequences[span.sequence].append(token.id)
        return wire.SpanResult(scored=tokens[: span.score], sampled=tokens[span.score :])

    def _all_banned(self, span: wire.Span) -> bool:
        mask = np.frombuffer(_mask(span, 0) or b"\xff" * self._vocab_size, np.uint8)
        allowed = np.unpackbits(mask, count=self._vocab_size, bitorder="little")
        allowed[self._sequences[span.sequence].draw(self._tokenless, b"").banned] = 0
        return not allowed.any()


def _mask(span: wire.Span, row: int) -> bytes:
    return span.masks[row] if span.masks else b""


def _token(id: int, logprob: float, top: Sequence[tuple[int, float]]) -> wire.Token:
    return wire.Token(id=id, logprob=logprob, top_ids=[id for id, _ in top], top_logprobs=[value for _, value in top])
