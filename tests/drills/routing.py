"""Conversations over three replicas, through the Python client and through HAProxy as docs/routing.md sets it up."""

import argparse
import contextlib
import json
import random
import re
import shutil
import subprocess
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from replicas import Replicas, name_server
from servers import PATIENCE, SMOL, eventually, free_ports
from tokenloom import Client

CONVERSATIONS, TURNS = 30, 6
WORDS = ["river", "stone", "market", "winter", "engine", "garden", "letter", "music", "island", "bridge", "and", "the"]
PAGE = Path(__file__).parents[2] / "docs/routing.md"
# Of these only an even load is asked: a control with no routing, and one key for all, which must spill over.
UNCACHED = ["scattered", "one-key", "haproxy-one-key"]
PROXIED = ["haproxy-grpc", "haproxy-http", "haproxy-events"]
WAYS = ["addresses", "name", "new-clients", *PROXIED, *UNCACHED]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


class Caller:
    """Each way of calling gives a turn's text and its cached tokens."""

    def __init__(self):
        self.resumed = []  # An entry for each stream that broke off and went on.

    def grpc(self, client, messages, _conversation, **fields):
        parts = list(client.chat_stream(messages, max_new_tokens=16, **fields))
        self.resumed += [part for part in parts[1:] if part.HasField("details") and not part.finish_reason]
        return "".join(part.text for part in parts), parts[-1].details.cached_tokens

    def new_client(self, address, *arguments, **fields):
        with Client(address) as client:
            return self.grpc(client, *arguments, **fields)

    def scattered(self, client, *arguments, **fields):
        return self.grpc(client, *arguments, routing_key=uuid.uuid4().hex, **fields)

    def one_key(self, client, *arguments, **fields):
        return self.grpc(client, *arguments, routing_key="all", **fields)

    def http(self, http, messages, conversation, **fields):
        body = {"messages": messages, "max_tokens": 16, **fields}
        reply = http.post("/v1/chat/completions", json=body, headers={"x-routing-key": conversation})
        reply = reply.raise_for_status().json()
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def events(self, http, messages, conversation, **fields):
        body = {"messages": messages, "max_tokens": 16, "stream": True, "stream_options": {"include_usage": True}}
        headers, chunks = {"x-routing-key": conversation}, []
        for _ in range(3):
            with (
                contextlib.suppress(httpx2.TransportError),
                http.stream("POST", "/v1/chat/completions", json=body | fields, headers=headers) as response,
            ):
                event = {}
                for line in response.raise_for_status().iter_lines():
                    if line:
                        name, _, event[name] = line.partition(": ")
                    elif event.get("data") == "[DONE]":
                        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
                        text = "".join(delta.get("content") or "" for delta in deltas)
                        return text, chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
                    elif "data" in event:
                        chunks.append(json.loads(event.pop("data")))
                        headers["Last-Event-ID"] = event["id"]
            self.resumed += chunks[-1:]
        raise AssertionError("the stream broke three times")


def converse(call, target, system, at_once, halfway=None):
    """Every reply, and the cached tokens of them all. A new salt gives each run an empty cache."""
    salt, done, lock = uuid.uuid4().hex, [], threading.Lock()

    def conversation(number):
        messages, name = [{"role": "system", "content": system}] if system else [], uuid.uuid4().hex
        for turn in range(TURNS):
            seed = number * TURNS + turn
            messages.append({"role": "user", "content": prose(seed, 24)})
            text, cached = call(target, messages, name, temperature=1, seed=seed, ignore_eos=True, cache_salt=salt)
            messages.append({"role": "assistant", "content": text})
            with lock:
                done.append(cached)
                is_halfway = len(done) == CONVERSATIONS * TURNS // 2
            if halfway and is_halfway:
                halfway()
        return messages

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(conversation, range(CONVERSATIONS))), sum(done)


@contextlib.contextmanager
def haproxy(replicas, dns):
    """Yields its gRPC address and an HTTP client. Only the ports and the name server differ from the page's."""
    grpc_port, http_port = free_ports(2)
    config = re.search(r"```haproxy\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    ours = {
        "parse-resolv-conf": f"nameserver ours {dns}",
        "bind :3000": f"bind 127.0.0.1:{http_port}",
        "bind :50051": f"bind 127.0.0.1:{grpc_port}",
        "local:3000": f"local:{replicas.http_port}",
        "local:50051": f"local:{replicas.port}",
    }
    for documented, here in ours.items():
        assert config.count(documented) == 1, documented
        config = config.replace(documented, here)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "haproxy.cfg").write_text(config)
        log = stack.enter_context((folder / "log").open("w"))
        process = stack.enter_context(subprocess.Popen(["haproxy", "-db", "-f", folder / "haproxy.cfg"], stderr=log))
        stack.callback(process.kill)

        def found_all():
            said = (folder / "log").read_text()
            assert process.poll() is None, said
            return said.count("is UP/READY") >= 2 * len(replicas.hosts)

        eventually(found_all)
        http = httpx2.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=10 * PATIENCE, trust_env=False)
        yield f"127.0.0.1:{grpc_port}", stack.enter_context(http)


@contextlib.contextmanager
def route(way, replicas, dns, caller):
    """Yields how to call, and what."""
    name = f"dns://{dns}/replicas.test:{replicas.port}"
    with contextlib.ExitStack() as stack:
        if way.startswith("haproxy"):
            name, http = stack.enter_context(haproxy(replicas, dns))
        client = stack.enter_context(Client(replicas.addresses if way == "addresses" else name))
        if way in ("haproxy-http", "haproxy-events"):
            yield caller.http if way == "haproxy-http" else caller.events, http
        elif way == "new-clients":
            yield caller.new_client, name
        elif way.endswith("one-key"):
            yield caller.one_key, client
        else:
            yield caller.scattered if way == "scattered" else caller.grpc, client


def calls(replicas):
    return [replicas.servers[host].metrics()["tgi_request_count"] for host in replicas.hosts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS)
    parser.add_argument("--kills", nargs="*", choices=WAYS, default=["name", *PROXIED])
    parser.add_argument("--at-once", type=int, default=CONVERSATIONS, help="how many conversations run together")
    parser.add_argument("--system-words", type=int, default=0, help="the length of a system prompt that all share")
    options, missed = parser.parse_args(), []
    if not shutil.which("haproxy"):
        parser.error("put haproxy on the PATH")
    load = prose("system", options.system_words), options.at_once
    replicas = Replicas(options.model, 3, "--max-batch-total-tokens", 32768, "--max-total-tokens", 2048)
    with contextlib.closing(replicas), name_server(replicas.hosts) as dns:
        replicas.start_missing()
        with Client(replicas.addresses[0]) as client:
            expected, most = converse(Caller().grpc, client, *load)
        print(f"One replica: {most} cached tokens", flush=True)
        for way in options.ways:
            before = calls(replicas)
            with route(way, replicas, dns, Caller()) as how:
                replies, cached = converse(*how, *load)
            shares = [round(now - then) for now, then in zip(calls(replicas), before, strict=True)]
            busiest = max(shares) / (sum(shares) / len(shares))
            print(f"{way}: {cached / most:.1%} of those; calls {shares}, at most {busiest:.2f} of the mean", flush=True)
            if replies != expected or busiest > 1.5 or (cached < 0.9 * most and way not in UNCACHED):
                missed.append(way)
        for way in options.kills:
            replicas.start_missing()
            caller = Caller()
            with route(way, replicas, dns, caller) as how:
                replies, cached = converse(*how, *load, halfway=lambda: kill_the_busiest(replicas))
            same = sum(ours == theirs for ours, theirs in zip(replies, expected, strict=True))
            figures = f"{len(caller.resumed)} streams resumed, {cached / most:.1%} cached"
            print(f"{way} with a kill: {same} of {CONVERSATIONS} conversations unchanged, {figures}", flush=True)
            if same < CONVERSATIONS or not (caller.resumed or way == "haproxy-http"):
                missed.append(f"{way} with a kill")
    assert not missed, missed


def kill_the_busiest(replicas):
    """While it is in the middle of replies."""

    def busiest():
        running = {host: server.metrics()["tgi_batch_current_size"] for host, server in replicas.servers.items()}
        return any(running.values()) and max(running, key=running.get)

    replicas.kill(eventually(busiest))


if __name__ == "__main__":
    main()
