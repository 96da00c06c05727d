"""Shards on several hosts, each with a launcher of its own."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

import grpc
import pytest

import checkpoints
import peft_adapters
from comparing import alone, assert_same, in_a_crowd
from embedded import Embedded, failure
from servers import ADMIN_KEY, PATIENCE, Server, eventually, free_port, refusal, stream_bits

SECRET = "known to both hosts"
FIELDS = {"max_new_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": True}


@contextmanager
def follower(model, port, *flags, address="127.0.0.1", secret=SECRET, prefix=()):
    """Set up as LeaderWorkerSet does it."""
    env = {"LWS_GROUP_SIZE": "2", "LWS_WORKER_INDEX": "1", "LWS_LEADER_ADDRESS": address}
    flags = "--num-shard", 2, "--threads", 1, "--master-port", port, *flags
    server = Server(model, *flags, env=env | {"TOKENLOOM_CLUSTER_SECRET": secret}, prefix=prefix)
    try:
        yield server
    finally:
        server.close()


def leader(model, port, *flags, address="127.0.0.1", prefix=()):
    cluster = "--num-hosts", 2, "--num-shard", 2, "--master-addr", address, "--master-port", port
    return Server(model, *flags, *cluster, "--threads", 1, "--cluster-secret", SECRET, prefix=prefix)


def test_two_hosts_give_the_bits_of_one_and_a_lost_host_is_a_pause(tmp_path):
    (model, *adapters), _ = peft_adapters.serve("llama", tmp_path)
    with Embedded(model, *adapters) as single:
        expected, calm = alone(single, "lora"), stream_bits(single.stream("a", model="lora", **FIELDS))
    port = free_port()
    with ExitStack() as stack:
        lost = stack.enter_context(follower(model, port))
        lost.fork_server.suspend()  # So that the first start cannot end before this host is lost.
        stack.callback((server := leader(model, port, *adapters)).close)
        server.log("Host 1 has joined")
        lost.process.kill()
        # On another instruction set, if there is one.
        second = stack.enter_context(follower(model, port, "--kernel-path", "portable"))
        stack.enter_context(server)
        assert_same(in_a_crowd(server, "lora", crowd=8), expected)

        ports = {one.laddr.port for one in second.ranks[0].net_connections() if one.status == "LISTEN"}
        reached = ports & {one.raddr.port for one in server.router.net_connections() if one.raddr}
        with grpc.insecure_channel(f"127.0.0.1:{reached.pop()}") as channel:
            intruder = channel.stream_stream("/tokenloom.shard.Shard/Run")(iter([b""]), timeout=PATIENCE)
            assert refusal(list, intruder).code() == grpc.StatusCode.UNAUTHENTICATED
        with (
            follower(model, port, secret="known to one host") as stranger,
            follower(model, port, "--dtype", "float16") as unlike,
        ):
            assert "its --cluster-secret is another" in stranger.failure()
            assert "its --dtype is float32, and this host's is float16" in unlike.failure()

        eventually(lambda: len(server.logs("Refused the host")) == 2)

        stream = server.stream("a", model="lora", **FIELDS)
        first, restarts = next(stream), server.restarts
        second.process.kill()
        eventually(lambda: server.restarts > restarts)
        second = stack.enter_context(follower(model, port))
        assert stream_bits([first, *stream]) == calm
        second.log("Joined host 0")

        for one in second, server:
            one.process.terminate()
        assert [one.process.wait(PATIENCE) for one in (second, server)] == [0, 0]
        assert SECRET not in "".join(server.lines + second.lines)


def test_a_long_outage_turns_new_calls_away_and_hosts_follow_their_leader_to_new_weights_and_back(
    tiny, tiny_folder, tmp_path
):
    port, first = free_port(), stream_bits(tiny.stream("a", **FIELDS))
    with Embedded(trained := checkpoints.trained(tiny_folder, tmp_path / "trained")) as single:
        calm = stream_bits(single.stream("a", **FIELDS))
    assert calm != first
    with ExitStack() as stack:
        second = stack.enter_context(follower(tiny_folder, port))
        server = stack.enter_context(leader(tiny_folder, port, "--admin-key", ADMIN_KEY))
        server.admin("UpdateModel", source=str(trained))
        assert stream_bits(server.stream("a", **FIELDS)) == calm
        second.close()
        server.log("Restarting")
        waiting = server.stream("a", **FIELDS)
        eventually(lambda: server.http.get("/info").status_code == 503)
        assert refusal(server.generate, "a").details() == "the shards are restarting"
        second = stack.enter_context(follower(tiny_folder, port))
        assert stream_bits(waiting) == stream_bits(server.stream("a", **FIELDS)) == calm

        server.process.kill()
        eventually(lambda: not second.ranks)
        assert stream_bits(stack.enter_context(leader(tiny_folder, port)).stream("a", **FIELDS)) == first


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-shard", 3], "a multiple of 2"),
        (["--num-shard", 2, "--master-addr", "127.0.0.1"], "need the same --cluster-secret"),
        (["--num-shard", 2, "--master-addr", "127.0.0.1:29500"], "give the port as --master-port"),
        (["--num-shard", 2, "--host-rank", 2], "must be below --num-hosts"),
    ],
    ids=str,
)
def test_hosts_that_cannot_work_together_are_refused(flags, message):
    assert message in failure("/no/such/model", "--num-hosts", 2, *flags)


@pytest.fixture
def namespaces():
    """Two, joined by a link that can be cut. The first also has a link to the tests."""

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    first, second, outside = (f"loom{os.getpid()}{part}" for part in "abc")
    if subprocess.run(f"ip netns add {first}", shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with ExitStack() as stack:
        stack.callback(ip, f"netns delete {first}")
        ip(f"netns add {second}")
        stack.callback(ip, f"netns delete {second}")
        ip(f"link add ranks netns {first} type veth peer ranks netns {second}")
        ip(f"link add {outside} type veth peer callers netns {first}")
        for place, device, address in (
            (f"-n {first}", "ranks", "198.51.100.1"),
            (f"-n {second}", "ranks", "198.51.100.2"),
            (f"-n {first}", "callers", "198.51.100.5"),
            ("", outside, "198.51.100.6"),
        ):
            ip(f"{place} address add {address}/30 dev {device}")
            ip(f"{place} link set {device} up")
            if place:
                ip(f"{place} link set lo up")
        yield (
            [("ip", "netns", "exec", name) for name in (first, second)],
            lambda state: ip(f"-n {second} link set ranks {state}"),
        )


def test_streams_finish_when_a_cut_link_between_namespaces_is_restored(tiny, tiny_folder, namespaces):
    (first, second), set_link = namespaces
    calm = [stream_bits(tiny.stream([at + 100], **FIELDS)) for at in range(4)]
    with (
        follower(tiny_folder, 29500, address="198.51.100.1", prefix=second),
        leader(tiny_folder, 29500, "--hostname", "198.51.100.5", address="198.51.100.1", prefix=first) as server,
    ):
        streams = [server.stream([at + 100], **FIELDS) for at in range(4)]
        firsts = [next(stream) for stream in streams]
        set_link("down")
        server.log("Restarting")
        set_link("up")
        assert [stream_bits([one, *stream]) for one, stream in zip(firsts, streams, strict=True)] == calm
        eventually(lambda: len(server.logs("Host 1 has joined")) == 2)
