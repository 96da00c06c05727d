import json
import sys
from typing import Literal

import openai
import pydantic
import pytest

client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="unused")
(model,) = (one.id for one in client.models.list())
assert client.models.retrieve(model).id == model
common = {"model": model, "temperature": 0, "seed": 1}

prompts = ["The capital of France is", "The capital of Spain is"]
reply = client.completions.create(prompt=prompts, max_tokens=1, **common)
assert [choice.text for choice in reply.choices] == [" Paris", " Madrid"]
assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (10, 2)
chunks = client.completions.create(prompt=prompts[0], stop=".", stream=True, **common)
assert "".join(chunk.choices[0].text for chunk in chunks) == " Paris"

messages = [
    {"role": "developer", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]},
]
common |= {"messages": messages, "max_completion_tokens": 60}
reply = client.chat.completions.create(logprobs=True, top_logprobs=2, **common)
(choice,) = reply.choices
assert "Paris" in choice.message.content
assert choice.finish_reason == "stop"
assert b"".join(bytes(token.bytes) for token in choice.logprobs.content[:-1]).decode() == choice.message.content
*chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **common)
assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]
    large: bool


assert client.chat.completions.parse(response_format=City, **common).choices[0].message.parsed.name == "Paris"

tools = {
    "tools": [openai.pydantic_function_tool(City)],
    "tool_choice": {"type": "function", "function": {"name": "City"}},
}
(choice,) = client.chat.completions.create(**tools, **common).choices
(call,) = choice.message.tool_calls
assert choice.finish_reason == "tool_calls"
with client.chat.completions.stream(**tools, **common) as stream:
    message = stream.get_final_completion().choices[0].message
assert (message.tool_calls[0].id, message.role) == (call.id, "assistant")
assert message.tool_calls[0].function.parsed_arguments == City(**json.loads(call.function.arguments))
messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "Found it."}]
assert client.chat.completions.create(**common | {"max_completion_tokens": 3}).choices[0].message.content
with client.chat.completions.stream(**common | {"model": "tgi", "messages": messages[:2]}) as stream:
    messages += [stream.get_final_completion().choices[0].message, messages[1]]
assert client.chat.completions.create(**common | {"max_completion_tokens": 3}).choices[0].message.content

with pytest.raises(openai.BadRequestError) as caught:
    client.chat.completions.create(top_p=2, **common)
assert caught.value.param == "top_p"
with pytest.raises(openai.NotFoundError):
    client.models.retrieve("other")
