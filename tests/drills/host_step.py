"""`python -m drills.host_step`: rank 0's CPU time for a step of 256 streams on a GPU, with no kernel run."""

import os
import random
import statistics
import tempfile
import time
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import torch
from triton.runtime.interpreter import InterpretedFunction

from drills import shapes
from operations import transformer
from tokenloom_cli.loading import model
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.config import Limits
from tokenloom_common.decoding import Decoding, Sampling
from tokenloom_common.settings import Settings
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.backends.triton.backend import TritonBackend
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.runner import StepRunner
from tokenloom_server.sampler import Sampler

STREAMS, STEPS, LONGEST = 256, 300, 2048


class Idle(Device):
    def record(self, work):
        return lambda: None

    def download(self, tensor):
        tokens = torch.randint(3, 400, tensor.shape, dtype=tensor.dtype)
        return lambda: tokens


def steps(rng):
    """As the router sends them with two in flight."""
    lengths, decoding = [rng.randrange(100, LONGEST - STEPS) for _ in range(STREAMS)], Decoding(Sampling(top_p=0.9))
    for count in range(STEPS):
        step = wire.Step()
        for id, length in enumerate(lengths):
            at = length - 1 + count
            if not count:
                step.admit.add(
                    sequence=id, tokens=[5] * length, prompt_length=length, decoding=decoding.to_json(), slot=id
                )
            if not count or at % BLOCK_TOKENS == 0:
                step.new_blocks.add(sequence=id, blocks=[id] * (1 if count else at // BLOCK_TOKENS + 1))
            step.spans.add(sequence=id, start=at, tokens=[5], sample=True, carried=count > 0)
        yield step.SerializeToString()


def make_runner():
    InterpretedFunction.run = lambda *_, **__: None
    limits = Limits(LONGEST - 1, LONGEST, LONGEST, 0, STREAMS, LONGEST, LONGEST)
    backend = TritonBackend(Idle(torch.device("cpu")), torch.float16, limits, limits.step_rows(False), False)
    with tempfile.TemporaryDirectory() as work:
        loaded = model.load(
            folder := shapes.checkpoint("small", Path(work), torch.float16, "cpu"), Settings(str(folder))
        )
        served, _ = transformer(loaded.form, backend, limits)
    backend.make_pool(STREAMS)
    backend.capture([STREAMS])
    backend.sample = backend._sampler.start  # Past its check.
    return StepRunner(served, None, backend, Sampler(loaded.text.tokenizer_json, loaded.text.vocab_size))


def main():
    torch.set_num_threads(1)
    runner, times, waiting = make_runner(), [], None
    for sent in list(steps(random.Random(0))):
        start = time.process_time()
        answer = runner.start(wire.Step.FromString(sent))
        if waiting:
            assert len(waiting().SerializeToString()) > 4 * STREAMS
        waiting = answer
        times.append(time.process_time() - start)
    print(f"{statistics.median(times) * 1e3:.2f} ms a step")


if __name__ == "__main__":
    main()
