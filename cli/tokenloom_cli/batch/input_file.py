"""Reads the input: once from start to end, and then each row again when its turn comes."""

import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tokenloom_cli.batch import rows
from tokenloom_cli.batch.rows import BadRowError, Row
from tokenloom_common.errors import FatalError

_LONGEST_LINE = 64 << 20


class Place(NamedTuple):
    line: int
    start: int
    size: int


class InputFile:
    def __init__(self, path: Path, seed: int) -> None:
        self.path, self._seed = path, seed
        if path.exists() and not path.is_file():
            raise FatalError(f"{path} must be a file, and not a folder or a pipe, because it is read twice")
        try:
            # Latin-1 has a character for each byte. So lines end at LF, CRLF or CR, and their lengths are in bytes.
            self._file = path.open(encoding="latin-1", newline="")
        except OSError as error:
            raise FatalError(f"cannot read {path}: {error.strerror}") from None

    def close(self) -> None:
        self._file.close()

    def scan(self) -> Iterator[tuple[Place, Row | BadRowError]]:
        """Every line that is not blank."""
        number = end = 0
        while line := self._read_line():
            number, start, end = number + 1, end, end + len(line)
            if number == 1 and b"\0" in line:
                raise FatalError(f"{self.path} is not UTF-8 text; if it is compressed or UTF-16, convert it first")
            place = Place(number, start, len(line))
            if len(line) > _LONGEST_LINE:
                while line and not line.endswith((b"\n", b"\r")):
                    end += len(line := self._read_line())
                yield place, BadRowError("invalid_request", f"is longer than {_LONGEST_LINE:,} bytes")
            elif content := _content(line):
                try:
                    yield place, rows.parse(content, self._seed)
                except BadRowError as error:
                    yield place, error

    def row_at(self, place: Place, id: str) -> Row:
        with suppress(BadRowError):
            row = rows.parse(_content(os.pread(self._file.fileno(), place.size, place.start)), self._seed)
            if row.id == id:
                return row
        raise FatalError(f"{self.path} has changed during the run, at line {place.line}")

    def _read_line(self) -> bytes:
        return self._file.readline(_LONGEST_LINE + 1).encode("latin-1")


def _content(line: bytes) -> bytes:
    """Where files were joined, any line may start with a byte order mark."""
    return line.removeprefix(codecs.BOM_UTF8).rstrip()
