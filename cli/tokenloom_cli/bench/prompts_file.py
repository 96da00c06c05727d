"""The user's own prompts."""

import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from tokenloom_cli.bench.target import Chat, Request
from tokenloom_common.errors import FatalError

_MAX_TOKENS = 128


class _Message(BaseModel, extra="forbid"):
    role: str
    content: str


class _Line(BaseModel, extra="forbid"):
    """An unknown key is refused: it may be a misspelling, or a setting that would not be sent."""

    prompt: str | None = Field(None, min_length=1)
    messages: list[_Message] | None = Field(None, min_length=1)
    max_tokens: int | None = Field(None, ge=1, lt=2**31)


def read(path: Path, max_tokens: int | None) -> list[Request]:
    lines, max_tokens = _lines(path), max_tokens or _MAX_TOKENS
    if not lines:
        raise FatalError(f"{path} holds no prompts")
    # One object is enough, or a damaged file of them would be sent as text without a word.
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or any(re.match(r'{\s*"', one) for one in lines.values()):
        return [_request(line, f"{path}, line {number}", max_tokens) for number, line in lines.items()]
    return [Request(line, max_tokens) for line in lines.values()]


def _lines(path: Path) -> dict[int, str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise FatalError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    # Not `splitlines`, which also cuts at separators that a JSON string may hold.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    for number, line in lines.items():
        if "\0" in line:
            raise FatalError(f"{path}, line {number}: holds a NUL character; save the file as UTF-8")
    return lines


def _request(line: str, place: str, max_tokens: int) -> Request:
    try:
        fields = _Line.model_validate_json(line)
    except ValidationError as error:
        first = error.errors()[0]
        if key := ".".join(map(str, first["loc"])):
            problem = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
            raise FatalError(f"{place}: {key}: {problem}") from None
        problem = first["msg"].replace("line 1 ", "")
        raise FatalError(f'{place}: {problem}; each line must be one object, such as {{"prompt": "Hello"}}') from None
    if (fields.prompt is None) == (fields.messages is None):
        raise FatalError(f"{place}: give either prompt or messages")
    prompt = fields.prompt or Chat([message.model_dump() for message in fields.messages or ()])
    return Request(prompt, fields.max_tokens or max_tokens)
