"""A shard whose KV cache holds token ids, and whose output is a hash of what it reads through a block table.

Any paging fault therefore changes the output.
"""

import sys
import zlib

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire

VOCABULARY = 50


def cached(tokens, adapter, source):
    """As in a real model, what is cached for a token depends on the adapter and on the whole source."""
    setting = zlib.crc32(repr((adapter, list(source))).encode())
    return [(token, setting) for token in tokens]


def next_token(context, choice):
    """Often an earlier token, so that n-grams guess some."""
    if len(context) > 3 and zlib.crc32(repr(context).encode()) % 3:
        return context[-3][0]
    return zlib.crc32(repr((context, choice)).encode()) % VOCABULARY


def logprob(context):
    return -float(zlib.crc32(repr(context).encode()) % 1000)


class FakeShard:
    def __init__(self, window=None, miss_every=0):
        """Its draft model is the same model on a cache of its own, but errs at every so many positions."""
        self.miss_every = miss_every
        self.window = window or sys.maxsize
        self.slots = {}
        self.caches = self.slots, {}
        self.sequences, self.latest = {}, {}

    def run(self, step):
        self.slots = self.caches[step.draft]
        for id in step.drop:
            del self.sequences[id]
        for admit in step.admit:
            assert admit.sequence not in self.sequences
            assert admit.slot not in {other.slot for other, _ in self.sequences.values()}
            assert admit.slot <= max(len(self.sequences), *self.latest, 0)
            self.sequences[admit.sequence], self.latest[admit.slot] = (admit, []), None
            if admit.encode:
                self._write(admit, admit.source_blocks, admit.source, 0)
        for span in step.spans:
            assert span.tokens
            admit, blocks = self.sequences[span.sequence]
            blocks.extend(span.new_blocks)
            self._write(admit, blocks, [self.latest[admit.slot]] if span.carried else span.tokens, span.start)
        return wire.Result(spans=[self._answer(span, step.draft) for span in step.spans])

    def misses_at(self, position):
        return bool(self.miss_every) and position % self.miss_every == 0

    def _write(self, admit, blocks, tokens, start):
        for position, value in enumerate(cached(tokens, admit.adapter, admit.source), start):
            self.slots[blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS] = value

    def _read(self, blocks, start, end):
        return [self.slots[blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS] for position in range(start, end)]

    def _answer(self, span, draft):
        admit, blocks = self.sequences[span.sequence]
        source = self._read(admit.source_blocks, 0, len(admit.source))

        def context(end):
            return source + self._read(blocks, max(0, end - self.window), end)

        result = wire.SpanResult()
        for position in range(span.start + 1, span.start + 1 + span.score):
            result.scored.add(id=admit.tokens[position], logprob=logprob(context(position)))
        end, guesses = span.start + len(span.tokens), [] if draft else span.guesses
        for position, guess in enumerate([*guesses, None] if span.sample else [], end - len(guesses)):
            id = next_token(context(position), admit.choice)
            id += draft and self.misses_at(position)
            result.sampled.add(id=id, text=f"{id} ")
            self.latest[admit.slot] = id
            if id != guess:
                break
        return result
