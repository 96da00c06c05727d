"""Real servers, started through the command line."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import httpx2
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.v1 import admin_pb2, admin_pb2_grpc, encoding_pb2, encoding_pb2_grpc
from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc

LAUNCHER = os.environ.get("TESTED_LAUNCHER") or str(Path(sys.executable).with_name("launcher"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Generous, because a deadline here only turns a hang into a failure.
PATIENCE = 120
ADMIN_KEY = "for-operators"
FEIGNING = {"PYTHONPATH": str(Path(__file__).with_name("faults"))}
# For a test that counts on draft tokens, which a server gives up if the machine's load makes them look dear.
UNTIMED = FEIGNING | {"UNTIMED": "1"}


def extended(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.extended)


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def free_ports(count, host="127.0.0.1"):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


def free_port(host="127.0.0.1"):
    return free_ports(1, host)[0]


def launcher(*arguments, env=None, input=None):
    command = [LAUNCHER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | (env or {}), input=input
    )


def in_clients_environment(program, *arguments, cwd=None):
    """`make test` builds it."""
    command = [Path(__file__).parents[1] / "build/clients/bin" / program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def refusal(call, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **keywords)
    return caught.value


def request(prompt="", **fields):
    field = {str: "prompt", pb.Chat: "chat", pb.Infill: "infill"}.get(type(prompt))
    return pb.GenerateRequest(**({field: prompt} if field else {"prompt_token_ids": {"ids": prompt}}), **fields)


def chat(*contents, system=None, **fields):
    """The user and the assistant take turns."""
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return pb.Chat(messages=[*([{"role": "system", "content": system}] if system else []), *messages], **fields)


def _inputs(inputs):
    """Texts, pairs as tuples, token ids as lists, and chats."""
    forms = {
        str: lambda one: {"text": one},
        list: lambda one: {"token_ids": {"ids": one}},
        pb.Chat: lambda one: {"chat": one},
    }
    forms[tuple] = lambda one: {"pair": {"first": one[0], "second": one[1]}}
    return [forms[type(one)](one) for one in inputs]


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def role(process):
    """Its name, if it is the router, the relay, the fork server or a shard."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if (command := process.cmdline())[3:4] == ["tokenloom_common.spawn"]:
            forked = "tokenloom_common.spawn" in psutil.Process(process.ppid()).cmdline()
            return (process.name() if process.name().startswith("shard") else None) if forked else command[5]
    return None


class Calls:
    """What a caller can do with a server."""

    def connect(self, log):
        self.address, self.url = log["grpc_address"], "http://" + log["http_address"]
        self._bound = {name: address for name, address in log.items() if address}
        self.channel = grpc.insecure_channel(self.address, [("grpc.max_receive_message_length", -1)])
        self.stub = pb_grpc.TextGenerationStub(self.channel)
        self.encoding = encoding_pb2_grpc.TextEncodingStub(self.channel)
        self.http = httpx2.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def probes(self, kind):
        """Whether the gRPC probe passes, and the HTTP one's status. Each is on its own port, if there is one."""
        with grpc.insecure_channel(self._bound.get("probe_address", self.address)) as channel:
            ask = health_pb2.HealthCheckRequest(service=kind)
            reply = health_pb2_grpc.HealthStub(channel).Check(ask, timeout=PATIENCE)
        address = self._bound.get("metrics_address", self._bound["http_address"])
        path = {"": "", "liveness": "/live", "readiness": "/ready"}[kind]
        return reply.status == reply.SERVING, self.http.get(f"http://{address}/health{path}").status_code

    def metrics(self):
        """By each sample's name and its labels' values, but for the model's name. Only their own port names tenants."""
        address = self._bound.get("metrics_address", self._bound["http_address"])
        families = text_string_to_metric_families(self.http.get(f"http://{address}/metrics").text)
        return {
            " ".join(
                [one.name, *(value for name, value in sorted(one.labels.items()) if name != "model_name")]
            ): one.value
            for family in families
            for one in family.samples
        }

    def begin_update(self, **fields):
        """Returns its future, once new calls have begun to wait."""
        before = len(self.logs("The new weights are ready"))
        call = admin_pb2_grpc.AdminStub(self.channel).UpdateModel
        update = call.future(admin_pb2.UpdateModelRequest(**fields), metadata=bearer(ADMIN_KEY), timeout=PATIENCE)
        eventually(lambda: len(self.logs("The new weights are ready")) > before or update.done())
        return update

    def admin(self, method, key=ADMIN_KEY, **fields):
        call = getattr(admin_pb2_grpc.AdminStub(self.channel), method)
        return call(getattr(admin_pb2, f"{method}Request")(**fields), metadata=bearer(key), timeout=PATIENCE)

    def generate(self, prompt="", **fields):
        return self.stub.Generate(request(prompt, **fields), timeout=PATIENCE)

    def stream(self, prompt="", **fields):
        return self.stub.GenerateStream(request(prompt, **{"tokens_per_message": 1} | fields), timeout=PATIENCE)

    def embed(self, inputs, **fields):
        response = self.encoding.Embed(encoding_pb2.EmbedRequest(inputs=_inputs(inputs), **fields), timeout=PATIENCE)
        return np.array([one.values for one in response.embeddings], np.float32)

    def logits(self, inputs, **fields):
        request = encoding_pb2.ClassifyRequest(inputs=_inputs(inputs), **fields)
        return np.array([one.logits for one in self.encoding.Classify(request, timeout=PATIENCE).results], np.float32)

    def rerank(self, query, documents, **fields):
        request = encoding_pb2.RerankRequest(query=query, documents=documents, **fields)
        return self.encoding.Rerank(request, timeout=PATIENCE).results

    def prompt_ids(self, prompt, **fields):
        """What the model is given."""
        response = self.generate(prompt, prompt_logprobs=True, **{"max_new_tokens": 0} | fields)
        return [token.id for token in response.prompt_logprobs]

    def info(self):
        return self.stub.Info(pb.InfoRequest(), timeout=PATIENCE)

    def tokenize(self, text, **fields):
        return list(self.stub.Tokenize(pb.TokenizeRequest(text=text, **fields), timeout=PATIENCE).token_ids)

    def complete(self, **body):
        return self.http.post("/v1/completions", json=body)


class Server(Calls):
    def __init__(self, model, *flags, env=None, prefix=()):
        command = [*prefix, LAUNCHER, "serve", "--json-output", "--port", "0", "--grpc-port", "0"]
        command += [*(["--model-id", model] if model else []), *flags]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
        )
        self.lines, self.restarts = [], 0
        self._roles = {}  # By process, not by id: a long drill sees ids come round again.
        self.reading = threading.Event()  # While it is clear, nobody reads the server's standard error.
        self.reading.set()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.lines.append(line)
            self.restarts += "Restarting the shards" in line
            self.reading.wait()

    def __enter__(self):
        try:
            self.connect(self.log("Ready"))
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)
        for child in filter(is_alive, self._roles):
            child.kill()

    @property
    def children(self):
        """All of its processes, including those that have ended."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                if child not in self._roles and (name := role(child)):
                    self._roles[child] = name
        return list(self._roles)

    def _alive(self, *starts):
        found = [one for one in self.children if self._roles[one].startswith(starts) and is_alive(one)]
        return sorted(found, key=self._roles.get)

    @property
    def router(self):
        return eventually(lambda: self._alive("router", "relay"))[0]

    @property
    def fork_server(self):
        return eventually(lambda: self._alive("fork server"))[0]

    @property
    def ranks(self):
        """The shards that are alive."""
        return self._alive("shard")

    def logs(self, start=""):
        lines = list(self.lines)
        if "triton" in self.process.args:  # Its compilers and the driver write to standard error themselves.
            lines = [line for line in lines if line.startswith("{")]
        assert all(line.startswith("{") for line in lines), "".join(lines)
        return [log for log in map(json.loads, lines) if log["message"].startswith(start)]

    def log(self, start):
        def arrived():
            assert self.children is not None
            ended = not self._reader.is_alive()
            logs = self.logs(start)
            assert logs or not ended, "".join(self.lines)
            return logs

        return eventually(arrived)[0]

    def failure(self):
        """Wait for the end, check that it was one plain message with no process left, and return the message."""
        try:
            eventually(lambda: self.children is not None and self.process.poll() is not None)
            assert not any(map(is_alive, self.children))
        finally:
            self.close()
        self._reader.join(PATIENCE)
        errors = [log for log in self.logs() if log["level"] == "ERROR"]
        assert self.process.returncode == 1, "".join(self.lines)
        assert len(errors) == 1, "".join(self.lines)
        assert "Traceback" not in "".join(self.lines)
        return errors[0]["message"]


def stream_bits(messages):
    """All of a stream that must be exact, choice by choice."""
    choices = {}
    for message in messages:
        exact = pb.GenerateStreamResponse()
        exact.CopyFrom(message)
        exact.ClearField("details")
        choices.setdefault(message.index, []).append(exact.SerializeToString(deterministic=True))
    return choices


def bits(response):
    """All of a response that must be exact, as bytes."""
    exact = pb.GenerateResponse(choices=response.choices, prompt_logprobs=response.prompt_logprobs)
    return exact.SerializeToString(deterministic=True)
