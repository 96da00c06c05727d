"""From --speculate and --draft-model to what the router and the shards need for them."""

import hashlib
import json
from dataclasses import replace

from loguru import logger

from tokenloom_cli.hub import snapshots
from tokenloom_cli.loading import model
from tokenloom_common.config import Speculation
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend, Device, Dtype, GenerationConfig, Settings
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.checkpoints.formats import quantization_method
from tokenloom_model.checkpoints.interface import ITEMSIZES
from tokenloom_model.description import Description
from tokenloom_model.families.registry import ALIASES, FAMILIES

_DRAFT_TOKENS = 8
_DRAFT_HEAD_TOKENS = 3  # It is trained to look one token ahead, and guesses worse with each further one.
_DEAREST_DRAFT = 0.5
_COMPACT_BYTES = 1.5
# Computing this many rows takes about as long as reading the weights once: on a CPU until its steps are timed, and by
# a GPU's data sheet.
_CHEAP_ROWS, _CHEAP_GPU_ROWS = 16, 64


def read_draft(settings: Settings, served: model.Model) -> model.Model | None:
    if not settings.draft_model or settings.speculate == 0:
        return served.draft_head
    if served.text.decoder_start:
        raise FatalError("an encoder-decoder takes no --draft-model; --speculate alone drafts from its own output")
    try:
        draft = _read(replace(settings, dtype=served.dtype), settings.draft_model)
    except FatalError as error:
        raise FatalError(f"--draft-model: {error}") from None
    if draft.footprint.heads < settings.shards:
        raise FatalError(f"--num-shard is {settings.shards}, but --draft-model has {draft.footprint.heads} heads")
    ours, theirs = served.text.tokenizer_json, draft.text.tokenizer_json
    if ours != theirs and json.loads(ours)["model"]["vocab"] != json.loads(theirs)["model"]["vocab"]:
        raise FatalError(f"--draft-model needs the served model's vocabulary, and {settings.draft_model} has another")
    return draft


def _read(settings: Settings, source: str) -> model.Model:
    path = snapshots.resolve(source, settings.draft_revision, update=False, show_progress=not settings.json_output).path
    config = model_folder.read_config(path) if path.is_dir() else {}
    if config and config.get("model_type") not in {*FAMILIES, *ALIASES}:
        raise FatalError(f"{source} is of no built-in family, but {config.get('model_type')!r}")
    own = replace(
        settings,
        quantize=None if quantization_method(config) else model.draft_rounding(settings),
        max_total_tokens=None,
        chat_template=None,
        generation_config=GenerationConfig.none,
    )
    draft = model.load(path, own, draft=True)
    if draft.text.decoder_start:
        raise FatalError(f"{source} is an encoder-decoder, and a draft model must be a decoder alone")
    if draft.footprint.state_bytes:
        raise FatalError(f"{source} has recurrent layers, and a draft model may have only attention")
    return draft


def for_shards(draft: model.Model | None) -> Description | None:
    return _description(draft) if draft else None


def for_router(settings: Settings, served: model.Model, draft: model.Model | None) -> Speculation | None:
    source = settings.draft_model or ("the model's own draft head" if draft else "n-grams")
    native, tokens = settings.backend is Backend.native, settings.speculate
    if tokens is None and (draft or (native and served.footprint.generates)):
        tokens = _DRAFT_HEAD_TOKENS if draft and not settings.draft_model else _DRAFT_TOKENS
    if tokens or settings.draft_model:
        logger.info(f"Drafting up to {tokens} tokens a step, from {source}")
    cheap_rows = _CHEAP_GPU_ROWS if settings.device is Device.cuda else _CHEAP_ROWS
    if not (tokens and draft):
        return Speculation(tokens, cheap_rows=cheap_rows, timed=native) if tokens else None
    itemsize = _COMPACT_BYTES if native and served.dtype is Dtype.bfloat16 else ITEMSIZES[served.dtype]
    draft_bytes, served_bytes = (_step_bytes(one, itemsize) for one in (draft, served))
    if not settings.draft_model:  # It also multiplies by the served model's head.
        whole = _description(served)
        head, format = whole.parameters["head.weight"], whole.format("head.weight")
        draft_bytes += head.shape[0] * format.row_bytes(head.shape[1]) if format else head.size * itemsize
    cost = draft_bytes / served_bytes
    message = f"A step of the draft model reads {cost:.0%} of what one of the served model does"
    if cost > _DEAREST_DRAFT and settings.draft_model:
        logger.warning(f"{message}, so it will seldom or never be asked; use a smaller one, or drop --draft-model")
    else:
        logger.info(message)
    return Speculation(
        tokens=tokens,
        draft_model=settings.draft_model or "draft head",
        draft_cost=cost,
        cheap_rows=cheap_rows,
        timed=native,
        draft_context=draft.footprint.context,
        draft_shape=hashlib.sha256(repr(_description(draft).architecture).encode()).hexdigest()[:16],
    )


def _step_bytes(one: model.Model, itemsize: float) -> float:
    """The weights that a step of one row reads, which decide its time."""
    description = _description(one)
    weights: float = description.weight_bytes(itemsize)
    looked_up = not description.architecture.draft_head and not description.one_table
    if looked_up:  # Of the embedding, it reads a single row.
        weights -= description.architecture.vocab_size * description.architecture.hidden * itemsize
    return weights * description.active_parameter_count() / description.parameter_count()


def _description(one: model.Model) -> Description:
    assert isinstance(one.form, Description)
    return one.form
