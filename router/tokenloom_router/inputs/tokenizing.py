"""Text to token ids and back, with a tokenizer that is never changed after it is loaded."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from tokenloom_common.detokenizer import Detokenizer, Vocabulary
from tokenloom_router.inputs.controls import Controls


class Prompts:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        # A tokenizer file may carry the settings that it was trained with.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary = Vocabulary(self._tokenizer)
        # What the tokenizer puts around a text. Adding it here lets truncation cut the text alone.
        probe = self._tokenizer.encode("a")
        inside = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._before: list[int] = probe.ids[: inside[0]] if inside else probe.ids
        self._after: list[int] = probe.ids[inside[-1] + 1 :] if inside else []

    @property
    def added_count(self) -> int:
        return len(self._before) + len(self._after)

    def encode(self, text: str) -> list[int]:
        # The batch call releases the GIL; the plain one would block the event loop from its thread.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def token_id(self, spelling: str) -> int | None:
        id: int | None = self._tokenizer.token_to_id(spelling)
        return id

    def controls(self, also: Callable[[str], bool]) -> Controls:
        """The special tokens, and the other added tokens whose spelling `also` accepts."""
        return Controls(self._tokenizer, also)

    def with_special_tokens(self, ids: list[int]) -> list[int]:
        return self._before + ids + self._after

    def spans(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.offsets)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return "".join(map(Detokenizer(self.vocabulary, (), skip_special_tokens).add, ids))
