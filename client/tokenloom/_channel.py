"""What both clients know about their connections."""

from __future__ import annotations

from collections.abc import Sequence

from tokenloom.v1.encoding_pb2_grpc import TextEncodingStub
from tokenloom.v1.generation_pb2_grpc import TextGenerationStub

ADDRESS = "127.0.0.1:50051"
CONNECT_SECONDS = 5
ROUTING_HEADER = "x-routing-key"
_OPTIONS: tuple[tuple[str, int | str], ...] = (
    ("grpc.max_receive_message_length", -1),  # A long reply with alternatives is over gRPC's default of 4 MiB.
    ("grpc.lb_policy_name", "round_robin"),  # By default, only one of a name's addresses is used.
    # A name is resolved again whenever a connection ends, which the server sees to with --max-connection-age.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_SECONDS),  # Despite its name, the time allowed for connecting.
    ("grpc.use_local_subchannel_pool", 1),  # Or a new client would inherit another's failure to connect.
    # A unary call is silent until it ends. Pings tell a slow server from one that has gone.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
)


def options(authority: str | None) -> list[tuple[str, int | str]]:
    """`authority` is the DNS name, for a channel to one of its hosts."""
    if authority is None:
        return list(_OPTIONS)
    own: dict[str, int | str] = {
        "grpc.default_authority": authority,  # The certificate must be for the name, not for the IP address.
        "grpc.enable_http_proxy": 0,  # The name is exempt from any proxy, though its IP addresses may not be.
        "grpc.lb_policy_name": "pick_first",  # Once the host has gone, it reconnects only if a call needs it.
        # A host that has just left the name may not answer at all. A slow one is still reached through the name.
        "grpc.min_reconnect_backoff_ms": 1000,
    }
    return list((dict(_OPTIONS) | own).items())


def addresses(given: str | Sequence[str]) -> list[str]:
    parts = [part.strip() for part in (given.split(",") if isinstance(given, str) else given)]
    found = list(dict.fromkeys(filter(None, parts)))
    if not found or any(address.startswith(("http://", "https://")) for address in found):
        raise ValueError(f"the address must be the gRPC port's host:port, such as {ADDRESS}, but is {given!r}")
    return found


def metadata(api_key: str | None, tenant: str | None) -> list[tuple[str, str]]:
    """Plain metadata, because gRPC sends call credentials only over TLS."""
    key = (api_key or "").strip()
    for name, value in ("api_key", key), ("tenant", tenant or ""):
        if not (value.isascii() and value.isprintable()):  # gRPC's own complaint would quote the key.
            raise ValueError(f"{name} must be one line of printable ASCII characters")
    entries = {"authorization": key and f"Bearer {key}", "x-tenant-id": tenant}
    return [(name, value) for name, value in entries.items() if value]


class Stubs(TextGenerationStub, TextEncodingStub):
    def __init__(self, channel: object) -> None:
        TextGenerationStub.__init__(self, channel)
        TextEncodingStub.__init__(self, channel)
