"""An HTTP port."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenloom_common.config import Listen
from tokenloom_router import ports
from tokenloom_router.access.tls import Tls, http_peer


class _Protocol(HttpToolsProtocol):
    """Gives each request the name in its connection's certificate, which ASGI leaves out."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {"certified_name": http_peer(transport.get_extra_info("peercert"))}


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listen: Listen, port: int, flag: str, tls: Tls | None = None) -> None:
        super().__init__(
            uvicorn.Config(app, http=_Protocol, log_config=None, access_log=False, lifespan="off", ws="none")
        )
        self.config.load()
        self.config.ssl = tls.for_http() if tls else None
        self._socket = ports.bind(listen.hostname, port, flag)
        self.address = ports.address_of(self._socket)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The router handles signals for every port.

    def open(self) -> None:
        self._task = asyncio.create_task(self.serve([self._socket]))

    def turn_away(self) -> None:
        """The port stays open for probes, but no connection is kept for a further request."""
        self.config.encoded_headers.append((b"connection", b"close"))

    async def close(self, seconds: int) -> None:
        self.config.timeout_graceful_shutdown, self.should_exit = seconds, True
        await self._task
