"""Rank 0's part of a step: what to draw for each sequence, and the text of what was drawn."""

import hashlib
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tokenloom_common.decoding import Decoding
from tokenloom_common.detokenizer import Detokenizer, Vocabulary
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.backends.interface import Draw, Drawn, Score

_NOISE_SOURCE = struct.Struct("<QII")
_HASH = hashlib.blake2b(digest_size=8)  # A copy of it is cheaper than a new one.
_NO_HISTORY = np.zeros(0, np.int32)


def noise_key(seed: int, choice: int, position: int) -> int:
    """With a token's id, this is all that its noise depends on, so there is no random state to save."""
    (hashed := _HASH.copy()).update(_NOISE_SOURCE.pack(seed, choice, position))
    return int.from_bytes(hashed.digest())


def sampled_after(step: wire.Step, span: wire.Span) -> range:
    """For each row of the span that samples, how many draft tokens come before what it draws."""
    drafted = len(span.draft_tokens)
    return range(drafted if step.draft else 0, drafted + 1) if span.sample else range(0)


def repeats(tokens: NDArray[np.int32], size: int) -> list[int]:
    """The tokens that would end a run of this size which is already there."""
    runs = max(0, len(tokens) - size + 1)
    alike = np.ones(runs, bool)
    for at in range(size - 1):
        if not alike.any():
            return []
        alike &= tokens[at : at + runs] == tokens[runs + at]
    return list(map(int, np.flatnonzero(np.bincount(tokens[size - 1 :][alike]))))


class _Sequence:
    """Derived from an admission alone, so it can be rebuilt after a preemption."""

    def __init__(self, admit: wire.Admit, vocabulary: Vocabulary, never: list[int]) -> None:
        self.decoding = decoding = Decoding.from_json(admit.decoding)
        self.choice, self.slot, self.never = admit.choice, admit.slot, never
        self.prompt_length = admit.prompt_length
        self.tokens = np.array(admit.tokens, dtype=np.int32)  # With room to grow.
        self.length = len(self.tokens)
        self.top_logprobs = decoding.top_logprobs if decoding.logprobs else None
        bans = decoding.bad_words or decoding.no_repeat_ngram_size or decoding.min_new_tokens
        self.looks_back = bool(bans or decoding.sampling.penalized)  # Otherwise `tokens` does not grow.
        self.virtual = admit.virtual_tokens
        prompt = admit.tokens[self.virtual : self.prompt_length]
        self.detokenizer = Detokenizer(vocabulary, prompt, self.decoding.skip_special_tokens, self.decoding.new_text)
        for id in admit.tokens[self.prompt_length :]:
            self.detokenizer.add(id)
        self.bad_endings: dict[tuple[int, ...], list[int]] = {}  # By the tokens that lead up to them.
        for *start, last in self.decoding.bad_words:
            self.bad_endings.setdefault(tuple(start), []).append(last)
        self.bad_start_lengths = set(map(len, self.bad_endings))

    def draw(self, known: int, carried: bool, mask: bytes = b"", drafted: Sequence[int] = ()) -> Draw:
        """After the first `known` tokens, and then the draft tokens or a token that is still on the device.

        The last step's answer may append that token at any moment, so nothing here may look beyond `known`.
        """
        decoding, history, prompt_length, banned = self.decoding, _NO_HISTORY, 0, self.never
        if self.looks_back:
            history, prompt_length = self.tokens[self.virtual : known], self.prompt_length - self.virtual
            if drafted:
                history = np.concatenate([history, drafted], dtype=np.int32)
            banned = self._banned(history, carried)
        key = noise_key(decoding.seed, self.choice, known + len(drafted) + carried)
        values = decoding.sampling, key, history, prompt_length, banned, self.top_logprobs, mask, self.slot, carried
        return tuple.__new__(Draw, (*values, decoding.adjusted_top))  # Its constructor would add a Python call.

    def _banned(self, history: NDArray[np.int32], carried: bool) -> list[int]:
        decoding, output, banned = self.decoding, history[self.prompt_length - self.virtual :], list(self.never)
        for length in self.bad_start_lengths:
            if length <= len(output):
                banned += self.bad_endings.get(tuple(output[len(output) - length :].tolist()), ())
        if decoding.no_repeat_ngram_size:
            banned += repeats(history, decoding.no_repeat_ngram_size)
        if len(output) + carried < decoding.min_new_tokens:
            banned += decoding.end_ids
        return banned

    def append(self, id: int) -> str:
        if self.looks_back:
            if self.length == len(self.tokens):
                self.tokens = np.pad(self.tokens, (0, 256 + self.length // 4))
            self.tokens[self.length] = id
            self.length += 1
        return self.detokenizer.add(id)


# A span's sequence, and the span itself unless it draws just one token.
_Part = tuple[_Sequence, wire.Span | None]
Reader = Callable[[Iterable[Drawn | None]], wire.Result]


@lru_cache(1 << 15)
def _one_token(id: int, text: str) -> bytes:
    return wire.Result(spans=[wire.SpanResult(sampled=[wire.Token(id=id, text=text)])]).SerializeToString()


class Sampler:
    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        self._vocabulary = Vocabulary(tokenizer)
        self._vocab_size = vocab_size
        # Models often pad their vocabulary with rows that stand for no token.
        self._tokenless = [id for id in range(vocab_size) if tokenizer.id_to_token(id) is None]
        self._sequences: dict[int, _Sequence] = {}

    def draws(self, step: wire.Step) -> tuple[list[Draw | Score], Reader]:
        """One for each row of the step that needs logits, in order, and what makes a result of what they draw.

        The next step's may be asked for before that is called.
        """
        for id in step.drop:
            del self._sequences[id]
        for admit in step.admit:
            self._sequences[admit.sequence] = _Sequence(admit, self._vocabulary, self._tokenless)
        parts: list[_Part] = []
        draws: list[Draw | Score] = []
        for span in step.spans:
            sequence = self._sequences[span.sequence]
            if span.carried:  # It has one token, and no mask. Nearly all of a busy GPU's spans are such.
                draws.append(sequence.draw(span.start, True))
                parts.append((sequence, None))
                continue
            if span.score:
                targets = sequence.tokens[span.start + 1 : span.start + 1 + span.score].tolist()
                draws += [Score(target, sequence.decoding.top_logprobs) for target in targets]
            known = span.start + len(span.tokens) - len(span.draft_tokens)
            for row, drafted in enumerate(sampled_after(step, span)):
                draws.append(
                    sequence.draw(known, False, span.masks[row] if span.masks else b"", span.draft_tokens[:drafted])
                )
            draws_one = span.sample and not (span.score or span.draft_tokens or step.draft)
            parts.append((sequence, None if draws_one else span))
        return draws, partial(self._result, step, parts, draws)

    def _result(
        self, step: wire.Step, parts: list[_Part], draws: list[Draw | Score], drawn: Iterable[Drawn | None]
    ) -> wire.Result:
        """Joined, the bytes of several results are one result with all of their spans."""
        pieces, rows, at = [], list(drawn), 0
        for sequence, span in parts:
            if span is None and sequence.top_logprobs is None and (row := rows[at]):
                pieces.append(_one_token(row[0], sequence.append(row[0])))
                at += 1
                continue
            span = span or wire.Span(sample=True)
            own = slice(at, at := at + span.score + len(sampled_after(step, span)))
            outcome = self._outcome(step.draft, span, sequence, draws[own], rows[own])
            pieces.append(wire.Result(spans=[outcome]).SerializeToString())
        return wire.Result.FromString(b"".join(pieces))

    def _outcome(
        self, draft: bool, span: wire.Span, sequence: _Sequence, draws: list[Draw | Score], rows: list[Drawn | None]
    ) -> wire.SpanResult:
        for at, proposed in enumerate(() if draft else span.draft_tokens):
            if not (row := rows[at]) or row[0] != proposed:
                del rows[at + 1 :]  # They follow a token that was not drawn.
                break
        if None in rows:
            if self._all_banned(draws[len(rows) - 1]):
                return wire.SpanResult(all_banned=True)
            return wire.SpanResult(error="the model's logits for this request are not finite")
        outcome = wire.SpanResult()
        for at, (id, logprob, top) in enumerate(filter(None, rows)):
            sampled = at >= span.score
            text = sequence.append(id) if sampled and not draft else ""
            token = (outcome.sampled if sampled else outcome.scored).add(id=id, logprob=logprob, text=text)
            if top:
                token.top_ids[:], token.top_logprobs[:] = zip(*top, strict=True)
        return outcome

    def _all_banned(self, draw: Draw | Score) -> bool:
        if isinstance(draw, Score):
            return False
        mask = np.frombuffer(draw.mask or b"\xff" * self._vocab_size, np.uint8)
        allowed = np.unpackbits(mask, count=self._vocab_size, bitorder="little")
        allowed[draw.banned] = 0
        return not allowed.any()
