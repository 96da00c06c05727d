"""Writes safetensors beside a folder's .bin weights. It runs as a process of its own, since it needs torch."""

import json
import os
import pickle
import secrets
import sys
import threading
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tokenloom_common.errors import FatalError, one_line
from tokenloom_model.checkpoints import model_folder

_WRITER = secrets.token_hex(8)  # Pods that share a cache may have the same process id.


def convert(folder: Path, entry: str) -> None:
    sources = model_folder.weight_files(folder, entry)
    if entry == model_folder.PICKLE:
        _convert_file(folder / entry, folder / model_folder.SAFETENSORS)
        return
    weight_map: dict[str, str] = {}
    for number, source in enumerate(sources, 1):
        target = f"model-{number:05}-of-{len(sources):05}.safetensors"
        weight_map |= dict.fromkeys(_convert_file(folder / source, folder / target), target)
    # The index comes last, so that an interrupted conversion is never taken for a whole one.
    index = folder / (model_folder.SAFETENSORS + model_folder.INDEX)
    _temporary(index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    _temporary(index).replace(index)


def _convert_file(source: Path, target: Path) -> list[str]:
    try:
        state = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise FatalError(f"{source} is damaged or holds more than tensors; loading it could run its code") from None
    except Exception as error:
        raise FatalError(f"{source} cannot be read: {one_line(error)}") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise FatalError(f"{source} does not map names to tensors")
    # Copied, because tied weights share their memory and safetensors refuses that.
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in state.items()}, _temporary(target), {"format": "pt"}
    )
    _temporary(target).replace(target)
    return list(state)


def _temporary(path: Path) -> Path:
    return path.with_suffix(f".{_WRITER}.partial")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        convert(Path(sys.argv[1]), sys.argv[2])
    except FatalError as error:
        sys.exit(str(error))
    except (OSError, SafetensorError) as error:
        sys.exit(f"cannot write safetensors into {sys.argv[1]}: {one_line(error)}")
