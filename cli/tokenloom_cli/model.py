"""Reads a model's folder into the descriptions that the router and the shards are given."""

import math
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom_cli import checkpoint
from tokenloom_cli.settings import Dtype, GenerationConfig, Settings
from tokenloom_common.config import TextSetup
from tokenloom_common.errors import FatalError
from tokenloom_server.models.description import Description
from tokenloom_server.models.families import bind, find_family

_SAMPLING_FIELDS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")


@dataclass(frozen=True)
class Model:
    model_type: str
    description: Description
    files: dict[str, Path]  # By tensor name.
    dtype: Dtype
    text: TextSetup


def load(folder: Path, settings: Settings) -> Model:
    # transformers starts three times as fast, in a third of the memory, when it cannot see torch.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    from transformers import AutoConfig

    raw = checkpoint.read_json(folder / "config.json")
    family = find_family(raw)
    try:
        config = AutoConfig.for_model(**raw)
        architecture, layout = family(config, settings.max_total_tokens)
    except FatalError:
        raise
    except Exception as error:  # transformers' checks raise errors of many kinds.
        raise FatalError(f"{folder / 'config.json'} is not valid: {_flat(error)}") from None

    stored = checkpoint.stored_tensors(folder)
    description = bind(architecture, layout, {name: tensor.shape for name, tensor in stored.items()})
    used = {source.name: stored[source.name] for source in description.parameters.values()}
    return Model(
        model_type=raw["model_type"],
        description=description,
        files={name: tensor.file for name, tensor in used.items()},
        dtype=_dtype(used, settings.dtype),
        text=_text_setup(folder, config, raw, architecture.vocab_size, settings),
    )


def _dtype(tensors: dict[str, checkpoint.StoredTensor], chosen: Dtype | None) -> Dtype:
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if tensor.dtype not in Dtype.__members__:
            raise FatalError(f"{name} is stored as {tensor.dtype}; only {', '.join(Dtype)} are supported")
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return chosen or Dtype(sizes.most_common(1)[0][0])


def _text_setup(folder: Path, config: Any, raw: dict[str, Any], vocab_size: int, settings: Settings) -> TextSetup:
    from transformers import AutoTokenizer

    # Without its files, transformers would quietly make an empty tokenizer.
    if checkpoint.file_names(folder).isdisjoint(checkpoint.TOKENIZER_FILES):
        raise FatalError(f"{folder / 'tokenizer.json'} is missing")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, local_files_only=True, trust_remote_code=False)
        tokenizer_json = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # tokenizers raises bare Exceptions.
        for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json":
            _optional_json(folder / name)  # Names the file, if one is damaged.
        raise FatalError(f"the tokenizer files in {folder} cannot be read: {_flat(error)}") from None

    generation = _optional_json(folder / "generation_config.json")

    def token_ids(name: str) -> list[int]:
        # From the file: a config class fills in ids of its own, which may be ordinary tokens of this model.
        given = generation.get(name), raw.get(name), getattr(tokenizer, name)
        ids = [id for value in given if value is not None for id in (value if isinstance(value, list) else [value])]
        if not all(isinstance(id, int) for id in ids):
            raise FatalError(f"{name} in {folder} must be a token id or a list of them, but is {given[0]!r}")
        return [id for id in ids if 0 <= id < vocab_size]

    use_defaults = settings.generation_config is GenerationConfig.model
    defaults = {
        name: generation[name] for name in _SAMPLING_FIELDS if use_defaults and generation.get(name) is not None
    }
    for name, value in defaults.items():
        if not isinstance(value, int | float):
            raise FatalError(f"{name} in {folder / 'generation_config.json'} must be a number, but is {value!r}")
    return TextSetup(
        tokenizer_json=tokenizer_json,
        vocab_size=vocab_size,
        bos_token_id=next(iter(token_ids("bos_token_id")), None),
        eos_token_ids=tuple(sorted(set(token_ids("eos_token_id")))),
        sampling_defaults=defaults,
        default_stop=settings.default_stop,
    )


def _optional_json(path: Path) -> dict[str, Any]:
    return checkpoint.read_json(path) if path.exists() else {}


def _flat(error: Exception) -> str:
    return " ".join(str(error).split())
