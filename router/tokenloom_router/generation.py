"""A request in flight, as its caller's handler reads it."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator

from tokenloom_router.errors import RequestError
from tokenloom_router.request import Request
from tokenloom_router.scheduler.sequence import Sequence, Token, Update


class Generation:
    """Buffers what the engine produces, so a step never waits for a reader.

    The buffer is bounded by the request's own token limit, and the request keeps its place in the queue
    until its reader is done.
    """

    def __init__(self, request: Request, sequences: list[Sequence], streamed: bool) -> None:
        self.id = uuid.uuid4().hex
        self.request = request
        self.sequences = sequences
        self._gather = request.tokens_per_message if streamed else request.max_new_tokens
        self._gathering: list[list[Update]] = [[] for _ in sequences]
        self._ready: deque[Update] = deque()
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._queued_at = self._updated_at = time.monotonic()
        self._started_at: float | None = None

    @property
    def prompt_logprobs(self) -> list[Token]:
        """Complete once `updates` has yielded anything."""
        return (self.sequences[0].scored or [])[self.request.virtual_tokens :]

    @property
    def cached_tokens(self) -> int:
        return self.sequences[0].cached_tokens or 0

    @property
    def generated_tokens(self) -> int:
        return sum(sequence.generated for sequence in self.sequences)

    @property
    def queue_seconds(self) -> float:
        return (self._started_at or self._updated_at) - self._queued_at

    @property
    def generation_seconds(self) -> float:
        return self._updated_at - (self._started_at or self._updated_at)

    def start(self) -> None:
        self._started_at = self._started_at or time.monotonic()

    def deliver(self, event: Update | RequestError) -> None:
        self._updated_at = time.monotonic()
        if isinstance(event, RequestError):
            self._error = event
        else:
            parts = self._gathering[event.choice]
            parts.append(event)
            if not event.finish and len(parts) < self._gather:
                return
            self._ready.append(Update.join(parts))
            parts.clear()
        self._changed.set()

    async def updates(self) -> AsyncIterator[Update]:
        unfinished = len(self.sequences)
        while unfinished:
            if self._ready:
                update = self._ready.popleft()
                unfinished -= update.finish is not None
                yield update
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def choices(self) -> list[Update]:
        """The stream, joined."""
        parts: list[list[Update]] = [[] for _ in self.sequences]
        async for update in self.updates():
            parts[update.choice].append(update)
        return [Update.join(choice) for choice in parts]
