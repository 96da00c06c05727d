"""The hosts behind a DNS name. gRPC resolves names too, but gives no way to choose among their hosts."""

from __future__ import annotations

import ipaddress
import math
import os
import re
import socket
import threading
import time
from concurrent.futures import Future
from urllib.parse import urlsplit

# gRPC's forms: host:port, dns:host:port, dns:///host:port and dns://server/host:port.
_TARGET = re.compile(r"(?!unix:|unix-abstract:)(?:dns:(?://(?P<server>[^/]*)/)?)?(?P<host>[\w.-]+)(?::(?P<port>\d+))?")
REFRESH_SECONDS = 5
# An older answer is not used, because a pod's IP address soon passes to another pod.
EXPIRY_SECONDS = 15
# How long calls wait for a lookup, from its start. After that they go to the name itself.
WAIT_SECONDS = 1


class Name:
    """Looked up only while calls need it, and in a thread, since a lookup cannot be cut short. Not thread-safe."""

    def __init__(self, host: str, port: str | None, server: str | None) -> None:
        self.authority = f"{host}:{port}" if port else host
        self._host, self._port, self._server = host, port or "443", server
        self._targets: list[str] | None = None
        self._asked_at = self._expires_at = -math.inf
        self._lookup: Future[list[str]] | None = None

    def targets(self) -> list[str]:
        """Each host's ip:port. Empty unless the name is known to have several."""
        now = time.monotonic()
        if self._lookup and self._lookup.done():
            self._targets, self._expires_at = self._lookup.result(), self._asked_at + EXPIRY_SECONDS
            self._lookup = None
        if not self._lookup and now >= self._asked_at + REFRESH_SECONDS:
            self._lookup, self._asked_at = Future(), now
            self._lookup.set_running_or_notify_cancel()  # So that a call which stops waiting cannot cancel it.
            threading.Thread(target=self._look_up, args=[self._lookup], name="tokenloom-dns", daemon=True).start()
        return self._targets if self._targets and now < self._expires_at else []

    def awaited(self) -> Future[list[str]] | None:
        """The lookup that a new call should wait for. A name that had only one host is not worth a wait."""
        if self.targets() or self._targets == [] or time.monotonic() >= self._asked_at + WAIT_SECONDS:
            return None
        return self._lookup

    def _look_up(self, lookup: Future[list[str]]) -> None:
        try:
            found = _ask(self._server, self._host) if self._server else _ask_the_system(self._host)
        except (OSError, ValueError):
            found = set()  # Calls then go to the name itself, and gRPC reports what is wrong with it.
        # One family only, or a host that has both would count twice.
        hosts = [host for host in found if ":" not in host] or [f"[{host}]" for host in found]
        lookup.set_result(sorted(f"{host}:{self._port}" for host in hosts) if len(hosts) > 1 else [])


def name_in(address: str) -> Name | None:
    """None for an IP address, for another kind of target, and for a name that gRPC leaves to an HTTP proxy."""
    found = _TARGET.fullmatch(address)
    if not found or _is_ip_address(found["host"]) or _is_proxied(found["host"]):
        return None
    return Name(found["host"], found["port"], found["server"])


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _is_proxied(host: str) -> bool:
    """By the variables that gRPC reads, of which the first that is set decides."""

    def first_of(*names: str) -> str:
        return next((os.environ[name] for name in names if name in os.environ), "")

    exempt = [entry.strip().lower() for entry in first_of("no_grpc_proxy", "no_proxy").split(",")]
    is_exempt = any(host.lower().endswith(entry) for entry in exempt if entry)
    return bool(first_of("grpc_proxy", "https_proxy", "http_proxy")) and not is_exempt


def _ask_the_system(host: str) -> set[str]:
    return {str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}


def _ask(server: str, host: str) -> set[str]:
    import dns.exception  # Slow to import, and few addresses name their DNS server.
    import dns.resolver

    parts = urlsplit(f"//{server}")
    resolver = dns.resolver.Resolver(configure=False)
    resolver.nameservers, resolver.port = [parts.hostname or ""], parts.port or 53
    try:
        return set(resolver.resolve_name(host).addresses())
    except dns.exception.DNSException as error:
        raise OSError(str(error)) from error
