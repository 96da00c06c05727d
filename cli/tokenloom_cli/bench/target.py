"""What the load needs of a server, whatever its protocol."""

from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


@dataclass(frozen=True)
class Request:
    prompt: str | list[int] | Chat
    max_tokens: int
    ignore_eos: bool = False
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})


@dataclass(frozen=True)
class Reply:
    deliveries: list[tuple[float, int]]  # For each message with tokens: its `perf_counter` time, and how many.
    prompt_tokens: int
    cached_tokens: int | None

    @property
    def output_tokens(self) -> int:
        return sum(count for _, count in self.deliveries)


class RequestError(Exception):
    """One request was refused or broke off. The load goes on."""


class Target(Protocol):
    protocol: str
    address: str
    model: str
    vocab_size: int | None

    async def send(self, request: Request) -> Reply:
        """Never retries: that would hide a failure in the latency."""
