"""The HTTP protocol of TGI, Hugging Face's text-generation-inference."""
