"""Sends cache events over ZeroMQ, in vLLM's form. No call on the socket ever blocks."""

import asyncio
import contextlib
import time
from typing import NoReturn

import msgpack
import zmq
from loguru import logger

from tokenloom_common.settings import Settings
from tokenloom_router.network import ports
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.telemetry.cache_events.index import CacheIndex

_MESSAGE_BLOCKS = 128  # Encoding so many holds the event loop for a fraction of a millisecond.
_QUEUED_MESSAGES = 1000  # For each subscriber.
_STUCK_MILLISECONDS = 10_000
_CLOSING_MILLISECONDS = 200
_GATHERING_SECONDS = 0.01  # So that quick steps share a message.
_POLLING_SECONDS = 0.25
_WHOLE_INDEX_SECONDS = 1  # At least, between two sendings of it. Anyone who can connect can ask for one.
_SUBSCRIPTION_BYTES = 4096
_SUBSCRIPTIONS_AT_ONCE = 64


class Publisher:
    def __init__(self, settings: Settings, http_address: str) -> None:
        assert settings.kv_events_endpoint
        self._replica = (settings.kv_events_replica or "").strip() or http_address
        self._changed = asyncio.Event()
        secret = settings.kv_events_secret and settings.kv_events_secret.strip()
        self._index = CacheIndex(secret, settings.kv_events_plain_tokens, self._changed.set)
        self._scheduler: Scheduler | None = None
        self._task: asyncio.Task[NoReturn] | None = None
        self._sequence = 0
        self._newcomer = False  # Whether a subscriber waits for the whole index.
        self._next_whole_index = 0.0
        self._socket = _open(settings.kv_events_endpoint.strip(), settings.hostname)
        endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        logger.bind(kv_events_endpoint=endpoint).info(f"Publishing cache events at {endpoint}")
        if settings.kv_events_plain_tokens:
            logger.warning("With --kv-events-plain-tokens, whoever can subscribe can read every prompt and reply")
        elif not secret:
            logger.warning("The cache events have no token ids, so llm-d cannot use them; set --kv-events-secret")

    def watch(self, model: str, scheduler: Scheduler) -> None:
        """In place of the last one. Its pool is empty."""
        if "@" in model:
            logger.warning("llm-d cannot read a model's name that has an @; give another with --served-model-name")
        if self._scheduler:
            self._scheduler.observe(None)
        self._index.model, self._scheduler = model, scheduler
        scheduler.observe(self._index)
        self._task = self._task or asyncio.create_task(self._run())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            self._index.cleared()
            self._try_to_send(self._next_payload())
        self._socket.close(_CLOSING_MILLISECONDS)
        await asyncio.to_thread(self._socket.context.term)

    @logger.catch(message="The cache events have stopped")
    async def _run(self) -> NoReturn:
        while True:
            self._hear_subscriptions()
            self._changed.clear()
            if payload := self._next_payload():
                while not self._try_to_send(payload):  # noqa: ASYNC110 (ZeroMQ does not say when there is room.)
                    await asyncio.sleep(_POLLING_SECONDS)
            if not self._index.all_taken:
                await asyncio.sleep(0)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLLING_SECONDS):
                    await self._changed.wait()
                await asyncio.sleep(_GATHERING_SECONDS)

    @property
    def _topic(self) -> bytes:
        return f"kv@{self._replica}@{self._index.model}".encode()

    def _hear_subscriptions(self) -> None:
        with contextlib.suppress(zmq.Again):
            for _ in range(_SUBSCRIPTIONS_AT_ONCE):
                message = self._socket.recv(zmq.DONTWAIT)
                self._newcomer |= message[:1] == b"\x01" and self._topic.startswith(message[1:])
        if self._newcomer and (now := time.monotonic()) >= self._next_whole_index:
            self._newcomer, self._next_whole_index = False, now + _WHOLE_INDEX_SECONDS
            self._index.start_over()

    def _next_payload(self) -> bytes:
        """Empty if there is nothing to tell."""
        events = self._index.take_events(_MESSAGE_BLOCKS)
        # A salt that came in JSON may hold half of a surrogate pair.
        return msgpack.packb([time.time(), events, None], unicode_errors="replace") if events else b""

    def _try_to_send(self, payload: bytes) -> bool:
        """To all of the subscribers, or to none."""
        try:
            self._socket.send_multipart([self._topic, self._sequence.to_bytes(8), payload], zmq.DONTWAIT)
        except zmq.Again:
            return False
        self._sequence += 1
        return True


def _open(endpoint: str, hostname: str) -> "zmq.Socket[bytes]":
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    address = ports.free_address(hostname, int(port), "--kv-events-endpoint") if host == "*" else f"{host}:{port}"
    # Unlike PUB, this kind shows subscriptions, and can report a full queue where PUB would drop a message.
    opened: zmq.Socket[bytes] = zmq.Context().socket(zmq.XPUB)
    for option, value in {
        zmq.XPUB_VERBOSE: 1,
        zmq.XPUB_NODROP: 1,
        zmq.SNDHWM: _QUEUED_MESSAGES,
        zmq.TCP_MAXRT: _STUCK_MILLISECONDS,
        zmq.TCP_KEEPALIVE: 1,
        zmq.MAXMSGSIZE: _SUBSCRIPTION_BYTES,
        zmq.IPV6: address.startswith("["),
        # Otherwise a subscriber that is gone keeps its queue, and once that is full nothing more is sent.
        zmq.IMMEDIATE: 1,
    }.items():
        opened.setsockopt(option, value)
    (opened.bind if host == "*" else opened.connect)(f"tcp://{address}")
    return opened
