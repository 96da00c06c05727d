"""Digests of how a request's prompt starts, which decide the replica that it goes to."""

from __future__ import annotations

import hashlib
import hmac
import json
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenloom.v1 import generation_pb2 as pb

# A shorter start is cheap to compute again, and is often boilerplate that unrelated prompts share.
_CHARACTERS, _TOKENS = 512, 128


class Prefixes(NamedTuple):
    digests: Sequence[bytes]  # Of ever longer starts. The first is the same in every turn of a conversation.
    has_replies: bool = False  # Whether it is a chat in which the assistant has spoken.

    @property
    def key(self) -> str:
        """What is hashed to a replica. Proxies may log it, so it is too short to identify a prompt."""
        return self.digests[0][:2].hex()


def of_request(request: object, caller: Sequence[tuple[str, str]], routing_key: str | None) -> Prefixes | None:
    """None if any replica is as good as another. `caller` is the metadata that names the tenant."""
    if routing_key is not None and not isinstance(routing_key, str):
        raise TypeError(f"routing_key must be a string, but is a {type(routing_key).__name__}")
    if isinstance(request, pb.GenerateBatchRequest):
        each = [of_request(one, caller, routing_key) for one in request.requests]
        starts = {one.digests[0] if one else b"" for one in each}
        return Prefixes(list(starts)) if len(starts) == 1 and all(starts) else None
    if not isinstance(request, pb.GenerateRequest):
        return None
    # Without the API key and the salt, nobody can test a guess at the prompt against the digests.
    state = hmac.new(json.dumps([caller, request.cache_salt, routing_key or ""]).encode(), digestmod=hashlib.sha256)
    digests = [state.digest()] if routing_key else []
    for piece in _pieces(request):
        state.update(piece)
        digests.append(state.digest())
    has_replies = any(message.role == "assistant" for message in request.chat.messages)
    return Prefixes(digests, has_replies) if digests else None


def _pieces(request: pb.GenerateRequest) -> Iterator[bytes]:
    """The prompt, cut where it would also be cut if it went on for longer."""
    yield from _chat_pieces(request.chat.messages)
    text = request.prompt or request.infill.prefix
    for end in range(_CHARACTERS, len(text) + 1, _CHARACTERS):
        yield text[end - _CHARACTERS : end].encode()
    ids = request.prompt_token_ids.ids
    for end in range(_TOKENS, len(ids) + 1, _TOKENS):
        yield struct.pack(f"<{_TOKENS}i", *ids[end - _TOKENS : end])


def _chat_pieces(messages: Sequence[pb.ChatMessage]) -> Iterator[bytes]:
    """The first piece reaches into the user's first message, or one system prompt would send every chat one way."""
    first = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
    opening = [piece for message in messages[:first] for piece in _message_pieces(message)]
    for at, message in enumerate(messages[first:]):
        pieces = _message_pieces(message)
        if at == 0:
            size = 0
            while size < _CHARACTERS and (piece := next(pieces, None)):
                opening.append(piece)
                size += len(piece)
            yield b"".join(opening)
        yield from pieces


def _message_pieces(message: pb.ChatMessage) -> Iterator[bytes]:
    yield from _text_pieces(message.content)
    for part in message.parts:
        yield from _text_pieces(part.text)
        if image := part.image or part.image_url.encode():  # Whole, since files of one format start alike.
            yield image
    for call in message.tool_calls:
        yield from _text_pieces(call.name + call.arguments)


def _text_pieces(text: str) -> Iterator[bytes]:
    return (text[start : start + _CHARACTERS].encode() for start in range(0, len(text), _CHARACTERS))
