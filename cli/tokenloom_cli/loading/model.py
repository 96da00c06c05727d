"""Reads a model's files into the descriptions that the router and the shards are given."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from tokenloom_cli.loading import pooling, support, text_setup, vision
from tokenloom_common.config import TextSetup
from tokenloom_common.errors import FatalError, flat
from tokenloom_common.settings import Backend, Dtype, Quantize, Settings
from tokenloom_model import footprint
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.checkpoints.formats import open_checkpoint, require_floats
from tokenloom_model.checkpoints.interface import ITEMSIZES, Checkpoint
from tokenloom_model.description import Description, bind, bind_draft_head
from tokenloom_model.families.multimodal import Family
from tokenloom_model.families.registry import ALIASES
from tokenloom_model.gguf.binding import bind_gguf
from tokenloom_model.gguf.configs import read_config as read_gguf_config
from tokenloom_server.config import Fallback


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]  # Its config.json.
    form: Description | Fallback
    checkpoint: Checkpoint
    dtype: Dtype
    text: TextSetup
    footprint: footprint.Footprint
    draft_head: "Model | None" = None
    tower: Description | None = None

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @property
    def quantization(self) -> str:
        return "" if isinstance(self.form, Fallback) else self.form.quantization


def load(path: Path, settings: Settings, draft: bool = False) -> Model:
    """`path` is a folder, or a GGUF file."""
    if path.is_file():
        return _from_gguf(path, settings, draft)
    raw = model_folder.read_config(path)
    family = support.find_family(raw, settings)
    return _from_folder(path, raw, family, settings, draft) if family else _fallback(path, raw, settings)


def _from_folder(folder: Path, raw: dict[str, Any], family: Family, settings: Settings, draft: bool) -> Model:
    if support.has_own_code(raw):
        logger.warning(
            f"Serving this as an ordinary {raw['model_type']} model. To run its own code instead, "
            "pass --backend transformers --trust-remote-code"
        )
    with _reading_config(folder / "config.json"):
        config = _config(raw, settings)
        architecture, layout = family(config, settings.max_total_tokens)
        task = pooling.find(folder, config, architecture)
    checkpoint = open_checkpoint(folder, raw, task.subfolders if task else ())
    description = bind(*(task.of(architecture, layout) if task else (architecture, layout)), checkpoint)
    text = text_setup.load(folder, config, architecture.vocab_size, bool(architecture.encoder), settings)
    if task:
        return _pooling(_described(raw, description, text, settings, draft), task, settings, draft)
    with _reading_config(folder / "config.json"):
        tower = None if draft else vision.find(folder, config, architecture, checkpoint, settings.max_image_tokens)
    model = _described(
        raw, replace(description, architecture=tower.text) if tower else description, text, settings, draft
    )
    if tower:
        model = _with_tower(model, tower, settings)
    if draft or settings.speculate == 0 or settings.draft_model:
        return model
    try:
        if not (head := bind_draft_head(architecture, layout, model.checkpoint)):
            return model
        own = replace(settings, dtype=model.dtype, quantize=draft_rounding(settings))
        return replace(model, draft_head=_described(raw, head, text, own, draft=True))
    except FatalError as error:
        logger.warning(f"The model's draft head is not used: {error}")
        return model


def _pooling(model: Model, task: pooling.Task, settings: Settings, draft: bool) -> Model:
    if draft or settings.speculate or settings.draft_model:
        raise FatalError("this model generates no text, so it has no part in speculation")
    if settings.int8_cache and task.setup.reads_whole:
        raise FatalError("this model keeps no KV cache between steps; drop --kv-cache-dtype")
    size = model.footprint
    if task.longest and not (settings.max_total_tokens or settings.max_input_tokens):
        size = replace(size, context=min(size.context, task.longest))
    setup = task.setup if model.text.chat_template else replace(task.setup, templated=False)
    return replace(model, text=replace(model.text, pooling=setup), footprint=size)


def _with_tower(model: Model, tower: vision.Tower, settings: Settings) -> Model:
    setup, size = tower.setup, model.footprint
    more = footprint.tower_bytes(tower.description, ITEMSIZES[model.dtype], settings.shards, setup.cached_tokens)
    least_step = setup.most_tile_tokens if setup.whole_tiles else 0
    size = replace(size, fixed_bytes=size.fixed_bytes + more, least_step=least_step)
    return replace(model, text=replace(model.text, images=setup), footprint=size, tower=tower.description)


def draft_rounding(settings: Settings) -> Quantize | None:
    """A draft's errors change no output, so it is quantized wherever that is known to be faster."""
    if settings.backend not in (None, Backend.native):
        return None
    return Quantize.int4 if settings.quantize is Quantize.int4 else Quantize.int8


def _from_gguf(path: Path, settings: Settings, draft: bool) -> Model:
    from tokenloom_model.gguf.reader import read_header  # No other model pays for importing its library.

    header = read_header(path)
    with _reading_config(path):
        raw = read_gguf_config(header)
        if not (family := support.find_family(raw, settings)):
            raise FatalError("the fallback reads no GGUF file; drop --backend transformers")
        description = bind_gguf(*family(_config(raw, settings), settings.max_total_tokens), header)
    if settings.dtype is Dtype.auto and description.checkpoint.quantization:  # Only its norms are left, in float32.
        settings = replace(settings, dtype=Dtype.bfloat16)
    return _described(raw, description, text_setup.load_gguf(header, raw["vocab_size"], settings), settings, draft)


def _config(raw: dict[str, Any], settings: Settings) -> Any:
    known = copy.deepcopy(raw) | {"model_type": ALIASES.get(raw["model_type"], raw["model_type"])}
    return support.import_transformers(settings).AutoConfig.for_model(**known)


def _described(
    raw: dict[str, Any], description: Description, text: TextSetup, settings: Settings, draft: bool
) -> Model:
    checkpoint, rounding = description.checkpoint, settings.quantize.bits if settings.quantize else None
    if rounding and checkpoint.quantization and not draft:
        raise FatalError(f"the checkpoint is already in {checkpoint.quantization}; drop --quantize {settings.quantize}")
    description = replace(description, rounding=None if checkpoint.quantization else rounding)
    used = {source.name for source in description.sources.values()}
    dtype = _dtype(checkpoint, [name for name in sorted(used) if not checkpoint.tensors[name].format], settings.dtype)
    size = footprint.of_description(
        description, ITEMSIZES[dtype], settings.shards, settings.cpu_embedding, draft, settings.int8_cache
    )
    return Model(config=raw, form=description, checkpoint=checkpoint, dtype=dtype, text=text, footprint=size)


def _fallback(folder: Path, raw: dict[str, Any], settings: Settings) -> Model:
    checkpoint = open_checkpoint(folder, raw)
    # Such a model may also store masks and indices.
    weights = [name for name, tensor in checkpoint.tensors.items() if tensor.dtype in ITEMSIZES]
    dtype = _dtype(checkpoint, weights or list(checkpoint.tensors), settings.dtype)
    parameters = sum(math.prod(checkpoint.tensors[name].shape) for name in weights)
    with _reading_config(folder / "config.json"):
        transformers = support.import_transformers(settings)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        encoder_decoder = bool(config.is_encoder_decoder)
        decoder = config.get_text_config(decoder=True)
        size = footprint.of_fallback(decoder, encoder_decoder, parameters, ITEMSIZES[dtype], settings.max_total_tokens)
    return Model(
        config=raw,
        form=Fallback(folder),
        checkpoint=checkpoint,
        dtype=dtype,
        text=text_setup.load(folder, config, decoder.vocab_size, encoder_decoder, settings),
        footprint=size,
    )


@contextmanager
def _reading_config(path: Path) -> Iterator[None]:
    try:
        yield
    except FatalError:
        raise
    except Exception as error:  # transformers' checks raise errors of many kinds.
        raise FatalError(f"{path} is not valid: {flat(error)}") from None


def _dtype(checkpoint: Checkpoint, names: list[str], chosen: Dtype) -> Dtype:
    require_floats(checkpoint, names)
    sizes: Counter[str] = Counter()
    for name in names:
        sizes[checkpoint.tensors[name].dtype] += math.prod(checkpoint.tensors[name].shape)
    return Dtype(sizes.most_common(1)[0][0]) if chosen is Dtype.auto else chosen
