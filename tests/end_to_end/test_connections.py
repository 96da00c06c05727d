"""Silent connections time out, are bounded, and keep no caller or probe out."""

import asyncio
import contextlib
import select
import ssl
import time

import grpc
import httpx2
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import fake_router
from bare_ports import client, with_ports
from floods_http import silent_connections, with_descriptors
from servers import PATIENCE, Server, eventually
from tokenloom_router.network import connections
from tokenloom_router.network.connections import ConnectionLimits

PROBE = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
UPLOAD = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n{"
HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0" + b"\0\0\0\4\1\0\0\0\0"  # With settings and an ack.
# Under gRPC's own timeouts, of 20 seconds and more, so that an option which it ignores fails the test.
SOONER_THAN_DEFAULTS = 15


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)


@pytest.fixture
def few(monkeypatch):
    """Ports of 16 connections, which never time out."""
    monkeypatch.setattr(ConnectionLimits, "from_descriptor_limit", lambda: ConnectionLimits(16, 16, 16))
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 10 * PATIENCE)


@pytest.fixture
def tls(tmp_path):
    """The server's certificate, and a caller's context."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(context)
    return tmp_path / "server.pem", context


def is_closed(peer, trickle=b""):
    waiting = select.poll()
    waiting.register(peer, select.POLLIN)
    try:
        peer.sendall(trickle)
        while waiting.poll(0):
            if not peer.recv(1 << 16):
                return True
    except ConnectionError:
        return True
    return False


def is_live(address):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        ask = health_pb2.HealthCheckRequest(service="liveness")
        return health_pb2_grpc.HealthStub(channel).Check.future(ask, timeout=PATIENCE).code() == grpc.StatusCode.OK


def test_every_way_to_hold_an_http_connection_times_out(impatient):
    ways = [
        (b"", b""),
        (b"", b"\r\n"),
        (PROBE[:-2] + b"X: ", b"x"),
        (PROBE + b"G", b""),  # The byte stops uvicorn's own timer.
        (UPLOAD.replace(b"/generate", b"/none"), b" "),
    ]

    def scenario(bound):
        with contextlib.ExitStack() as stack:
            held = [
                (stack.enter_context(silent_connections(address, 1, words))[0], trickle)
                for address in (bound.http_address, bound.metrics_address)
                for words, trickle in ways
            ]
            eventually(lambda: all([is_closed(*one) for one in held]))  # noqa: C419

    with_ports(scenario, prometheus_port=0)


def test_an_unfinished_tls_handshake_times_out(impatient, tls):
    def scenario(bound):
        for address in bound.http_address, bound.grpc_address:
            with silent_connections(address, 1, b"\x16\x03\x01\x20\x00") as (peer,):
                eventually(lambda: is_closed(peer, b"\1"), SOONER_THAN_DEFAULTS)

    with_ports(scenario, tls_cert=tls[0])


@pytest.mark.parametrize("words", [b"", HTTP2], ids=["nothing", "a handshake"])
def test_a_silent_grpc_connection_times_out(impatient, words):
    def scenario(bound):
        with (
            silent_connections(bound.grpc_address, 1, words) as (one,),
            silent_connections(bound.probe_address, 1, words) as (other,),
        ):
            eventually(lambda: is_closed(one) and is_closed(other), SOONER_THAN_DEFAULTS)

    with_ports(scenario, probe_port=0)


def test_a_grpc_caller_that_waits_answers_the_pings_and_is_kept(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 1)

    def scenario(bound):
        with grpc.insecure_channel(bound.grpc_address) as channel:
            watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service="liveness"))
            next(watch)
            with silent_connections(bound.grpc_address, 1, HTTP2) as (later,):
                eventually(lambda: is_closed(later))
            assert watch.is_active()

    with_ports(scenario)


def test_an_idle_connection_is_kept_for_longer_than_httpx_would_reuse_it(few):
    def scenario(bound):
        with silent_connections(bound.http_address, 1, PROBE) as (peer,):
            time.sleep(httpx2.Limits().keepalive_expiry + 1)
            assert not is_closed(peer)

    with_ports(scenario)


def test_a_reply_that_is_never_read_times_out(monkeypatch, caplog):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(connections, "SILENCE_SECONDS", 10 * PATIENCE)

    def scenario(bound):
        def held():
            own = psutil.Process().net_connections()
            return [one for one in own if one.raddr == peer.getsockname()]

        with silent_connections(bound.http_address, 1) as (peer,):
            eventually(held)
            peer.sendall(PROBE.replace(b"/health/live", b"/openapi.json") * 100)
            eventually(lambda: not held())

    with_ports(scenario)
    assert "Traceback" not in caplog.text


def test_endless_headers_are_refused():
    def scenario(bound):
        with silent_connections(bound.http_address, 1, PROBE[:-2] + b"X: ") as (peer,):
            assert any(is_closed(peer, b"x" * 4096) for _ in range(5000))

    with_ports(scenario)


def test_each_grpc_port_has_its_own_limit_and_gets_its_places_back(few):
    def scenario(bound):
        for flooded, other in (bound.grpc_address, bound.probe_address), (bound.probe_address, bound.grpc_address):
            with silent_connections(flooded, 40) as peers:
                eventually(lambda: sum(map(is_closed, peers)) >= 40 - 16)
                assert is_live(other)
            eventually(lambda flooded=flooded: is_live(flooded))

    with_ports(scenario, probe_port=0)


@pytest.mark.parametrize("words", [b"", b"GET /", UPLOAD], ids=["nothing", "headers", "an upload"])
def test_the_longest_silent_connection_makes_room(few, words):
    def scenario(bound):
        with silent_connections(bound.http_address, 40, words) as peers, client(bound.http_address) as http:
            assert "tokenloom_http_connections_evicted_total 25.0" in http.get("/metrics").text
            eventually(lambda: sum(map(is_closed, peers)) == 25)
            assert (is_closed(peers[0]), is_closed(peers[-1])) == (True, False)

    with_ports(scenario)


def test_an_unfinished_tls_handshake_makes_room(few, tls):
    def scenario(bound):
        with silent_connections(bound.http_address, 40) as peers:
            url = f"https://{bound.http_address}/health/live"
            assert httpx2.get(url, verify=tls[1], trust_env=False, timeout=PATIENCE).status_code == 200
            eventually(lambda: sum(map(is_closed, peers)) == 25)

    with_ports(scenario, tls_cert=tls[0])


def test_a_caller_that_waits_for_its_reply_is_kept_and_leaves_room_for_probes(few, impatient):
    def flood_and_probe(address):
        with silent_connections(address, 40) as peers, client(address) as http:
            assert http.get("/health/live").status_code == 200
            eventually(lambda: all(map(is_closed, peers)))

    async def scenario():
        async with fake_router.running() as router:
            router.unpaused.clear()
            calls = [await router.post(prompt="a", max_tokens=2) for _ in range(7)]
            await fake_router.until(lambda: router.scheduler.running + router.scheduler.waiting == 7)
            reader, _ = await router.post(prompt="a")
            assert b" 429 " in await reader.readline()
            await asyncio.to_thread(flood_and_probe, router.listeners.bound.http_address)
            router.unpaused.set()
            assert [await reader.readline() for reader, _ in calls] == [b"HTTP/1.1 200 OK\r\n"] * 7

    asyncio.run(scenario())


def test_a_server_with_1024_descriptors_serves_beside_1050_silent_connections_on_each_http_port(tiny_folder):
    flags = "--probe-port", 0, "--prometheus-port", 0
    with Server(tiny_folder, *flags, prefix=with_descriptors(256, 1024)) as server:
        bound, router = server.log("Ready"), server.router
        assert router.rlimit(psutil.RLIMIT_NOFILE) == (1024, 1024)
        with silent_connections(bound["http_address"], 1050), silent_connections(bound["metrics_address"], 1050):
            assert server.probes("liveness") == (True, 200)
            assert server.complete(prompt="a", guided_regex="[ab]{3}").status_code == 200
            with silent_connections(bound["probe_address"], 300):
                assert server.generate("a", max_new_tokens=1).choices
                with silent_connections(bound["grpc_address"], 600):
                    assert router.num_fds() < 1024 - 128
                    server.ranks[0].kill()
                    eventually(lambda: server.metrics()["tokenloom_shard_restarts_total"] == 1)
                    assert server.complete(prompt="a").status_code == 200
