"""Whether a call tries again, after how long, and when it gives up. The clients do the calling and the waiting."""

from __future__ import annotations

import math
import random
import time
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from tokenloom import _channel, _errors, _names, _prefixes
from tokenloom._errors import OverloadedError, WeightsChangedError
from tokenloom._replicas import Replica, Replicas
from tokenloom.v1 import generation_pb2 as pb

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_HEALTHY_SECONDS = 30  # Pings would have ended an attempt on a dead replica sooner.
# An address may be a name for several replicas, which take calls in turn. A mismatch is refused at almost no cost.
_TRIES_FOR_A_MATCH = 16
# A replica that kept a call in its queue for the first of these gets no new prompts for the second.
_QUEUED_SECONDS, _QUEUEING_SECONDS = 1, 5


class Attempts:
    """One call's. It goes in rounds: each replica is tried at once, and a pause comes only when all have failed."""

    def __init__(
        self,
        replicas: Replicas,
        request: object,
        timeout: float | None,
        routing_key: str | None,
        relax: Callable[[], bool] = bool,
    ) -> None:
        """`relax` is called when no replica has the fingerprint. It returns whether the request now asks for less."""
        self._replicas = replicas
        self._relax = relax
        self._mismatches: Counter[Replica] = Counter()
        self._prefixes = _prefixes.of_request(request, replicas.metadata, routing_key)
        self._refused_by: set[Replica] = set()
        self._replica: Replica | None = None
        timeout = replicas.timeout if timeout is None else timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._metadata = (*replicas.metadata, ("x-request-id", uuid.uuid4().hex))
        self._turn = next(replicas.turns)
        self._begun = False
        self._give_up_at: float | None = None
        self._pause = _FIRST_PAUSE
        self._round: dict[Replica, _errors.TokenloomError] = {}

    def lookups(self) -> tuple[list[Future[list[str]]], float]:
        """The DNS lookups to wait for before the first attempt, and for how many seconds at most."""
        pending = self._replicas.lookups() if self._prefixes and not self._replicas.closed else []
        return pending, min(_names.WAIT_SECONDS, (self._deadline - time.monotonic()) / 2)

    def start(self) -> tuple[Replica, dict[str, Any]]:
        """The next attempt's replica, and the keywords for its stub. The attempt counts as its load until `end`."""
        if self._replicas.closed:
            raise _errors.cancelled()
        self._replica, self._known = self._replicas.assign(self, self._prefixes, self._turn, self._round)
        self._started_at = time.monotonic()
        timeout = None if self._deadline == math.inf else self._deadline - self._started_at
        metadata = self._metadata
        # If the address is a proxy, the header would lead to the replica that has just refused.
        if self._prefixes and self._replica not in self._refused_by:
            metadata += ((_channel.ROUTING_HEADER, self._prefixes.key),)
        return self._replica, {"timeout": timeout, "metadata": metadata}

    def end(self) -> None:
        if self._replica:
            self._replica.calls.discard(self)

    def progressed(self, reply: object) -> None:
        """The attempt has given something new."""
        assert self._replica
        self._replicas.reached = self._begun = True
        self._replica.skip_until = -math.inf
        if _queue_seconds(reply) >= _QUEUED_SECONDS:
            self._replica.queueing_until = time.monotonic() + _QUEUEING_SECONDS
        self._refused_by.clear()
        self._give_up_at, self._pause = None, _FIRST_PAUSE
        self._mismatches.clear()
        self._round.clear()

    def failed(self, failure: grpc.RpcError) -> float:
        """The seconds to wait before the next attempt. If there is to be none, raises the call's error."""
        replicas, replica, now = self._replicas, self._replica, time.monotonic()
        assert replica
        self.end()
        if replicas.closed:
            raise _errors.cancelled() from None
        error = _errors.translated(failure)
        if _errors.is_an_answer(failure):
            replicas.reached = True
            self._refused_by.add(replica)
        if _errors.is_lost(failure):
            # Long enough for its channel to find out whether it can connect, with no call waiting on that.
            replica.skip_until = now + _channel.CONNECT_SECONDS
        elif not isinstance(error, (OverloadedError, WeightsChangedError)):
            raise error from None

        if now >= self._deadline:
            raise _errors.deadline_exceeded(error) from None
        if not replicas.retry_for:
            raise error from None
        if now - self._started_at > _HEALTHY_SECONDS:  # A unary call shows no progress until its end.
            self._give_up_at = None
            self._round.clear()
        if self._give_up_at is None:
            self._give_up_at = now + replicas.retry_for
        if isinstance(error, WeightsChangedError) and replica in replicas.given:
            self._mismatches[replica] += 1
            if self._mismatches[replica] < _TRIES_FOR_A_MATCH:
                return 0
        self._round[replica] = error
        if any(one not in self._round for one in self._known):
            return 0
        return min(self._end_round(error, now >= self._give_up_at), self._give_up_at - now, self._deadline - now)

    def _end_round(self, last: _errors.TokenloomError, out_of_time: bool) -> float:
        refusals = [error for error in self._round.values() if isinstance(error, OverloadedError)]
        soonest = min(refusals, key=lambda refusal: refusal.retry_after, default=None)
        mismatches = [error for error in self._round.values() if isinstance(error, WeightsChangedError)]
        # An overloaded replica may yet match, so it is waited for while there is time.
        if mismatches and (out_of_time or not soonest) and self._relax():
            self._mismatches.clear()
            self._round.clear()
            return 0
        if out_of_time or (soonest and not self._begun) or len(mismatches) == len(self._round):
            raise soonest or (mismatches[0] if mismatches else last) from None
        # A wrong address should fail quickly. But a status does not tell that from a replica that died under the
        # client's first call, so there is a second round, which a channel that could not connect fails at once.
        if not self._replicas.reached and self._pause > _FIRST_PAUSE:
            raise last from None
        pause = max(self._pause, soonest.retry_after if soonest else 0)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._round.clear()
        return pause * random.SystemRandom().uniform(1, 1.25)  # A dead replica's streams should not move in step.


def _queue_seconds(reply: object) -> int:
    """A stream's last message repeats the figure of its first, which may be long out of date."""
    if isinstance(reply, pb.GenerateResponse) or (
        isinstance(reply, pb.GenerateStreamResponse) and not reply.finish_reason
    ):
        return reply.details.queue_time.seconds
    return 0
