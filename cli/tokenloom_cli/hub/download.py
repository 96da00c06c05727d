"""Fetches one commit's files into the Hub's cache, in parallel and under one progress display."""

import contextlib
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO

import httpx2
from filelock import FileLock
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from loguru import logger

from tokenloom_cli.hub import progress
from tokenloom_common.errors import FatalError, one_line
from tokenloom_model.checkpoints import model_folder

_WORKERS = 8
_RECONNECTS = 5  # In a row, with no new bytes between them.


class _WeightFile:
    """huggingface_hub starts a file again from nothing after its process has ended. This keeps what has arrived.

    It leaves to the library a file that is too large for plain HTTP, which only Xet can bring.
    """

    def __init__(self, repo: str, snapshot: Path, name: str) -> None:
        self._repo, self._commit, self._name = repo, snapshot.name, name
        self._url = hf_hub_url(repo, name, revision=self._commit)
        metadata = get_hf_file_metadata(self._url)
        if metadata.size is None or not (metadata.etag or "").isalnum():
            raise FatalError(f"the Hub gave no size or hash for {name} of {repo}")
        self.size = metadata.size
        self._blob = snapshot.parents[1] / "blobs" / str(metadata.etag)
        self._needs_xet = self.size > constants.MAX_HTTP_DOWNLOAD_SIZE
        if self._needs_xet and not self._blob.exists() and (constants.HF_HUB_DISABLE_XET or not metadata.xet_file_data):
            remedy = "unset HF_HUB_DISABLE_XET" if constants.HF_HUB_DISABLE_XET else f"{constants.ENDPOINT} lacks it"
            raise FatalError(f"{name} of {repo} has {self.size / 1e9:.0f} GB, and so needs Xet; {remedy}")

    def received(self) -> int:
        with contextlib.suppress(FileNotFoundError):  # It has just been renamed.
            if not self._blob.exists():
                return sum(path.stat().st_size for path in self._unfinished())
        return self.size

    def fetch(self) -> None:
        self._blob.parent.mkdir(exist_ok=True)
        with FileLock(self._blob.with_suffix(".lock")):
            if not self._blob.exists():
                fetch = self._fetch_through_xet if self._needs_xet else self._fetch_over_http
                fetch()
        hf_hub_download(self._repo, self._name, revision=self._commit)  # Finds the blob, and links it.

    def _unfinished(self) -> list[Path]:
        pattern = ".*.incomplete" if self._needs_xet else ".partial"
        return list(self._blob.parent.glob(self._blob.name + pattern))

    def _fetch_through_xet(self) -> None:
        # The library never reuses what a killed download left, and a few such files would fill the disk.
        for path in self._unfinished():
            path.unlink(missing_ok=True)
        fetch_verified(self._repo, self._commit, self._name)

    def _fetch_over_http(self) -> None:
        partial = self._blob.with_suffix(".partial")
        with partial.open("ab") as file:
            self._receive(file)
        try:
            model_folder.verified_sha256(partial)
        except FatalError:
            partial.unlink()
            raise _damaged(self._repo, self._name) from None
        partial.replace(self._blob)

    def _receive(self, file: BinaryIO) -> None:
        furthest, failures = file.tell(), 0
        while file.tell() < self.size:
            try:
                self._append(file)
            except httpx2.TransportError:
                failures = 0 if file.tell() > furthest else failures + 1
                furthest = max(furthest, file.tell())
                if failures > _RECONNECTS:
                    raise
                time.sleep(failures)

    def _append(self, file: BinaryIO) -> None:
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}  # A range counts bytes as they are sent.
        if file.tell():
            headers["Range"] = f"bytes={file.tell()}-"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self._url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:  # A mirror may ignore the range.
                file.seek(0)
                file.truncate()
            for chunk in response.iter_bytes():
                file.write(chunk)
        if file.tell() != self.size:
            raise httpx2.ReadError(f"{self._name} ended after {file.tell():,} of its {self.size:,} bytes")


def fetch_verified(repo: str, commit: str, name: str) -> None:
    """Over HTTP, the library checks only a file's size."""
    path = _fetch(repo, commit, name)
    try:
        model_folder.verified_sha256(path)
    except FatalError:
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise _damaged(repo, name) from None


def fetch_small(repo: str, snapshot: Path, names: set[str]) -> None:
    # This pool's threads are daemons, so Ctrl-C does not wait for them.
    with ThreadPool(_WORKERS) as pool:
        pool.map(lambda name: _fetch(repo, snapshot.name, name), names)


def fetch_weights(repo: str, snapshot: Path, names: list[str], show_progress: bool) -> None:
    with ThreadPool(_WORKERS) as pool:
        files = pool.map(lambda name: _WeightFile(repo, snapshot, name), names)
        total = sum(file.size for file in files)
        left = total - sum(file.received() for file in files)
        logger.info(f"Downloading {left / 1e6:,.0f} MB of weights for {repo}")
        done = pool.map_async(_WeightFile.fetch, files, chunksize=1)
        progress.wait(done, total, lambda: sum(file.received() for file in files), show_progress)


def _fetch(repo: str, commit: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(repo, name, revision=commit))
    except RuntimeError as error:  # Xet raises this for some failures, and an OSError for the rest.
        raise OSError(f"{name}: {one_line(error)}") from None


def _damaged(repo: str, name: str) -> FatalError:
    return FatalError(f"{name} of {repo} arrived damaged; run the command again")
