"""A Tokenloom server, over gRPC."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from tokenloom import AsyncClient, TokenloomError
from tokenloom_cli import terminal
from tokenloom_cli.bench.options import Options
from tokenloom_cli.bench.target import Chat, Reply, Request, RequestError, Target


@asynccontextmanager
async def connect(options: Options) -> AsyncIterator[Target]:
    credentials = terminal.channel_credentials(options.tls_ca, options.tls_identity)
    async with AsyncExitStack() as stack:
        with terminal.explained(options.address):
            client = AsyncClient(options.address, credentials=credentials, api_key=options.api_key, retry_for=0)
            await stack.enter_async_context(client)
            info = await client.info(timeout=options.timeout)
        yield _GrpcTarget(client, options.address, options.model or info.model, info.vocab_size)


class _GrpcTarget:
    protocol = "grpc"

    def __init__(self, client: AsyncClient, address: str, model: str, vocab_size: int | None) -> None:
        self._client = client
        self.address, self.model, self.vocab_size = address, model, vocab_size

    async def send(self, request: Request) -> Reply:
        fields: dict[str, Any] = {"max_new_tokens": request.max_tokens, "ignore_eos": request.ignore_eos}
        fields |= request.sampling
        if isinstance(request.prompt, Chat):
            stream = self._client.chat_stream(request.prompt.messages, model=self.model, **fields)
        else:
            stream = self._client.stream(request.prompt, model=self.model, **fields)
        deliveries, details = [], None
        try:
            async with stream:
                async for message in stream:
                    if count := len(message.token_ids):
                        deliveries.append((time.perf_counter(), count))
                    if message.finish_reason:
                        details = message.details
        except TokenloomError as error:
            raise RequestError(f"{error.code.name}: {error}") from None
        if details is None:
            raise RequestError("the stream ended before the reply did")
        return Reply(deliveries, details.prompt_tokens, details.cached_tokens)
