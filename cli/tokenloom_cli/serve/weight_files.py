"""Makes sure that every load of the weights reads what the fingerprint was made from."""

from collections.abc import Sequence
from concurrent.futures import Future
from multiprocessing.pool import ThreadPool
from pathlib import Path

from tokenloom_common.errors import FatalError
from tokenloom_model.checkpoints.model_folder import verified_sha256


class WeightFiles:
    """It goes by their contents, so a fresh copy of the same weights passes, and other weights never do."""

    def __init__(self, paths: Sequence[Path], threads: int) -> None:
        self._paths, self._threads = paths, threads
        self.begin_check()
        self._first, self._verified = self._hashing, self._identities

    def begin_check(self) -> None:
        """Before a load. The files are hashed beside it."""
        self._identities = [_identity(path) for path in self._paths]
        self._hashing = hashing = Future[list[str]]()
        pool = ThreadPool(self._threads)
        pool.map_async(verified_sha256, self._paths, 1, hashing.set_result, hashing.set_exception)
        pool.close()

    def digests(self) -> dict[Path, str]:
        return dict(zip(self._paths, self._first.result(), strict=True))

    def hashed(self) -> bool:
        """Whether the check has ended. Raises if it has found a change."""
        if not self._hashing.done():
            return False
        for path, first, now in zip(self._paths, self._first.result(), self._hashing.result(), strict=True):
            if first != now:
                raise FatalError(f"{path} has changed since the server started, and its output would too")
        return True

    def unchanged(self) -> bool:
        """Whether the files still hold what they did. Any thread may ask."""
        try:
            if self._verified == [_identity(path) for path in self._paths]:
                return True
            return WeightFiles(self._paths, self._threads).digests() == self.digests()
        except (FatalError, OSError):
            return False

    def check_untouched(self) -> None:
        """After the load and the hashing, which might otherwise have read different contents."""
        for path, identity in zip(self._paths, self._identities, strict=True):
            if _identity(path) != identity:
                raise FatalError(f"{path} was written to while it was being loaded")


def _identity(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError as error:
        raise FatalError(f"{path} is needed to load the weights, but cannot be read: {error.strerror}") from None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
