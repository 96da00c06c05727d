"""Resolves a model's or an adapter's name, once, to one commit and local files."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Pipe
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    model_info,
    snapshot_download,
    try_to_load_from_cache,
)
from loguru import logger

from tokenloom_cli.hub import client, download, gguf_files, needed_files
from tokenloom_cli.hub.buckets import sources
from tokenloom_cli.hub.needed_files import CONFIG
from tokenloom_cli.loading import pooling, support
from tokenloom_common import object_urls
from tokenloom_common.errors import FatalError, one_line
from tokenloom_common.settings import Settings
from tokenloom_model.checkpoints import model_folder, peft
from tokenloom_model.checkpoints.safetensors import Safetensors
from tokenloom_model.gguf import names as gguf

_HUB_ERRORS = (OSError, httpx2.HTTPError, errors.HFValidationError, client.RateLimitError)


@dataclass(frozen=True)
class Snapshot:
    path: Path  # A folder, or a GGUF file.
    commit: str  # Empty for a local one. For one from object storage, a hash of its URL and its files.


def resolve(
    model_id: str,
    revision: str | None,
    *,
    update: bool,
    show_progress: bool,
    check_config: Callable[[dict[str, Any]], object] = lambda config: None,
    stale_ok: bool = True,
) -> Snapshot:
    """`update` asks for the latest state of a revision or a URL. That gets a folder of its own, beside the old one.

    Without it, a Hub model's full cache is used with no request, and a URL is looked up once in a process. If the
    source cannot be asked, the cache stands in for it only with `stale_ok`.
    """
    if url := object_urls.parse(model_id):
        if revision:
            raise FatalError(f"--revision applies to Hub models, and {url} is in object storage")
        path = sources.model(url, update, stale_ok, show_progress, check_config)
        snapshot = _in_cache(path)
    elif local := _local_model(model_id):
        if revision:
            raise FatalError(f"--revision applies to Hub models, and {model_id} is local")
        path, snapshot = local, Snapshot(local, "")
    else:
        repo, _, quant = model_id.partition(":")
        path = _from_hub(repo, quant, revision, update, show_progress, check_config, stale_ok)
        snapshot = _in_cache(path)
    if path.is_dir():
        check_config(model_folder.read_config(path))
        for folder in filter(Path.is_dir, [path, *(path / name for name in pooling.module_folders(path))]):
            convert_if_pickled(folder)
    return snapshot


def resolve_adapter(source: str, update: bool, check_size: Callable[[int], object] = lambda size: None) -> Path:
    """`source` is a folder, a URL, or a Hub id with an optional "@revision". `update` is as for a model.

    `check_size` may refuse the bytes of a URL's files before any is downloaded.
    """
    if url := object_urls.parse(source):
        return sources.adapter(url, update, check_size)
    if folder := _local_folder(source, hub_id=source.partition("@")[0]):
        return folder
    repo, _, revision = source.partition("@")
    client.configure()
    cached = None
    try:
        config = try_to_load_from_cache(repo, peft.CONFIG, revision=revision or None)
        if isinstance(config, str) and any(
            Path(config).with_name(name).exists() for name in model_folder.ADAPTER_FILES
        ):
            cached = Path(config).parent.absolute()
        if cached and not update:
            return cached
        return client.with_retries(partial(_download_adapter, repo, revision or None), repo, bool(cached))
    except _HUB_ERRORS as error:
        return _cached_despite(error, repo, revision or None, cached)


def download_weights(model_id: str, revision: str | None, show_progress: bool) -> None:
    path = resolve(model_id, revision, update=True, show_progress=show_progress).path
    files = Safetensors.of_folder(path).files if path.is_dir() else list(map(path.with_name, gguf.parts(path.name)))
    with ThreadPool() as pool:
        pool.map(model_folder.verified_sha256, files)
    try:
        if path.is_dir():
            support.find_family(model_folder.read_config(path), Settings(model_id))
    except FatalError as error:
        logger.warning(f"`launcher serve` will refuse this model: {error}")
    logger.bind(folder=str(path)).info(f"{model_id} is downloaded, in {path}")


def _in_cache(path: Path) -> Snapshot:
    return Snapshot(path, next(one.name for one in (path, *path.parents) if one.parent.name == "snapshots"))


def _local_model(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.is_file():
        if gguf.is_gguf(path.name) or _starts_as_gguf(path):
            return path.absolute()
        raise FatalError(f"{name} is a file, and not in GGUF; give the folder that has the model's {CONFIG}")
    if gguf.is_gguf(name) and ":" not in name and not path.is_dir():
        raise FatalError(f"no such file: {name}; a file on the Hub is named as in owner/repo:Q4_K_M")
    folder = _local_folder(name, hub_id=name.partition(":")[0])
    if folder and needed_files.has_only_gguf(names := model_folder.file_names(folder)):
        return folder / gguf.choose(names, "", name, f"{folder}/{{}}")
    return folder


def _starts_as_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _local_folder(name: str, hub_id: str | None = None) -> Path | None:
    """None if it is to be looked for on the Hub, as `hub_id` or as itself."""
    folder, hub_id = Path(name).expanduser(), hub_id or name
    if name and folder.is_dir():
        return folder.absolute()
    if hub_id.startswith(("/", ".", "~")) or hub_id.count("/") > 1 or hub_id.endswith("/") or folder.is_file():
        advice = (
            "; only a Hub model takes :TYPE, so name the file" if Path(name.rpartition(":")[0] or name).is_dir() else ""
        )
        raise FatalError(f"no such folder: {name}{advice}")
    return None


def _from_hub(
    repo: str,
    quant: str,
    revision: str | None,
    update: bool,
    show_progress: bool,
    check_config: Callable[[dict[str, Any]], object],
    stale_ok: bool,
) -> Path:
    client.configure()
    cached = None
    try:
        config = try_to_load_from_cache(repo, CONFIG, revision=revision)
        if not quant and isinstance(config, str) and model_folder.is_complete(Path(config).parent):
            cached = Path(config).parent.absolute()
        cached = cached or gguf_files.cached(repo, quant, revision)
        if constants.HF_HUB_OFFLINE:
            if cached:
                return cached
            name = f"{repo}:{quant}" if quant else repo
            name += f" --revision {revision}" if revision else ""
            raise FatalError(f"{name} is not cached and HF_HUB_OFFLINE is set; run: launcher download-weights {name}")
        if update or not cached:
            fetch = partial(_download, repo, quant, revision, show_progress, check_config)
            return client.with_retries(fetch, repo, bool(cached))
        # Another tool or an older release may have filled the cache, and left out a template or the EOS ids.
        if cached.is_dir() and not _has_small_files(repo, cached):
            client.with_retries(partial(_complete, repo, cached), repo, cached=True)
        return cached
    except _HUB_ERRORS as error:
        return _cached_despite(error, repo, revision, cached if stale_ok else None)


def _cached_despite(error: Exception, repo: str, revision: str | None, cached: Path | None) -> Path:
    cause = _explain(repo, revision, error)
    if not cached:
        raise FatalError(cause) from None
    logger.warning(f"Using {repo} as it is cached, without checking it against the Hub: {cause}")
    return cached


def _explain(repo: str, revision: str | None, error: Exception) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{repo} is gated; accept its terms on the Hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return f"no such folder or Hub model: {repo} (a private model needs HF_TOKEN)"
        case errors.RemoteEntryNotFoundError():
            return f"{repo} on the Hub lacks {CONFIG}, or a file that its index lists"
        case errors.EgressLimitError():
            cause = "the account has used up its allowance of downloads from the Hub"
        case errors.HfHubHTTPError(response=response):
            hint = "; check the name, --revision and HF_TOKEN" if response.is_client_error else ""
            cause = f"the Hub answered {response.status_code} {response.reason_phrase}{hint}"
        case _:
            cause = one_line(error.__cause__ or error)
    return f"{repo} is no folder here, and cannot be downloaded: {cause}"


def _list_files(repo: str, revision: str | None) -> tuple[str, set[str]]:
    """The revision's commit, and its files."""
    info = model_info(repo, revision=revision)
    if info.sha is None:
        raise OSError("the Hub's listing names no commit")
    return info.sha, {file.rfilename for file in info.siblings or ()}


def _small_files(snapshot: Path, names: set[str]) -> set[str]:
    return needed_files.small_files(model_folder.read_config(snapshot), names)


def _has_small_files(repo: str, snapshot: Path) -> bool:
    """Only the commit's listing can tell, since templates may have any names."""
    try:
        names = {file.path for file in get_cached_repo_tree(repo, revision=snapshot.name)}
    except errors.CachedRepoTreeNotFoundError:
        return False
    return all((snapshot / name).exists() for name in _small_files(snapshot, names))


def _fetch_small_files(repo: str, snapshot: Path, names: set[str]) -> None:
    download.fetch_small(repo, snapshot, _small_files(snapshot, names))
    # This stores the commit's listing in the cache. It is not trusted with the files: it hides the Hub's errors.
    snapshot_download(repo, revision=snapshot.name, allow_patterns=CONFIG)


def _complete(repo: str, snapshot: Path) -> None:
    _fetch_small_files(repo, snapshot, _list_files(repo, snapshot.name)[1])


def _download_adapter(repo: str, revision: str | None) -> Path:
    commit, names = _list_files(repo, revision)
    weights = [name for name in model_folder.ADAPTER_FILES if name in names]
    if not weights or peft.CONFIG not in names:
        raise FatalError(f"{repo} on the Hub lacks {peft.CONFIG} or {model_folder.ADAPTER_FILES[0]}")
    download.fetch_verified(repo, commit, weights[0])
    return Path(hf_hub_download(repo, peft.CONFIG, revision=revision)).parent.absolute()


def _download(
    repo: str, quant: str, revision: str | None, show_progress: bool, check_config: Callable[[dict[str, Any]], object]
) -> Path:
    commit, names = _list_files(repo, revision)
    if quant or needed_files.has_only_gguf(names):
        return gguf_files.fetch(repo, revision, commit, gguf.choose(names, quant, repo, f"{repo}:{{}}"), show_progress)
    snapshot = Path(hf_hub_download(repo, CONFIG, revision=commit)).absolute().parent
    check_config(model_folder.read_config(snapshot))
    entry = model_folder.weights_entry(names)
    if entry is None:
        raise FatalError(
            f"{repo} has neither {model_folder.SAFETENSORS} nor {model_folder.PICKLE}, nor an index of either"
        )
    _fetch_small_files(repo, snapshot, names)
    if entry.endswith(model_folder.INDEX):
        hf_hub_download(repo, entry, revision=commit)
    missing = [name for name in model_folder.weight_files(snapshot, entry) if not (snapshot / name).exists()]
    if missing:
        download.fetch_weights(repo, snapshot, missing, show_progress)
    # This points the revision at the commit. It comes last, so that a broken update leaves the old one in use.
    hf_hub_download(repo, CONFIG, revision=revision)
    return snapshot


def convert_if_pickled(folder: Path) -> None:
    entry = model_folder.weights_entry(model_folder.file_names(folder))
    if entry is None or not entry.startswith(model_folder.PICKLE):
        return
    logger.info(f"Converting the .bin weights in {folder} to safetensors")
    command = [sys.executable, "-P", "-m", "tokenloom_cli.hub.convert", str(folder), entry]
    lifeline, held = Pipe(duplex=False)  # The converter ends when this closes, as it does if we are killed.
    with lifeline, held:
        result = subprocess.run(command, stdin=lifeline.fileno(), capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise FatalError(cause or f"converting {folder} ended with status {result.returncode}; it may need more memory")
