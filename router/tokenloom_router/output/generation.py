"""A request in flight, as its caller's handler reads it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from tokenloom_router.errors import RequestError
from tokenloom_router.output.choice import Choice, Finish, Token, Update
from tokenloom_router.output.pacer import Pacer
from tokenloom_router.requests.grammars.matcher import Schema
from tokenloom_router.requests.request import Request


class Generation:
    """Buffers what the engine produces, so a step never waits for a reader. The request's token limit bounds it."""

    def __init__(self, id: str, outputs: list[Choice], streamed: bool, arrived_at: float, pacer: Pacer) -> None:
        self.id = id
        self.request: Request = outputs[0].request
        self.outputs = outputs
        self.on_end: Callable[[], None] = lambda: None  # Called once, when the engine is done with it.
        self.validate: Callable[[Schema, str], Awaitable[None]] | None = None  # May raise a RequestError.
        self._unfinished = len(outputs)
        request = self.request
        self._gather = request.tokens_per_message if streamed else request.max_new_tokens
        self._gathering: list[list[Update]] = [[] for _ in outputs]
        self._pacer = pacer if streamed and request.paced else None
        self._begun = False  # The first message is never held.
        self._held = False  # Whether the pacer will send what is gathered.
        self._ready: deque[list[Update]] = deque()
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self.arrived_at = arrived_at
        self.queued_at = self.updated_at = time.monotonic()
        self.started_at: float | None = None
        self.answered_at: float | None = None
        self.finishes: dict[int, Finish] = {}  # By choice.
        self._drawn_at = [0.0] * len(outputs)  # When each choice last had a token.

    @property
    def prompt_logprobs(self) -> list[Token]:
        """Complete once `updates` has yielded anything."""
        return (self.outputs[0].scored or [])[self.request.virtual_tokens :]

    @property
    def cached_tokens(self) -> int:
        return self.outputs[0].cached_tokens or 0

    @property
    def generated_tokens(self) -> int:
        return sum(choice.generated for choice in self.outputs)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.thinking.tokens for choice in self.outputs if choice.thinking)

    @property
    def new_tokens(self) -> int:
        """Without those that it was resumed from."""
        return self.generated_tokens - sum(map(len, self.request.resumed))

    @property
    def ended(self) -> bool:
        return not self._unfinished

    @property
    def seconds_unstarted(self) -> float:
        return 0 if self.started_at else time.monotonic() - self.queued_at

    @property
    def queue_seconds(self) -> float:
        return (self.started_at or (self.updated_at if self.ended else time.monotonic())) - self.queued_at

    @property
    def generation_seconds(self) -> float:
        return self.updated_at - (self.started_at or self.updated_at)

    def start(self) -> None:
        self.started_at = self.started_at or time.monotonic()

    def answer(self) -> bool:
        """Note that a step has produced something for it. Returns whether that is the first time."""
        first = self.answered_at is None
        self.answered_at = self.answered_at or time.monotonic()
        return first

    def gap_before(self, update: Update) -> float | None:
        """Seconds since its choice's last token. None for a first token, and for beams, which come all at once."""
        last, now = self._drawn_at[update.choice], time.monotonic()
        self._drawn_at[update.choice] = now
        return now - last if last and not self.request.beams else None

    def deliver(self, update: Update) -> None:
        self.updated_at = time.monotonic()
        parts = self._gathering[update.choice]
        parts.append(update)
        if update.finish:
            self.finishes[update.choice] = update.finish
            self._send(parts)
            self._finish(1)
        elif self._held or len(parts) < self._gather:
            return
        elif self._pacer and self._begun and not self._pacer.may_send():
            self._held = True
            self._pacer.hold(self._send_held)
        else:
            self._send(parts)

    def _send(self, parts: list[Update]) -> None:
        self._ready.append(parts.copy())
        parts.clear()
        self._begun = True
        self._changed.set()

    def _send_held(self) -> None:
        for parts in filter(None, self._gathering if self._held else ()):
            self._send(parts)
        self._held = False

    def fail(self, error: RequestError) -> None:
        """The reader gets it after what is buffered."""
        self._send_held()
        self._error = self._error or error
        self._changed.set()
        self._finish(self._unfinished)

    def abandon(self, error: RequestError) -> None:
        self.fail(error)
        self._ready.clear()

    def _finish(self, choices: int) -> None:
        if self._unfinished:
            self._unfinished -= choices
            if self.ended:
                self.on_end()

    async def bursts(self) -> AsyncIterator[list[Update]]:
        """Each has the updates of one choice that are to be sent together."""
        unfinished = len(self.outputs)
        while unfinished:
            if self._ready:
                update = (burst := self._ready.popleft())[-1]
                unfinished -= update.finish is not None
                for schema, text in self.outputs[update.choice].to_validate() if update.finish else ():
                    assert self.validate
                    await self.validate(schema, text)
                yield burst
            elif self._error:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()

    async def updates(self) -> AsyncIterator[Update]:
        async for burst in self.bursts():
            yield Update.join(burst) if len(burst) > 1 else burst[0]

    async def choices(self) -> list[Update]:
        """The stream, joined."""
        parts: list[list[Update]] = [[] for _ in self.outputs]
        async for burst in self.bursts():
            parts[burst[0].choice] += burst
        return [Update.join(choice) for choice in parts]
