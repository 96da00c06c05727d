"""On a server's PYTHONPATH, this makes its shards fail in ways that no real request is known to."""

import os
import sys

POISON, GREEDY = 399, 398  # Tokens that crash a shard, and that run it out of memory.
MOST_ROWS = 150

if "tokenloom_server.main" in sys.orig_argv:
    from tokenloom_server.runner import StepRunner

    run = StepRunner.run

    def faulty(self, step):
        starts = {span.tokens[0] for span in step.spans if span.start == 0}
        if POISON in starts:
            os._exit(70)
        if GREEDY in starts and sum(len(span.tokens) for span in step.spans) > MOST_ROWS:
            bytearray(1 << 60)
        return run(self, step)

    StepRunner.run = faulty
