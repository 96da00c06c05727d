"""What is asked of an object store, and how its failures are met."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tokenloom_common.errors import FatalError

CONNECT_SECONDS, READ_SECONDS = 5, 15
RETRIES = 7  # In a row. The waits between them add up to about a minute.
_FIRST_WAIT_SECONDS = 0.5
_PASSING_STATUSES = 408, 429, 500, 502, 503, 504


class StoreError(FatalError):
    """Its text holds nothing of a request, which has credentials. A library's own message may."""


class TransientError(StoreError):
    """The same request may succeed later."""


class ChangedError(StoreError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{key!r} was replaced or deleted during the download; try again when the upload has ended")


@dataclass(frozen=True)
class Object:
    key: str
    size: int = 0
    version: str = ""  # It changes whenever the contents do. A subfolder has none, and its key ends in a slash.


class Store(Protocol):
    """One bucket. It retries nothing, and any thread may use it."""

    connections: int  # How many reads may run at once.

    def list(self, prefix: str) -> Iterator[Object]:
        """The objects and subfolders whose keys have no slash after `prefix`."""

    def read(self, source: Object, start: int, end: int, write: Callable[[bytes], object]) -> None:
        """Passes on the bytes before `end`, of that very version, as they arrive."""


class Backoff:
    def __init__(self, retries: int = RETRIES) -> None:
        self._retries, self._failures = retries, 0

    def wait(self, error: TransientError, sleep: Callable[[float], object] = time.sleep) -> None:
        """Raises `error` once the retries are used up."""
        if self._failures == self._retries:
            raise error
        sleep(_FIRST_WAIT_SECONDS * 2**self._failures)
        self._failures += 1


def refusal(status: int, code: str, permissions: str) -> StoreError:
    """For a reply with an error's status. `code` is the store's name for the error."""
    answer = f"the store answered {status} {code:.60}".strip()
    if status in _PASSING_STATUSES:
        return TransientError(answer)
    if status in (401, 403):
        return StoreError(f"{answer}; check the credentials, which need {permissions}")
    return StoreError(f"{answer}; check the bucket's name and the endpoint")


def compressed(key: str) -> StoreError:
    return StoreError(f"{key!r} is stored with Content-Encoding: gzip; upload it without compression")
