"""The asyncio client."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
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
        self.calls: weakref.WeakSet[_Call] = weakref.WeakSet()
        self._credentials = credentials
        self._channels = {replica: self._connect(replica) for replica in replicas.given}
        self._closing: set[asyncio.Future[None]] = set()

    def attempt(self, method: str, request: object, attempts: Attempts) -> Any:
        replica, keywords = attempts.start()
        if replica not in self._channels:
            self._channels[replica] = self._connect(replica)
        for departed in self._channels.keys() & self.replicas.take_departed():
            channel, _ = self._channels.pop(departed)
            self._closing.add(closing := asyncio.ensure_future(channel.close()))
            closing.add_done_callback(self._closing.discard)
        _, stubs = self._channels[replica]
        return getattr(stubs, method)(request, **keywords)

    async def close(self) -> None:
        self.replicas.closed = True
        for call in list(self.calls):
            call.stop()
        for channel, _ in self._channels.values():
            await channel.close()
        await asyncio.gather(*self._closing)

    def _connect(self, replica: Replica) -> tuple[grpc.aio.Channel, _channel.Stubs]:
        options = _channel.options(replica.authority)
        if self._credentials:
            channel = grpc.aio.secure_channel(replica.target, self._credentials, options)
        else:
            channel = grpc.aio.insecure_channel(replica.target, options)
        return channel, _channel.Stubs(channel)


class _Call:
    """A call through all its attempts, of which `_rpc` is the latest."""

    def __init__(self, channels: _Channels, method: str, request: object, attempts: Attempts) -> None:
        self.attempts = attempts
        self._channels, self._method, self._request = channels, method, request
        self._stopped = False
        self._waiting: asyncio.Future[Any] | None = None
        self._rpc: Any = None
        lookups, seconds = attempts.lookups()
        if lookups:  # A stream starts when it is made, whether or not anyone reads it yet.
            self._opening = self._waiting = asyncio.ensure_future(self._open_after(lookups, seconds))
        else:
            self._open()
        channels.calls.add(self)

    async def rpc(self) -> Any:
        if self._rpc is None:
            await self.wait(self._opening)
        return self._rpc

    async def wait(self, work: Awaitable[Any]) -> Any:
        """In a task of its own, so that `stop` does not look like a cancellation of the caller's task."""
        self._waiting = waiting = asyncio.ensure_future(work)
        # If the caller's task is cancelled just as the work fails, no one else takes the exception.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([waiting])
        except asyncio.CancelledError:
            self.stop()
            raise
        if self._stopped or waiting.cancelled():
            raise _errors.cancelled()
        return waiting.result()

    async def retry(self, failure: grpc.RpcError) -> None:
        await self.wait(asyncio.sleep(self.attempts.failed(failure)))
        self._open()

    def stop(self) -> None:
        self._stopped = True
        self.attempts.end()
        if self._rpc is not None:
            self._rpc.cancel()
        if self._waiting:
            self._waiting.cancel()

    def _open(self) -> None:
        self._rpc = self._channels.attempt(self._method, self._request, self.attempts)

    async def _open_after(self, lookups: list[Future[list[str]]], seconds: float) -> None:
        waits = [asyncio.wrap_future(lookup) for lookup in lookups]
        try:
            await asyncio.wait(waits, timeout=seconds)
        finally:
            for one in waits:  # Or a late answer would go to a loop that may be closed.
                one.cancel()
        self._open()


class AsyncStream:
    """The parts of a reply, as they come. Leaving its `async with` block cancels what is left."""

    def __init__(
        self, channels: _Channels, request: pb.GenerateRequest, timeout: float | None, routing_key: str | None
    ) -> None:
        self._transcript = Transcript(request)
        attempts = Attempts(channels.replicas, request, timeout, routing_key, self._transcript.accept_other_numerics)
        self._call = _Call(channels, "GenerateStream", self._transcript.request, attempts)
        self._loop = asyncio.get_event_loop()
        self._cancelled = False

    def cancel(self) -> None:
        """Stop the server's work on the request, and end the iteration. Any task or thread may call it."""
        self._cancelled = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._call.stop)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateStreamResponse:
        try:
            if message := await self._read():
                return message
        except _errors.TokenloomError:
            if not (self._cancelled or self._transcript.complete):
                raise
        raise StopAsyncIteration

    async def _read(self) -> pb.GenerateStreamResponse | None:
        while not self._cancelled:
            try:
                message = await self._call.wait((await self._call.rpc()).read())
            except grpc.RpcError as failure:
                if self._transcript.complete:
                    break
                await self._call.retry(failure)
            else:
                if not isinstance(message, pb.GenerateStreamResponse):
                    break
                if self._transcript.add(message):
                    self._call.attempts.progressed(message)
                    if self._transcript.complete:
                        self._call.attempts.end()
                    return message
        return None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._cancelled = True
        self._call.stop()


class AsyncClient:
    """As `Client`, for asyncio. Make it inside the loop that uses it. Cancelling a task cancels its call."""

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

    async def generate(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> pb.GenerateResponse:
        """Continue a text or a list of token ids, or fill an `Infill`."""
        reply: pb.GenerateResponse = await self._call(
            "Generate", _requests.completion(prompt, options), timeout, routing_key
        )
        return reply

    def stream(
        self,
        prompt: Prompt = "",
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> AsyncStream:
        """As `generate`, part by part."""
        return AsyncStream(self._channels, _requests.completion(prompt, options), timeout, routing_key)

    async def chat(
        self,
        messages: Messages,
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> pb.GenerateResponse:
        """Reply to a conversation. A message is a `ChatMessage`, or a dict of its fields."""
        reply: pb.GenerateResponse = await self._call(
            "Generate", _requests.chat(messages, options), timeout, routing_key
        )
        return reply

    def chat_stream(
        self,
        messages: Messages,
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        """As `chat`, part by part."""
        return AsyncStream(self._channels, _requests.chat(messages, options), timeout, routing_key)

    async def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        timeout: float | None = None,
        routing_key: str | None = None,
        **options: Unpack[Options],
    ) -> list[pb.GenerateResponse]:
        """Continue several prompts side by side. If one is refused or fails, the whole call does."""
        return list(
            (await self._call("GenerateBatch", _requests.batch(prompts, options), timeout, routing_key)).responses
        )

    async def embed(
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
        reply: encoding_pb2.EmbedResponse = await self._call("Embed", request, timeout)
        return reply

    async def rerank(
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
        reply: encoding_pb2.RerankResponse = await self._call("Rerank", request, timeout)
        return reply

    async def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[InputOptions]
    ) -> encoding_pb2.ClassifyResponse:
        """Scores for one text, or for each of a list of texts, of pairs or of conversations."""
        request = encoding_pb2.ClassifyRequest(inputs=_inputs.inputs(inputs), **_inputs.fields(options))
        reply: encoding_pb2.ClassifyResponse = await self._call("Classify", request, timeout)
        return reply

    async def render_chat(
        self, messages: Messages, *, timeout: float | None = None, **fields: Unpack[ChatFields]
    ) -> pb.RenderChatResponse:
        """The prompt that a conversation would have, as text and as ids."""
        request = pb.RenderChatRequest(chat=_requests.conversation(messages, fields))
        reply: pb.RenderChatResponse = await self._call("RenderChat", request, timeout)
        return reply

    async def tokenize(self, text: str, *, add_special_tokens: bool = True, timeout: float | None = None) -> list[int]:
        """The ids that the text would have as a prompt."""
        request = pb.TokenizeRequest(text=text, add_special_tokens=add_special_tokens)
        return list((await self._call("Tokenize", request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = True, timeout: float | None = None
    ) -> str:
        """The text of some ids."""
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return str((await self._call("Detokenize", request, timeout)).text)

    async def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        """The model, the limits and the features."""
        reply: pb.InfoResponse = await self._call("Info", pb.InfoRequest(), timeout)
        return reply

    async def close(self) -> None:
        """Close the connections, which cancels any open calls."""
        await self._channels.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, method: str, request: object, timeout: float | None, routing_key: str | None = None) -> Any:
        call = _Call(self._channels, method, request, Attempts(self._channels.replicas, request, timeout, routing_key))
        while True:
            try:
                reply = await call.wait(await call.rpc())
            except grpc.RpcError as failure:
                await call.retry(failure)
            else:
                call.attempts.progressed(reply)
                call.attempts.end()
                return reply
