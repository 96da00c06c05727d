"""POST /v1/chat/completions, and the prompt that it would use."""

import json

from tokenloom_router.api.http.route import Call
from tokenloom_router.api.openai import shapes
from tokenloom_router.api.openai.bodies import ChatRequest
from tokenloom_router.api.openai.writer import Writer
from tokenloom_router.output.choice import Token, Update
from tokenloom_router.output.generation import Generation
from tokenloom_router.syntax.spelling import ToolCall


async def chat(call: Call) -> str | None:
    body: ChatRequest = call.body
    async with call.generate([body.raw_request()], body.stream) as generations:
        writer = _ChatWriter(call, generations)
        return await (writer.stream() if body.stream else writer.whole())


async def render(call: Call) -> str:
    rendered = await call.service.render(call.caller, call.body.model, call.body.chat())
    return json.dumps(rendered._asdict())


class _ChatWriter(Writer):
    def __init__(self, call: Call, generations: list[Generation]) -> None:
        self._body: ChatRequest = call.body
        super().__init__(
            call, generations, "chatcmpl", "chat.completion.chunk" if self._body.stream else "chat.completion"
        )

    def _choice(self, at: int, update: Update, first: bool) -> shapes.ChatChoice | shapes.ChatChunkChoice:
        reply: shapes.Reply = {"content": update.text or (None if update.calls else "")}
        # TGI's clients need the role in every delta, and others would join the repeats.
        if first or self._body.model == "tgi":
            reply["role"] = "assistant"
        if update.reasoning:  # Clients look for it under either name.
            reply["reasoning_content"] = reply["reasoning"] = update.reasoning
        if update.calls:
            reply["tool_calls"] = list(map(self._call, update.calls))
        logprobs: shapes.ChatLogprobs | None = None
        if self._generations[at].request.decoding.logprobs:
            logprobs = {"content": list(map(self._token, update.tokens))}
        if self._body.stream:
            return shapes.ChatChunkChoice(**self._common(at, update), delta=reply, logprobs=logprobs)
        return shapes.ChatChoice(**self._common(at, update), message=reply, logprobs=logprobs)

    def _call(self, call: ToolCall) -> shapes.ToolCall:
        part: shapes.ToolCall = {"function": {"arguments": call.arguments}}
        if call.id:
            part = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        if self._body.stream:
            part["index"] = call.index
        return part

    def _token(self, token: Token) -> shapes.ChatToken:
        vocabulary = self._service.vocabulary

        def spelt(id: int, logprob: float | None) -> shapes.Alternative:
            return {"token": vocabulary.text(id), "logprob": logprob, "bytes": list(vocabulary.piece(id))}

        return {**spelt(token.id, token.logprob), "top_logprobs": [spelt(*entry) for entry in token.top]}
