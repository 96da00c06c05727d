"""Compiles grammars off the event loop, one at a time and under a time limit."""

import asyncio
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tokenloom_common.config import TextSetup
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.formats import trial
from tokenloom_router.formats.matcher import NO_SPELLING, Format, Grammar
from tokenloom_router.inputs.tokenizing import Prompts

COMPILE_SECONDS = 5
_CACHED_GRAMMARS = 64


class _Tokens:
    """The vocabulary as llguidance reads it, with the very bytes that the detokenizer will release."""

    bos_token_id = None

    def __init__(self, text: TextSetup, prompts: Prompts) -> None:
        self._prompts = prompts
        self.eos_token_id = text.vocab_size  # One that no model can give.
        self.tokens = [*map(prompts.vocabulary.piece, range(text.vocab_size)), b"<end>"]
        specials = {*prompts.vocabulary.special_ids, *text.eos_token_ids}
        self.special_token_ids = [*(id for id in specials if id < text.vocab_size), self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return self._prompts.encode(text.decode())


class Compiler:
    def __init__(self, text: TextSetup, prompts: Prompts) -> None:
        self._text = text
        self._prompts = prompts
        self._lane = ThreadPoolExecutor(1)
        self._cache: LRUCache[Format, Future[Grammar | str]] = LRUCache(_CACHED_GRAMMARS)
        self._waiters = Counter[Future[Grammar | str]]()

    async def compile(self, format: Format) -> Grammar:
        """Requests that arrive together with one grammar share its compilation."""
        if (work := self._cache.get(format)) is None or work.cancelled():
            work = self._cache[format] = self._lane.submit(self._compile, format)
        self._waiters[work] += 1
        try:
            result = work.result() if work.done() else await asyncio.shield(asyncio.wrap_future(work))
        finally:
            self._waiters[work] -= 1
            if not self._waiters[work]:
                del self._waiters[work]
                work.cancel()  # If it has not started, so that callers who have gone leave no backlog.
        if isinstance(result, str):
            self._cache.pop(format, None)  # It may only have been too slow this once.
            raise InvalidArgumentError(format.field, result)
        return result

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Tokens(self._text, self._prompts)), slices=LLTokenizer.json_slices())

    def _compile(self, format: Format) -> Grammar | str:
        """Returns the problem, if there is one."""
        command = [sys.executable, "-P", trial.__file__, str(COMPILE_SECONDS)]
        tried = subprocess.run(command, input=format.lark.encode(), capture_output=True, check=False)
        if tried.returncode:
            return f"is too large or too deeply nested to compile within {COMPILE_SECONDS} s"
        if tried.stdout:
            return _explain(tried.stdout.decode())
        start = LLMatcher(self._tokenizer, format.lark, log_level=0, limits=trial.LIMITS)
        may_be_empty, mask = start.is_accepting(), start.compute_bitmask()
        if start.is_error():
            return NO_SPELLING if start.get_error().startswith("NoExtensionBias") else _explain(start.get_error())
        return "allows no text" if start.is_stopped() else Grammar(format.field, start, mask, may_be_empty)


def _explain(error: str) -> str:
    """Without the lines and columns of our grammar, which the caller never saw."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r" *(\d+ \||\^|$)", line)]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:200] for line in lines))
    return f"cannot be enforced: {cause:.500}"
