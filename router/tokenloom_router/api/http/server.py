"""An HTTP port."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenloom_router.admission.tls import Tls, http_peer
from tokenloom_router.api.http.acceptor import Acceptor, Connection
from tokenloom_router.network import connections, ports

_HEADER_BYTES = 64 << 10


class _Protocol(HttpToolsProtocol):
    """Bounds the wait for a request. uvicorn's only timer starts after a reply, and any byte stops it for good."""

    def __init__(self, server: uvicorn.Server, connection: Connection) -> None:
        super().__init__(server.config, server.server_state, {})
        self._connection = connection
        self._timeout: asyncio.TimerHandle | None = None  # Runs between requests.
        self._header_bytes: int | None = None  # While headers are arriving.
        self._unanswered: deque[RequestResponseCycle] = deque()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # Each request gets the name in its connection's certificate, which ASGI leaves out.
        self.app_state = {"certified_name": http_peer(transport.get_extra_info("peercert"))}
        self._connection.transport = transport
        self._note_silence()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # Of pipelined requests, uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        super().connection_lost(exc)
        self._stop_timeout()
        self._connection.forget()

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers may have at most {_HEADER_BYTES} bytes.")
        self._note_silence()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._header_bytes = None
        self._unanswered.append(self.cycle)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        super().on_response_complete()
        self._note_silence()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._note_silence()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_silence()

    def _note_silence(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            # Only whole headers end this wait. A trickle of them does not, nor does the rest of a refused body.
            if self._timeout is None:
                self._timeout = self.loop.call_later(connections.SILENCE_SECONDS, self.transport.close)
                self._connection.fall_silent()
            return
        self._stop_timeout()
        if self.cycle.more_body or self.flow.write_paused:  # An upload and an unread reply have their own timeouts.
            self._connection.fall_silent()
        else:
            self._connection.end_silence()

    def _stop_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()
            self._timeout = None


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, limit: int, tls: Tls | None = None) -> None:
        """`limit` is the most connections that it holds."""
        super().__init__(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))
        # uvicorn's 5 s are also what httpx waits, and so OpenAI's SDK. Their requests would race with the close.
        self.config.timeout_keep_alive = connections.SILENCE_SECONDS
        self.config.load()
        self.address = ports.address_of(listener)
        self.acceptor = Acceptor(listener, limit, tls, lambda connection: _Protocol(self, connection))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The router handles signals for every port.

    def open(self) -> None:
        self._task = asyncio.create_task(self.serve(sockets=[]))
        self.acceptor.open()

    def turn_away(self) -> None:
        """The port stays open for probes, but no connection is kept for a further request."""
        self.config.encoded_headers.append((b"connection", b"close"))

    async def close(self, seconds: int) -> None:
        self.acceptor.close()
        self.config.timeout_graceful_shutdown, self.should_exit = seconds, True
        await self._task
