"""Compiles grammars off the event loop, and keeps the latest. Tenants share the threads and the cache fairly."""

import asyncio
import json
import re
import threading
import time
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from loguru import logger

from tokenloom_common.config import TextSetup
from tokenloom_router.concurrency.throttle import Throttle
from tokenloom_router.concurrency.workers import FairPool
from tokenloom_router.errors import InvalidArgumentError, InvalidReplyError, UnavailableError
from tokenloom_router.requests.grammars import schemas, trial
from tokenloom_router.requests.grammars.lark import Lark, json_rule
from tokenloom_router.requests.grammars.matcher import NO_SPELLING, SLOW_SECONDS, Grammar, GrammarSource, Schema
from tokenloom_router.requests.grammars.sandbox import Sandbox, TooCostlyError
from tokenloom_router.requests.prompts.tokenizing import Prompts

CACHED_GRAMMARS = 64
_ANCHOR = "\x02"  # No token joins it to other text.
_BLAMING_SECONDS = 2  # For finding the part of a schema that is refused.
_THREADS = 4  # A grammar may take seconds, so it takes this many tenants with such grammars to hold up another.


class _Key(NamedTuple):
    """A hit is quicker, so like a cached prefix a grammar is shared only within a tenant and a salt."""

    tenant: str
    cache_salt: str
    source: GrammarSource


class _Tokens:
    """The vocabulary as llguidance reads it, with the very bytes that the detokenizer will release."""

    bos_token_id = None

    def __init__(self, text: TextSetup, prompts: Prompts) -> None:
        self._prompts = prompts
        self.eos_token_id = text.vocab_size  # One that no model can give.
        self.tokens = [*map(prompts.vocabulary.piece, range(text.vocab_size)), b"<end>"]
        specials = {*prompts.vocabulary.special_ids, *text.eos_token_ids}
        self.special_token_ids = [*(id for id in specials if id < text.vocab_size), self.eos_token_id]
        for id in self.special_token_ids:  # As llguidance spells one that must come next. It matches no text.
            self.tokens[id] = b"[%d]" % id

    def __call__(self, text: bytes) -> list[int]:
        """For text in the middle of a reply. At the start of one, some tokenizers would add a space."""
        ids = self._prompts.encode(text.decode())
        if b"".join(map(self._prompts.vocabulary.piece, ids)) == text:
            return ids
        return self._prompts.encode(_ANCHOR + text.decode())[len(self._prompts.encode(_ANCHOR)) :]


class Compiler:
    def __init__(self, text: TextSetup, prompts: Prompts, throttle: Throttle) -> None:
        self._text = text
        self._prompts = prompts
        # Threads that start from now on have room for any grammar that has passed its trial.
        threading.stack_size(2 * trial.STACK_BYTES)
        self._pool = FairPool(_THREADS, throttle)
        self._sandbox = Sandbox()
        self._cache: dict[_Key, Grammar] = {}  # The least recently used first.
        self._compiling: dict[_Key, asyncio.Task[Grammar | InvalidArgumentError]] = {}
        self._waiters = Counter[_Key]()

    async def compile(self, source: GrammarSource, tenant: str, cache_salt: str) -> Grammar:
        key = _Key(tenant, cache_salt, source)
        result = self._cache.pop(key, None) or await self._compile_once(key)
        if isinstance(result, InvalidArgumentError):
            raise result.renamed(result.field)  # A copy, since several requests may have waited for it.
        self._cache[key] = result
        if len(self._cache) > CACHED_GRAMMARS:
            counts = Counter(one.tenant for one in self._cache)
            del self._cache[max(self._cache, key=lambda one: counts[one.tenant])]  # The oldest of the fullest tenant.
        return result

    async def validate(self, schema: Schema, reply: str, tenant: str) -> None:
        """For a finished reply, whose grammar may have been wider than its schema."""
        what = f"the call of {schema.tool!r}" if schema.tool else "the reply"
        try:
            error = await self._pool.run(
                tenant, lambda: self._sandbox.run(trial.reply_error, schema.text, schema.exact, reply)
            )
        except TooCostlyError:
            raise InvalidReplyError(f"{what} is too costly to validate against its schema") from None
        except OSError as failure:
            logger.warning(f"A reply could not be validated: {failure}")
            raise UnavailableError("the server could not validate the reply just now; try again") from None
        if error:
            raise InvalidReplyError(f"{what} does not match its schema: {error}; another seed or prompt may do better")

    async def _compile_once(self, key: _Key) -> Grammar | InvalidArgumentError:
        """Requests that arrive together with one grammar share its compilation. No failure outlives them."""
        if key not in self._compiling:
            self._compiling[key] = asyncio.create_task(self._pool.run(key.tenant, lambda: self._compile(key.source)))
        self._waiters[key] += 1
        try:
            return await asyncio.shield(self._compiling[key])
        except OSError as error:
            logger.warning(f"A grammar could not be compiled: {error}")
            raise UnavailableError("the server could not compile the grammar just now; try again") from None
        finally:
            self._waiters[key] -= 1
            if not self._waiters[key]:
                del self._waiters[key]
                self._compiling.pop(key).cancel()  # So that callers who have gone leave no backlog.

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Tokens(self._text, self._prompts)), slices=LLTokenizer.json_slices())

    def _compile(self, source: GrammarSource) -> Grammar | InvalidArgumentError:
        try:
            if refusal := self._try(source):
                return refusal
        except TooCostlyError as limit:
            return InvalidArgumentError(source.field, str(limit))
        start = LLMatcher(self._tokenizer, source.lark, log_level=0, limits=trial.LIMITS)
        before = time.thread_time()
        may_be_empty, mask = start.is_accepting(), start.compute_bitmask()
        slow = time.thread_time() - before > SLOW_SECONDS
        if start.is_error():
            error = start.get_error()
            return InvalidArgumentError(
                source.field, NO_SPELLING if error.startswith("NoExtensionBias") else _explain(error)
            )
        if start.is_stopped():
            return InvalidArgumentError(source.field, "allows no text")
        return Grammar(source.field, start, mask, may_be_empty, self._prompts.vocabulary.piece, slow)

    def _try(self, source: GrammarSource) -> InvalidArgumentError | None:
        if error := self._sandbox.run(trial.compile_error, source.lark):
            deadline = time.monotonic() + _BLAMING_SECONDS
            blamed = (self._blame(schema, deadline) for schema in source.schemas if "symbols.len()" not in error)
            return next(filter(None, blamed), InvalidArgumentError(source.field, _explain(error)))
        for schema in source.schemas:
            if not schema.exact and (error := self._sandbox.run(trial.schema_error, schema.text)):
                return schema.refusal(f"is not a valid schema: {error}")
        return None

    def _blame(self, schema: Schema, deadline: float) -> InvalidArgumentError | None:
        """It goes down to the smallest part that fails by itself."""
        node = root = json.loads(schema.text)

        def error_at(path: str) -> str:
            if time.monotonic() > deadline:
                return ""
            try:
                lark = Lark().whole(json_rule(schemas.widen(root, bool(schema.tool), path).schema))
            except schemas.SchemaError:
                return ""
            return self._sandbox.run(trial.compile_error, lark)

        if not (error := error_at(path := "#")):
            return None
        seen = set[str]()
        while path not in seen:
            seen.add(path)
            parts = schemas.subschemas(root, node, path)
            node, path, error = next(
                ((one, at, own) for one, at in parts if one and (own := error_at(at))), (node, path, error)
            )
        return schema.refusal(_explain(error, path))


def _explain(error: str, path: str = "") -> str:
    """Without the lines and columns of our grammar, which the caller never saw."""
    if "symbols.len()" in error:
        return "has too many parts: a compiled grammar holds 65,525 symbols, and an optional property takes about seven"
    error = error.partition("<backtrace>")[0]
    lines = [line.strip() for line in error.splitlines() if not re.match(r" *(\d+ \||\^|$)", line)]
    cause = re.sub(r"^at \d+\(\d+\): ", "", " ".join(line[:200] for line in lines))
    return f"cannot be enforced{path and ' at '}{path:.300}: {cause:.500}"
