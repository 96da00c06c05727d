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
from tokenloom_router.caller import Caller
from tokenloom_router.engine import Engine
from tokenloom_router.errors import InvalidArgumentError, RequestError, UnknownModelError, blaming, each
from tokenloom_router.formats.compiler import Compiler
from tokenloom_router.generation import Generation
from tokenloom_router.inputs.tokenizing import Prompts
from tokenloom_router.intake import Intake
from tokenloom_router.pacer import Pacer
from tokenloom_router.places import LARGE_INPUT, Places
from tokenloom_router.request import LoadedAdapter, RawRequest, Request
from tokenloom_router.scheduler import sequence
from tokenloom_router.validation import Validator

T = TypeVar("T")


class Service:
    def __init__(self, deployment: Deployment, engine: Engine, adapters: Adapters) -> None:
        self.deployment = deployment
        self.adapters = adapters
        self.engine = engine
        self._prompts = Prompts(deployment.text.tokenizer_json)
        self._validator = Validator(deployment.text, deployment.limits, self._prompts)
        self._compiler = Compiler(deployment.text, self._prompts)
        self.intake = Intake(deployment.limits.max_concurrent_requests, engine.waited_ahead)
        self._pacer = Pacer()
        self.refusal: RequestError | None = None  # For calls that were on their way in when it stopped.
        self._text_calls = Places("the tokenizer's queue", deployment.limits.max_concurrent_requests)
        # Megabytes of text take seconds and much memory to tokenize. They go one at a time, beside the rest.
        self._small_lane, self._large_lane = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.vocabulary = self._prompts.vocabulary
        self.can_infill = self._validator.can_infill

    @asynccontextmanager
    async def generate(
        self, caller: Caller, raws: Sequence[RawRequest], streamed: bool
    ) -> AsyncIterator[list[Generation]]:
        """Start all of the requests or none."""
        choices = sum(each(raws, self._count_choices))
        limit = self.deployment.limits.max_concurrent_requests
        if choices > limit:
            raise InvalidArgumentError("n", f"may add up to at most {limit} over a batch, but adds up to {choices}")
        tenant, priority = caller.tenant, max(raw.priority or 0 for raw in raws)
        with self.intake.enter(caller, choices, priority) as step_aside, ExitStack() as stack:
            adapters = {raw.model: stack.enter_context(self.adapters.hold(raw.model)) for raw in raws}
            prepared = await self._prepare(raws, lambda raw: self._validator.validate(raw, adapters[raw.model], tenant))
            if self.refusal:
                raise self.refusal
            generations = [
                Generation(caller.request_id, one, streamed, caller.arrived_at, self._pacer) for one in prepared
            ]
            caller.generations = generations

            def on_end() -> None:
                if streamed and all(generation.ended for generation in generations):
                    step_aside()

            for generation in generations:
                generation.on_end = on_end
                stack.enter_context(self.engine.generate(generation))
                stack.callback(setattr, generation, "on_end", lambda: None)  # Or they would hold each other.
            yield generations

    def fail_all(self, error: RequestError) -> None:
        self.refusal = error
        self.engine.fail_all(error)

    async def with_text(self, caller: Caller, model: str, size: int, work: Callable[[Prompts, Validator], T]) -> T:
        """Tokenize or detokenize off the event loop. It takes no place in the generation queue."""
        self.check_model(model)
        with self._text_calls.take(1, caller.tenant):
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

    async def _prepare(
        self, raws: Sequence[RawRequest], validate: Callable[[RawRequest], Request]
    ) -> list[list[sequence.Sequence]]:
        size = sum(raw.size for raw in raws)
        requests = await self._off_loop(size, lambda: each(raws, validate))
        for index, request in enumerate(requests):
            if request.format:
                with blaming(index):
                    requests[index] = replace(request, grammar=await self._compiler.compile(request.format))
        prepared = [self.engine.sequences(request) for request in requests]
        if any(request.resumed for request in requests):
            await self._off_loop(size, lambda: each(prepared, self._replay))
        return prepared

    def _replay(self, choices: list[sequence.Sequence]) -> None:
        for choice in choices:
            choice.replay(self.vocabulary)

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
