"""A rank's process, from just after its fork."""

import contextlib
import gc
from pathlib import Path
from typing import NoReturn

from tokenloom_common.child import Parent
from tokenloom_common.errors import FatalError, one_line
from tokenloom_server.config import Network, RankReady, ShardConfig
from tokenloom_server.group import join_ranks
from tokenloom_server.service import ShardService
from tokenloom_server.shard import Shard, is_out_of_memory


def serve(
    config: ShardConfig, rank: int, loaded: Shard | None, meeting: Network | Path, token: str, parent: Parent
) -> NoReturn:
    _introduce(rank)
    try:
        shard = loaded or Shard(config, None, rank)
        if config.settings.shards > 1:
            join_ranks(config, rank, meeting)
        blocks = shard.start()
    except RuntimeError as error:
        raise MemoryError if is_out_of_memory(error) else error from None
    gc.freeze()  # A full collection would otherwise walk the whole model, in the middle of some step.
    far = meeting.address if isinstance(meeting, Network) and config.settings.host_rank else None
    service = ShardService(shard, token, far)
    parent.send(RankReady(service.address, blocks))
    failure = service.wait_for_failure()
    if is_out_of_memory(failure):
        raise MemoryError
    raise FatalError(f"a step failed on shard {rank}: {one_line(failure)}")


def _introduce(rank: int) -> None:
    """Gives it a name in `top`, and has the kernel kill it rather than the fork server when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(f"shard {rank}")
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 200)))
