"""One URL's folder in the Hub's cache. It has a repository's layout, so `hf cache` can list and delete it.

    blobs/HASH             an object's contents
    objects/ID/NAME        a link to the blob of one version of one object
    partial/ID.*           an unfinished download
    snapshots/COMMIT/NAME  links to the blobs of one state of the model, which never change
    refs/NAME              the commit that was fetched last

Only downloads take the lock. All else is written in one step, and only if it differs, so a full cache may be read-only.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout
from huggingface_hub import constants
from loguru import logger

from tokenloom_cli.hub.buckets import transfer
from tokenloom_cli.hub.buckets.store import Object, Store, StoreError
from tokenloom_common.object_urls import ObjectUrl


class Cache:
    def __init__(self, url: ObjectUrl) -> None:
        self._url = url
        readable = "-".join(re.findall(r"[A-Za-z0-9]+", f"{url.bucket}/{url.key}"))[-100:].lstrip("-")
        # No Hub id has three parts.
        name = f"models--{url.scheme}--{readable}--{_digest(str(url))[:16]}"
        self.folder = Path(constants.HF_HUB_CACHE).absolute() / name

    def latest(self, ref: str) -> Path | None:
        """The snapshot that `ref` names, if it is whole."""
        if not (reference := self.folder / "refs" / ref).is_file():
            return None
        snapshot = self.folder / "snapshots" / reference.read_text()
        entries = list(snapshot.rglob("*"))
        return snapshot if entries and all(map(Path.exists, entries)) else None

    def path(self, source: Object) -> Path:
        """Where it is once it has been fetched, under its own name."""
        return self.folder / "objects" / _identity(source) / PurePosixPath(source.key).name

    def fetch(self, store: Store, wanted: Iterable[Object], listed: Iterable[Object], show_progress: bool) -> None:
        """Unfinished downloads of objects that are no longer `listed` are deleted."""
        if not (missing := [one for one in wanted if not self.path(one).exists()]):
            return
        for name in "blobs", "partial", "snapshots":
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        with self._locked():
            current = set(map(_identity, listed))
            for path in (self.folder / "partial").iterdir():
                if path.stem not in current:
                    path.unlink()
            if missing := [one for one in missing if not self.path(one).exists()]:
                self._download(store, missing, show_progress)

    def publish(self, objects: Mapping[str, Object], ref: str, check: Callable[[], None]) -> Path:
        """Makes a snapshot of fetched objects, under these names. `check` may refuse one that is not yet in use."""
        blobs = {name: self.folder / "blobs" / self.path(one).readlink().name for name, one in objects.items()}
        # `hf cache` deletes by commit alone, so two URLs with the same files must not share one.
        commit = _digest((str(self._url), sorted((name, blob.name) for name, blob in blobs.items())))[:40]
        snapshot = self.folder / "snapshots" / commit
        if self.latest(ref) != snapshot:
            check()
        for name, blob in blobs.items():
            _link(snapshot / name, blob)
        # This comes last, so that a broken update leaves the old snapshot in use.
        if self.latest(ref) != snapshot:
            (self.folder / "refs").mkdir(exist_ok=True)
            temporary = self.folder / f"ref-{secrets.token_hex(8)}"
            with temporary.open("w") as file:
                file.write(commit)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self.folder / "refs" / ref)
        return snapshot

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.info(f"Waiting for another process that is downloading {self._url}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def _download(self, store: Store, objects: list[Object], show_progress: bool) -> None:
        files = [transfer.PartialFile(one, self.folder / "partial" / _identity(one)) for one in objects]
        left = sum(file.source.size - sum(file.kept) for file in files)
        if left > (free := shutil.disk_usage(self.folder).free):
            raise StoreError(
                f"it needs {left / 1e6:,.0f} MB more, and {self.folder.parent} has {free / 1e6:,.0f} MB free; "
                "delete old weights with `hf cache prune` or `hf cache rm`, or move HF_HOME to a larger disk"
            )
        if left >= 1e6:
            logger.info(f"Downloading {left / 1e6:,.0f} MB from {self._url}")
        transfer.download(store, files, show_progress)
        with ThreadPool() as pool:
            pool.map(lambda file: _link(self.path(file.source), file.finish(self.folder / "blobs")), files, chunksize=1)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _identity(source: Object) -> str:
    return _digest((source.key, source.size, source.version))[:40]


def _link(path: Path, blob: Path) -> None:
    """The link is relative, so each pod may mount the cache where it likes."""
    target = Path(os.path.relpath(blob, path.parent))
    if not (path.is_symlink() and path.readlink() == target):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = blob.parents[1] / f"link-{secrets.token_hex(8)}"
        temporary.symlink_to(target)
        temporary.replace(path)
