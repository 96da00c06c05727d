"""Reads a model's folder into the descriptions that the router and the shards are given."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loguru import logger

from tokenloom_cli import checkpoint, footprint, support, text_setup
from tokenloom_cli.settings import Dtype, Settings
from tokenloom_common.config import TextSetup
from tokenloom_common.errors import FatalError, flat
from tokenloom_server.config import Fallback
from tokenloom_server.models.description import Description
from tokenloom_server.models.families import Family, bind
from tokenloom_server.models.packing import find_packed, read_packing


@dataclass(frozen=True)
class Model:
    model_type: str
    form: Description | Fallback
    files: dict[str, Path]  # By tensor name.
    dtype: Dtype
    text: TextSetup
    footprint: footprint.Footprint

    @property
    def quantization(self) -> str:
        return "" if isinstance(self.form, Fallback) else self.form.quantization


def load(folder: Path, settings: Settings) -> Model:
    raw = checkpoint.read_config(folder)
    family = support.find_family(raw, settings)
    return _described(folder, raw, family, settings) if family else _fallback(folder, raw, settings)


def _described(folder: Path, raw: dict[str, Any], family: Family, settings: Settings) -> Model:
    if support.has_own_code(raw):
        logger.warning(
            f"Serving this as an ordinary {raw['model_type']} model. To run its own code instead, "
            "pass --backend transformers --trust-remote-code"
        )
    with _reading_config(folder):
        config = support.import_transformers(settings).AutoConfig.for_model(**raw)
        architecture, layout = family(config, settings.max_total_tokens)
    stored = checkpoint.stored_tensors(folder)
    shapes, packing = {name: tensor.shape for name, tensor in stored.items()}, read_packing(raw)
    packing = packing and find_packed(packing, shapes)
    description = bind(architecture, layout, shapes, packing)
    description = replace(description, rounding=settings.quantize.bits if settings.quantize else None)
    packed = packing.weights if packing else {}
    used = {source.name: stored[source.name] for source in description.parameters.values() if source.name not in packed}
    dtype = _dtype(used, settings.dtype)
    used |= {part: stored[part] for name, weight in packed.items() for part in weight.tensors(name).values()}
    return Model(
        model_type=raw["model_type"],
        form=description,
        files={name: tensor.file for name, tensor in used.items()},
        dtype=dtype,
        text=text_setup.load(folder, config, architecture.vocab_size, bool(architecture.encoder), settings),
        footprint=footprint.of_description(description, dtype, settings.num_shard, settings.cpu_embedding),
    )


def _fallback(folder: Path, raw: dict[str, Any], settings: Settings) -> Model:
    stored = checkpoint.stored_tensors(folder)
    # Such a model may also store masks and indices.
    weights = {name: tensor for name, tensor in stored.items() if tensor.dtype in Dtype.__members__}
    dtype = _dtype(weights or stored, settings.dtype)
    parameters = sum(math.prod(tensor.shape) for tensor in weights.values())
    with _reading_config(folder):
        transformers = support.import_transformers(settings)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
        encoder_decoder = bool(config.is_encoder_decoder)
        decoder = config.get_text_config(decoder=True)
        size = footprint.of_fallback(decoder, encoder_decoder, parameters, dtype, settings.max_total_tokens)
    return Model(
        model_type=raw["model_type"],
        form=Fallback(folder, settings.trust_remote_code),
        files={name: tensor.file for name, tensor in stored.items()},
        dtype=dtype,
        text=text_setup.load(folder, config, decoder.vocab_size, encoder_decoder, settings),
        footprint=size,
    )


@contextmanager
def _reading_config(folder: Path) -> Iterator[None]:
    try:
        yield
    except FatalError:
        raise
    except Exception as error:  # transformers' checks raise errors of many kinds.
        raise FatalError(f"{folder / 'config.json'} is not valid: {flat(error)}") from None


def _dtype(tensors: dict[str, checkpoint.StoredTensor], chosen: Dtype | None) -> Dtype:
    checkpoint.require_floats(tensors)
    sizes: Counter[str] = Counter()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return chosen or Dtype(sizes.most_common(1)[0][0])
