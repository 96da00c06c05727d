"""Whether a model runs as a family, through the fallback, or not at all. Its config.json is enough to say."""

import importlib
from collections.abc import Mapping
from typing import Any

from tokenloom_common import lean
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend, Settings
from tokenloom_model.checkpoints.formats import quantization_method
from tokenloom_model.families import options
from tokenloom_model.families.encoders import CLASSIFIERS
from tokenloom_model.families.multimodal import Family
from tokenloom_model.families.registry import ALIASES, FAMILIES

_MODEL_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")


def import_transformers(settings: Settings) -> Any:
    return lean.import_transformers(hide_torch=not settings.trust_remote_code)  # A model's own code needs it.


def has_own_code(config: Mapping[str, Any]) -> bool:
    return isinstance(classes := config.get("auto_map"), dict) and any(name in classes for name in _MODEL_CLASSES)


def find_family(config: Mapping[str, Any], settings: Settings) -> Family | None:
    """None means the fallback."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise FatalError("config.json has no model_type")
    model_type = ALIASES.get(model_type, model_type)
    method, quantize = quantization_method(config), settings.quantize
    if quantize and method and quantize != method:
        raise FatalError(f"the checkpoint is already quantized, with {method}; drop --quantize {quantize}")
    if quantize and not (method or quantize.bits):
        raise FatalError(f"--quantize {quantize} needs a checkpoint of that kind; int8 and int4 take an ordinary one")
    if model_type in CLASSIFIERS and settings.backend is Backend.transformers:
        raise FatalError(
            f"the fallback only generates text, which {model_type!r} does not; drop --backend transformers"
        )
    if model_type in FAMILIES and settings.backend is not Backend.transformers:
        if config.get("is_causal") is False:
            raise options.unsupported("is_causal", False)
        return FAMILIES[model_type]

    if not (has_own_code(config) and settings.trust_remote_code) and model_type not in _transformers_types(settings):
        if has_own_code(config):
            raise FatalError(f"{model_type!r} needs the model's own code; if you trust it, pass --trust-remote-code")
        raise FatalError(
            f"the architecture {model_type!r} is not supported: "
            "transformers knows no causal or sequence-to-sequence language model of that name, "
            f"and the encoders are {', '.join(CLASSIFIERS)}"
        )
    if method:
        raise FatalError(f"{model_type!r} runs through the fallback, which reads no {method} checkpoint")
    asked = {
        "--quantize": quantize,
        "--kv-cache-dtype": settings.int8_cache,
        "--speculate": settings.speculate,
        "--draft-model": settings.draft_model,
        "--num-shard": settings.shards > 1,
        "--lora-adapters": settings.lora_adapters,
        "--runtime-adapters": settings.runtime_adapters,
    }
    if flag := next((flag for flag, given in asked.items() if given), None):
        cause = "--backend transformers is" if model_type in FAMILIES else f"{model_type!r} runs through"
        raise FatalError(f"{cause} the fallback, which has one shard and no extras; drop {flag}")
    return None


def _transformers_types(settings: Settings) -> set[str]:
    import_transformers(settings)
    # As an attribute of its package, the module would ask for torch, which its tables do not need.
    names = importlib.import_module("transformers.models.auto.modeling_auto")
    return {*names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
