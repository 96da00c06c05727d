"""POST /v1/responses."""

import itertools
import json
from collections.abc import Iterator

from tokenloom_router.api.http.blocks import Block, Blocks, Step, blocks_of
from tokenloom_router.api.http.route import Call
from tokenloom_router.api.openai.responses import shapes
from tokenloom_router.api.openai.responses.bodies import ResponseRequest
from tokenloom_router.errors import RequestError
from tokenloom_router.output.choice import Finish
from tokenloom_router.output.generation import Generation

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


async def respond(call: Call) -> str | None:
    body: ResponseRequest = call.body
    async with call.generate([body.raw_request()], body.stream) as (generation,):
        writer = _Writer(call, generation)
        return await (writer.stream() if body.stream else writer.whole())


class _Writer:
    def __init__(self, call: Call, generation: Generation) -> None:
        self._call, self._generation = call, generation
        self._body: ResponseRequest = call.body
        self._numbers = itertools.count()

    async def whole(self) -> str:
        (update,) = await self._generation.choices()
        blocks, status = blocks_of(update), _status(update.finish)
        return await self._call.service.write_reply(
            [self._generation], lambda: json.dumps(self._response(blocks, status))
        )

    async def stream(self) -> None:
        events, blocks, status = self._call.events, Blocks(), _status(None)
        for name in "created", "in_progress":
            events.emit(*self._event(name, {"response": self._response([], status)}))
        try:
            async for _, update in events.updates([self._generation]):
                status = _status(update.finish)
                for step in blocks.steps(update):
                    for name, event in self._events(step):
                        events.emit(*self._event(name, event))
        except RequestError as error:
            response = self._response(blocks.all, "failed")
            response["error"] = {"code": "server_error", "message": str(error)}
            events.emit_failure(*self._event("failed", {"response": response}))
            raise
        events.emit(*self._event(status, {"response": self._response(blocks.all, status)}))

    def _event(self, name: str, event: shapes.ResponseEvent) -> tuple[str, str]:
        kind = f"response.{name}"
        return json.dumps({"type": kind, "sequence_number": next(self._numbers), **event}), kind

    def _events(self, step: Step) -> Iterator[tuple[str, shapes.ResponseEvent]]:
        block = step.block
        place: shapes.ResponseEvent = {"item_id": self._item_id(block), "output_index": block.index}
        subject, extra = "function_call_arguments", shapes.ResponseEvent()
        if block.kind != "call":
            place["content_index"] = 0
            subject, extra = ("output_text", {"logprobs": []}) if block.kind == "text" else ("reasoning_text", extra)
        if step.action == "open":
            yield "output_item.added", {"output_index": block.index, "item": self._item(block, "in_progress")}
            if block.kind != "call":
                yield "content_part.added", place | {"part": _part(block)}
        elif step.action == "add":
            yield f"{subject}.delta", place | extra | {"delta": step.text}
        else:
            if block.kind == "call":
                yield (
                    f"{subject}.done",
                    place | {"name": self._body.split_name(block.name)["name"], "arguments": block.text},
                )
            else:
                yield f"{subject}.done", place | extra | {"text": block.text}
                yield "content_part.done", place | {"part": _part(block)}
            item = self._item(block, _item_status(block))
            yield "output_item.done", {"output_index": block.index, "item": item}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._call.events.reply_id}_{block.index}"

    def _item(self, block: Block, status: shapes.Status) -> shapes.ResponseItem:
        id, content = self._item_id(block), [_part(block)] if block.parts else []
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": id, "status": status, "summary": [], "content": content}
        if block.kind == "text":
            return {"type": "message", "id": id, "status": status, "role": "assistant", "content": content}
        names = self._body.split_name(block.name)
        item: shapes.ResponseItem = {"type": "function_call", "id": id, "status": status, "call_id": block.call_id}
        item |= {"name": names["name"], "arguments": block.text}
        return item | {"namespace": names["namespace"]} if "namespace" in names else item

    def _response(self, blocks: list[Block], status: shapes.Status) -> shapes.Response:
        service, request, body = self._call.service, self._generation.request, self._body
        given = body.model_dump(include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True)
        response: shapes.Response = {
            "id": f"resp_{self._call.events.reply_id}",
            "object": "response",
            "created_at": self._call.events.created,
            "model": service.name(request.adapter),
            "status": status,
            "output": [self._item(block, _item_status(block)) for block in blocks],
            "usage": None if status == "in_progress" else self._usage(),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "instructions": body.instructions or None,
            "max_output_tokens": request.max_new_tokens,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": given["tool_choice"],
            "tools": given["tools"],
            "text": given["text"],
            "reasoning": given["reasoning"],
            "temperature": request.decoding.sampling.temperature,
            "top_p": request.decoding.sampling.top_p,
            "store": False,
            "seed": request.decoding.seed,
            "system_fingerprint": service.fingerprint(request.adapter),
        }
        if request.truncated:
            response["prompt_truncated"] = True
        if request.template_time is not None:
            response["template_time"] = request.template_time
        return response

    def _usage(self) -> shapes.ResponseUsage:
        generation, prompt = self._generation, len(self._generation.request.input)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": prompt + generation.generated_tokens,
        }


def _part(block: Block) -> shapes.ItemText:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _status(finish: Finish | None) -> shapes.Status:
    return "in_progress" if finish is None else "incomplete" if finish is Finish.LENGTH else "completed"


def _item_status(block: Block) -> shapes.Status:
    return "completed" if block.whole else "incomplete"
