"""Fetches one commit's files into the Hub's cache, in parallel and under one progress display."""

from multiprocessing.pool import ThreadPool
from pathlib import Path

from filelock import FileLock
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from loguru import logger
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from tokenloom_cli import checkpoint
from tokenloom_common.errors import FatalError

_WORKERS = 8


class _WeightFile:
    """huggingface_hub starts an interrupted file again from nothing. This keeps what has arrived."""

    def __init__(self, repo: str, snapshot: Path, name: str) -> None:
        self._repo, self._commit, self._name = repo, snapshot.name, name
        self._url = hf_hub_url(repo, name, revision=self._commit)
        metadata = get_hf_file_metadata(self._url)
        if metadata.size is None or not (metadata.etag or "").isalnum():
            raise FatalError(f"the Hub gave no size or hash for {name} of {repo}")
        self.size = metadata.size
        self._blob = snapshot.parents[1] / "blobs" / str(metadata.etag)
        self._partial = self._blob.with_suffix(".partial")

    def received(self) -> int:
        try:
            return self._partial.stat().st_size
        except FileNotFoundError:
            return self.size if self._blob.exists() else 0

    def fetch(self) -> None:
        self._blob.parent.mkdir(exist_ok=True)
        with FileLock(self._blob.with_suffix(".lock")):
            if not self._blob.exists():
                with self._partial.open("ab") as file:
                    http_get(
                        self._url, file, resume_size=file.tell(), headers=build_hf_headers(), expected_size=self.size
                    )
                try:
                    checkpoint.verified_sha256(self._partial)
                except FatalError:
                    self._partial.unlink()
                    raise FatalError(f"{self._name} of {self._repo} arrived damaged; run the command again") from None
                self._partial.replace(self._blob)
        hf_hub_download(self._repo, self._name, revision=self._commit)  # Finds the blob, and links it.


def fetch_small(repo: str, snapshot: Path, names: set[str]) -> None:
    # This pool's threads are daemons, so Ctrl-C does not wait for them.
    with ThreadPool(_WORKERS) as pool:
        pool.map(lambda name: hf_hub_download(repo, name, revision=snapshot.name), names)


def mark_absent(snapshot: Path, names: set[str]) -> None:
    """Record in the cache, in its own way, that the commit has no such files."""
    folder = snapshot.parents[1] / ".no_exist" / snapshot.name
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()


def fetch_weights(repo: str, snapshot: Path, names: list[str], show_progress: bool) -> None:
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not (show_progress and console.is_terminal))
    with ThreadPool(_WORKERS) as pool:
        files = pool.map(lambda name: _WeightFile(repo, snapshot, name), names)
        total = sum(file.size for file in files)
        left = total - sum(file.received() for file in files)
        logger.info(f"Downloading {left / 1e6:,.0f} MB of weights for {repo}")
        done = pool.map_async(_WeightFile.fetch, files, chunksize=1)
        with progress:
            task = progress.add_task(repo, total=total, completed=total - left)
            while not done.ready():
                done.wait(0.1)
                progress.update(task, completed=sum(file.received() for file in files))
        done.get()
