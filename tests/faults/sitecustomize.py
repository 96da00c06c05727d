"""On a server's PYTHONPATH, this makes its shards fail in ways that no request is known to, and feigns hardware."""

import os
import sys

POISON, GREEDY = 399, 398  # Tokens that crash a shard, and that run it out of memory.
MOST_ROWS = 150

if "FAULTY" in os.environ and "tokenloom_server.main" in sys.orig_argv:
    from tokenloom_server.runner import StepRunner

    start = StepRunner.start

    def faulty(self, step):
        starts = {span.tokens[0] for span in step.spans if span.start == 0}
        if POISON in starts:
            os._exit(70)
        if GREEDY in starts and sum(len(span.tokens) for span in step.spans) > MOST_ROWS:
            bytearray(1 << 60)
        return start(self, step)

    StepRunner.start = faulty

if "UNTIMED" in os.environ and "tokenloom_router.main" in sys.orig_argv:
    from tokenloom_router.scheduler.speculation.step_times import StepTimes

    StepTimes.add = lambda *_: None

if "tokenloom_server.probe" in sys.orig_argv:
    import json

    import torch

    cards = json.loads(os.environ["CARDS"])
    torch.cuda.is_available, torch.cuda.device_count = lambda: bool(cards), lambda: len(cards)
    torch.cuda.get_device_name = lambda index: cards[index]["name"]
    torch.cuda.get_device_capability = lambda index: divmod(cards[index]["capability"], 10)
    torch.cuda.mem_get_info = lambda index: (cards[index]["free"], cards[index]["total"])

if "NODE_FOR_EACH_CPU" in os.environ and "serve" in sys.orig_argv:
    from tokenloom_cli.serve import numa

    numa.find_nodes = lambda: [numa.Node(cpu, frozenset([cpu])) for cpu in sorted(os.sched_getaffinity(0))]
