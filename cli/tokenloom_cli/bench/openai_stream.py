"""From the lines of an OpenAI stream to when its tokens came."""

import json
from typing import Any

from tokenloom_cli.bench.target import Reply, RequestError

_OUTPUTS = ("content", "reasoning_content", "reasoning", "tool_calls")


def error_message(body: dict[str, Any]) -> str:
    error = body.get("error", body)
    return " ".join(str(error.get("message", error) if isinstance(error, dict) else error).split())[:300]


class Transcript:
    def __init__(self) -> None:
        # For each message that shows signs of tokens: its time, and the server's count so far or else 0.
        self._messages: list[tuple[float, int]] = []
        self._usage: dict[str, Any] = {}
        self._finished_at: float | None = None

    def add(self, line: bytes, now: float) -> None:
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            return
        event = json.loads(data.decode())
        if event.get("error"):
            raise RequestError(error_message(event))
        usage = event.get("usage") or {}
        self._usage = usage or self._usage
        for choice in event.get("choices") or ():
            count = usage.get("completion_tokens") or 0
            if count or choice.get("text") or any(map((choice.get("delta") or {}).get, _OUTPUTS)):
                self._messages.append((now, count))
            if choice.get("finish_reason"):
                self._finished_at = now

    def reply(self) -> Reply:
        if self._finished_at is None:
            raise RequestError("the stream ended before the reply did")
        if (total := self._usage.get("completion_tokens")) is None:
            raise RequestError("the server reported no usage, so its tokens cannot be counted")
        times = [at for at, _ in self._messages] or [self._finished_at]
        counts = [count for _, count in self._messages]
        counts = [*counts[:-1], total] if all(counts) else _spread(total, len(times))
        deliveries, before = [], 0
        for at, count in zip(times, counts, strict=True):
            if count > before:
                deliveries.append((at, count - before))
                before = count
        cached = (self._usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Reply(deliveries, int(self._usage["prompt_tokens"]), cached)


def _spread(total: int, messages: int) -> list[int]:
    """Running counts, where only the total is known: one token first, as a prefill gives, and the rest evenly."""
    if messages == 1 or not total:
        return [total] * messages
    # Rounded up, so that a last message that only closes the stream is the one left empty.
    return [1 - (-(total - 1) * at // (messages - 1)) for at in range(messages)]
