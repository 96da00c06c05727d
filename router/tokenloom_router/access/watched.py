"""Files that may be replaced while the server runs."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Generic, TypeVar

from loguru import logger

from tokenloom_common.errors import FatalError

T = TypeVar("T")

_CHECK_SECONDS = 1


class Watched(Generic[T]):
    """Looks again when it is asked, at most once a second. What cannot be used leaves the last value in force."""

    def __init__(self, files: Mapping[str, Path], parse: Callable[[list[bytes]], T]) -> None:
        """`files` are by flag. `parse` may raise a FatalError."""
        self._files = files
        self._parse = parse
        self._lock = threading.Lock()  # gRPC asks from a thread of its own.
        self._contents = self._read()
        self._value = parse(self._contents)
        self._checked_at = time.monotonic()
        self._refused: tuple[str, list[bytes]] | None = None

    @property
    def stale(self) -> bool:
        """Whether the files hold something that cannot be used."""
        self.get()
        return self._refused is not None

    def get(self) -> T:
        with self._lock:
            if time.monotonic() - self._checked_at >= _CHECK_SECONDS:
                self._checked_at = time.monotonic()
                self._refresh()
            return self._value

    def _refresh(self) -> None:
        contents: list[bytes] = []
        try:
            if (contents := self._read()) != self._contents:
                self._value, self._contents = self._parse(contents), contents
                logger.info(f"Reloaded {', '.join(self._files)}")
            self._refused = None
        except FatalError as error:
            if (str(error), contents) != self._refused:
                logger.warning(f"Not reloaded, so the old contents still hold: {error}")
            self._refused = str(error), contents

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._files.items():
            try:
                contents.append(path.read_bytes())
            except OSError as error:
                raise FatalError(f"{flag} {path} cannot be read: {error.strerror}") from None
        return contents
