"""OpenAI's protocol, with vLLM's extensions."""
