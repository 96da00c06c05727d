"""A shard whose KV cache holds token ids, and whose output is a hash of what it reads through a block table.

Any paging fault therefore changes the output.
"""

import sys
import zlib

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire

VOCABULARY = 50


def next_token(context, choice):
    return zlib.crc32(repr((context, choice)).encode()) % VOCABULARY


def logprob(context):
    return -float(zlib.crc32(repr(context).encode()) % 1000)


class FakeShard:
    def __init__(self, window=None):
        self.window = window or sys.maxsize
        self.slots = {}
        self.sequences = {}

    def run(self, step):
        for id in step.drop:
            del self.sequences[id]
        for admit in step.admit:
            assert admit.sequence not in self.sequences
            self.sequences[admit.sequence] = admit, []
        for span in step.spans:
            assert span.tokens
            self.sequences[span.sequence][1].extend(span.new_blocks)
            for position, token in enumerate(span.tokens, span.start):
                self.slots[self._slot(span, position)] = token
        return wire.Result(spans=map(self._answer, step.spans))

    def _slot(self, span, position):
        return self.sequences[span.sequence][1][position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def _answer(self, span):
        admit = self.sequences[span.sequence][0]

        def context(end):
            return [self.slots[self._slot(span, position)] for position in range(max(0, end - self.window), end)]

        result = wire.SpanResult()
        for position in range(span.start + 1, span.start + 1 + span.score):
            result.scored.add(id=admit.tokens[position], logprob=logprob(context(position)))
        if span.sample:
            id = next_token(context(span.start + len(span.tokens)), admit.choice)
            result.sampled.add(id=id, text=f"{id} ")
        return result
