"""A batch's rows and their results, whoever computes them."""

import json
import time
from typing import Any

from loguru import logger

from tokenloom_cli.batch.index import Index
from tokenloom_cli.batch.input_file import InputFile
from tokenloom_cli.batch.options import Options
from tokenloom_cli.batch.output_file import Entry, OutputFile, error_line, response_line
from tokenloom_cli.batch.progress import Progress
from tokenloom_cli.batch.replica import Answer
from tokenloom_cli.batch.rows import Row
from tokenloom_common.errors import FatalError

_UNKNOWN_MODEL = "; the row's model must be absent, an adapter, or a name of the server's (see --served-model-name)"


class OtherFingerprintError(Exception):
    pass


class Job:
    def __init__(self, options: Options, source: InputFile, output: OutputFile, index: Index, rows: int) -> None:
        """Takes up what earlier runs have left in the output."""
        self._options, self._source, self._index = options, source, index
        self.output, self.progress = output, Progress(rows)
        self._template_time = int(time.time())
        self._fingerprints: dict[str, str] = {}  # By the model that rows ask for, since each adapter has its own.
        self._given_up = 0
        for entry, reply in output.recorded():
            self._take_up(entry, reply)
        if done := self.progress.done:
            logger.info(f"{output.path} already has {done:,} of the {rows:,} rows")
        for line in index.failures():
            self.progress.add_failure(json.loads(line)["error"]["message"])
        self.positions = index.sort()

    def row_at(self, position: int) -> Row:
        return self._source.row_at(*self._index.at(position))

    def request_for(self, row: Row) -> bytes:
        return row.request(self._options.priority, self._template_time)

    def record(self, row: Row, answer: Answer) -> None:
        line = response_line(row.id, row.custom_id, answer.status, answer.body)
        if answer.status != 200:
            self._index.fail(row.id, line)
            # Not the server's message, which may quote the prompt.
            hint = _UNKNOWN_MODEL if answer.status == 404 else ""
            self.progress.add_failure(f"{json.dumps(row.custom_id):.200} got HTTP {answer.status}{hint}")
            return
        expected = self._fingerprints.setdefault(row.model, answer.fingerprint)
        if answer.fingerprint != expected and not self._options.mix_fingerprints:
            problem = f"its fingerprint is {answer.fingerprint!r}, and the replies so far have {expected!r}"
            raise OtherFingerprintError(f"{problem} (see --mix-fingerprints)")
        self.output.append(line)
        self.progress.add_reply(answer.prompt_tokens, answer.cached_tokens, answer.output_tokens)

    def give_up(self, row: Row, problem: str) -> None:
        self._given_up += 1
        self._index.fail(row.id, error_line(row.id, row.custom_id, "server_error", problem))
        self.progress.add_failure(f"{json.dumps(row.custom_id):.200}: {problem}")

    def finish(self) -> None:
        for line in self._index.failures():
            self.output.append(line)
        self.output.finish()
        self.progress.log()
        if failures := self.progress.failures:
            summary = f"{failures:,} of {self.progress.rows:,} rows failed; their errors are in {self.output.path}"
            if self._given_up:
                raise FatalError(f"{summary}. No server answered {self._given_up:,} of them, so run the command again")
            if not self.progress.replies:
                raise FatalError(summary)
            logger.warning(summary)

    def _take_up(self, entry: Entry, reply: dict[str, Any]) -> None:
        if not (row := self._index.mark_written(entry.id)):
            raise FatalError(self._misfit(entry))
        self.progress.replies += 1
        self._fingerprints.setdefault(row.model, reply.get("system_fingerprint", ""))
        if row.takes_template_time:
            self._template_time = reply.get("template_time", self._template_time)

    def _misfit(self, entry: Entry) -> str:
        where = f"{self.output.path}, line {entry.line}: the row {json.dumps(entry.custom_id):.200}"
        if entry.id in self._index:
            return f"{where} is there twice; delete the line"
        options = self._options
        source = f"part {options.part} of {options.input}" if options.parts > 1 else options.input
        return f"{where} is not in {source}, or it or --seed has changed; name another output file, or delete the line"
