"""The id of a server-sent event. It holds all that a replica needs, beside the request, to go on after that event."""

import re
from typing import NamedTuple, Self

from tokenloom_router.errors import InvalidArgumentError

HEADER = "Last-Event-ID"
# The last part has a fixed length, so an id that was cut short is refused.
_FORM = re.compile(r"([0-9]{1,10})-([0-9a-f]{8})-([0-9a-f]{1,14})-([0-9a-f]{1,9})-([ -~]{1,128})-([0-9a-f]{12})")


class EventId(NamedTuple):
    position: int  # Events so far.
    checksum: int  # Of the prompts, and of the tokens so far.
    seed: int
    created: int
    weights: str  # The fingerprint's first part.
    reply_id: str

    def __str__(self) -> str:
        return f"{self.position}-{self.checksum:08x}-{self.seed:x}-{self.created:x}-{self.reply_id}-{self.weights}"

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _FORM.fullmatch(text)) or not int(found[1]):
            raise InvalidArgumentError(HEADER, "must be the whole id of an event that a Tokenloom server sent")
        return cls(int(found[1]), int(found[2], 16), int(found[3], 16), int(found[4], 16), found[6], found[5])
