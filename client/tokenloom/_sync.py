"""The blocking client."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import grpc
from typing_extensions import Self, Unpack

from tokenloom import _channel, _requests
from tokenloom._errors import translated
from tokenloom._requests import ChatOptions, Messages, Options, Prompt
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1.generation_pb2_grpc import TextGenerationStub


class Stream:
    """The parts of a reply, as they come. Leaving its `with` block cancels what is left."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._cancelled = False

    def cancel(self) -> None:
        """Stop the server's work on the request, and end the iteration. Any thread may call it."""
        self._cancelled = True
        self._call.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateStreamResponse:
        with translated():
            try:
                message: pb.GenerateStreamResponse = next(self._call)
            except grpc.RpcError:
                if self._cancelled:
                    raise StopIteration from None
                raise
        return message

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """One connection to a server, which any number of threads may share.

    `timeout` is the default deadline of a whole call, in seconds. Without one, a call may take any time.
    """

    def __init__(
        self,
        address: str = _channel.ADDRESS,
        *,
        timeout: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        if credentials is None:
            self._channel = grpc.insecure_channel(_channel.checked(address), _channel.OPTIONS)
        else:
            self._channel = grpc.secure_channel(_channel.checked(address), credentials, _channel.OPTIONS)
        self._stub = TextGenerationStub(self._channel)
        self._timeout = timeout

    def generate(
        self, prompt: Prompt = "", *, timeout: float | None = None, **options: Unpack[Options]
    ) -> pb.GenerateResponse:
        """Continue a text or a list of token ids, or fill an `Infill`."""
        with translated():
            reply: pb.GenerateResponse = self._call("Generate", _requests.completion(prompt, options), timeout)
        return reply

    def stream(self, prompt: Prompt = "", *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        """As `generate`, part by part."""
        return Stream(self._call("GenerateStream", _requests.completion(prompt, options), timeout))

    def chat(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> pb.GenerateResponse:
        """Reply to a conversation. A message is a `ChatMessage`, or a dict of its fields."""
        with translated():
            reply: pb.GenerateResponse = self._call("Generate", _requests.chat(messages, options), timeout)
        return reply

    def chat_stream(
        self, messages: Messages, *, timeout: float | None = None, **options: Unpack[ChatOptions]
    ) -> Stream:
        """As `chat`, part by part."""
        return Stream(self._call("GenerateStream", _requests.chat(messages, options), timeout))

    def generate_batch(
        self, prompts: Sequence[Prompt], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[pb.GenerateResponse]:
        """Continue several prompts side by side. If one is refused or fails, the whole call does."""
        with translated():
            return list(self._call("GenerateBatch", _requests.batch(prompts, options), timeout).responses)

    def tokenize(self, text: str, *, add_special_tokens: bool = True, timeout: float | None = None) -> list[int]:
        """The ids that the text would have as a prompt."""
        request = pb.TokenizeRequest(text=text, add_special_tokens=add_special_tokens)
        with translated():
            return list(self._call("Tokenize", request, timeout).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = True, timeout: float | None = None
    ) -> str:
        """The text of some ids."""
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        with translated():
            return str(self._call("Detokenize", request, timeout).text)

    def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        """The model, the limits and the features."""
        with translated():
            reply: pb.InfoResponse = self._call("Info", pb.InfoRequest(), timeout)
        return reply

    def close(self) -> None:
        """Close the connection, which cancels any open calls."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: object, timeout: float | None) -> Any:
        return getattr(self._stub, method)(request, timeout=self._timeout if timeout is None else timeout)
