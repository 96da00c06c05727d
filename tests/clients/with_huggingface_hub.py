import json
import sys

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

client = InferenceClient(sys.argv[1])
prompt = "The capital of France is"
assert client.text_generation(prompt, max_new_tokens=1) == prompt + " Paris"  # As TGI does on this route.
assert "".join(client.text_generation(prompt, stop=["."], stream=True)) == " Paris."
details = client.text_generation(prompt, max_new_tokens=2, details=True, decoder_input_details=True).details
assert (details.finish_reason, len(details.prefill), len(details.tokens)) == ("length", 5, 2)
grammar = {"type": "json", "value": {"enum": ["a", "b"]}}
assert json.loads(client.text_generation(prompt, grammar=grammar, return_full_text=False)) in ("a", "b")
with pytest.raises(ValidationError, match="top_p"):
    client.text_generation(prompt, top_p=2)

asked = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0, "max_tokens": 9}
text = client.chat_completion(**asked).choices[0].message.content
assert "Paris" in text
assert "".join(chunk.choices[0].delta.content for chunk in client.chat_completion(stream=True, **asked)) == text

client = InferenceClient(sys.argv[1], provider="hf-inference")
assert client.health_check()
assert client.get_endpoint_info()["max_total_tokens"] == 8192
