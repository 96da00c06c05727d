"""The files of a model folder."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tokenloom_common.errors import FatalError, one_line

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX = ".index.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # torch's name for it, if it is one that can be served.


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FatalError(f"{path} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise FatalError(f"{path} cannot be read: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise FatalError(f"{path} does not hold a JSON object")
    return content


def weights_entry(names: Collection[str]) -> str | None:
    """Of a folder's or a repository's files, the index or the single file that decides the weights."""
    return next((name for name in (SAFETENSORS + INDEX, SAFETENSORS, PICKLE + INDEX, PICKLE) if name in names), None)


def weight_files(folder: Path, entry: str) -> list[str]:
    return sorted(set(_weight_map(folder / entry).values())) if entry.endswith(INDEX) else [entry]


def file_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def is_complete(folder: Path) -> bool:
    names = file_names(folder)
    entry = weights_entry(names)
    return entry is not None and names.issuperset(weight_files(folder, entry)) and not names.isdisjoint(TOKENIZER_FILES)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read from the safetensors headers alone."""
    entry = weights_entry(file_names(folder))
    if entry is None:
        raise FatalError(f"{folder} holds no weights: {SAFETENSORS} and {SAFETENSORS + INDEX} are both missing")
    listed = _weight_map(folder / entry) if entry.endswith(INDEX) else {}
    tensors = {}
    for path in (folder / name for name in weight_files(folder, entry)):
        if not path.is_file():
            raise FatalError(f"{path} is missing, though {entry} lists it")
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    if listed.get(name, path.name) == path.name:
                        header = file.get_slice(name)
                        dtype = header.get_dtype()
                        tensors[name] = StoredTensor(path, tuple(header.get_shape()), _DTYPES.get(dtype, dtype))
        except (SafetensorError, OSError) as error:
            raise FatalError(
                f"{path} is damaged or unreadable ({one_line(error)}); delete {path.resolve()} and fetch it again"
            ) from None
    return tensors


def sha256(path: Path) -> str:
    """Free for a file in the Hub's cache, which links it to a blob named by its hash."""
    if path.is_symlink() and _SHA256.fullmatch(path.readlink().name):
        return path.readlink().name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_sha256(text: str) -> bool:
    return bool(_SHA256.fullmatch(text))


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) and "/" not in f for f in weight_map.values()):
        raise FatalError(f"{index} has no weight_map that names files beside it")
    return weight_map
