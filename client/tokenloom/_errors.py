"""From gRPC's statuses to exceptions."""

from __future__ import annotations

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2


class TokenloomError(Exception):
    """A call failed. `code` is its gRPC status."""

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN


class InvalidRequestError(TokenloomError):
    """Sending the same request again cannot help. `field` is empty if the whole request was too large."""

    field: str = ""


class NotFoundError(TokenloomError):
    """`model` names nothing that the server has."""


class AuthenticationError(TokenloomError):
    """The server has API keys, and `api_key` is missing or is not one of them."""


class OverloadedError(TokenloomError):
    """The queue is full. Try again after `retry_after` seconds."""

    retry_after: float = 0


class UnavailableError(TokenloomError):
    """The server cannot be reached, or is starting or stopping."""


class WeightsChangedError(TokenloomError):
    """A stream broke off, and no replica that answers has the weights that began it. Send the request anew.

    Also if the caller set `resume.same_fingerprint`, and no replica has that very fingerprint.
    """


class DeadlineExceededError(TokenloomError, TimeoutError):
    """The call's `timeout` passed. The server has stopped work on it."""


_KINDS: dict[grpc.StatusCode, type[TokenloomError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: InvalidRequestError,  # Unless it comes with a time to retry.
    grpc.StatusCode.FAILED_PRECONDITION: WeightsChangedError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.UNAUTHENTICATED: AuthenticationError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def translated(failure: Any) -> TokenloomError:
    retry, bad = error_details_pb2.RetryInfo(), error_details_pb2.BadRequest()
    details = status_pb2.Status.FromString(_status(failure)).details
    error = _KINDS.get(failure.code(), TokenloomError)(failure.details())
    if any(detail.Unpack(retry) for detail in details):
        error = OverloadedError(failure.details())
        error.retry_after = retry.retry_delay.ToTimedelta().total_seconds()
    elif isinstance(error, InvalidRequestError) and any(detail.Unpack(bad) for detail in details):
        error.field = bad.field_violations[0].field
    error.code = failure.code()
    return error


def is_an_answer(failure: Any) -> bool:
    """Whether the server sent it. What gRPC reports about a connection has no google.rpc status."""
    return bool(_status(failure))


def is_lost(failure: Any) -> bool:
    """Whether the replica has gone or is going. A caller's own cancellation never comes here."""
    # When the replica behind a proxy dies, the proxy resets the stream, or ends it with no status.
    if failure.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
        details = failure.details() or ""
        return not is_an_answer(failure) and ("RST_STREAM" in details or "Stream removed" in details)
    return failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def cancelled() -> TokenloomError:
    error = TokenloomError("the call was cancelled, or its client is closed")
    error.code = grpc.StatusCode.CANCELLED
    return error


def deadline_exceeded(last: TokenloomError) -> TokenloomError:
    error = DeadlineExceededError(f"the timeout passed while retrying after: {last}")
    error.code = grpc.StatusCode.DEADLINE_EXCEEDED
    return error


def _status(failure: Any) -> bytes:
    return bytes(dict(tuple(failure.trailing_metadata() or ())).get("grpc-status-details-bin", b""))
