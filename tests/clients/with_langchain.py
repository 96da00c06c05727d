import sys
from typing import Literal

import pydantic
from langchain_openai import ChatOpenAI, OpenAI

common = {"base_url": f"{sys.argv[1]}/v1", "api_key": "unused", "model": sys.argv[3], "temperature": 0}
llm = OpenAI(max_tokens=1, **common)
assert llm.batch(["The capital of France is", "The capital of Spain is"] * 10) == [" Paris", " Madrid"] * 10
assert "".join(llm.stream("The capital of France is")) == " Paris"

chat, question = ChatOpenAI(max_tokens=50, **common), "What is the capital of France?"
reply = chat.invoke(question)
assert "Paris" in reply.content
assert "".join(chunk.content for chunk in chat.stream(question)) == reply.content


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]


for method in "json_schema", "function_calling":
    assert isinstance(chat.with_structured_output(City, method=method).invoke(question), City)
