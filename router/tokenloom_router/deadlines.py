"""Learns how many places a tenant can hold and still meet its deadlines.

Every stream in the batch slows the others. Past some number they all miss their deadlines, and the server works
for nothing. How long a request will take is not known in advance, so the number comes from those that have ended.
"""

from dataclasses import dataclass

# Shares of the time that a call was given. Its caller's clock runs a little ahead of ours.
_MISSED, _CLOSE = 0.97, 0.8
# With fewer places than this, a miss says more about the request than about the load.
_LEAST = 8


@dataclass
class _Ceiling:
    places: float
    seconds: float  # The time that the last call to miss was given. A longer one can bear more in proportion.


class Ceilings:
    def __init__(self) -> None:
        self._of: dict[str, _Ceiling] = {}

    def allows(self, tenant: str, places: int, seconds: float) -> bool:
        """Whether a tenant that holds `places` may start a call that is given `seconds`."""
        ceiling = self._of.get(tenant)
        return ceiling is None or places < max(_LEAST, ceiling.places * max(1, seconds / ceiling.seconds))

    def learn(self, tenant: str, places: int, seconds: float, taken: float) -> None:
        """`places` is the most that the tenant is known to have held during the call."""
        ceiling = self._of.get(tenant)
        if taken > _MISSED * seconds and places > _LEAST:
            self._of[tenant] = _Ceiling(min(0.75 * places, ceiling.places if ceiling else places), seconds)
        elif ceiling and taken > _CLOSE * seconds:
            ceiling.places = max(_LEAST, min(ceiling.places, 0.9 * places))
        elif ceiling:
            ceiling.places += 0.125

    def forget(self, tenant: str) -> None:
        self._of.pop(tenant, None)
