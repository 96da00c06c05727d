"""Downloads objects in parts, in parallel, and keeps what has arrived through a kill."""

import hashlib
import os
import threading
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO

from tokenloom_cli.hub import progress
from tokenloom_cli.hub.buckets.store import Backoff, Object, Store, StoreError, TransientError

PART_BYTES = 16 * 2**20
_BUFFER_BYTES = 2**20
_SAVE_SECONDS = 2  # How much of a slow part's work a kill can lose.
_WHOLE = 255


class _Stopped(Exception):
    """Another part has failed, or the user has pressed Ctrl-C."""


class PartialFile:
    """The object's bytes, and after them one byte for each part, which says how much of it is on the disk, out of 255.

    One file holds both, so neither can be deleted or copied without the other.
    """

    def __init__(self, source: Object, stem: Path) -> None:
        self.source, self.path = source, stem.with_suffix(f".{PART_BYTES}")
        self.parts = [range(start, min(start + PART_BYTES, source.size)) for start in range(0, source.size, PART_BYTES)]
        with self.path.open("a+b") as file:
            file.truncate(source.size + len(self.parts))
            file.seek(source.size)
            shares = file.read()
        self.kept = [len(part) * share // _WHOLE for part, share in zip(self.parts, shares, strict=True)]

    def save(self, file: BinaryIO, part: range, received: int) -> None:
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could keep the count and lose the bytes.
        os.pwrite(file.fileno(), bytes([_WHOLE * received // len(part)]), self.source.size + part.start // PART_BYTES)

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
    def __init__(self, target: PartialFile, span: range, kept: int, stop: threading.Event) -> None:
        self._target, self._span, self._stop = target, span, stop
        self.received, self._saved_at = kept, 0.0

    def fetch(self, store: Store) -> None:
        with self._target.path.open("r+b", buffering=_BUFFER_BYTES) as file:
            file.seek(self._span.start + self.received)
            backoff, self._saved_at = Backoff(), time.monotonic()
            while (before := self.received) < len(self._span):
                try:
                    self._read_rest(store, file)
                except TransientError as error:
                    if self.received > before:
                        backoff = Backoff()
                    else:
                        backoff.wait(error, self._stop.wait)
            self._save(file)

    def _save(self, file: BinaryIO) -> None:
        self._target.save(file, self._span, self.received)
        self._saved_at = time.monotonic()

    def _read_rest(self, store: Store, file: BinaryIO) -> None:
        source = self._target.source

        def write(chunk: bytes) -> None:
            if self._stop.is_set():
                raise _Stopped
            if self.received + len(chunk) > len(self._span):
                raise StoreError(f"the store sent more of {source.key!r} than it was asked for")
            self.received += file.write(chunk)
            if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
                self._save(file)

        if self._stop.is_set():
            raise _Stopped
        store.read(source, self._span.start + self.received, self._span.stop, write)
        if self.received < len(self._span):
            raise TransientError(f"the store sent only a part of {source.key!r}")


def download(store: Store, files: list[PartialFile], show_progress: bool) -> None:
    """Fetches what they lack. When it raises an error, no thread is still writing."""
    stop, errors = threading.Event(), list[Exception]()
    parts = [
        _Part(file, span, kept, stop)
        for file in files
        for span, kept in zip(file.parts, file.kept, strict=True)
        if kept < len(span)
    ]
    total = sum(file.source.size for file in files)
    in_whole_parts = sum(sum(file.kept) for file in files) - sum(part.received for part in parts)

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
            progress.wait(done, total, lambda: in_whole_parts + sum(part.received for part in parts), show_progress)
        finally:
            stop.set()
    if errors:
        raise errors[0]
