"""The two public ports."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom.v1 import admin_pb2, admin_pb2_grpc
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_common.config import Bound, Listen
from tokenloom_common.errors import FatalError
from tokenloom_router.api.grpc_admin import Admin
from tokenloom_router.api.grpc_api import TextGeneration
from tokenloom_router.api.http.app import make_app
from tokenloom_router.api.kserve import inference_pb2, inference_pb2_grpc
from tokenloom_router.api.kserve.servicer import Inference
from tokenloom_router.service import Gate, Service

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["TextGeneration"].full_name
_ADMIN_NAME = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
_KSERVE_NAME = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
# Time for handlers to pass on the error that the engine has given them.
_CLOSING_SECONDS = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The router handles signals for both ports.


class Listeners:
    def __init__(self, listen: Listen) -> None:
        self._gate = Gate()
        self._health = health.aio.HealthServicer()
        self._http_socket = _bind(listen.hostname, listen.http_port, "--port")
        app = make_app(self._gate, listen)
        self._http = _HttpServer(
            uvicorn.Config(
                app,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=_CLOSING_SECONDS,
            )
        )

        self._grpc = grpc.aio.server(options=_grpc_options(listen))
        pb_grpc.add_TextGenerationServicer_to_server(TextGeneration(self._gate, listen.payload_limit), self._grpc)
        admin_pb2_grpc.add_AdminServicer_to_server(Admin(self._gate), self._grpc)
        inference_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Inference(self._gate), self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        names = [_SERVICE_NAME, _ADMIN_NAME, _KSERVE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._grpc)
        # gRPC does not say why a bind failed, and counts one of a name's several addresses as success.
        with _bind(listen.hostname, listen.grpc_port, "--grpc-port") as probe:
            grpc_address = _address(probe)
        self._grpc.add_insecure_port(grpc_address)
        self.bound = Bound(grpc_address, _address(self._http_socket))

    async def open(self) -> None:
        await self.offer(None)
        await self._grpc.start()
        self._http_task = asyncio.create_task(self._http.serve([self._http_socket]))

    async def offer(self, service: Service | None) -> None:
        """Start answering with `service`, or stop."""
        self._gate.ready = service
        status = health_pb2.HealthCheckResponse.SERVING if service else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in "", _SERVICE_NAME:
            await self._health.set(name, status)

    async def close(self) -> None:
        await self.offer(None)
        self._http.should_exit = True
        await asyncio.gather(self._grpc.stop(_CLOSING_SECONDS), self._http_task)


def _grpc_options(listen: Listen) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
        ("grpc.max_receive_message_length", listen.payload_limit),
        # Callers and proxies ping through long silent calls. By default that gets them disconnected.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        # Callers then resolve the name again, and so find new replicas. Open calls run to their end.
        ("grpc.max_connection_age_ms", round(1000 * listen.max_connection_age)),
    ]


def _bind(hostname: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in hostname else socket.AF_INET
    try:
        return socket.create_server((hostname, port), family=family, dualstack_ipv6=hostname == "::")
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise FatalError(f"cannot listen on {hostname} port {port}: {reason}; see {flag} and --hostname") from None


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
