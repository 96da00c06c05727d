"""Which replica the Python client sends a call to. The whole fleet, with HAProxy too, is in drills/routing.py."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import trustme

import tokenloom
from embedded import Embedded
from replicas import connecting, fault, name_server
from servers import PATIENCE, eventually, free_port
from tokenloom import AsyncClient, Client, Infill
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
START = "A long start that many prompts share. " * 20
SYSTEM = {"role": "system", "content": START}
FOR_EVER = 10 * PATIENCE


def turns(*contents):
    return [SYSTEM, *({"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(contents))]


class Replica(pb_grpc.TextGenerationServicer):
    """Replies with its host. A stream stays open after its first message, until `released` is set."""

    def __init__(self, host, port, credentials):
        self.host, self.address = host, f"{host}:{port}"
        self.keys, self.faults, self.queue_seconds = [], [], 0
        self.released = threading.Event()
        self._server = grpc.server(ThreadPoolExecutor(32))
        pb_grpc.add_TextGenerationServicer_to_server(self, self._server)
        if credentials:
            self._server.add_secure_port(self.address, credentials)
        else:
            self._server.add_insecure_port(self.address)
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()
        self.released.set()

    def Generate(self, request, context):
        self.keys.append(dict(context.invocation_metadata()).get("x-routing-key"))
        if self.faults:
            self.faults.pop(0)(context)
        return pb.GenerateResponse(text=self.host, details={"queue_time": {"seconds": self.queue_seconds}})

    def GenerateBatch(self, request, context):
        return pb.GenerateBatchResponse(responses=[self.Generate(request, context)])

    def GenerateStream(self, request, context):
        reply = self.Generate(request, context)
        yield pb.GenerateStreamResponse(text=reply.text, details=reply.details)
        self.released.wait(PATIENCE)
        yield pb.GenerateStreamResponse(text=reply.text, finish_reason=pb.FINISH_REASON_LENGTH)


def refusal(**how):
    return lambda context: context.abort_with_status(fault(**how)[1])


@contextlib.contextmanager
def three_replicas(credentials=None):
    port = free_port(HOSTS[0])
    with contextlib.ExitStack() as stack:
        fleet = {host: Replica(host, port, credentials) for host in HOSTS}
        for replica in fleet.values():
            stack.callback(replica.stop)
        yield fleet


@pytest.fixture
def fleet():
    with three_replicas() as replicas:
        yield replicas


@pytest.fixture(params=[Client, AsyncClient])
def connect(request):
    with connecting() as connect:
        yield lambda *arguments, **keywords: connect(request.param, *arguments, timeout=PATIENCE, **keywords)


@pytest.fixture(autouse=True)
def patient_with_lookups(monkeypatch):
    monkeypatch.setattr("tokenloom._names.WAIT_SECONDS", PATIENCE)
    monkeypatch.setattr("tokenloom._names.EXPIRY_SECONDS", FOR_EVER)
    for name in "grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy":
        monkeypatch.delenv(name, raising=False)


def addresses(fleet):
    return [replica.address for replica in fleet.values()]


def port_of(fleet):
    return int(addresses(fleet)[0].split(":")[1])


def homes(client, count=60):
    """Where some conversations go. Sixty miss one of three replicas once in ten billion runs."""
    return [client.chat(turns(f"Question {at}")).text for at in range(count)]


def test_later_turns_find_their_history_cached_on_real_replicas(tiny, tiny_folder):
    with Embedded(tiny_folder) as other:
        for at in range(6):
            said, before = [f"Question {at}"], 0
            for _ in range(3):
                with Client([tiny.address, other.address]) as client:
                    details = client.chat(turns(*said)[1:], max_new_tokens=1).details
                assert details.cached_tokens >= before // 16 * 16
                before = details.prompt_tokens
                said += ["An answer that fills several blocks. " * 2, "And then?"]


def test_conversations_with_one_system_prompt_spread_and_each_stays(connect, fleet):
    client = connect(addresses(fleet))
    first = homes(client)
    assert set(first) == set(HOSTS)
    for other in client, connect(addresses(fleet)[::-1]):
        assert [other.chat(turns(f"Question {at}", "Answer", "More")).text for at in range(60)] == first


def test_another_process_agrees(fleet):
    code = "import json, sys, tokenloom; c = tokenloom.Client(sys.argv[1:])\n"
    code += "print(json.dumps([c.chat(one).text for one in json.load(sys.stdin)]))"
    later = json.dumps([turns(f"Question {at}", "Answer", "More") for at in range(20)])
    command = [sys.executable, "-c", code, *addresses(fleet)]
    theirs = subprocess.check_output(command, input=later, text=True, env=os.environ | {"PYTHONHASHSEED": "random"})
    with Client(addresses(fleet)) as client:
        assert json.loads(theirs) == homes(client, 20)


@pytest.mark.parametrize(
    ("together", "send"),
    [
        (True, lambda client, end: client.generate(START + end)),
        (True, lambda client, end: client.generate([7] * 128 + list(end.encode()))),
        (True, lambda client, end: client.generate(Infill(prefix=START + end, suffix=end))),
        (True, lambda client, end: client.chat(turns(START + end))),
        (True, lambda client, end: client.chat(turns([bytes(600), end]))),
        (True, lambda client, end: client.generate_batch([START + end, START])[0]),
        (True, lambda client, end: client.generate(end, routing_key="ü\n")),
        (True, lambda client, end: client.chat(turns(end), routing_key="a user")),
        (False, lambda client, end: client.generate(START[:500] + end)),
        (False, lambda client, end: client.generate(end + START)),
        (False, lambda client, end: client.generate(START, routing_key=end)),
        (False, lambda client, end: client.generate(START, cache_salt=end)),
        (False, lambda client, end: client.chat(turns(["What is this?", bytes(600) + end.encode()]))),
        (False, lambda client, end: client.generate_batch([START, "a" + START])[0]),
    ],
)
def test_which_prompts_go_together(fleet, together, send):
    with Client(addresses(fleet)) as client:
        assert (len({send(client, str(at)).text for at in range(20)}) == 1) == together


def test_a_busy_replica_spills_over_and_conversations_stay_where_they_went(connect, fleet):
    client = connect(addresses(fleet))
    streams = [client.chat_stream(turns(f"{START} {at}")) for at in range(24)]
    went = [next(stream).text for stream in streams]
    assert len(set(went[:4])) == 1
    assert max(Counter(went).values()) <= 1.25 * 24 / 3
    for stream in streams:
        stream.cancel()
    assert [client.chat(turns(f"{START} {at}", "Answer", "More")).text for at in range(24)] == went


def test_a_next_turn_moves_only_from_a_much_busier_replica(connect, fleet):
    client = connect(addresses(fleet))
    went = homes(client, 90)
    home, _ = Counter(went).most_common(1)[0]
    later = [turns(f"Question {at}", "Answer", "More") for at, host in enumerate(went) if host == home]
    streams = [client.chat_stream(one) for one in later[:9]]
    assert [next(stream).text == home for stream in streams] == [True] * 8 + [False]


@pytest.mark.parametrize("way", ["cancel", "finish", "fail", "drop"])
def test_a_call_that_has_ended_is_no_load(connect, fleet, way):
    client = connect(addresses(fleet))
    home, kept = fleet[client.generate(START).text], []
    if way == "finish":
        home.released.set()
    for _ in range(6):
        home.faults = [refusal(code=grpc.StatusCode.NOT_FOUND)] if way == "fail" else []
        kept.append(client.stream(START))
        if way == "fail":
            with pytest.raises(tokenloom.NotFoundError):
                next(kept[-1])
            continue
        assert next(kept[-1]).text == home.host
        if way == "cancel":
            kept[-1].cancel()
        elif way == "finish":
            assert next(kept[-1]).finish_reason
        else:
            kept.clear()


def test_a_replica_that_others_keep_busy_loses_new_prompts_but_no_conversation(connect, fleet, monkeypatch):
    monkeypatch.setattr("tokenloom._retries._QUEUEING_SECONDS", FOR_EVER)
    client = connect(addresses(fleet))
    home = fleet[client.chat(turns(START)).text]
    home.queue_seconds = 2
    assert client.chat(turns(START, "Answer", "More")).text == home.host
    assert client.chat(turns(START, "Answer", "More", "Answer", "More")).text == home.host
    assert home.host not in homes(client, 20)


def test_a_refused_conversation_moves_and_stays(connect, fleet):
    client = connect(addresses(fleet))
    home = fleet[client.chat(turns("Hi")).text]
    home.faults = [refusal(retry_after=1)]
    second = client.chat(turns("Hi", "Answer", "More")).text
    assert home.host != second == client.chat(turns("Hi", "Answer", "More", "Answer", "More")).text


def test_only_a_dead_replicas_conversations_move(connect, fleet):
    before = homes(connect(addresses(fleet)))
    fleet[HOSTS[0]].stop()
    after = homes(connect(addresses(fleet)))
    assert {old for old, new in zip(before, after, strict=True) if old != new} == {HOSTS[0]}
    assert after == homes(connect(addresses(fleet)[1:]))


def test_the_header_is_short_and_depends_on_the_callers_secrets(fleet):
    proxy = fleet[HOSTS[0]]
    for keywords, salt in ({}, ""), ({}, ""), ({"api_key": "a"}, ""), ({"api_key": "b"}, ""), ({}, "salt"):
        with Client(proxy.address, **keywords) as client:
            client.chat(turns("My PIN is 1234"), cache_salt=salt)
    assert proxy.keys[0] == proxy.keys[1]
    assert len(set(proxy.keys)) == 4
    with Client(proxy.address) as client:
        client.generate("a", routing_key="someone@example.com")
        client.generate("a")
        with pytest.raises(TypeError, match="routing_key must be a string"):
            client.generate("a", routing_key=7)
    assert proxy.keys.pop() is None
    assert all(re.fullmatch("[0-9a-f]{4}", key) for key in proxy.keys)


def test_behind_a_proxy_a_retry_keeps_the_header_until_a_replica_refuses(connect, fleet):
    def reset(context):
        context.abort(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")

    def cut(context):
        context.abort(grpc.StatusCode.UNKNOWN, "Stream removed (Data frame with END_STREAM flag received)")

    proxy = fleet[HOSTS[0]]
    proxy.faults = [reset, refusal(code=grpc.StatusCode.FAILED_PRECONDITION), cut]
    client = connect(proxy.address)
    client.generate(START)
    assert list(map(bool, proxy.keys)) == [True, True, False, False]
    proxy.faults = [refusal(code=grpc.StatusCode.INTERNAL)]
    with pytest.raises(tokenloom.TokenloomError, match="a fault"):
        client.generate(START)


def test_a_names_hosts_count_as_addresses_as_they_come_and_go(connect, fleet, monkeypatch):
    monkeypatch.setattr("tokenloom._names.REFRESH_SECONDS", 0.05)
    listed, leaving = HOSTS[:2], HOSTS[0]
    keys = map(str, range(10**6))

    def reached():
        return {client.generate("a", routing_key=next(keys)).text for _ in range(40)}

    def connections():
        peers = [one.raddr for one in psutil.Process().net_connections() if one.raddr]
        return sum(peer.ip.endswith(leaving) and peer.port == port_of(fleet) for peer in peers)

    with name_server(listed) as dns:
        client = connect(f"dns://{dns}/replicas.test:{port_of(fleet)}")
        before = homes(client)
        assert connections() == 1
        with Client(addresses(fleet)[:2]) as by_address:
            assert homes(by_address) == before
        stream = client.chat_stream(turns(f"Question {before.index(leaving)}"))
        assert next(stream).text == leaving
        listed.append(HOSTS[2])
        eventually(lambda: reached() == set(HOSTS))
        assert homes(client) == before  # They stay where their history is.
        listed.remove(leaving)
        eventually(lambda: reached() == set(HOSTS[1:]))
        fleet[leaving].released.set()
        assert [message.text for message in stream] == [leaving]
        del stream  # An asyncio call keeps its connection for as long as it exists.
        eventually(lambda: reached() and not connections())


def test_a_dead_host_that_is_still_listed_fails_no_call(connect, fleet):
    fleet[HOSTS[0]].stop()
    with name_server(HOSTS) as dns:
        for retry_for in 0, 30:
            client = connect(f"dns://{dns}/replicas.test:{port_of(fleet)}", retry_for=retry_for)
            assert set(homes(client)) == set(HOSTS[1:])


@pytest.mark.parametrize("certified", ["replicas.test", "other.test"])
def test_a_hosts_certificate_must_be_for_the_name(connect, certified):
    authority = trustme.CA()
    own = authority.issue_cert(certified, *([] if certified == "replicas.test" else HOSTS))
    serving = grpc.ssl_server_credentials([(own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())])
    with three_replicas(serving) as fleet, name_server(HOSTS) as dns:
        trusting = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        client = connect(f"dns://{dns}/replicas.test:{port_of(fleet)}", credentials=trusting)
        if certified == "replicas.test":
            assert len({client.generate(START).text for _ in range(9)}) == 1
        else:
            with pytest.raises(tokenloom.UnavailableError):
                client.generate(START)


@pytest.fixture
def system_lookups(monkeypatch):
    """To Python, though not to gRPC, localhost has the fleet's hosts in both families, once the event is set."""
    answering = threading.Event()

    def getaddrinfo(host, *_, **__):
        assert host == "localhost"
        answering.wait(PATIENCE)
        return [(0, 0, 0, "", (one, 0)) for one in [*HOSTS, *(f"::ffff:{one}" for one in HOSTS)]]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield answering
    answering.set()


@pytest.mark.parametrize("form", ["localhost:{}", "dns:///localhost:{}"])
def test_a_plain_name_is_looked_up_by_the_system(connect, fleet, system_lookups, form):
    system_lookups.set()
    assert homes(connect(form.format(port_of(fleet))), 20) == homes(connect(addresses(fleet)), 20)


def test_a_lookup_that_hangs_holds_no_call_for_long(connect, system_lookups, monkeypatch):
    monkeypatch.setattr("tokenloom._names.WAIT_SECONDS", 0.05)
    replica = Replica("127.0.0.1", free_port(), None)
    try:
        assert connect(replica.address.replace("127.0.0.1", "localhost")).generate(START).text == replica.host
    finally:
        replica.stop()


def test_an_async_stream_can_be_cancelled_during_a_lookup(fleet, system_lookups):
    with connecting() as connect:
        stream = connect(AsyncClient, f"localhost:{port_of(fleet)}").stream(START)
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(list, stream)
            with pytest.raises(TimeoutError):
                reading.result(0.1)
            stream.cancel()
            assert reading.result(PATIENCE) == []


def test_an_http_proxy_is_not_bypassed_and_an_exempt_name_stays_exempt(fleet, system_lookups, monkeypatch):
    system_lookups.set()
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "other.test")
    with Client(f"localhost:{port_of(fleet)}") as client, pytest.raises(tokenloom.UnavailableError):
        client.generate(START)
    monkeypatch.setenv("no_proxy", "other.test, localhost")
    with Client(f"localhost:{port_of(fleet)}") as client:
        assert client.generate(START).text in HOSTS
