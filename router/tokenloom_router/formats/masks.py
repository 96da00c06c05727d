"""Shares out the time between two steps among the choices that need a mask."""

import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from tokenloom_router.errors import RequestError
from tokenloom_router.formats.matcher import Matcher

Key = TypeVar("Key")

BUDGET_SECONDS = 0.02


def compute_masks(
    due: Mapping[Key, Matcher], clock: Callable[[], float] = time.perf_counter
) -> dict[Key, RequestError]:
    """A choice that is left without one sits out the step, so a costly format slows chiefly its own request.

    The cheapest go first, and waiting makes one count as cheaper, so none waits for ever. Returns those that failed.
    """
    failed: dict[Key, RequestError] = {}
    spent = 0.0
    for key, matcher in sorted(due.items(), key=lambda item: item[1].seconds / (1 + item[1].waited)):
        if spent >= BUDGET_SECONDS:
            matcher.waited += 1
            continue
        start = clock()
        try:
            matcher.compute_mask()
        except RequestError as error:
            failed[key] = error
        matcher.seconds, matcher.waited = clock() - start, 0
        spent += matcher.seconds
    return failed
