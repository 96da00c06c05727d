"""When the server takes calls: from its start, through unloading and loading its model, to its end."""

import asyncio
import contextlib
from typing import NoReturn

from loguru import logger

from tokenloom_common.config import Conduct
from tokenloom_common.errors import FatalError
from tokenloom_router.errors import UnavailableError
from tokenloom_router.fleet.hosts import Hosts
from tokenloom_router.fleet.keeper import Keeper
from tokenloom_router.listeners import Listeners
from tokenloom_router.service import Service
from tokenloom_router.tasks import first_of

_STOPPING = "the server is stopping"
_UNLOADED = "the model is unloaded"
_RESTARTING = "the shards are restarting"
# New calls wait out a short restart. In a long one, as when a host is away, they are better off on another replica.
_OUTAGE_SECONDS = 30


class Lifecycle:
    def __init__(self, conduct: Conduct, hosts: Hosts, listeners: Listeners) -> None:
        self._conduct = conduct
        self._listeners = listeners
        self._service: Service | None = None
        self._offering = self._stopping = False
        self._giving_up: asyncio.TimerHandle | None = None
        self._wishes: asyncio.Queue[tuple[bool, asyncio.Future[None]]] = asyncio.Queue()
        self.keeper = Keeper(conduct, hosts, self._announce)

    async def offer(self, service: Service) -> None:
        self._service, self._offering, service.refusal = service, True, None
        await self._announce()

    async def set_loaded(self, loaded: bool) -> None:
        """Wishes are granted in order."""
        if self._service is None or self._stopping:
            raise UnavailableError("the server is starting or stopping")
        granted = asyncio.get_running_loop().create_future()
        self._wishes.put_nowait((loaded, granted))
        await asyncio.shield(granted)
        if loaded and not self.keeper.up:
            raise UnavailableError(_RESTARTING)

    async def run(self, service: Service) -> NoReturn:
        """From when the shards have first started."""
        engine, limits = service.engine, service.deployment.limits
        while True:
            unloaded = asyncio.ensure_future(self._wish_to_unload(service))
            await first_of(self.keeper.run(engine, limits), unloaded)
            await self.keeper.stop()
            engine.recover()
            logger.info("Unloaded the model")
            unloaded.result().set_result(None)
            await self._wish_to_load(service)

    async def drain(self) -> None:
        conduct, self._stopping = self._conduct, True
        logger.info(f"Stopping: taking requests for {conduct.drain_delay:g} s, then waiting up to {conduct.grace:g} s")
        await self._announce()
        # Balancers learn of it a little later than the server does.
        await asyncio.sleep(conduct.drain_delay)
        self._listeners.turn_away()
        await self._empty(_STOPPING)

    def abort(self, reason: str = _STOPPING) -> None:
        self._offering = False
        self._listeners.gate.close(reason)
        if self._service:
            self._service.fail_all(UnavailableError(reason))

    async def _wish_to_unload(self, service: Service) -> asyncio.Future[None]:
        granted = await self._next_wish(False)
        self._offering = False
        await self._announce()
        await self._empty(_UNLOADED)
        return granted

    async def _wish_to_load(self, service: Service) -> None:
        while True:
            granted = await self._next_wish(True)
            try:
                await self.keeper.start(service.deployment.limits)
            except FatalError as error:
                granted.set_exception(UnavailableError(f"the model cannot be loaded: {error}"))
                continue
            await self.offer(service)
            logger.info("Loaded the model")
            granted.set_result(None)
            return

    async def _next_wish(self, loaded: bool) -> asyncio.Future[None]:
        while True:
            wished, granted = await self._wishes.get()
            if wished == loaded:
                return granted
            granted.set_result(None)

    async def _empty(self, reason: str) -> None:
        self._listeners.gate.close(reason)
        if self._service:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._service.intake.empty.wait(), self._conduct.grace)
        self.abort(reason)

    async def _announce(self) -> None:
        gate, wanted = self._listeners.gate, self._offering and not self._stopping
        if self._giving_up and (self.keeper.up or not wanted):
            self._giving_up.cancel()
            self._giving_up = None
        if wanted and self.keeper.up:
            assert self._service
            gate.open(self._service)
        elif wanted and not self._giving_up:
            self._giving_up = asyncio.get_running_loop().call_later(_OUTAGE_SECONDS, gate.close, _RESTARTING)
        await self._listeners.announce(wanted and self.keeper.up)
