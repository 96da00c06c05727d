"""Where each row is, and what has become of it. Every run builds this anew, from the input and the output.

It is a temporary SQLite database, so that memory does not grow with the rows. Its file has no name and no prompts.
"""

import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom_cli.batch import rows
from tokenloom_cli.batch.input_file import InputFile, Place
from tokenloom_cli.batch.output_file import error_line
from tokenloom_cli.batch.rows import BadRowError, Row
from tokenloom_common.errors import FatalError

_SCHEMA = """
    PRAGMA temp_store = FILE;
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id TEXT UNIQUE, line INTEGER, start INTEGER, size INTEGER,
        model TEXT, takes_template_time INTEGER, prefix_key BLOB, failure BLOB, written INTEGER DEFAULT 0
    );
    CREATE TABLE queue (position INTEGER PRIMARY KEY, number INTEGER);
"""


class Written(NamedTuple):
    model: str
    takes_template_time: bool


class Index:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def read(self, source: InputFile, part: int, parts: int) -> int:
        """Keeps one part of the rows, and counts it. Every part reads them all, so that all see the same duplicates."""
        count, usable, problem = 0, False, f"{source.path} holds no rows"
        for count, (place, found) in enumerate(source.scan(), 1):
            row = self._unless_duplicate(found)
            if isinstance(row, Row):
                usable = True
                self._add(count, row.id, row, place, row.model, row.takes_template_time, row.prefix_key(), None)
                continue
            id = rows.id_of(count, row.custom_id, str(row))
            failure = error_line(id, row.custom_id, row.code, f"line {place.line} {row}")
            self._add(count, id, row, place, None, False, None, failure)
            if count == 1:
                problem = f"no row of {source.path} can be sent: line {place.line} {row}"
        if not usable:
            raise FatalError(problem)
        before, last = count * part // parts, count * (part + 1) // parts
        self._database.execute("DELETE FROM rows WHERE number <= ? OR number > ?", (before, last))
        return last - before

    def mark_written(self, id: str) -> Written | None:
        """None if there is no such row, or it has been marked before."""
        if not self._database.execute("UPDATE rows SET written = 1 WHERE id = ? AND NOT written", (id,)).rowcount:
            return None
        query = "SELECT model, takes_template_time FROM rows WHERE id = ?"
        return Written(*self._database.execute(query, (id,)).fetchone())

    def __contains__(self, id: str) -> bool:
        return bool(self._database.execute("SELECT 1 FROM rows WHERE id = ?", (id,)).fetchone())

    def sort(self) -> range:
        """Gives each row that is still to be sent a position, next to those whose prompts start alike."""
        unsent = "SELECT number FROM rows WHERE failure IS NULL AND NOT written ORDER BY prefix_key, number"
        return range(1, self._database.execute(f"INSERT INTO queue (number) {unsent}").rowcount + 1)

    def at(self, position: int) -> tuple[Place, str]:
        query = "SELECT line, start, size, id FROM queue JOIN rows USING (number) WHERE position = ?"
        *place, id = self._database.execute(query, (position,)).fetchone()
        return Place(*place), id

    def fail(self, id: str, line: bytes) -> None:
        self._database.execute("UPDATE rows SET failure = ? WHERE id = ?", (line, id))

    def failures(self) -> Iterator[bytes]:
        """Their lines for the output, in the order of the input."""
        query = "SELECT failure FROM rows WHERE failure IS NOT NULL ORDER BY number"
        return (line for (line,) in self._database.execute(query))

    def _add(self, number: int, id: str, row: Row | BadRowError, place: Place, *rest: object) -> None:
        custom_id = None if row.custom_id is None else json.dumps(row.custom_id)
        values = number, id, custom_id, *place, *rest
        self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)", values)

    def _unless_duplicate(self, row: Row | BadRowError) -> Row | BadRowError:
        custom_id = json.dumps(row.custom_id)
        if first := self._database.execute("SELECT line FROM rows WHERE custom_id = ?", (custom_id,)).fetchone():
            # The error has no custom_id, or whoever looks that up could find it in place of the first row's reply.
            return BadRowError("duplicate_custom_id", f"repeats the custom_id {custom_id:.200} of line {first[0]}")
        return row
