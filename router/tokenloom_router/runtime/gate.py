"""What every call passes through, whatever its protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from tokenloom_common.config import Pooling
from tokenloom_router.admission.caller import Caller
from tokenloom_router.admission.keys import Access
from tokenloom_router.admission.slots import QueueSlots
from tokenloom_router.errors import InvalidArgumentError, RequestError, UnavailableError
from tokenloom_router.runtime.service import Service

_POLL_SECONDS = 0.01


class Gate:
    """Holds the service while it takes calls. The ports are open before and after that."""

    def __init__(self, access: Access, report: Callable[[Caller], None]) -> None:
        self.access = access
        self._report = report
        self._service: Service | None = None
        self._reason = "the server is starting"
        self.ready = False  # Calls may be taken while it is not: they wait out a restart of the shards.
        self._holders: dict[int, Caller] = {}
        self._waiting: QueueSlots | None = None  # While calls that generate are paused.
        self._resumed = asyncio.Event()

    @property
    def service(self) -> Service:
        if self._service is None:
            raise UnavailableError(self._reason)
        return self._service

    @property
    def pooling(self) -> Pooling | None:
        """None also while no calls are taken."""
        return self._service.deployment.text.pooling if self._service else None

    def open(self, service: Service) -> None:
        self._service = service

    def replace(self, service: Service) -> None:
        """A closed gate stays closed."""
        self._service = self._service and service

    def close(self, reason: str) -> None:
        self._service, self._reason = None, reason

    @contextmanager
    def admit(self, caller: Caller, admin: bool = False) -> Iterator[None]:
        """Identifies the caller, and reports the call when it has ended."""
        try:
            caller.request_id = caller.named_by("x-request-id") or caller.request_id
            if admin:
                self.access.check_admin(caller)
            else:
                caller.tenant = self.access.tenant_of(caller)
            yield
        except BaseException as error:
            caller.fail(error)
            raise
        finally:
            self._report(caller)

    @asynccontextmanager
    async def hold_weights(self, caller: Caller) -> AsyncIterator[None]:
        """A call that generates waits out a change of the weights, and none begins until it has its output."""
        while caller.generates and self._waiting:
            with self._waiting.take(1, caller.tenant):
                caller.was_paused = True
                await self._resumed.wait()
        self._holders[id(caller)] = caller
        try:
            yield
        finally:
            del self._holders[id(caller)]

    @contextmanager
    def paused(self, slots: int) -> Iterator[None]:
        """Up to `slots` new calls that generate wait for the block's end."""
        self._waiting, self._resumed = QueueSlots("the queue for the new weights", slots), asyncio.Event()
        try:
            yield
        finally:
            self._waiting = None
            self._resumed.set()

    async def until_weights_unused(self) -> None:
        """It does not wait for callers to read their output, which they might never do."""

        def needs_weights(caller: Caller) -> bool:
            return caller.generates and not (caller.generations and all(one.ended for one in caller.generations))

        while any(map(needs_weights, self._holders.values())):  # noqa: ASYNC110 (Only a change pays for polling.)
            await asyncio.sleep(_POLL_SECONDS)

    def refuse(self, caller: Caller, error: RequestError) -> None:
        """Reports a call that ends before it is admitted."""
        with suppress(InvalidArgumentError):
            caller.request_id = caller.named_by("x-request-id") or caller.request_id
        caller.fail(error)
        self._report(caller)
