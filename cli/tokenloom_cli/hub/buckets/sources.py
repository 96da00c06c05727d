"""From a URL to a local snapshot of the objects that a model or an adapter needs."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from loguru import logger
from safetensors import SafetensorError, safe_open

from tokenloom_cli.hub import needed_files
from tokenloom_cli.hub.buckets import listing
from tokenloom_cli.hub.buckets.cache import Cache
from tokenloom_cli.hub.buckets.store import RETRIES, ChangedError, Object, Store, StoreError
from tokenloom_common.errors import FatalError, one_line
from tokenloom_common.object_urls import ObjectUrl
from tokenloom_model.checkpoints import model_folder, peft
from tokenloom_model.gguf import names as gguf

_ATTEMPTS = 3  # When objects change during a download.
_RETRIES_IF_CACHED = 1
_EXTRAS = {"s3": "s3", "gs": "gcs"}

# By the cache's folder and the ref. A start asks more than once, and must get one answer.
_resolved: dict[tuple[Path, str], Path] = {}


class _Folder:
    """The objects under a URL, as one listing showed them."""

    def __init__(self, url: ObjectUrl, store: Store, cache: Cache, retries: int, show_progress: bool) -> None:
        self.url, self._store, self._cache, self._show_progress = url, store, cache, show_progress
        self.objects = listing.read(store, url, retries)
        self.names = {name for name in self.objects if not name.endswith("/")}
        self.fetched: dict[str, Object] = {}

    def fetch(self, names: Iterable[str]) -> None:
        wanted = {name: self.require(name) for name in sorted(names)}
        self._cache.fetch(self._store, wanted.values(), self.objects.values(), self._show_progress)
        self.fetched |= wanted

    def fetch_one(self, name: str) -> Path:
        """Returns a folder that has it."""
        self.fetch([name])
        return self._cache.path(self.objects[name]).parent

    def require(self, name: str) -> Object:
        if name not in self.names:
            raise StoreError(f"it lacks {name!r:.300}{self._hint(name)}")
        if not self.objects[name].version:
            raise StoreError(f"the store gives no ETag for {name!r}, so a change to it could not be seen")
        return self.objects[name]

    def check_unchanged(self) -> None:
        """Each object is of one version, but one that arrived early may have been replaced since."""
        now = listing.read(self._store, self.url)
        for name, one in self.fetched.items():
            if now.get(name) != one:
                raise ChangedError(one.key)

    def check_intact(self) -> None:
        """A damaged upload must not replace the last good copy."""
        for name, one in self.fetched.items():
            if problem := _damage(self._cache.path(one)):
                raise StoreError(f"its {name!r:.300} is damaged in the bucket ({problem}); upload it again")

    def _hint(self, name: str) -> str:
        folders = sorted(self.objects.keys() - self.names)
        if name == needed_files.CONFIG and peft.CONFIG in self.names:
            return ", and is an adapter: serve its base model, with --lora-adapters"
        if name in (needed_files.CONFIG, peft.CONFIG) and folders:
            return f"; name one of its folders, such as {self.url}/{folders[-1]}"
        return "" if self.objects or gguf.is_gguf(name) else ", and nothing lies under it; name a folder or a GGUF file"


def model(
    url: ObjectUrl, update: bool, stale_ok: bool, show_progress: bool, check_config: Callable[[dict[str, Any]], object]
) -> Path:
    """A folder, or a GGUF file."""
    snapshot = _resolve(url, "main", lambda folder: _fetch_model(folder, check_config), update, stale_ok, show_progress)
    if (snapshot / needed_files.CONFIG).exists():
        return snapshot
    return min(snapshot.iterdir())  # It has the parts of one GGUF model, and nothing else.


def adapter(url: ObjectUrl, update: bool, check_size: Callable[[int], object]) -> Path:
    return _resolve(
        url,
        "adapter",
        lambda folder: _fetch_adapter(folder, check_size),
        update,
        stale_ok=not update,
        show_progress=False,
    )


def _resolve(
    url: ObjectUrl, ref: str, fetch: Callable[[_Folder], None], update: bool, stale_ok: bool, show_progress: bool
) -> Path:
    """Objects can be overwritten, so the store is asked even if the cache is full."""
    cache = Cache(url)
    if not update and (known := _resolved.get((cache.folder, ref))):
        return known
    cached = cache.latest(ref) if stale_ok else None
    try:
        snapshot = _synchronize(url, cache, ref, fetch, _RETRIES_IF_CACHED if cached else RETRIES, show_progress)
    except (StoreError, OSError) as error:
        if not cached:
            raise FatalError(f"{url} cannot be downloaded: {one_line(error)}") from None
        logger.warning(f"Using {url} as it is cached, which may be out of date: {one_line(error)}")
        snapshot = cached
    _resolved[cache.folder, ref] = snapshot
    return snapshot


def _synchronize(
    url: ObjectUrl, cache: Cache, ref: str, fetch: Callable[[_Folder], None], retries: int, show_progress: bool
) -> Path:
    store, attempts = _open(url), 1
    while True:
        folder = _Folder(url, store, cache, retries, show_progress)
        try:
            fetch(folder)
            folder.check_unchanged()
            return cache.publish(folder.fetched, ref, folder.check_intact)
        except ChangedError:
            if attempts == _ATTEMPTS:
                raise
        attempts += 1
        logger.warning(f"{url} changed during the download; fetching what is new")


def _damage(path: Path) -> str:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, framework="numpy"):  # It checks the header against the file's size.
                pass
        elif path.suffix == ".gguf":
            from tokenloom_model.gguf.reader import read_file  # No other model pays for importing its library.

            read_file(path)
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (SafetensorError, ValueError) as error:
        return one_line(error)
    except (FatalError, RecursionError):
        return "it cannot be parsed"
    return ""


def _open(url: ObjectUrl) -> Store:
    try:
        if url.scheme == "s3":
            from tokenloom_cli.hub.buckets.s3 import S3

            return S3(url.bucket)
        from tokenloom_cli.hub.buckets.gcs import Gcs

        return Gcs(url.bucket)
    except ImportError as error:
        extra = _EXTRAS[url.scheme]
        raise StoreError(f"{url.scheme}:// needs the extra `tokenloom-server[{extra}]` ({one_line(error)})") from None


def _fetch_model(folder: _Folder, check_config: Callable[[dict[str, Any]], object]) -> None:
    if gguf.is_gguf(folder.url.key):
        folder.fetch(gguf.parts(PurePosixPath(folder.url.key).name))
        return
    if needed_files.has_only_gguf(folder.names):
        folder.fetch(gguf.parts(gguf.choose(folder.names, "", str(folder.url), ".../{}")))
        return
    config = model_folder.read_config(folder.fetch_one(needed_files.CONFIG))
    check_config(config)
    if folder.names.isdisjoint(model_folder.TOKENIZER_FILES):
        raise StoreError("it lacks a tokenizer, such as 'tokenizer.json'")
    entry = model_folder.weights_entry(folder.names) or model_folder.SAFETENSORS
    weights = (
        model_folder.weight_files(folder.fetch_one(entry), entry) if entry.endswith(model_folder.INDEX) else [entry]
    )
    folder.fetch({*weights, *needed_files.small_files(config, folder.names)})


def _fetch_adapter(folder: _Folder, check_size: Callable[[int], object]) -> None:
    weights = next((name for name in model_folder.ADAPTER_FILES if name in folder.names), model_folder.ADAPTER_FILES[0])
    check_size(sum(folder.require(name).size for name in (peft.CONFIG, weights)))
    folder.fetch([peft.CONFIG, weights])
