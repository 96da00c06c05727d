"""On a server's PYTHONPATH, this makes its shard answer every step at once."""

import sys

if "tokenloom_server.main" in sys.orig_argv:
    from tokenloom_common.wire import shard_pb2 as wire
    from tokenloom_server.runner import StepRunner

    WORD = wire.SpanResult(sampled=[wire.Token(id=300, text=" word")])

    def start(self, step):
        result = wire.Result(spans=[WORD if span.sample else wire.SpanResult() for span in step.spans])
        return lambda: result

    StepRunner.start = start
