"""POST /v1/messages."""

import hashlib
import json
from collections.abc import Iterator

from tokenloom_router.api.anthropic import shapes
from tokenloom_router.api.anthropic.bodies import MessagesRequest
from tokenloom_router.api.http.blocks import Block, Blocks, Step, blocks_of
from tokenloom_router.api.http.route import Call
from tokenloom_router.output.choice import Finish, Update
from tokenloom_router.output.generation import Generation
from tokenloom_router.requests.tools import arguments

_STOP_REASONS: dict[Finish | None, shapes.StopReason | None] = {
    None: None,
    Finish.LENGTH: "max_tokens",
    Finish.STOP_SEQUENCE: "stop_sequence",
    Finish.TOOL_CALLS: "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def reply(call: Call) -> str | None:
    body: MessagesRequest = call.body
    async with call.generate([body.raw_request()], body.stream) as (generation,):
        if body.stream:
            await _stream(call, generation)
            return None
        (update,) = await generation.choices()
        return await call.service.write_reply([generation], lambda: json.dumps(_message(call, generation, update)))


async def _stream(call: Call, generation: Generation) -> None:
    def send(event: shapes.MessageEvent) -> None:
        call.events.emit(json.dumps(event), event["type"])

    blocks, begun = Blocks(), False
    async for _, update in call.events.updates([generation]):
        if not begun:  # Only now is it known how much of the prompt was cached.
            send({"type": "message_start", "message": _message(call, generation, Update(0, "", []))})
            begun = True
        for step in blocks.steps(update):
            for event in _events(step):
                send(event)
    send({"type": "message_delta", "delta": _ending(call, generation, update), "usage": _usage(generation)})
    send({"type": "message_stop"})


def _events(step: Step) -> Iterator[shapes.MessageEvent]:
    block, index = step.block, step.block.index
    if step.action == "open":
        yield {"type": "content_block_start", "index": index, "content_block": _block(block)}
    elif step.action == "add":
        kind, field = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: step.text}}
    else:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(block)}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}


def _block(block: Block) -> shapes.ReplyBlock:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments.as_object(block.text)}


def _signature(block: Block) -> str:
    """Clients send thoughts back only if they have one. We never check it."""
    return hashlib.sha256(block.text.encode()).hexdigest() if block.parts else ""


def _message(call: Call, generation: Generation, update: Update) -> shapes.ReplyMessage:
    request = generation.request
    message: shapes.ReplyMessage = {
        "id": f"msg_{call.events.reply_id}",
        "type": "message",
        "role": "assistant",
        "model": call.service.name(request.adapter),
        "content": list(map(_block, blocks_of(update))),
        "stop_reason": (ending := _ending(call, generation, update))["stop_reason"],
        "stop_sequence": ending["stop_sequence"],
        "usage": _usage(generation),
        "seed": request.decoding.seed,
        "system_fingerprint": call.service.fingerprint(request.adapter),
    }
    if request.truncated:
        message["prompt_truncated"] = True
    if request.template_time is not None:
        message["template_time"] = request.template_time
    return message


def _ending(call: Call, generation: Generation, update: Update) -> shapes.Ending:
    reason = _STOP_REASONS.get(update.finish, "end_turn")
    if reason == "max_tokens" and generation.request.max_new_tokens != call.body.max_tokens:
        reason = "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": update.stop if reason == "stop_sequence" else None}


def _usage(generation: Generation) -> shapes.MessageUsage:
    return {
        "input_tokens": len(generation.request.input) - generation.cached_tokens,
        "cache_read_input_tokens": generation.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": generation.generated_tokens,
        "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
    }
