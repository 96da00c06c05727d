"""The ways a request can fail. Each protocol adapter maps them to its own codes."""

from collections.abc import Callable, Iterable
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


class RequestError(Exception):
    pass


class InvalidArgumentError(RequestError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field
        self.problem = problem
        self.index = 0  # Of the request, among those sent together.


class UnknownModelError(RequestError):
    pass


class NameTakenError(RequestError):
    pass


class SwitchedOffError(RequestError):
    pass


class OverloadedError(RequestError):
    retry_after_seconds = 1


class UnavailableError(RequestError):
    pass


class GenerationError(RequestError):
    pass


def each(requests: Iterable[In], check: Callable[[In], Out]) -> list[Out]:
    """Map over requests that were sent together, noting which one is invalid."""
    results = []
    for index, request in enumerate(requests):
        try:
            results.append(check(request))
        except InvalidArgumentError as error:
            error.index = index
            raise
    return results
