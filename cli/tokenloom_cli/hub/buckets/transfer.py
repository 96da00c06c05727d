"""Downloads objects in parts, in parallel, and keeps the finished parts through a kill."""

import hashlib
import os
import threading
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO

from tokenloom_cli.hub import progress
from tokenloom_cli.hub.buckets.store import Backoff, Object, Store, StoreError, TransientError

PART_BYTES = 16 * 2**20
_BUFFER_BYTES = 2**20


class _Stopped(Exception):
    """Another part has failed, or the user has pressed Ctrl-C."""


class PartialFile:
    """The object's bytes, and after them one byte for each part, which is set once that part is on the disk.

    One file holds both, so neither can be deleted or copied without the other.
    """

    def __init__(self, source: Object, stem: Path) -> None:
        self.source, self.path = source, stem.with_suffix(f".{PART_BYTES}")
        self._starts = range(0, source.size, PART_BYTES)
        with self.path.open("a+b") as file:
            file.truncate(source.size + len(self._starts))
            file.seek(source.size)
            done = file.read()
        self.missing = [
            range(start, min(start + PART_BYTES, source.size))
            for start, flag in zip(self._starts, done, strict=True)
            if not flag
        ]

    def mark_done(self, file: BinaryIO, part: range) -> None:
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could keep the flag and lose the part.
        os.pwrite(file.fileno(), b"\1", self.source.size + self._starts.index(part.start))

    def finish(self, folder: Path) -> Path:
        """Moves the whole object into `folder`, where its name is its hash."""
        digest = hashlib.sha256()
        with self.path.open("r+b") as file:
            for start in range(0, self.source.size, _BUFFER_BYTES):
                digest.update(file.read(min(_BUFFER_BYTES, self.source.size - start)))
            file.truncate(self.source.size)  # Only now, so that a kill during the hashing loses nothing.
            os.fsync(file.fileno())
        target = folder / digest.hexdigest()
        if target.exists():  # A running server may have it open, and would take a new file for a changed one.
            self.path.unlink()
        else:
            self.path.replace(target)
        return target


class _Part:
    def __init__(self, target: PartialFile, span: range, stop: threading.Event) -> None:
        self._target, self._span, self._stop = target, span, stop
        self.received = 0

    def fetch(self, store: Store) -> None:
        with self._target.path.open("r+b", buffering=_BUFFER_BYTES) as file:
            file.seek(self._span.start)
            backoff = Backoff()
            while (before := self.received) < len(self._span):
                try:
                    self._read_rest(store, file)
                except TransientError as error:
                    if self.received > before:
                        backoff = Backoff()
                    else:
                        backoff.wait(error, self._stop.wait)
            self._target.mark_done(file, self._span)

    def _read_rest(self, store: Store, file: BinaryIO) -> None:
        source = self._target.source

        def write(chunk: bytes) -> None:
            if self._stop.is_set():
                raise _Stopped
            if self.received + len(chunk) > len(self._span):
                raise StoreError(f"the store sent more of {source.key!r} than it was asked for")
            self.received += file.write(chunk)

        if self._stop.is_set():
            raise _Stopped
        store.read(source, self._span.start + self.received, self._span.stop, write)
        if self.received < len(self._span):
            raise TransientError(f"the store sent only a part of {source.key!r}")


def download(store: Store, files: list[PartialFile], show_progress: bool) -> None:
    """Fetches their missing parts. When it raises an error, no thread is still writing."""
    stop, errors = threading.Event(), list[Exception]()
    parts = [_Part(file, span, stop) for file in files for span in file.missing]
    total = sum(file.source.size for file in files)
    kept = total - sum(len(span) for file in files for span in file.missing)

    def fetch(part: _Part) -> None:
        try:
            if not stop.is_set():
                part.fetch(store)
        except Exception as error:
            errors.append(error)  # The first is the cause of the others.
            stop.set()

    # This pool's threads are daemons, so Ctrl-C does not wait for them.
    with ThreadPool(store.connections) as pool:
        try:
            done = pool.map_async(fetch, parts, chunksize=1)
            progress.wait(done, total, lambda: kept + sum(part.received for part in parts), show_progress)
        finally:
            stop.set()
    if errors:
        raise errors[0]
