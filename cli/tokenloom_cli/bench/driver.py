"""Sends one run's requests, at the right times."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from tokenloom_cli.bench.options import Load
from tokenloom_cli.bench.target import Reply, Request, RequestError, Target


@dataclass(frozen=True)
class Outcome:
    sent_at: float
    ended_at: float
    reply: Reply | RequestError


async def drive(
    target: Target, requests: list[Request], load: Load, patience: float, on_end: Callable[[], None]
) -> list[Outcome]:
    outcomes = []

    async def send(request: Request) -> None:
        outcomes.append(await attempt(target, request, patience))
        on_end()

    waiting = iter(requests)

    async def client() -> None:
        for request in waiting:
            await send(request)

    async with asyncio.TaskGroup() as tasks:
        if load.rate:
            offsets, start = arrivals(len(requests), load.rate), time.perf_counter()
            for request, offset in zip(requests, offsets, strict=True):
                await asyncio.sleep(max(0, start + offset - time.perf_counter()))
                tasks.create_task(send(request))
        for _ in range(min(load.concurrency or 0, len(requests))):
            tasks.create_task(client())
    return outcomes


def arrivals(count: int, rate: float) -> list[float]:
    """A Poisson process, given that its last arrival is on time: the others then fall uniformly before it.

    So even a short run has the rate asked for. The pattern is fixed, so that runs and servers can be compared.
    """
    random, span = Random("arrivals"), (count - 1) / rate
    return [0, *sorted(random.uniform(0, span) for _ in range(count - 2)), span][:count]


async def attempt(target: Target, request: Request, patience: float) -> Outcome:
    sent_at = time.perf_counter()
    reply: Reply | RequestError
    try:
        async with asyncio.timeout(patience):
            reply = await target.send(request)
        _check_whole(request, reply)
    except TimeoutError:
        reply = RequestError(f"the reply took more than {patience:g} s (see --timeout)")
    except RequestError as error:
        reply = error
    return Outcome(sent_at, time.perf_counter(), reply)


def _check_whole(request: Request, reply: Reply) -> None:
    """A server that does less than the work would seem fast."""
    if isinstance(request.prompt, list) and reply.prompt_tokens < len(request.prompt):
        raise RequestError(f"the server cut the prompt to {reply.prompt_tokens} tokens; give it a longer context")
    if request.ignore_eos and reply.output_tokens < request.max_tokens:
        raise RequestError("the server ended the reply early; it needs ignore_eos, and a long enough context")
