"""The flags of TGI's launcher that have no counterpart here, so that its command lines and environments still start."""

import inspect
import os
from typing import Annotated, Any

import typer
from loguru import logger

from tokenloom_common.errors import FatalError

_IGNORED = (
    *("disable_custom_kernels", "disable_grammar_support"),
    *("enable_prefill_logprobs", "env"),
    *("max_batch_size", "max_best_of", "max_client_batch_size", "max_stop_sequences", "max_top_n_tokens"),
    *("max_waiting_tokens", "ngrok_authtoken", "ngrok_edge"),
    *("shard_uds_path", "sharded", "usage_stats", "validation_workers", "waiting_served_ratio"),
    *("watermark_delta", "watermark_gamma"),
)
# Ignoring one of these would change the output, or who can reach the server.
_REFUSED = {
    "ngrok": "the server opens no tunnel",
    "rope_factor": "rotary scaling comes from the model's config.json",
    "rope_scaling": "rotary scaling comes from the model's config.json",
    "tokenizer_config_path": "to replace the chat template, use --chat-template",
    "weights_cache_override": "give the folder as --model-id",
}
_SWITCHES = ("disable_custom_kernels", "disable_grammar_support", "enable_prefill_logprobs", "env", "ngrok")
_NAMES = (*_IGNORED, *_REFUSED, "huggingface_hub_cache")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parameters() -> list[inspect.Parameter]:
    """They are left out of the help."""

    def parameter(name: str) -> inspect.Parameter:
        # Shells and deployments use ENV for ends of their own.
        option = typer.Option(_flag(name), envvar=None if name == "env" else name.upper(), hidden=True)
        kind: Any = bool if name in _SWITCHES else str | None
        default = False if name in _SWITCHES else None
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
        )

    return list(map(parameter, _NAMES))


def apply(values: dict[str, Any]) -> None:
    """Call it before huggingface_hub is imported, which reads its cache's place once."""
    for name, reason in _REFUSED.items():
        if values[name]:
            raise FatalError(f"{_flag(name)} (or {name.upper()}) is not supported: {reason}")
    if cache := values["huggingface_hub_cache"]:
        os.environ["HF_HUB_CACHE"] = cache
    if ignored := [_flag(name) for name in _IGNORED if values[name]]:
        logger.bind(ignored=ignored).info(f"These flags of TGI have no effect here: {' '.join(ignored)}")
