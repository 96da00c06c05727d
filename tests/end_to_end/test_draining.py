"""SIGTERM, and unloading the model."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from servers import ADMIN_KEY, PATIENCE, SMOL, Server, bits, eventually, is_alive, refusal, stream_bits

FIELDS = {"max_new_tokens": 40, "ignore_eos": True, "logprobs": True}


def test_sigterm_fails_readiness_and_finishes_what_is_open(tiny, tiny_folder):
    body = {"prompt": "b", "temperature": 0}
    with Server(tiny_folder, "--probe-port", 0, "--drain-delay", 3) as server, ThreadPoolExecutor() as pool:
        (rank,) = server.ranks
        rank.suspend()
        early = server.stream("a", **FIELDS)
        for process in psutil.Process(server.process.pid), *server.children:  # As systemd does.
            process.terminate()
        eventually(lambda: server.probes("readiness") == (False, 503))
        within_the_delay = pool.submit(server.complete, **body)
        eventually(lambda: server.http.get("/info").status_code == 503)
        assert refusal(server.generate, "a").code() == grpc.StatusCode.UNAVAILABLE
        assert server.probes("liveness") == (True, 200)
        eventually(lambda: server.http.get("/info").headers.get("connection") == "close")
        rank.resume()
        assert stream_bits(early) == stream_bits(tiny.stream("a", **FIELDS))
        texts = [reply.json()["choices"][0]["text"] for reply in (within_the_delay.result(), tiny.complete(**body))]
        assert texts[0] == texts[1]
        assert server.process.wait(PATIENCE) == 0
    assert {log["level"] for log in server.logs()} == {"INFO"}


def test_unloading_returns_the_memory_and_loading_gives_the_same_bits():
    def resident():
        return sum(child.memory_info().rss for child in server.children if is_alive(child))

    with Server(SMOL, "--admin-key", ADMIN_KEY, "--graceful-termination-timeout", 6) as server:
        before, loaded = server.generate("a", **FIELDS), resident()
        endless = server.stream("a", ignore_eos=True, temperature=1, seed=1)
        short = server.stream("a", **FIELDS | {"max_new_tokens": 16})
        messages = [next(short), next(endless)][:1]
        for _ in range(2):
            server.admin("UnloadModel")
        assert [*messages, *short][-1].finish_reason
        for error in refusal(list, endless), refusal(server.generate, "a"):
            assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, "the model is unloaded")
        assert (server.probes("liveness"), server.probes("readiness")) == ((True, 200), (False, 503))
        assert loaded - resident() > server.log("Holding")["weight_bytes"]
        assert not server.ranks

        for _ in range(2):
            server.admin("LoadModel")
        assert server.probes("readiness") == (True, 200)
        assert bits(server.generate("a", **FIELDS)) == bits(before)
        assert "--runtime-adapters" in refusal(server.admin, "UnloadAdapter", name="a").details()
