"""A reply as server-sent events, which any replica can continue.

Nothing is stored. The events follow from the request and a seed alone, so a replica generates the reply again and
leaves out those that the caller has. For that, each token has its own events, and choices take strict turns.
"""

import asyncio
import secrets
import time
import zlib
from array import array
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from tokenloom_common import fingerprints
from tokenloom_router.admission.caller import Caller
from tokenloom_router.api.http.event_id import HEADER, EventId
from tokenloom_router.errors import FingerprintMismatchError
from tokenloom_router.output.choice import Update
from tokenloom_router.output.generation import Generation
from tokenloom_router.requests.request import OWN_SEEDS, Chat, RawRequest
from tokenloom_router.runtime.service import Service

_MOST_IN_A_WRITE = 64  # Tokens, before the event loop gets on with other work.
_DIVERGED = (
    f"the reply does not begin as it did before this {HEADER}, so it cannot be continued; send the very same request, "
    "to a server with the same fingerprint"
)


class Events:
    def __init__(self, caller: Caller, write: Callable[[bytes], Awaitable[None]], with_ids: bool) -> None:
        self._caller = caller
        self._write = write
        self._with_ids = with_ids
        self._last: EventId | None = None  # That the caller already has.
        self._position = self._checksum = 0
        self._seed, self._weights = secrets.randbelow(OWN_SEEDS), ""
        self._unsent: list[str] = []
        self.created = int(time.time())
        self._begun = False  # Whether there has been an event for the caller.

    @property
    def reply_id(self) -> str:
        return self._last.reply_id if self._last else self._caller.request_id

    @asynccontextmanager
    async def generate(self, service: Service, raws: Sequence[RawRequest]) -> AsyncIterator[list[Generation]]:
        if given := self._caller.headers.get(HEADER.lower(), "").strip():
            self._last = EventId.parse(given)
            self._seed, self.created = self._last.seed, self._last.created
        self._caller.seeded = raws[0].seed is None
        pinned = [self._pinned(raw, at) for at, raw in enumerate(raws)]
        async with service.generate(self._caller, pinned, streamed=True) as generations:
            own = service.fingerprint(generations[0].request.adapter)
            self._weights = fingerprints.weights(own)
            if self._last and self._last.weights != self._weights:
                problem = "other weights began this reply, so it cannot be continued here"
                raise FingerprintMismatchError(f"{problem}; this server's fingerprint is {own}")
            for generation in generations:
                self._sum(generation.request.input)
            yield generations
            await self.flush()  # In here, since a server that is stopping waits only for this block.
        if self._last and self._position < self._last.position:
            raise FingerprintMismatchError(_DIVERGED)

    async def updates(self, generations: Sequence[Generation]) -> AsyncIterator[tuple[int, Update]]:
        """One for each token, with its generation's number. What has been emitted is sent before any wait."""
        sources = [generation.bursts() for generation in generations]
        ready = defaultdict[tuple[int, int], deque[Update]](deque)
        turns = deque((at, choice.index) for at, one in enumerate(generations) for choice in one.outputs)
        in_a_row = 0
        while turns:
            at, _ = turn = turns.popleft()
            while not ready[turn]:
                await self.flush()
                burst = await anext(sources[at])
                ready[at, burst[0].choice] += burst
            if not (update := ready[turn].popleft()).finish:
                turns.append(turn)
            self._sum(token.id for token in update.tokens)
            yield at, update
            if not (in_a_row := (in_a_row + 1) % _MOST_IN_A_WRITE):
                await self.flush()
                await asyncio.sleep(0)

    def emit(self, data: str, name: str = "") -> None:
        self._position += 1
        if self._last and self._position <= self._last.position:
            if self._position == self._last.position and self._checksum != self._last.checksum:
                raise FingerprintMismatchError(_DIVERGED)
            return
        id = EventId(self._position, self._checksum, self._seed, self.created, self._weights, self.reply_id)
        self._add(data, name, f"id: {id}\n" if self._with_ids else "")

    def emit_failure(self, data: str, name: str = "", may_be_first: bool = False) -> None:
        """It has no id, so the caller continues from the event before. Before any event, the status tells instead."""
        if self._begun or may_be_first:
            self._add(data, name, "")

    async def flush(self) -> None:
        if self._unsent:
            text, self._unsent = "".join(self._unsent), []
            await self._write(text.encode())

    def _add(self, data: str, name: str, id_line: str) -> None:
        self._begun = True
        self._unsent.append(f"event: {name}\ndata: {data}\n{id_line}\n" if name else f"data: {data}\n{id_line}\n")

    def _sum(self, ids: Iterable[int]) -> None:
        self._checksum = zlib.crc32(array("I", ids), self._checksum)

    def _pinned(self, raw: RawRequest, at: int) -> RawRequest:
        """With all that the server would choose anew each time."""
        if isinstance(raw.prompt, Chat) and raw.prompt.template_time is None:
            raw = replace(raw, prompt=replace(raw.prompt, template_time=self.created))
        return replace(raw, seed=(self._seed + at) % OWN_SEEDS) if raw.seed is None else raw
