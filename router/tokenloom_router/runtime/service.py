"""What the router offers, in terms of no protocol."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Self, TypeVar

import numpy as np
from loguru import logger

from tokenloom_common import fingerprints
from tokenloom_common.config import ANY_MODEL, Deployment, Pooling
from tokenloom_router.admission.caller import Caller, Inference
from tokenloom_router.admission.control import AdmissionControl
from tokenloom_router.admission.slots import LARGE_INPUT, QueueSlots
from tokenloom_router.concurrency.workers import FairPool
from tokenloom_router.errors import (
    FingerprintMismatchError,
    InvalidArgumentError,
    RequestError,
    UnknownModelError,
    blaming,
    each,
)
from tokenloom_router.output.choice import Choice
from tokenloom_router.output.generation import Generation
from tokenloom_router.output.pacer import Pacer
from tokenloom_router.output.vectors import Vector
from tokenloom_router.requests import checks
from tokenloom_router.requests.grammars.compiler import Compiler
from tokenloom_router.requests.inputs import MAX_INPUTS, InputValidator, RawInputs, check_task
from tokenloom_router.requests.prompts.tokenizing import Prompts
from tokenloom_router.requests.request import Chat, LoadedAdapter, RawRequest, Request
from tokenloom_router.requests.validation import Rendered, Validator
from tokenloom_router.runtime.adapters import Adapters
from tokenloom_router.runtime.engine import Engine
from tokenloom_router.runtime.images import ImageLoader

T = TypeVar("T")

_INPUTS_PER_SLOT = 32
_INPUTS_AT_ONCE = 256  # That enter the scheduler before the event loop gets on with other work.
_RECEIVING_SECONDS_PER_BYTE = 5e-9
# A reply with fewer logprobs than this is written on the event loop, in less time than a thread takes to wake.
_FEW_LOGPROBS = 64
_FEW_VECTORS = 8
_QUERY_SIZE = 256  # So few characters are tokenized there too.
_TOKENS_PER_LOGPROB = 8  # Writing this many plain tokens costs as much as one with its logprob.


class Service:
    def __init__(self, deployment: Deployment, engine: Engine, adapters: Adapters) -> None:
        self.adapters = adapters
        self.engine = engine
        self._throttle = engine.throttle
        self.admission = AdmissionControl(deployment.limits.max_concurrent_requests, engine.waited_ahead)
        self._pacer = Pacer()
        self.refusal: RequestError | None = None  # For calls that were on their way in when it stopped.
        self._text_calls = QueueSlots("the tokenizer's queue", deployment.limits.max_concurrent_requests)
        # Large inputs and replies have threads of their own, so that they hold up none of their tenant's small inputs.
        self._small_inputs, self._large_inputs, self._replies = (FairPool(2, self._throttle) for _ in range(3))
        self._read_model(deployment)

    def with_model(self, deployment: Deployment) -> Self:
        """A service for other weights, which shares this one's engine, adapters, queues and threads."""
        other = copy.copy(self)
        other._read_model(deployment)
        return other

    def _read_model(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.prompts = Prompts(deployment.text.tokenizer_json)
        self._validator = Validator(deployment.text, deployment.limits, self.prompts)
        self._compiler = Compiler(deployment.text, self.prompts, self._throttle)
        self.vocabulary = self.prompts.vocabulary
        self.can_infill = self._validator.can_infill
        pooling = deployment.text.pooling
        self._inputs = pooling and InputValidator(pooling, deployment.limits, self.prompts, self._validator)
        self._images = ImageLoader(deployment, self._throttle)
        self.dialect = self._validator.dialect
        if self.dialect:
            logger.info(self.dialect.summary)

    @asynccontextmanager
    async def generate(
        self, caller: Caller, raws: Sequence[RawRequest], streamed: bool
    ) -> AsyncIterator[list[Generation]]:
        """Start all of the requests or none."""
        check_task("generate", self.deployment.text.pooling)
        choices = sum(each(raws, self._count_choices))
        first = raws[0]
        operation = "chat" if isinstance(first.prompt, Chat) else "text_completion"
        model = self.name(self.adapters.by_name.get(first.model))
        caller.inference = Inference(operation, first.model, model, streamed, None if caller.seeded else first.seed)
        limit = self.deployment.limits.max_concurrent_requests
        if choices > limit:
            raise InvalidArgumentError("n", f"may add up to at most {limit} over a batch, but adds up to {choices}")
        tenant, priority = caller.tenant, max(raw.priority or 0 for raw in raws)
        await self.admission.wait_if_paused(caller)
        with (
            self.admission.enter(caller, choices, priority) as step_aside,
            self._throttle.serving(tenant),
            ExitStack() as stack,
        ):
            adapters = {raw.model: stack.enter_context(self.adapters.hold(raw.model)) for raw in raws}
            for raw in raws:
                self._check_resumable(raw, adapters[raw.model])
            prepared = await self._prepare(tenant, raws, adapters, stack)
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
                generation.on_end, generation.validate = on_end, partial(self._compiler.validate, tenant=tenant)
                stack.enter_context(self.engine.generate(generation, self.vocabulary))
                stack.callback(setattr, generation, "on_end", lambda: None)  # Or they would hold each other.
            yield generations

    async def pool(self, caller: Caller, raw: RawInputs) -> list[Vector]:
        """The model's vector for each input. `caller.generations` then has their counts."""
        self.check_model(raw.model)
        check_task(raw.task, self.deployment.text.pooling)
        caller.inference = Inference(raw.task, raw.model, self.name(self.adapters.by_name.get(raw.model)))
        count = checks.number("inputs", len(raw.inputs), 0, 1, MAX_INPUTS, " entries long")
        slots, tenant = (
            min(-(-count // _INPUTS_PER_SLOT), self.deployment.limits.max_concurrent_requests),
            caller.tenant,
        )
        await self.admission.wait_if_paused(caller)
        with self.admission.enter(caller, slots, raw.priority), self._throttle.serving(tenant), ExitStack() as stack:
            assert self._inputs
            validate = partial(self._inputs.validate, raw, stack.enter_context(self.adapters.hold(raw.model)), tenant)
            quick = raw.size <= _QUERY_SIZE and raw.is_plain and not self.pooling.templated
            requests = validate() if quick else await self.read_input(tenant, raw.size, validate)
            generations = []
            for at, request in enumerate(requests):
                if at and not at % _INPUTS_AT_ONCE:
                    await asyncio.sleep(0)
                if self.refusal:
                    raise self.refusal
                generation = Generation(caller.request_id, [Choice(request, 0)], False, caller.arrived_at, self._pacer)
                stack.enter_context(self.engine.generate(generation, self.vocabulary))
                generations.append(generation)
            caller.generations = generations
            return [np.frombuffer((await one.choices())[0].vector, np.float32) for one in caller.generations]

    @property
    def pooling(self) -> Pooling:
        """For a model that has answered `pool`."""
        assert self.deployment.text.pooling
        return self.deployment.text.pooling

    async def write_vectors(self, caller: Caller, work: Callable[[], T]) -> T:
        """Off the event loop, unless they are few."""
        return work() if len(caller.generations) <= _FEW_VECTORS else await self._replies.run(caller.tenant, work)

    def fail_all(self, error: RequestError) -> None:
        self.refusal = error
        self.engine.fail_all(error)

    async def with_text(
        self, caller: Caller, model: str, field: str, size: int, work: Callable[[Prompts, Validator], T]
    ) -> T:
        """Tokenize or detokenize `size` characters or ids. It takes no slot of the generation queue."""
        self.check_model(model)

        def within_limit() -> T:
            if size > (limit := self.deployment.limits.max_tokenize_length):
                problem = f"may have a length of at most {limit}, but has {size}; send it in parts"
                raise InvalidArgumentError(field, problem)
            return work(self.prompts, self._validator)

        with self._text_calls.take(1, caller.tenant):
            return await self.read_input(caller.tenant, size, within_limit)

    async def render(self, caller: Caller, model: str, chat: Chat) -> Rendered:
        with ExitStack() as held:
            with self._text_calls.take(1, caller.tenant):
                chat = await self._images.fetched(chat, caller.tenant, held)
            return await self.with_text(
                caller, model, "chat.messages", chat.size, lambda _, validator: validator.render(chat)
            )

    async def read_input(self, tenant: str, size: int, work: Callable[[], T]) -> T:
        """Off the event loop, in the tenant's turn."""
        pool = self._large_inputs if size > LARGE_INPUT else self._small_inputs
        return await pool.run(tenant, work, size * _RECEIVING_SECONDS_PER_BYTE)

    async def write_reply(self, generations: Sequence[Generation], work: Callable[[], T], echo: bool = False) -> T:
        """Off the event loop if it is costly: with alternatives, a reply may have a hundred thousand tokens."""
        logprobs = 0
        for generation in generations:
            decoding, tokens = generation.request.decoding, generation.generated_tokens
            scored = len(generation.prompt_logprobs) * generation.request.n + (tokens if decoding.logprobs else 0)
            tokens += len(generation.request.input) * generation.request.n if echo else 0
            logprobs += scored * (1 + decoding.top_logprobs) + tokens // _TOKENS_PER_LOGPROB
        return work() if logprobs < _FEW_LOGPROBS else await self._replies.run(generations[0].request.tenant, work)

    def fingerprint(self, adapter: LoadedAdapter | None) -> str:
        own = self.deployment.fingerprint
        return fingerprints.with_adapter(own, adapter.contents.digest) if adapter else own

    def name(self, adapter: LoadedAdapter | None) -> str:
        return adapter.contents.name if adapter else self.deployment.names[0]

    def serves(self, model: str) -> bool:
        return model in (*ANY_MODEL, *self.deployment.names) or model in self.adapters.by_name

    def _check_resumable(self, raw: RawRequest, adapter: LoadedAdapter | None) -> None:
        if raw.resume is None or raw.resume.fingerprint in ("", own := self.fingerprint(adapter)):
            return
        if fingerprints.other_weights(raw.resume.fingerprint, own):
            problem = "other weights began this reply, so it cannot be resumed here"
        elif raw.resume.same_fingerprint:
            problem = "this reply began under another fingerprint, and resume.same_fingerprint is set"
        else:
            return
        raise FingerprintMismatchError(f"{problem}; this server's fingerprint is {own}")

    async def _prepare(
        self, tenant: str, raws: Sequence[RawRequest], adapters: Mapping[str, LoadedAdapter | None], held: ExitStack
    ) -> list[list[Choice]]:
        raws = list(raws)
        for index, raw in enumerate(raws):
            if isinstance(raw.prompt, Chat):
                with blaming(index):
                    raws[index] = replace(raw, prompt=await self._images.fetched(raw.prompt, tenant, held))

        def validate(raw: RawRequest) -> Request:
            return self._validator.validate(raw, adapters[raw.model], tenant)

        size = sum(raw.size for raw in raws)
        requests = await self.read_input(tenant, size, lambda: each(raws, validate))
        for index, request in enumerate(requests):
            if request.grammar_source:
                with blaming(index):
                    grammar = await self._compiler.compile(request.grammar_source, tenant, request.cache_salt)
                requests[index] = replace(request, grammar=grammar)
            if request.images:
                with blaming(index):
                    requests[index] = await self._images.decoded(requests[index], held)
        prepared = [[Choice(request, index) for index in range(request.n)] for request in requests]
        if any(request.resumed for request in requests):
            await self.read_input(tenant, size, lambda: each(prepared, self._replay))
        return prepared

    def _replay(self, choices: list[Choice]) -> None:
        for choice in choices:
            choice.replay(self.vocabulary)

    def _count_choices(self, raw: RawRequest) -> int:
        self.check_model(raw.model)
        return self._validator.queue_slots(raw)

    def check_model(self, model: str) -> None:
        if not self.serves(model):
            others = ", and the adapters that Info lists" if self.adapters.by_name else ""
            served = f"{self.deployment.names[0]!r} is{others}"
            raise UnknownModelError(f"the model {model[:200]!r} is not served here; {served}")
