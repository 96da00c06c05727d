"""The output, which is also the record of how far the batch has come.

Replies are appended as they arrive, and failures only when every row has been tried. So what a run must do again, a
line that a kill has torn and the rows that failed, is at the end of the file, and is simply cut off. Only a
file that someone has sorted or joined needs to be written anew.
"""

import codecs
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom_cli.batch.rows import ID_PREFIX, CustomId
from tokenloom_common.errors import FatalError

_LINE_START = b'{"id": "' + ID_PREFIX.encode()


def response_line(id: str, custom_id: CustomId, status: int, body: bytes) -> bytes:
    """The body is JSON, and is kept as the server wrote it."""
    head = json.dumps({"id": id, "custom_id": custom_id, "response": {"status_code": status, "request_id": id}})
    return b'%b, "body": %b}, "error": null}\n' % (head.removesuffix("}}").encode(), body.translate(None, b"\r\n"))


def error_line(id: str, custom_id: CustomId | None, code: str, message: str) -> bytes:
    fields = {"id": id, "custom_id": custom_id, "response": None, "error": {"code": code, "message": message}}
    return json.dumps(fields).encode() + b"\n"


@dataclass(frozen=True)
class Entry:
    line: int
    end: int
    text: bytes
    id: str
    custom_id: CustomId | None
    reply: dict[str, Any] | None  # None if the row failed.


class OutputFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._kept: int | None = 0  # Where the file will be cut, until it has been.
        self._mixed = False  # Whether failures come before a reply, as in a file that was sorted or joined.
        self._failure: FatalError | None = None
        if path.exists() and not path.is_file():
            raise FatalError(f"{path} must be a file, because a later run reads it to go on")
        with self._writing():
            self._file = path.open("a+b", buffering=0)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # It ends with this process, however that ends.
            except BlockingIOError:
                self._file.close()
                raise FatalError(f"another batch is writing {path}; each run and each part needs its own") from None

    def close(self) -> None:
        self._file.close()

    def recorded(self) -> Iterator[tuple[Entry, dict[str, Any]]]:
        """The replies. They stay, and the first write removes everything else."""
        after_a_failure = False
        for entry in self._entries():
            if entry.reply is None:
                after_a_failure = True
            else:
                self._kept, self._mixed = entry.end, after_a_failure
                yield entry, entry.reply

    def append(self, line: bytes) -> None:
        with self._writing():
            line = self._cut() + line
            while line:
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        """Only a crash of the whole machine can lose what was appended since."""
        with self._writing():
            os.fsync(self._file.fileno())

    def finish(self) -> None:
        self.append(b"")
        self.sync()
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._file.fileno()))):
            raise FatalError(f"{self.path} was moved, replaced or deleted during the run")

    def _cut(self) -> bytes:
        """Returns the line break that an editor may have taken from the last line."""
        if (kept := self._kept) is None:
            return b""
        self._kept = None
        if self._mixed:
            self._keep_only_replies()
            return b""
        if kept < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(kept)
        return b"\n" if kept and os.pread(self._file.fileno(), 1, kept - 1) != b"\n" else b""

    def _keep_only_replies(self) -> None:
        """In a copy, so that a kill loses none."""
        path = self.path.resolve()
        copy = path.with_name(f".{path.name}.replies")
        copy.unlink(missing_ok=True)
        copy.touch(path.stat().st_mode, exist_ok=False)
        with self._file:  # Its lock is kept until the copy has taken its place.
            self._file = copy.open("a+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            for entry in self._entries():
                if entry.reply is not None:
                    self.append(entry.text.removeprefix(codecs.BOM_UTF8).rstrip() + b"\n")
            self.sync()
            copy.replace(path)

    def _entries(self) -> Iterator[Entry]:
        end = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                end += len(line)
                if entry := _entry(number, end, line):
                    yield entry
                elif line.removeprefix(codecs.BOM_UTF8).strip() and not _is_torn(line):
                    problem = f"{self.path}, line {number}: launcher batch did not write this, or it is damaged"
                    raise FatalError(f"{problem}; name another output file, or delete the line")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._failure:  # A later write might succeed, and leave a torn line in the middle.
            raise self._failure
        try:
            yield
        except OSError as error:
            self._failure = FatalError(f"cannot write {self.path}: {error.strerror}")
            raise self._failure from None


def _entry(number: int, end: int, line: bytes) -> Entry | None:
    try:
        fields = json.loads(line.decode("utf-8-sig"))
        response = fields["response"]
        reply = dict(response["body"]) if response and response["status_code"] == 200 else None
        ours = fields["id"].startswith(ID_PREFIX)
        return Entry(number, end, line, fields["id"], fields["custom_id"], reply) if ours else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _is_torn(line: bytes) -> bool:
    """After a power cut, a file may also end in zeros."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])
