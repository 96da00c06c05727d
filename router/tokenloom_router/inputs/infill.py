"""Filling in the middle, with a model's own tokens for it."""

from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.inputs.controls import Controls
from tokenloom_router.inputs.tokenizing import Prompts
from tokenloom_router.request import Infill


class _Style(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    layout: str = "{0.prefix}{prefix}{0.suffix}{suffix}{0.middle}"


_STYLES = (
    _Style("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    _Style("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Style("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _Style("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Style("▁<PRE>", "▁<SUF>", "▁<MID>", "{0.prefix} {prefix}{0.suffix}{suffix}{0.middle}"),  # Code Llama
    _Style("[PREFIX]", "[SUFFIX]", "[MIDDLE]", "{0.suffix}{suffix}{0.prefix} {prefix}"),  # Codestral
)
# Models also end a middle with these, which are not always among their EOS ids.
_ENDS = ("<|endoftext|>", "<file_sep>", "<|file_sep|>", "<|file_separator|>", "<|fim_pad|>", "▁<EOT>")


class Infiller:
    def __init__(self, prompts: Prompts) -> None:
        self._prompts = prompts
        self._style = next((one for one in _STYLES if None not in map(prompts.token_id, one[:3])), None)
        self._markers = [id for id in map(prompts.token_id, (self._style or ())[:3]) if id is not None]
        self.end_ids = {id for id in (*self._markers, *map(prompts.token_id, _ENDS)) if id is not None}

    @property
    def available(self) -> bool:
        return self._style is not None

    @cached_property
    def _controls(self) -> Controls:
        return self._prompts.controls(lambda spelling: self._prompts.token_id(spelling) in self.end_ids)

    def encode(self, infill: Infill) -> list[int]:
        if self._style is None:
            raise InvalidArgumentError("infill", "needs fill-in-the-middle tokens, and this model has none")
        prefix, suffix = self._controls.escape([infill.prefix, infill.suffix])
        return self._controls.encode(self._style.layout.format(self._style, prefix=prefix, suffix=suffix))

    def has_markers(self, ids: list[int]) -> bool:
        return self.available and all(ids.count(marker) == 1 for marker in self._markers[:2])

    def cut(self, ids: list[int], length: int) -> list[int]:
        """Cut every text between the markers in proportion. The suffix keeps its start, and the others their ends."""
        opening = next((at for at, id in enumerate(ids) if id not in self._prompts.vocabulary.special_ids), len(ids))
        kept = [at for at, id in enumerate(ids) if at < opening or id in self._markers]
        bounds = [-1, *kept, len(ids)]
        texts = [ids[start + 1 : end] for start, end in pairwise(bounds)]
        room, total = max(0, length - len(kept)), max(1, len(ids) - len(kept))
        shares = pairwise(end * room // total for end in accumulate(map(len, texts), initial=0))
        result: list[int] = []
        for marker, text, (low, high) in zip([None, *(ids[at] for at in kept)], texts, shares, strict=True):
            result += [] if marker is None else [marker]
            result += text[: high - low] if marker == self._markers[1] else text[max(0, len(text) - high + low) :]
        return result
