"""Vocabularies that are published as tiktoken keeps them, as byte strings in the order in which they merge.

They are Kimi's `tiktoken.model` and Mistral's `tekken.json`. Neither needs the model's own code.
"""

import base64
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenloom_model.checkpoints import model_folder

# The file does not say how text is split. Kimi's code splits as gpt-oss does, but keeps Chinese characters apart.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_START, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"\p{{Han}}+|{_START}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_START}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_RESERVED = 256


def read(folder: Path, transformers: Any) -> Any | None:
    """transformers' general tokenizer for a folder with such a vocabulary. None for any other folder."""
    names = model_folder.file_names(folder)
    own = model_folder.read_json(folder / "tokenizer_config.json") if "tokenizer_config.json" in names else {}
    options: dict[str, Any] = {}
    if "tiktoken.model" in names and own.get("tokenizer_class") == "TikTokenTokenizer":
        tokenizer = _kimi(folder / "tiktoken.model", own.get("added_tokens_decoder", {}))
    elif "tekken.json" in names and "tokenizer.json" not in names:
        from transformers.integrations.mistral.tokenizer import MistralConverter

        tokenizer = MistralConverter(str(folder / "tekken.json")).converted()
        options = {"bos_token": "<s>", "eos_token": "</s>"}
    else:
        return None
    with tempfile.TemporaryDirectory() as converted:  # transformers finds the templates and settings beside it.
        tokenizer.save(f"{converted}/tokenizer.json")
        for entry in folder.resolve().iterdir():
            if entry.name not in model_folder.TOKENIZER_FILES:
                Path(converted, entry.name).symlink_to(entry)
        wrapper = transformers.TokenizersBackend.from_pretrained(converted, fix_mistral_regex=False, **options)
    wrapper.add_bos_token = "bos_token" in options
    return wrapper


def _kimi(path: Path, named: dict[str, Any]) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, path.read_bytes().splitlines())}
    converter = TikTokenConverter(pattern=KIMI_PATTERN)
    converter.load_tiktoken_bpe = lambda _: ranks  # Its own caches files by their path.
    tokenizer: Tokenizer = converter.converted()
    # The settings name only some of the ids after the ranks, and an added token takes the next free id.
    for id in range(len(ranks), max([len(ranks) + _KIMI_RESERVED, *(int(one) + 1 for one in named)])):
        token = named.get(str(id), {"content": f"<|reserved_token_{id}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=token.get("special", True))])
    return tokenizer
