"""The fork server. The launcher starts one on each host, and it forks that host's ranks at every start of the shards.

Importing torch and packing the weights take most of a start, and give the same result each time. So they happen here,
once. A rank shares those pages, and whatever it writes goes to copies of its own. This process starts no gRPC, no
device and no lasting thread of the kernels, since none of them survives a fork.
"""

import gc
import importlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from tokenloom_common.child import Parent
from tokenloom_common.settings import Settings
from tokenloom_server.config import Forked, Loaded, ShardConfig, Start, Stop
from tokenloom_server.ranks import Ranks

if sys.platform == "linux":  # On macOS, a process that has loaded Metal cannot fork, so each rank imports torch itself.
    importlib.import_module("tokenloom_server.rank")


def main(launcher: Parent, _: Settings) -> None:
    # A service manager may signal every process, and open streams still need this one. The launcher ends it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    config, memory, loaded = launcher.receive(ShardConfig), None, {}
    if config.keeps_weights:
        from tokenloom_server.exchange import SharedMemory
        from tokenloom_server.shard import Shard

        memory, own = SharedMemory() if config.settings.shares_memory else None, config.settings.own_ranks

        def load(rank: int) -> Shard:
            config.bind(rank)
            return Shard(config, memory, rank)

        with ThreadPoolExecutor(len(own)) as pool:
            loaded = dict(zip(own, pool.map(load, own), strict=True))
    gc.freeze()  # Or a rank's first collection would write to, and so copy, every page of objects.
    launcher.send(Loaded())
    while True:
        if isinstance(start := launcher.receive(object), Stop):  # It crossed with a `Down`.
            continue
        assert isinstance(start, Start)
        if memory:
            memory.reset()
        with Ranks(config, start.network, launcher, loaded) as ranks:
            launcher.send(Forked())
            down = ranks.watch()
        launcher.send(down)
