"""The blocking client."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Sequence
from typing import Any

import grpc
from typing_extensions import Self, Unpack

from tokenloom import _channel, _errors, _inputs, _requests
from tokenloom._inputs import InputOptions, Inputs
from tokenloom._replicas import Replica, Replicas
from tokenloom._requests import ChatFields, ChatOptions, Messages, Options, Prompt
from tokenloom._retries import Attempts
from tokenloom._transcript import Transcript
from tokenloom.v1 import encoding_pb2
from tokenloom.v1 import generation_pb2 as pb


class _Channels:
    """One for each address, and for each host of a name that a call has gone to."""

    def __init__(self, replicas: Replicas, credentials: grpc.ChannelCredentials | None) -> None:
        self.replicas = replicas
        self.ending = threading.Condition()  # Wakes the calls that wait to retry, on a cancel or a close.
        self._credentials = credentials
        self._channels = {replica: self._connect(replica) for replica in replicas.given}

    def attempt(self, method: str, request: object, attempts: Attempts) -> Any:
        with self.ending:  # So that no channel is opened after a close.
            replica, keywords = attempts.start()
            if replica not in self._channels:
                self._channels[replica] = self._connect(replica)
            _, stubs = self._channels[replica]
            departed = [self._channels.pop(one) for one in self.replicas.take_departed() if one in self._channels]
        for channel, _ in departed:
            channel.close()
        try:
            return getattr(stubs, method)(request, **keywords)
        except ValueError:
            if self.replicas.closed:  # By another thread, just now.
                raise _errors.cancelled() from None
            raise

    def close(self) -> None:
        with self.ending:
            self.replicas.closed = True
            self.ending.notify_all()
        for channel, _ in self._channels.values():
            channel.close()

    def _connect(self, replica: Replica) -> tuple[grpc.Channel, _channel.Stubs]:
        options = _channel.options(replica.authority)
        if self._credentials:
            channel = grpc.secure_channel(replica.target, self._credentials, options)
        else:
            channel = grpc.insecure_channel(replica.target, options)
        return channel, _channel.Stubs(channel)


def _wait_for_lookups(attempts: Attempts) -> None:
    lookups, seconds = attempts.lookups()
    if lookups:
        concurrent.futures.wait(lookups, seconds)


class Stream:
    """The parts of a reply, as they come. Leaving its `with` block cancels what is left."""

    def __init__(
        self, channels: _Channels, request: pb.GenerateRequest, timeout: float | None, routing_key: str | None
    ) -> None:
        self._channels = channels
        self._transcript = Transcript(request)
        self._attempts = Attempts(
            channels.replicas, request, timeout, routing_key, self._transcript.accept_other_numerics
        )
        self._cancelled = False
        _wait_for_lookups(self._attempts)
        self._open()

    def cancel(self) -> None:
        """Stop the server's work on the request, and end the iteration. Any thread may call it."""
        with self._channels.ending:
            self._cancelled = True
            self._call.cancel()
            self._attempts.end()
            self._channels.ending.notify_all()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateStreamResponse:
        while not self._cancelled:
            try:
                message: pb.GenerateStreamResponse = next(self._call)
            except grpc.RpcError as failure:
                if self._cancelled or self._transcript.complete:
                    break
                self._reopen(self._attempts.failed(failure))
            else:
                if self._transcript.add(message):
                    self._attempts.progressed(message)
                    if self._transcript.complete:
                        self._attempts.end()
                    return message
        raise StopIteration

    def _open(self) -> None:
        self._call = self._channels.attempt("GenerateStream", self._transcript.request, self._attempts)

    def _reopen(self, pause: float) -> None:
        with self._channels.ending:  # Held while opening, so that a cancel finds the new call.
            self._channels.ending.wait_for(lambda: self._cancelled or self._channels.replicas.closed, pause)
            if not self._cancelled:
                self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()


class Client:
    """Calls one server, or spreads calls over its replicas. Any number of threads may share it.

    `address` is a host:port, or several, in a list or with commas. A host's name may stand for several replicas.
    `timeout` is the default deadline of a whole call, retries included, in seconds. Without one, a call may take any
    time. `retry_for` is the seconds for which a call that has lost its server keeps trying without progress.

    A conversation, or prompts with a long common start, go to one replica unless it is busy. A call's `routing_key`
    names what belongs together, in place of the prompt's start.
    """

    def __init__(
        self,
        address: str | Sequence[str] = _channel.ADDRESS,
        *,
        timeout: float | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        api_key: str | None = None,
        tenant: str | None = None,
        retry_for: float = 30,
    ) -> None:
        self._channels = _Channels(Replicas(address, timeout, api_key, tenant, retry_for), credentials)

    def generate(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> pb.GenerateResponse:
        """Continue a text or a list of token ids, or fill an `Infill`."""
        reply: pb.GenerateResponse = self._call("Generate", _requests.completion(prompt, options), timeout, routing_key)
        return reply

    def stream(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """As `generate`, part by part."""
        return Stream(self._channels, _requests.completion(prompt, options), timeout, routing_key)

    def chat(
        self,
        messages: Messages,
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> pb.GenerateResponse:
        """Reply to a conversation. A message is a `ChatMessage`, or a dict of its fields."""
        reply: pb.GenerateResponse = self._call("Generate", _requests.chat(messages, options), timeout, routing_key)
        return reply

    def chat_stream(
        self,
        messages: Messages,
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """As `chat`, part by part."""
        return Stream(self._channels, _requests.chat(messages, options), timeout, routing_key)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> list[pb.GenerateResponse]:
        """Continue several prompts side by side. If one is refused or fails, the whole call does."""
        return list(self._call("GenerateBatch", _requests.batch(prompts, options), timeout, routing_key).responses)

    def embed(
        self,
        inputs: Inputs,
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[InputOptions],
    ) -> encoding_pb2.EmbedResponse:
        """A vector for one text, or for each of a list."""
        request = _inputs.embed_request(inputs, dimensions, normalize, options)
        reply: encoding_pb2.EmbedResponse = self._call("Embed", request, timeout)
        return reply

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[InputOptions],
    ) -> encoding_pb2.RerankResponse:
        """The documents' indexes and scores, the best first."""
        request = _inputs.rerank_request(query, documents, top_n, options)
        reply: encoding_pb2.RerankResponse = self._call("Rerank", request, timeout)
        return reply

    def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[InputOptions]
    ) -> encoding_pb2.ClassifyResponse:
        """Scores for one text, or for each of a list of texts, of pairs or of conversations."""
        request = encoding_pb2.ClassifyRequest(inputs=_inputs.inputs(inputs), **_inputs.fields(options))
        reply: encoding_pb2.ClassifyResponse = self._call("Classify", request, timeout)
        return reply

    def render_chat(
        self, messages: Messages, *, timeout: float | None = None, **fields: Unpack[ChatFields]
    ) -> pb.RenderChatResponse:
        """The prompt that a conversation would have, as text and as ids."""
        request = pb.RenderChatRequest(chat=_requests.conversation(messages, fields))
        reply: pb.RenderChatResponse = self._call("RenderChat", request, timeout)
        return reply

    def tokenize(self, text: str, *, add_special_tokens: bool = True, timeout: float | None = None) -> list[int]:
        """The ids that the text would have as a prompt."""
        request = pb.TokenizeRequest(text=text, add_special_tokens=add_special_tokens)
        return list(self._call("Tokenize", request, timeout).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = True, timeout: float | None = None
    ) -> str:
        """The text of some ids."""
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return str(self._call("Detokenize", request, timeout).text)

    def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        """The model, the limits and the features."""
        reply: pb.InfoResponse = self._call("Info", pb.InfoRequest(), timeout)
        return reply

    def close(self) -> None:
        """Close the connections, which cancels any open calls."""
        self._channels.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: object, timeout: float | None, routing_key: str | None = None) -> Any:
        channels = self._channels
        attempts = Attempts(channels.replicas, request, timeout, routing_key)
        _wait_for_lookups(attempts)
        while True:
            try:
                reply = channels.attempt(method, request, attempts)
            except grpc.RpcError as failure:
                pause = attempts.failed(failure)
            else:
                attempts.progressed(reply)
                return reply
            finally:
                attempts.end()
            with channels.ending:
                channels.ending.wait_for(lambda: channels.replicas.closed, pause)
