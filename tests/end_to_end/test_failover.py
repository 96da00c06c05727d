"""The Python client, when replicas fail, die, restart and appear."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tokenloom
from replicas import Faulty, Replicas, connecting, fault, name_server, stalling_link
from servers import PATIENCE, SMOL, bits, chat, eventually, extended, stream_bits
from tokenloom import AsyncClient, Client
from tokenloom.v1 import generation_pb2 as pb

MESSAGES = [{"role": "user", "content": "Hi"}]
SAMPLED = {"max_new_tokens": 12, "temperature": 1, "ignore_eos": True, "logprobs": True}
LONG = {"max_new_tokens": 150, "ignore_eos": True}
FOR_EVER = 10 * PATIENCE


@pytest.fixture
def connect_as():
    with connecting() as connect:
        yield connect


@pytest.fixture(params=[Client, AsyncClient])
def connect(request, connect_as):
    return lambda *arguments, **keywords: connect_as(request.param, *arguments, **keywords)


@pytest.fixture
def faulty(tiny):
    with contextlib.ExitStack() as stack:
        yield lambda faults=(): stack.enter_context(Faulty(tiny, faults))


def ends(messages):
    return sum(bool(message.finish_reason) for message in messages)


def test_a_stream_goes_on_through_each_kind_of_fault_under_one_id(connect, faulty, tiny):
    faults = [fault(0), fault(3), fault(2, grpc.StatusCode.CANCELLED), fault(retry_after=0.01), fault(0), fault(1)]
    proxy = faulty(faults)
    client = connect(proxy.address, api_key=" secret\n", tenant="team")
    messages = list(client.chat_stream(MESSAGES, n=2, prompt_logprobs=True, **SAMPLED))
    calm = tiny.stream(chat("Hi"), n=2, prompt_logprobs=True, seed=messages[0].details.seed, **SAMPLED)
    assert stream_bits(messages) == stream_bits(calm)
    assert not any(message.details.fingerprint_changed for message in messages)
    assert len(proxy.calls) == len(faults) + 1
    client.generate("a", max_new_tokens=1)
    *attempts, other = [call["x-request-id"] for call in proxy.calls]
    assert set(attempts) == {attempts[0]} != {other}
    assert {(call["authorization"], call["x-tenant-id"]) for call in proxy.calls} == {("Bearer secret", "team")}


def test_a_choice_ends_once_and_a_complete_stream_is_not_sent_again(connect, faulty, tiny):
    fields = {"n": 2, "seed": 1, **SAMPLED}
    fields["stop_token_ids"] = tiny.generate("a", **fields).choices[0].token_ids[1:2]
    proxy = faulty([fault(lambda sent: ends(sent) == 1), fault(lambda sent: ends(sent) == 2)])
    assert stream_bits(connect(proxy.address).stream("a", **fields)) == stream_bits(tiny.stream("a", **fields))
    assert len(proxy.calls) == 2


def test_the_callers_own_resume_is_extended(connect, faulty, tiny):
    fields = {"n": 2, "seed": 1, **SAMPLED}
    first, second = tiny.generate("a", **fields).choices
    fields["resume"] = pb.Resume(choices=[{"ids": first.token_ids}, {"ids": second.token_ids[:2]}], fingerprint="old")
    given = fields["resume"].SerializeToString()
    messages = list(connect(faulty([fault(3), fault(3)]).address).stream("a", **fields))
    assert stream_bits(messages) == stream_bits(tiny.stream("a", **fields))
    assert messages[-1].details.fingerprint_changed
    assert fields["resume"].SerializeToString() == given


def test_the_replicas_behind_one_address_are_each_asked_for_the_fingerprint(connect, faulty, tiny):
    proxy = faulty([fault(3), *[fault(code=grpc.StatusCode.FAILED_PRECONDITION)] * 5])
    fields = {"seed": 1, **SAMPLED}
    assert stream_bits(connect(proxy.address).stream("a", **fields)) == stream_bits(tiny.stream("a", **fields))
    assert len(proxy.calls) == 7


def test_calls_rotate_and_skip_an_address_that_failed(connect, faulty, monkeypatch):
    monkeypatch.setattr("tokenloom._channel.CONNECT_SECONDS", FOR_EVER)
    proxies = [faulty(), faulty(), faulty(itertools.repeat(fault()))]
    client = connect(", ".join(proxy.address for proxy in proxies))
    for _ in range(3):
        client.generate("a", max_new_tokens=1)
    before = [len(proxy.calls) for proxy in proxies]
    for _ in range(6):
        client.generate("a", max_new_tokens=1)
    assert before[2] == 1
    assert [len(proxy.calls) - count for proxy, count in zip(proxies, before, strict=True)] == [3, 3, 0]


def test_a_new_call_that_is_refused_tries_each_address_once(connect, faulty):
    proxies = [faulty([fault(retry_after=7)] * 2), faulty([fault(retry_after=3)]), faulty([fault()] * 2)]
    client = connect([proxy.address for proxy in proxies])
    with pytest.raises(tokenloom.OverloadedError) as caught:
        next(client.stream("a"))
    assert caught.value.retry_after == 3
    assert [len(proxy.calls) for proxy in proxies] == [1, 1, 1]
    assert client.generate("a", max_new_tokens=1).choices


def test_a_call_gives_up(connect, faulty):
    proxy = faulty([fault(code=grpc.StatusCode.UNAUTHENTICATED), *[fault()] * 1000])
    with pytest.raises(tokenloom.AuthenticationError):
        connect(proxy.address).generate("a")
    with pytest.raises(tokenloom.UnavailableError):
        connect(proxy.address, retry_for=0).generate("a")
    assert len(proxy.calls) == 2
    with pytest.raises(tokenloom.UnavailableError):
        connect(proxy.address, retry_for=0.1).generate("a")
    assert len(proxy.calls) > 3
    with pytest.raises(tokenloom.DeadlineExceededError):
        list(connect(proxy.address, retry_for=FOR_EVER).stream("a", timeout=0.2))
    stream = connect(faulty([fault(1), *[fault(retry_after=FOR_EVER)] * 2]).address, retry_for=0.1).stream("a", **LONG)
    with pytest.raises(tokenloom.OverloadedError):
        list(stream)


def test_only_a_client_that_has_reached_a_server_waits_for_one(connect, faulty):
    proxy = faulty()
    client = connect(proxy.address, retry_for=FOR_EVER)
    client.generate("a", max_new_tokens=1)
    proxy.stop()
    with pytest.raises(tokenloom.DeadlineExceededError):
        client.generate("a", timeout=0.4)
    with pytest.raises(tokenloom.UnavailableError):
        connect(proxy.address, retry_for=FOR_EVER).generate("a", timeout=PATIENCE)


@pytest.mark.parametrize("way", ["cancel", "close"])
def test_a_wait_to_retry_is_cut_short(connect, faulty, way):
    proxy = faulty([fault(1), fault(retry_after=FOR_EVER)])
    client = connect(proxy.address, retry_for=FOR_EVER)
    stream = client.stream("a", **LONG)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, stream)
        eventually(lambda: len(proxy.calls) == 2)
        with pytest.raises(TimeoutError):
            reading.result(0.2)
        if way == "cancel":
            stream.cancel()
            assert len(reading.result(PATIENCE)) == 1
        else:
            client.close()
            assert reading.exception(PATIENCE).code == grpc.StatusCode.CANCELLED
    assert len(proxy.calls) == 2


def test_closing_ends_open_calls_and_refuses_new_ones(connect, tiny):
    with stalling_link(tiny.address, 1000) as link, ThreadPoolExecutor() as pool:
        client = connect(link, retry_for=FOR_EVER)
        stream = client.stream("a", **LONG)
        next(stream)
        calls = [pool.submit(list, stream), pool.submit(client.generate, "a", logprobs=True, **LONG)]
        with pytest.raises(TimeoutError):
            calls[1].result(0.2)
        client.close()
        calls.append(pool.submit(client.info))
        assert [call.exception(PATIENCE).code for call in calls] == [grpc.StatusCode.CANCELLED] * 3


def test_a_replica_that_falls_silent_is_left(connect, tiny):
    with stalling_link(tiny.address, 1000) as link:
        client = connect([link, tiny.address], timeout=PATIENCE)
        streams = [client.stream("a", **LONG) for _ in range(2)]
        assert list(map(stream_bits, streams)) == [stream_bits(tiny.stream("a", **LONG))] * 2


@pytest.fixture(scope="module", params=["tiny", extended(SMOL)])
def pair(request, tiny_folder):
    replicas = Replicas(tiny_folder if request.param == "tiny" else request.param, 2, "--max-connection-age", 1)
    yield replicas
    replicas.close()


@pytest.fixture
def replicas(pair):
    pair.start_missing()
    return pair


def test_a_replica_that_joins_a_name_gets_traffic_from_a_long_lived_client(replicas, connect_as):
    old, new = replicas.hosts
    hosts = [old]
    with name_server(hosts) as dns:
        clients = [connect_as(kind, f"dns://{dns}/replicas.test:{replicas.port}") for kind in (Client, AsyncClient)]

        def answering():
            return [{client.info().served_names[0] for _ in range(4)} for client in clients]

        assert answering() == [{old}] * 2
        hosts.append(new)
        eventually(lambda: answering() == [{old, new}] * 2)


def test_no_request_fails_while_both_replicas_restart_in_turn(replicas, connect_as):
    fields = {"seed": 1, **SAMPLED}
    first = replicas.servers[replicas.hosts[0]]
    calm = bits(first.generate("a", **fields)), stream_bits(first.stream("a", **fields))
    long = stream_bits(first.stream("a", **LONG))
    done = threading.Event()

    def check(client):
        assert (bits(client.generate("a", **fields)), stream_bits(client.stream("a", **fields))) == calm

    def load(client):
        while not done.wait(0.2):
            check(client)

    clients = [connect_as(kind, replicas.addresses, timeout=PATIENCE) for kind in (Client, AsyncClient)]
    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, client) for client in clients]
        try:
            for host in replicas.hosts:
                streams = [client.stream("a", **LONG) for client in clients for _ in range(2)]
                assert replicas.terminate(host) == 0
                assert list(map(stream_bits, streams)) == [long] * 4
                for client in clients:
                    check(client)
                replicas.start_missing()
        finally:
            done.set()
    assert [one.exception() for one in loads] == [None, None]


def test_streams_finish_on_the_other_replica_when_one_is_killed(replicas, connect_as):
    victim = replicas.hosts[0]
    calm = connect_as(Client, replicas.addresses[1])
    words = {"regex": "[a-z ]{900}", "temperature": 1, "seed": 3, **LONG}
    text = calm.generate("a", **words).text
    schema = {"type": "array", "items": {"enum": ["one", "two"]}, "minItems": 99}
    cases = [
        LONG,
        {"temperature": 1, "repetition_penalty": 1.2, **LONG},
        {"temperature": 1, "n": 2, **LONG},
        # The first never matches, but the text is being held back for it when the replica dies.
        {"stop": [text[: len(text) // 2][:255] + "!", text[-12:]], **words},
        {"json_schema": schema, "temperature": 1, "max_new_tokens": 150},
        {"top_logprobs": 2, **LONG},
        {"tokens_per_message": 7, "temperature": 1, "logprobs": True, **LONG},
    ]
    with stalling_link(replicas.addresses[0], 1000) as link:
        opened = []
        for kind, fields in itertools.product((Client, AsyncClient), cases):
            # Calls rotate, so one of each client's two is on the victim.
            client = connect_as(kind, [link, replicas.addresses[1]], timeout=PATIENCE)
            opened.append((fields, [client.stream("a", **fields) for _ in range(2)]))
        begun = [[[next(stream), next(stream)] for stream in streams] for _, streams in opened]
        replicas.kill(victim)
        for (fields, streams), starts in zip(opened, begun, strict=True):
            replies = [start + list(stream) for start, stream in zip(starts, streams, strict=True)]
            # Only an attempt's first message has details without ending a choice.
            attempts = [sum(one.HasField("details") and not one.finish_reason for one in reply) for reply in replies]
            assert sorted(attempts) == [1, 2], fields
            resumed = replies[attempts.index(2)]
            unbroken = calm.stream("a", **fields | {"seed": resumed[0].details.seed})
            assert stream_bits(resumed) == stream_bits(unbroken), fields
