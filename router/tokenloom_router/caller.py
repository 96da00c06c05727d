"""Who is calling, and what became of the call."""

import re
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.generation import Generation

_NAME = re.compile(r"[ -~]{1,128}")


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
    generations: list[Generation] = field(default_factory=list)
    failure: type[BaseException] | None = None

    def named_by(self, header: str) -> str:
        """The header's value, if it has one."""
        value = self.headers.get(header, "").strip()
        if value and not _NAME.fullmatch(value):
            raise InvalidArgumentError(header, "must be 1 to 128 printable ASCII characters")
        return value
