"""What the replies to completions and to chats share."""

import json
from abc import ABC, abstractmethod
from functools import partial

from tokenloom_router.api.http.route import Call
from tokenloom_router.api.openai import shapes
from tokenloom_router.api.openai.bodies import Generating, StreamOptions
from tokenloom_router.output.choice import Finish, Update
from tokenloom_router.output.generation import Generation

_FINISH_REASONS: dict[Finish, shapes.FinishReason] = {Finish.LENGTH: "length", Finish.TOOL_CALLS: "tool_calls"}


class Writer(ABC):
    """`at` is the number of a prompt, and of its generation."""

    _echoes = False  # Whether each choice begins with its prompt.

    def __init__(self, call: Call, generations: list[Generation], id: str, kind: str) -> None:
        body: Generating = call.body
        self._service = service = call.service
        self._events = call.events
        self._generations = generations
        self._n = body.n
        self._options = body.stream_options or StreamOptions()
        adapter = generations[0].request.adapter
        self._header = shapes.Header(
            id=f"{id}-{call.events.reply_id}",
            object=kind,
            created=call.events.created,
            model=service.name(adapter),
            system_fingerprint=service.fingerprint(adapter),
            usage=None,
        )
        if (template_time := generations[0].request.template_time) is not None:
            self._header["template_time"] = template_time

    @abstractmethod
    def _choice(self, at: int, update: Update, first: bool) -> shapes.Choice:
        """`first` tells whether the update begins its choice."""

    def _kept(self, choices: list[Update]) -> list[Update]:
        return choices

    async def whole(self) -> str:
        kept = [
            (at, one)
            for at, generation in enumerate(self._generations)
            for one in self._kept(await generation.choices())
        ]
        return await self._service.write_reply(self._generations, lambda: self._chunk(kept, True, True), self._echoes)

    async def stream(self) -> None:
        begun = set[tuple[int, int]]()
        async for at, update in self._events.updates(self._generations):
            first = (at, update.choice) not in begun
            begun.add((at, update.choice))
            write = partial(self._chunk, [(at, update)], first, self._options.continuous_usage_stats)
            large = first and self._echoes
            self._events.emit(
                await self._service.write_reply([self._generations[at]], write, echo=True) if large else write()
            )
        if self._options.include_usage:
            self._events.emit(self._chunk([], False, True))
        self._events.emit("[DONE]")

    def _chunk(self, updates: list[tuple[int, Update]], first: bool, usage: bool) -> str:
        # Encoded one by one: the encoder holds the GIL, and the event loop can run between its calls.
        choices = ", ".join(json.dumps(self._choice(at, update, first)) for at, update in updates)
        rest = json.dumps(self._header | {"usage": self._usage() if usage else None})
        return f'{rest.removesuffix("}")}, "choices": [{choices}]}}'

    def _common(self, at: int, update: Update) -> shapes.Choice:
        request = self._generations[at].request
        choice: shapes.Choice = {
            "index": at * self._n + update.choice,
            "finish_reason": finish_reason(update),
            "seed": request.decoding.seed,
        }
        if request.truncated:
            choice["prompt_truncated"] = True
        return choice

    def _usage(self) -> shapes.Usage:
        prompt = sum(len(generation.request.input) for generation in self._generations)
        generated = sum(generation.generated_tokens for generation in self._generations)
        cached = sum(generation.cached_tokens for generation in self._generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(one.reasoning_tokens for one in self._generations)},
        }


def finish_reason(update: Update) -> shapes.FinishReason | None:
    return _FINISH_REASONS.get(update.finish, "stop") if update.finish else None
