"""Reads the objects under a URL as the files of a folder."""

import re

from tokenloom_cli.hub import needed_files
from tokenloom_cli.hub.buckets.store import RETRIES, Backoff, Object, Store, StoreError, TransientError
from tokenloom_common.object_urls import ObjectUrl
from tokenloom_model.gguf import names as gguf

_MOST_OBJECTS = 10_000
_LONGEST_NAME = 255  # In bytes, on most file systems.


def read(store: Store, url: ObjectUrl, retries: int = RETRIES) -> dict[str, Object]:
    """By their names within the folder, where those of subfolders end in a slash.

    For a GGUF file, it lists the files whose names start alike, which include its other parts.
    """
    backoff = Backoff(retries)
    while True:
        try:
            return _read(store, url)
        except TransientError as error:
            backoff.wait(error)


def _read(store: Store, url: ObjectUrl) -> dict[str, Object]:
    if gguf.is_gguf(url.key):
        folder = url.key[: url.key.rfind("/") + 1]
        prefixes = [re.sub(r"\d{5}-of-\d{5}\.\w+$", "", url.key)]
    else:
        folder = f"{url.key}/" if url.key else ""
        prefixes = [folder]
    found, count = {}, 0
    while prefixes:
        for one in store.list(prefix := prefixes.pop()):
            if (count := count + 1) > _MOST_OBJECTS:
                raise StoreError(f"it has over {_MOST_OBJECTS:,} objects and folders; name the model's own folder")
            name = one.key.removeprefix(folder)
            if not one.key.startswith(prefix) or not _is_plain(name):
                continue
            if name not in found and needed_files.SUBFOLDER.fullmatch(name):
                prefixes.append(one.key)
            found[name] = one
    return found


def _is_plain(name: str) -> bool:
    """A key is any text, and so may be no file's name, or one outside the folder."""
    parts = name.removesuffix("/").split("/")
    return name.isprintable() and all(
        one not in ("", ".", "..") and len(one.encode()) <= _LONGEST_NAME for one in parts
    )
