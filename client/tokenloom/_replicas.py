"""The replicas that a client knows, and which of them a call goes to."""

from __future__ import annotations

import hashlib
import itertools
import math
import random
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenloom import _channel, _names
from tokenloom._prefixes import Prefixes

_REMEMBERED_PREFIXES, _REMEMBERED_SECONDS = 16_384, 600


class _Bound(NamedTuple):
    """A replica is busy once it has this many of the client's open calls, and this multiple of the mean."""

    calls: int
    multiple: float


# Moving a conversation means computing all of its history again, so that takes more.
_NEW_PROMPT, _NEXT_TURN = _Bound(4, 1.25), _Bound(8, 1.5)


@dataclass(eq=False)
class Replica:
    """What one channel leads to: an address as it was given, or one host of a DNS name."""

    target: str
    authority: str | None = None  # The DNS name, if this is one of its hosts.
    skip_until: float = -math.inf  # It has failed.
    queueing_until: float = -math.inf  # It has kept a call waiting, perhaps behind other clients' calls.
    # Weak, so that a stream which is dropped unfinished stops counting.
    calls: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


class _Visit(NamedTuple):
    target: str
    at: float
    whole: bool  # Whether the prefix was all of that call's prompt.


class Replicas:
    """What one client's calls share, from any thread."""

    def __init__(
        self,
        address: str | Sequence[str],
        timeout: float | None,
        api_key: str | None,
        tenant: str | None,
        retry_for: float,
    ) -> None:
        if not retry_for >= 0:
            raise ValueError(f"retry_for must be 0 or more seconds, but is {retry_for}")
        self.given = [Replica(target) for target in _channel.addresses(address)]
        self.metadata = _channel.metadata(api_key, tenant)
        self.timeout = timeout
        self.retry_for = retry_for
        self.reached = False
        self.closed = False
        # From a random start, or clients that make one call each would all choose the first address.
        self.turns = itertools.count(random.SystemRandom().randrange(1 << 30))
        self._lock = threading.Lock()
        # Without retries, a dead host would fail calls that gRPC, given the name, sends to a live one.
        self._names = {one: name for one in self.given if retry_for and (name := _names.name_in(one.target))}
        self._hosts: dict[Replica, dict[str, Replica]] = {one: {} for one in self._names}
        self._departed: list[Replica] = []
        self._visits: OrderedDict[bytes, _Visit] = OrderedDict()

    def lookups(self) -> list[Future[list[str]]]:
        """Those that a new call with prefixes should wait for."""
        with self._lock:
            return [lookup for name in self._names.values() if (lookup := name.awaited())]

    def assign(
        self, call: object, prefixes: Prefixes | None, turn: int, tried: Collection[Replica]
    ) -> tuple[Replica, list[Replica]]:
        """The replica that now counts `call` as open, and all that the call could have gone to."""
        with self._lock:
            now = time.monotonic()
            replicas = self._expanded() if prefixes else self.given
            # A name comes after its hosts. It still works if they cannot be reached one by one.
            known = list(dict.fromkeys(replicas + self.given))
            untried = [one for one in known if one not in tried] or known  # All that were left may have departed.
            healthy = [one for one in untried if one.skip_until <= now]
            best = [one for one in healthy if one in replicas] or healthy or untried
            chosen = self._by_prefix(best, prefixes, now) if prefixes else best[turn % len(best)]
            if prefixes and len(known) > 1:
                self._remember(chosen, prefixes, now)
            chosen.calls.add(call)
            return chosen, known

    def take_departed(self) -> list[Replica]:
        """The hosts that have left their name and ended their calls, each once. Their channels can be closed."""
        with self._lock:
            idle = [one for one in self._departed if not one.calls]
            self._departed = [one for one in self._departed if one not in idle]
            return idle

    def _expanded(self) -> list[Replica]:
        """The given addresses, with each name replaced by its hosts."""
        for given, name in self._names.items():
            old = self._hosts[given]
            new = self._hosts[given] = {one: old.get(one) or Replica(one, name.authority) for one in name.targets()}
            self._departed += [host for target, host in old.items() if target not in new]
        return [one for given in self.given for one in self._hosts.get(given, {}).values() or [given]]

    def _by_prefix(self, replicas: list[Replica], prefixes: Prefixes, now: float) -> Replica:
        """Rendezvous hashing with bounded loads, except that a prefix stays where this client last sent it."""
        last, continues = self._recall(prefixes, now)
        bound = _NEXT_TURN if continues else _NEW_PROMPT
        mean = (1 + sum(len(one.calls) for one in replicas)) / len(replicas)
        limit, key = max(bound.calls, bound.multiple * mean), prefixes.key

        def rank(replica: Replica) -> tuple[bool, bool, bool, bytes]:
            busy = len(replica.calls) >= limit
            queueing = replica.queueing_until > now and not continues
            return busy, queueing, replica.target != last, hashlib.sha256(f"{key} {replica.target}".encode()).digest()

        return min(replicas, key=rank)

    def _recall(self, prefixes: Prefixes, now: float) -> tuple[str | None, bool]:
        """Where the longest known prefix went, and whether the request seems to be a conversation's next turn."""
        for unseen, digest in enumerate(reversed(prefixes.digests)):
            if (visit := self._visits.get(digest)) and now < visit.at + _REMEMBERED_SECONDS:
                return visit.target, visit.whole and unseen > 0
        return None, prefixes.has_replies

    def _remember(self, replica: Replica, prefixes: Prefixes, now: float) -> None:
        """The whole prompt, and prefixes of doubling lengths, so that one long prompt displaces few others."""
        count = len(prefixes.digests)
        for length in {count, *(1 << power for power in range(count.bit_length()))}:
            digest = prefixes.digests[length - 1]
            self._visits[digest] = _Visit(replica.target, now, whole=length == count)
            self._visits.move_to_end(digest)
        while len(self._visits) > _REMEMBERED_PREFIXES:
            self._visits.popitem(last=False)
