"""What a protocol tells the HTTP server about its routes."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from tokenloom_router.admission.caller import Caller, status_for
from tokenloom_router.api.http.body import Body
from tokenloom_router.api.http.events import Events
from tokenloom_router.errors import InvalidArgumentError, RequestError
from tokenloom_router.output.generation import Generation
from tokenloom_router.requests.request import RawRequest
from tokenloom_router.runtime.service import Service


class TooLargeError(InvalidArgumentError):
    pass


class TooSlowError(InvalidArgumentError):
    pass


@dataclass(frozen=True)
class Protocol:
    name: str
    statuses: Mapping[type[RequestError], int]
    error_body: Callable[[RequestError, int], Any]
    error_type: type
    named_events: bool = False
    tgi_headers: bool = True

    def status_of(self, error: RequestError) -> int:
        return status_for(type(error), self.statuses) or 500


@dataclass(frozen=True)
class Call:
    service: Service
    caller: Caller
    body: Any  # Of the route's type.
    path: Mapping[str, str]
    events: Events
    # Set by a handler that returns only some of the caller's generations. The reply's headers describe these.
    chosen: list[Generation] = field(default_factory=list)

    def generate(self, raws: Sequence[RawRequest], stream: bool) -> AbstractAsyncContextManager[list[Generation]]:
        return self.events.generate(self.service, raws) if stream else self.service.generate(self.caller, raws, False)


@dataclass(frozen=True)
class Route:
    protocol: Protocol
    path: str
    summary: str
    handle: Callable[[Call], Awaitable[str | None]]  # Returns JSON, or else has emitted events.
    reply: Any  # The type of that JSON.
    body: type[Body] | None = None  # A route with a body is a POST.
    event: Any = None  # The type of an event's JSON.
    generates: bool = True  # If it has a body.
