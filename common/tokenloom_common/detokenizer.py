"""From tokens to text, append-only and at a constant cost for each token."""

import codecs
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CONTINUATIONS = {bytes([byte]) for byte in range(0x80, 0xC0)}
# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Vocabulary:
    """Each token's bytes. A token may hold part of a character, so text is assembled from bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._decoders = _decoder_types(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else set()
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)
        self.piece = functools.cache(self._piece)

    def text(self, id: int) -> str:
        """The token on its own, as valid Unicode."""
        return self.piece(id).decode(errors="replace")

    def drops_space_after(self, prompt: Sequence[int]) -> bool:
        """Whether the text that follows this prompt loses the space that its first token begins with."""
        if not self.special_ids.issuperset(prompt):
            return False
        word = self._tokenizer.encode("a", add_special_tokens=False).ids[:1]
        return any(self.piece(id) != self.piece(id, True) for id in word)

    def _piece(self, id: int, first: bool = False) -> bytes:
        token: str | None = self._tokenizer.id_to_token(id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders:
            plain = id in self._added or not _BYTE_OF.keys() >= set(token)
            return token.encode() if plain else bytes(_BYTE_OF[character] for character in token)
        if "ByteFallback" in self._decoders and token != "<0x20>" and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders drop the space before a text's first token, so any other is decoded after a stand-in.
        before = [] if first else ["a"]
        decode = self._tokenizer.decoder.decode if self._tokenizer.decoder else " ".join
        text: str = decode([*before, token])
        return text[len(before) :].encode()


class Detokenizer:
    """The text that follows a prompt. What it has released depends only on the tokens so far."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool, new_text: bool = False
    ) -> None:
        """A `new_text` loses the space that SentencePiece puts before a first word, as one after no text does."""
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._first = new_text or vocabulary.special_ids.issuperset(prompt)
        # A prompt may end up to three bytes into a character, which the output then finishes.
        end = b"".join(map(vocabulary.piece, prompt[-3:]))
        self._unfinished = end[codecs.utf_8_decode(end, "replace")[1] :]
        self._after_prompt = True

    def breaks_character(self, id: int) -> bool:
        """Whether this token would leave the output's last character unfinished, which then appears as U+FFFD."""
        unfinished = self._unfinished and not self._after_prompt
        return bool(unfinished) and self._vocabulary.piece(id)[:1] not in _CONTINUATIONS

    def add(self, id: int) -> str:
        """The text that this token releases."""
        if self._skip_special_tokens and id in self._vocabulary.special_ids:
            return ""
        piece = self._vocabulary.piece(id, True) if self._first else self._vocabulary.piece(id)
        if self._after_prompt and piece[:1] not in _CONTINUATIONS:
            self._unfinished = b""  # The output does not finish it, so those bytes remain the prompt's.
        self._first = self._after_prompt = False
        text, used = codecs.utf_8_decode(data := self._unfinished + piece, "replace")
        self._unfinished = data[used:]
        return text


def _decoder_types(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", [])))
