"""Which of a repository's or a bucket's files a model needs."""

import re
from typing import Any

from tokenloom_cli.loading import pooling
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.gguf import names as gguf

CONFIG = "config.json"
_SMALL_FILES = {
    *model_folder.TOKENIZER_FILES,
    model_folder.MODELOPT_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",  # It may hold a chat template.
    *pooling.FILES,
    "special_tokens_map.json",
    "tokenizer_config.json",
}
# Those of sentence-transformers' modules, such as 1_Pooling/config.json.
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")
SUBFOLDER = re.compile(r"(\d+_\w+|additional_chat_templates)/")  # Where those two kinds lie.


def small_files(config: dict[str, Any], names: set[str]) -> set[str]:
    """Those that it needs beside its config and its weights."""
    # A model's own code is fetched with it, and runs only under --trust-remote-code.
    code = {name for name in names if "auto_map" in config and name.endswith(".py") and "/" not in name}
    modules = set(filter(_MODULE_FILE.fullmatch, names)) if pooling.MODULES in names else set()
    modules -= {
        name.replace(model_folder.SAFETENSORS, model_folder.PICKLE) for name in modules if "safetensors" in name
    }
    return _SMALL_FILES & names | set(filter(_NAMED_TEMPLATE.fullmatch, names)) | code | modules


def has_only_gguf(names: set[str]) -> bool:
    return bool(gguf.models(names)) and not model_folder.weights_entry(names)
