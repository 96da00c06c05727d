"""Replicas, their clients and what lies between, all on loopback: a name server, a link and a faulty proxy."""

import asyncio
import contextlib
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from servers import PATIENCE, Server, free_ports
from tokenloom import AsyncClient, Client
from tokenloom.v1 import generation_pb2_grpc as pb_grpc


@contextlib.contextmanager
def _serving(server):
    """Yields its address."""
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        try:
            yield "{}:{}".format(*server.server_address)
        finally:
            server.shutdown()


def name_server(hosts):
    """Answers every query for IPv4 addresses with what the list holds at the time."""

    def answer(received, sender, _):
        query, listener = received
        question = query[12 : query.index(0, 12) + 5]  # The name, its type and its class.
        found = list(hosts) if question[-4:-2] == b"\0\1" else []
        header = query[:2] + struct.pack("!5H", 0x8580, 1, len(found), 0, 0)
        records = [struct.pack("!3HIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host) for host in found]
        listener.sendto(header + question + b"".join(records), sender)

    return _serving(socketserver.UDPServer(("127.0.0.1", 0), answer))


def stalling_link(address, budget):
    """Passes only the first `budget` bytes that the server sends on each connection, and then its closing.

    So a longer stream stays open, however fast the server is, until the server dies.
    """
    host, port = address.split(":")

    def copy(source, sink, left):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data[:left])
                left = max(left - len(data), 0)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def relay(client, *_):
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as server:
            threading.Thread(target=copy, args=(client, server, 1 << 30), daemon=True).start()
            copy(server, client, budget)

    return _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay))


def fault(after=0, code=grpc.StatusCode.UNAVAILABLE, retry_after=None):
    """How a call through `Faulty` ends. `after` counts a stream's messages, or tests those sent so far."""
    status = status_pb2.Status(code=code.value[0], message="a fault")
    if retry_after is not None:
        status.code = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(round(1000 * retry_after))
        status.details.add().Pack(retry)
    return after if callable(after) else lambda sent: len(sent) == after, rpc_status.to_status(status)


class Faulty(pb_grpc.TextGenerationServicer):
    """A proxy for a real server. Each call meets the next of `faults`, and leaves its metadata in `calls`."""

    def __init__(self, server, faults=()):
        self._stub, self._faults = server.stub, iter(faults)
        self.calls = []
        self._server = grpc.server(ThreadPoolExecutor(4))
        pb_grpc.add_TextGenerationServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.stop(None).wait()

    def Generate(self, request, context):
        if status := self._next_fault(context)[1]:
            context.abort_with_status(status)
        return self._stub.Generate(request, timeout=PATIENCE)

    def GenerateStream(self, request, context):
        due, status = self._next_fault(context)
        call, sent = self._stub.GenerateStream(request, timeout=PATIENCE), []
        context.add_callback(call.cancel)
        while not due(sent):
            if (message := next(call, None)) is None:
                return
            sent.append(message)
            yield message
        context.abort_with_status(status)

    def _next_fault(self, context):
        self.calls.append(dict(context.invocation_metadata()))
        return next(self._faults, (lambda _: False, None))


class Blocking:
    """An AsyncClient or its stream, whose loop runs in another thread, so that one test serves both clients."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        async def call(*arguments, **keywords):
            result = getattr(self._inner, name)(*arguments, **keywords)
            return Blocking(result, self._loop) if name.endswith("stream") else await result

        return lambda *a, **k: asyncio.run_coroutine_threadsafe(call(*a, **k), self._loop).result()

    def cancel(self):
        self._inner.cancel()

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None


@contextlib.contextmanager
def connecting():
    """Yields what makes a client of either kind, and closes them all at the end."""

    async def make(*arguments, **keywords):
        return Blocking(AsyncClient(*arguments, **keywords), loop)

    def connect(kind, *arguments, **keywords):
        if kind is Client:
            client = Client(*arguments, **keywords)
        else:
            client = asyncio.run_coroutine_threadsafe(make(*arguments, **keywords), loop).result()
        clients.callback(client.close)
        return client

    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.ExitStack() as clients:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        clients.callback(thread.join)
        clients.callback(loop.call_soon_threadsafe, loop.stop)
        yield connect


class Replicas:
    """Servers with one port, as pods have. Each goes by its host's name."""

    def __init__(self, model, count, *flags):
        self._model, self._flags = model, flags
        self.hosts = [f"127.0.0.{2 + at}" for at in range(count)]
        self.port, self.http_port = free_ports(2, self.hosts[0])
        self.addresses = [f"{host}:{self.port}" for host in self.hosts]
        self.servers = {}

    def start_missing(self):
        missing = [host for host in self.hosts if host not in self.servers]
        for host in missing:
            flags = ["--hostname", host, "--grpc-port", self.port, "--port", self.http_port]
            self.servers[host] = Server(self._model, *flags, "--served-model-name", host, "--threads", 1, *self._flags)
        for host in missing:
            self.servers[host].__enter__()

    def terminate(self, host):
        server = self.servers.pop(host)
        server.process.terminate()
        try:
            return server.process.wait(PATIENCE)
        finally:
            server.close()

    def kill(self, host):
        server = self.servers.pop(host)
        launcher = psutil.Process(server.process.pid)
        tree = [launcher, *launcher.children(recursive=True)]
        for act in psutil.Process.suspend, psutil.Process.kill:  # None may see another die, and say goodbye.
            for process in tree:
                act(process)
        server.close()

    def close(self):
        for server in self.servers.values():
            server.close()
