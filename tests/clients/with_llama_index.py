import sys

from llama_index.core.llms import ChatMessage
from llama_index.llms.nvidia_triton import NvidiaTriton
from llama_index.llms.openai_like import OpenAILike

url, address, model = sys.argv[1:]
like = {"api_base": f"{url}/v1", "api_key": "unused", "model": model, "temperature": 0, "max_tokens": 12}
for llm in (
    OpenAILike(**like),
    OpenAILike(is_chat_model=True, **like),
    NvidiaTriton(address, model_name=model, tokens=12),
):
    text = llm.complete("The capital of France is").text
    assert "Paris" in text
    assert "".join(part.delta for part in llm.stream_complete("The capital of France is")) == text
    messages = [ChatMessage(role="user", content="What is the capital of France?")]
    text = llm.chat(messages).message.content
    assert text.strip()
    assert "".join(part.delta for part in llm.stream_chat(messages)) == text
