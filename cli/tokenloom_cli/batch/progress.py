"""How far the batch is, as lines of the log."""

import time
from datetime import timedelta

from loguru import logger

_FAILURES_SHOWN = 5


class Progress:
    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.replies = self.failures = 0
        self.start()

    def start(self) -> None:
        """Rates count from here, without earlier runs and the loading of a model."""
        self._started_at, self._done_before = time.monotonic(), self.done
        self._tokens = dict.fromkeys(["prompt_tokens", "cached_tokens", "output_tokens"], 0)

    @property
    def done(self) -> int:
        return self.replies + self.failures

    def add_reply(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> None:
        self.replies += 1
        self._tokens["prompt_tokens"] += prompt_tokens
        self._tokens["cached_tokens"] += cached_tokens
        self._tokens["output_tokens"] += output_tokens

    def add_failure(self, summary: str) -> None:
        self.failures += 1
        if self.failures <= _FAILURES_SHOWN:
            logger.warning(f"A row failed: {summary}")

    def log(self) -> None:
        seconds, tokens = time.monotonic() - self._started_at, self._tokens
        parts = [f"{self.done:,} of {self.rows:,} rows done"]
        if self.failures:
            parts.append(f"{self.failures:,} failed")
        if tokens["prompt_tokens"]:
            rate = (self.done - self._done_before) / seconds
            parts.append(f"{rate:,.1f} rows/s")
            if tokens["output_tokens"]:
                parts.append(f"{tokens['output_tokens'] / seconds:,.0f} output tokens/s")
                parts.append(f"{tokens['cached_tokens'] / tokens['prompt_tokens']:.0%} of prompt tokens cached")
            if self.done < self.rows:
                parts.append(f"{timedelta(seconds=round((self.rows - self.done) / rate))} to go")
        facts = {"rows": self.rows, "replies": self.replies, "failures": self.failures, "seconds": round(seconds, 3)}
        logger.bind(**facts, **tokens).info(", ".join(parts))
