"""Who is calling, and what became of the call."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tokenloom_router.errors import InvalidArgumentError, RequestError
from tokenloom_router.output.generation import Generation

T = TypeVar("T")

_NAME = re.compile(r"[ -~]{1,128}")
NO_ROUTE = "(no route)"


class NoRouteError(RequestError):
    pass


def status_for(kind: type[BaseException], statuses: Mapping[type[RequestError], T]) -> T | None:
    """A kind of error with no status of its own has that of its nearest base."""
    return next((statuses[base] for base in kind.__mro__ if base in statuses), None)


class Inference(NamedTuple):
    """What a call asks of a model that is served here."""

    operation: str  # "chat", "text_completion", or a task of a model that pools.
    asked_model: str  # One of the server's own names, or empty.
    model: str  # The name that the reply carries.
    streamed: bool = False
    seed: int | None = None  # The caller's own.


@dataclass
class Caller:
    route: str  # One of the server's own names, never the caller's text.
    headers: Mapping[str, str] = field(repr=False)  # By lower-case name.
    generates: bool = False  # Whether the route is one that does.
    certified_name: str | None = None  # From its TLS certificate.
    deadline: float | None = None  # On the monotonic clock, as is the next.
    arrived_at: float = field(default_factory=time.monotonic)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    tenant: str = ""  # Empty until it is known.
    was_paused: bool = False  # Whether it has waited for new weights.
    seeded: bool = False  # Whether the server has put a seed into its first request.
    inference: Inference | None = None
    generations: list[Generation] = field(default_factory=list)
    statuses: Mapping[type[RequestError], int | str] = field(default_factory=dict, repr=False)  # Its protocol's.
    failure: type[BaseException] | None = None
    # What the log says of a refusal. The values may be the caller's text.
    refusal: dict[str, str] = field(default_factory=dict)

    def fail(self, error: BaseException) -> None:
        """The error itself is not kept: its text may quote the request, and its traceback holds this object."""
        self.failure = type(error)
        if isinstance(error, RequestError):
            # Text for every protocol, since log stores need a field to have one type.
            self.refusal["status"] = str(status_for(type(error), self.statuses))
            if name := getattr(error, "field", ""):
                self.refusal["field"] = name

    @property
    def input_tokens(self) -> int:
        return sum(len(one.request.input) for one in self.generations)

    @property
    def truncated(self) -> list[int]:
        """Which of its inputs were cut."""
        return [at for at, one in enumerate(self.generations) if one.request.truncated]

    def named_by(self, header: str) -> str:
        """The header's value, if it has one."""
        value = self.headers.get(header, "").strip()
        if value and not _NAME.fullmatch(value):
            raise InvalidArgumentError(header, "must be 1 to 128 printable ASCII characters")
        return value
