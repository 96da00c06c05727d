"""The port on which other hosts join the router."""

import asyncio
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator
from typing import Any

import grpc
from loguru import logger

from tokenloom_common.config import Deployment
from tokenloom_common.settings import Cluster
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_common.wire import host_pb2_grpc as wire_grpc
from tokenloom_router.concurrency.tasks import first_of
from tokenloom_router.network.connections import grpc_connection_options
from tokenloom_router.network.ports import free_address
from tokenloom_router.runtime.shards.channels import keepalive_options
from tokenloom_router.runtime.shards.hosts import Hosts


def setup(cluster: Cluster, deployment: Deployment) -> dict[str, str]:
    """What must be the same on every host."""
    return {
        "version": deployment.version,
        "--num-hosts": str(cluster.hosts),
        "--num-shard": str(deployment.shards),
        "--dtype": deployment.dtype,
        "--quantize": deployment.quantization or "none",
        "--kv-cache-dtype": deployment.kv_cache_dtype,
        "--draft-model's shape": (deployment.speculation and deployment.speculation.draft_shape) or "none",
        "--device": deployment.device,
        "--steps-in-flight": str(deployment.steps_in_flight),
        "--cuda-graphs": ",".join(map(str, deployment.graph_rows)) or "0",
        "--backend": deployment.backend,
        "GPU architecture": deployment.kernel_path if deployment.backend == "triton" else "none",
        "fingerprint (the model's files, the request defaults and the arithmetic)": deployment.fingerprint,
    }


class Leader(wire_grpc.LeaderServicer):
    def __init__(self, cluster: Cluster, hosts: Hosts, step_timeout: float) -> None:
        self._cluster = cluster
        self._hosts = hosts
        self._first: dict[str, str] = {}
        self._served: dict[str, str] = {}
        self._displaced: dict[int, asyncio.Event] = {}  # By host, for its latest call.
        # A host that has just been replaced may still hold a connection.
        options = dict([*grpc_connection_options(2 * cluster.hosts + 32), *keepalive_options(step_timeout)])
        self._server = grpc.aio.server(options=[*options.items(), ("grpc.so_reuseport", 0)])
        wire_grpc.add_LeaderServicer_to_server(self, self._server)
        self._server.add_insecure_port(free_address(_listening_host(cluster.address), cluster.port, "--master-port"))

    async def open(self, deployment: Deployment) -> None:
        self._first = self._served = setup(self._cluster, deployment)
        await self._server.start()

    def moved_to(self, deployment: Deployment) -> None:
        """A host that starts now finds either these weights or the first, and is then told which to serve."""
        self._served = setup(self._cluster, deployment)

    async def close(self) -> None:
        await self._server.stop(None)

    async def Join(self, reports: AsyncIterator[wire.Report], context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        token = dict(context.invocation_metadata() or ()).get("token", "")
        if not hmac.compare_digest(str(token).encode(), self._cluster.token("join").encode()):
            await _refuse(context, "its --cluster-secret is another")
        if (first := await anext(reports, None)) is None:  # The host gave this attempt up, and makes another.
            return
        hello = first.hello
        if dict(hello.setup) != self._served:
            for name, own in self._first.items():
                if hello.setup[name] != own:
                    await _refuse(context, f"its {name} is {own}, and this host's is {hello.setup[name]}")
        orders: asyncio.Queue[wire.Order] = asyncio.Queue()

        async def tell() -> None:
            await context.send_initial_metadata([("joined", "")])
            while True:
                await context.write(await orders.get())

        async def listen() -> None:
            async for report in reports:
                report.failure = report.failure and f"on host {hello.host}, {report.failure}"
                self._hosts.report(hello.host, report)

        logger.bind(host=hello.host).info(f"Host {hello.host} has joined")
        self._displaced.get(hello.host, asyncio.Event()).set()
        displaced = self._displaced[hello.host] = asyncio.Event()
        self._hosts.arrive(hello.host, orders.put_nowait)
        try:
            await first_of(tell(), listen(), displaced.wait())
        finally:
            self._hosts.leave(hello.host, orders.put_nowait)
        if displaced.is_set():
            await _refuse(context, "another host has joined with this --host-rank")


async def _refuse(context: "grpc.aio.ServicerContext[Any, Any]", problem: str) -> None:
    logger.warning(f"Refused the host at {context.peer()}, and told it: {problem!r}")
    await context.abort(grpc.StatusCode.PERMISSION_DENIED, problem)


def _listening_host(address: str) -> str:
    """A name may not resolve yet, or here resolve to loopback, so with one every interface listens."""
    try:
        return str(ipaddress.ip_address(address))
    except ValueError:
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
