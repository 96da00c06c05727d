"""The ports that callers, probes and scrapers reach."""

import asyncio
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom.v1 import admin_pb2, admin_pb2_grpc, encoding_pb2, encoding_pb2_grpc
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_common.config import Bound
from tokenloom_common.settings import Settings
from tokenloom_router.admission.keys import Access
from tokenloom_router.admission.origins import Origins
from tokenloom_router.admission.tls import Tls
from tokenloom_router.api.grpc.admin import Admin
from tokenloom_router.api.grpc.encoding import TextEncoding
from tokenloom_router.api.grpc.errors import UnknownMethods
from tokenloom_router.api.grpc.generation import TextGeneration
from tokenloom_router.api.http.app import make_app, make_metrics_app
from tokenloom_router.api.http.server import HttpServer
from tokenloom_router.api.kserve import inference_pb2, inference_pb2_grpc
from tokenloom_router.api.kserve.servicer import Inference
from tokenloom_router.api.masked_prompts import MaskedPrompts
from tokenloom_router.network import ports
from tokenloom_router.network.connections import ConnectionLimits, grpc_connection_options
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.runtime.lifecycle import Lifecycle
from tokenloom_router.runtime.service import Service
from tokenloom_router.telemetry.metrics import Metrics
from tokenloom_router.telemetry.reports import Reporter

_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["TextGeneration"].full_name
_ENCODING_NAME = encoding_pb2.DESCRIPTOR.services_by_name["TextEncoding"].full_name
_ADMIN_NAME = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
_KSERVE_NAME = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
# Time for handlers to pass on the error that the engine has given them.
_CLOSING_SECONDS = 1
_FOR_EVER = 10**8


class Listeners:
    def __init__(self, settings: Settings, lifecycle: Callable[[], Lifecycle]) -> None:
        tls = Tls(settings) if settings.tls_cert else None
        self.metrics = Metrics(
            lambda: self.gate.ready,
            lambda: self.gate.access.stale or bool(tls and tls.stale),
            lambda: sum(http.acceptor.evictions for http in self._http),
        )
        self._reporter = Reporter(self.metrics, settings.otlp_endpoint, settings.otlp_service_name)
        self.gate: Gate = Gate(Access(settings), self._reporter.report)
        self._health = health.aio.HealthServicer()

        limits = ConnectionLimits.from_descriptor_limit()
        listener = ports.bind(settings.hostname, settings.port, "--port")
        address = listener.getsockname()[0]
        origins = Origins(settings, address, self.gate.access.authenticates)
        app = make_app(self.gate, self.metrics, settings, origins, limits.http)
        secret = settings.kv_events_endpoint and settings.kv_events_secret
        masked = MaskedPrompts(self.gate, secret, settings.payload_limit) if secret else None
        app = masked.in_front_of(app) if masked else app
        self._http: list[HttpServer] = [HttpServer(app, listener, limits.http, tls)]
        metrics_address = None
        if settings.prometheus_port is not None:
            app = make_metrics_app(self.gate, self.metrics, Origins(settings, address, authenticates=False))
            app = masked.in_front_of(app) if masked else app
            listener = ports.bind(settings.hostname, settings.prometheus_port, "--prometheus-port")
            self._http.append(HttpServer(app, listener, limits.internal))
            metrics_address = self._http[-1].address

        server = grpc.aio.server(options=_grpc_options(settings, limits.grpc))
        pb_grpc.add_TextGenerationServicer_to_server(TextGeneration(self.gate, settings.payload_limit), server)
        encoding_pb2_grpc.add_TextEncodingServicer_to_server(TextEncoding(self.gate), server)
        admin_pb2_grpc.add_AdminServicer_to_server(Admin(self.gate, lifecycle), server)
        inference_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Inference(self.gate), server)
        names = [_SERVICE_NAME, _ENCODING_NAME, _ADMIN_NAME, _KSERVE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, server)
        grpc_address = ports.free_address(settings.hostname, settings.grpc_port, "--grpc-port")
        if tls:
            server.add_secure_port(grpc_address, tls.for_grpc())
        else:
            server.add_insecure_port(grpc_address)
        self._grpc, probe_address = [server], None
        if settings.probe_port is not None:
            probe_address = ports.free_address(settings.hostname, settings.probe_port, "--probe-port")
            self._grpc.append(grpc.aio.server(options=_grpc_options(settings, limits.internal)))
            self._grpc[-1].add_insecure_port(probe_address)
        for server in self._grpc:
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        self._grpc[0].add_generic_rpc_handlers([UnknownMethods(self.gate)])
        self.bound = Bound(grpc_address, self._http[0].address, probe_address, metrics_address)

        self._cache_events = None
        if settings.kv_events_endpoint:
            # No other server pays for the import.
            from tokenloom_router.telemetry.cache_events.publisher import Publisher

            self._cache_events = Publisher(settings, self.bound.http_address)

    def watch(self, service: Service, restarts: Callable[[], int]) -> None:
        """The metrics and the cache events follow this one from now on. Its KV pool is empty."""
        model, scheduler = service.name(None), service.engine.scheduler
        self.metrics.watch(model, scheduler, restarts, service.adapters.by_name)
        if self._cache_events:
            self._cache_events.watch(model, scheduler)

    async def open(self) -> None:
        await self._health.set("liveness", health_pb2.HealthCheckResponse.SERVING)
        await self.announce(False)
        for server in self._grpc:
            await server.start()
        for http in self._http:
            http.open()

    async def announce(self, ready: bool) -> None:
        self.gate.ready = ready
        status = health_pb2.HealthCheckResponse.SERVING if ready else health_pb2.HealthCheckResponse.NOT_SERVING
        for name in "", "readiness", _SERVICE_NAME, _ENCODING_NAME:
            await self._health.set(name, status)

    def turn_away(self) -> None:
        """Tell connected callers to go elsewhere for their next call. Open calls go on."""
        self._leaving = asyncio.ensure_future(self._grpc[0].stop(_FOR_EVER))
        self._http[0].turn_away()

    async def close(self) -> None:
        await self.announce(False)
        stops = [server.stop(_CLOSING_SECONDS) for server in self._grpc]
        await asyncio.gather(*stops, *(http.close(_CLOSING_SECONDS) for http in self._http))
        if self._cache_events:
            await self._cache_events.close()
        await self._reporter.close()


def _grpc_options(settings: Settings, connections: int) -> list[tuple[str, int]]:
    return [
        *grpc_connection_options(connections),
        ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
        ("grpc.max_receive_message_length", settings.payload_limit),
        # Callers and proxies ping through long silent calls. By default that gets them disconnected.
        ("grpc.http2.max_ping_strikes", 0),
        # Callers then resolve the name again, and so find new replicas. Open calls run to their end.
        ("grpc.max_connection_age_ms", round(1000 * settings.max_connection_age)),
    ]
