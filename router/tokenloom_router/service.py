"""What the router offers, in terms of no protocol."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from tokenloom_common.config import ANY_MODEL, Deployment
from tokenloom_router.adapters import Adapters
from tokenloom_router.engine import Engine
from tokenloom_router.errors import InvalidArgumentError, UnavailableError, UnknownModelError, blaming, each
from tokenloom_router.formats.compiler import Compiler
from tokenloom_router.generation import Generation
from tokenloom_router.inputs.tokenizing import Prompts
from tokenloom_router.places import LARGE_INPUT, Places
from tokenloom_router.request import LoadedAdapter, RawRequest, Request
from tokenloom_router.validation import Validator

T = TypeVar("T")


class Service:
    def __init__(self, deployment: Deployment, engine: Engine, adapters: Adapters) -> None:
        self.deployment = deployment
        self.adapters = adapters
        self._engine = engine
        self._prompts = Prompts(deployment.text.tokenizer_json)
        self._validator = Validator(deployment.text, deployment.limits, self._prompts)
        self._compiler = Compiler(deployment.text, self._prompts)
        self._queue = Places("the queue", deployment.limits.max_concurrent_requests)
        self._text_calls = Places("the tokenizer's queue", deployment.limits.max_concurrent_requests)
        # Megabytes of text take seconds and much memory to tokenize. They go one at a time, beside the rest.
        self._small_lane, self._large_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.vocabulary = self._prompts.vocabulary
        self.can_infill = self._validator.can_infill

    @asynccontextmanager
    async def generate(self, raws: Sequence[RawRequest], streamed: bool) -> AsyncIterator[list[Generation]]:
        """Start all of the requests or none."""
        choices = sum(each(raws, self._count_choices))
        limit = self.deployment.limits.max_concurrent_requests
        if choices > limit:
            raise InvalidArgumentError("n", f"may add up to at most {limit} over a batch, but adds up to {choices}")
        with self._queue.take(choices), ExitStack() as stack:
            adapters = {raw.model: stack.enter_context(self.adapters.hold(raw.model)) for raw in raws}

            def validate(raw: RawRequest) -> Request:
                return self._validator.validate(raw, adapters[raw.model])

            requests = await self._off_loop(sum(raw.size for raw in raws), lambda: each(raws, validate))
            for index, request in enumerate(requests):
                if request.format:
                    with blaming(index):
                        requests[index] = replace(request, grammar=await self._compiler.compile(request.format))
            yield [stack.enter_context(self._engine.generate(request, streamed)) for request in requests]

    async def with_text(self, model: str, size: int, work: Callable[[Prompts, Validator], T]) -> T:
        """Tokenize or detokenize off the event loop. It takes no place in the generation queue."""
        self.check_model(model)
        with self._text_calls.take(1):
            return await self._off_loop(size, lambda: work(self._prompts, self._validator))

    def fingerprint(self, adapter: LoadedAdapter | None) -> str:
        own = self.deployment.fingerprint
        return hashlib.sha256((own + adapter.files.digest).encode()).hexdigest()[: len(own)] if adapter else own

    def name(self, adapter: LoadedAdapter | None) -> str:
        return adapter.files.name if adapter else self.deployment.names[0]

    def serves(self, model: str) -> bool:
        return model in (*ANY_MODEL, *self.deployment.names) or model in self.adapters.by_name

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a validated prompt."""
        return self._prompts.decode(ids, skip_special_tokens=False)

    def _count_choices(self, raw: RawRequest) -> int:
        self.check_model(raw.model)
        return self._validator.choices(raw)

    def check_model(self, model: str) -> None:
        if not self.serves(model):
            others = ", and the adapters that Info lists" if self.adapters.by_name else ""
            served = f"{self.deployment.names[0]!r} is{others}"
            raise UnknownModelError(f"the model {model[:200]!r} is not served here; {served}")

    async def _off_loop(self, size: int, work: Callable[[], T]) -> T:
        lane = self._large_lane if size > LARGE_INPUT else self._small_lane
        return await asyncio.get_running_loop().run_in_executor(lane, work)


class Gate:
    """Holds the service while it is ready. The ports are open before and after that."""

    def __init__(self) -> None:
        self.ready: Service | None = None

    @property
    def service(self) -> Service:
        if self.ready is None:
            raise UnavailableError("the server is starting or stopping")
        return self.ready
