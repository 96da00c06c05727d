"""One row of the input, in OpenAI's batch format."""

import hashlib
import json
import zlib
from dataclasses import dataclass
from typing import Any

ID_PREFIX = "tokenloom-"
_CHAT, _COMPLETIONS, _EMBEDDINGS = _ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_KEYS = "custom_id", "method", "url", "body"
_EXAMPLE = '{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hello"}}'
# What decides a prompt's cached blocks, in the order in which it usually reaches the prompt.
_PROMPT_FIELDS = "model", "cache_salt", "chat_template_kwargs", "tools", "documents", "messages", "prompt", "input"
_CHUNK_BYTES = 64  # About one block of the KV cache.
_MOST_CHUNKS = 4096

CustomId = str | int


class BadRowError(Exception):
    """A row that cannot be sent. The message never quotes a prompt."""

    def __init__(self, code: str, problem: str, custom_id: CustomId | None = None) -> None:
        super().__init__(problem)
        self.code, self.custom_id = code, custom_id


@dataclass(frozen=True)
class Row:
    id: str  # A hash of all that decides the reply, so a line of the output shows which request it answers.
    custom_id: CustomId
    route: str
    body: dict[str, Any]
    seed: int  # For a body that has none.

    @property
    def model(self) -> str:
        """As JSON, since the server has not checked it yet."""
        return json.dumps(self.body.get("model") or "")

    @property
    def takes_template_time(self) -> bool:
        return self.route == _CHAT and self.body.get("template_time") is None

    def request(self, priority: int, template_time: int) -> bytes:
        """Leaves nothing to the server's dice or clock, so the reply is the same whenever the row is sent."""
        defaults = {"priority": priority}
        if self.route != _EMBEDDINGS:
            defaults["seed"] = self.seed
        if self.takes_template_time:
            defaults["template_time"] = template_time
        body = {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}
        return json.dumps(body | {name: value for name, value in defaults.items() if body.get(name) is None}).encode()

    def prefix_key(self) -> bytes:
        """Sorting by it brings together the rows whose prompts start alike. It has two bytes for each chunk."""
        fields = [self.body.get(name) for name in _PROMPT_FIELDS]
        text = json.dumps(fields, ensure_ascii=False, sort_keys=True).encode(errors="replace")
        starts = range(0, len(text), _CHUNK_BYTES)[:_MOST_CHUNKS]
        return b"".join((zlib.crc32(text[at : at + _CHUNK_BYTES]) & 0xFFFF).to_bytes(2) for at in starts)


def parse(line: bytes, batch_seed: int) -> Row:
    try:
        return _row(json.loads(line.decode()), batch_seed)
    except UnicodeDecodeError:
        raise BadRowError("invalid_json_line", "is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg}: column {error.pos + 1}); each line must be one whole object"
        raise BadRowError("invalid_json_line", problem) from None
    except (RecursionError, ValueError):
        raise BadRowError("invalid_json_line", "is nested too deeply, or has a number that is too long") from None


def id_of(*parts: object) -> str:
    return ID_PREFIX + _digest(parts).hex()


def _row(fields: Any, batch_seed: int) -> Row:
    if not isinstance(fields, dict):
        raise BadRowError("invalid_request", f"must be an object, such as {_EXAMPLE}")
    custom_id, method, url, body = map(fields.get, _KEYS)
    if not isinstance(custom_id, CustomId) or isinstance(custom_id, bool) or custom_id == "":
        raise BadRowError("invalid_request", f"needs a custom_id that is a string or an integer, as in {_EXAMPLE}")
    # It may be a setting that was meant for the body.
    if unknown := [key for key, value in fields.items() if key not in _KEYS and value is not None]:
        problem = f"has the key {unknown[0]!a:.100}, and may have only {', '.join(_KEYS)}"
        raise BadRowError("invalid_request", problem, custom_id)
    if method is not None and str(method).upper() != "POST":
        raise BadRowError("invalid_request", "needs the method POST", custom_id)
    # Azure's files leave the version out.
    if (route := "/v1/" + str(url).strip("/").removeprefix("v1/")) not in _ROUTES:
        raise BadRowError("invalid_url", f"needs a url out of {', '.join(_ROUTES)}", custom_id)
    if not isinstance(body, dict):
        raise BadRowError("invalid_request", "needs a body that is an object", custom_id)
    seed = int.from_bytes(_digest([batch_seed, custom_id])[:8]) >> 11  # Any JSON reader keeps 53 bits.
    # The order of a message's keys means nothing, but that of a schema's or a tool's changes the reply.
    content = [(name, json.dumps(body[name], sort_keys=name == "messages")) for name in sorted(body)]
    return Row(id_of(batch_seed, custom_id, route, content), custom_id, route, body, seed)


def _digest(value: object) -> bytes:
    """The same, however the file spells the value."""
    return hashlib.sha256(json.dumps(value).encode()).digest()[:16]
