"""From a gRPC call to a caller, and from the router's errors to gRPC's statuses."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenloom_router import errors
from tokenloom_router.admission.caller import NO_ROUTE, Caller, NoRouteError, status_for
from tokenloom_router.admission.tls import grpc_peer
from tokenloom_router.runtime.gate import Gate

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES: dict[type[errors.RequestError], grpc.StatusCode] = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.FingerprintMismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    NoRouteError: grpc.StatusCode.UNIMPLEMENTED,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.NameTakenError: grpc.StatusCode.ALREADY_EXISTS,
    errors.SwitchedOffError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.GenerationError: grpc.StatusCode.INTERNAL,
}
_NAMES = {kind: code.name for kind, code in _CODES.items()}


def caller_of(context: Context, route: str, generates: bool = False) -> Caller:
    headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
    left = context.time_remaining()
    deadline = None if left is None else time.monotonic() + left
    return Caller(route, headers, generates, grpc_peer(context.auth_context()), deadline, statuses=_NAMES)


@asynccontextmanager
async def serving(
    gate: Gate, context: Context, route: str, generates: bool = False, admin: bool = False
) -> AsyncIterator[Caller]:
    caller = caller_of(context, route, generates)
    try:
        with gate.admit(caller, admin):
            async with gate.hold_weights(caller):
                yield caller
    except errors.RequestError as error:
        await _abort(context, caller, error)


class UnknownMethods(grpc.GenericRpcHandler):
    """gRPC would refuse them itself, but without a line in the log. Add this after every service."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        async def refuse(_: object, context: Context) -> None:
            caller, error = caller_of(context, NO_ROUTE), NoRouteError("there is no such method; reflection lists them")
            caller.refusal["path"] = details.method
            self._gate.refuse(caller, error)
            await _abort(context, caller, error)

        return grpc.stream_stream_rpc_method_handler(refuse)


async def _abort(context: Context, caller: Caller, error: errors.RequestError) -> None:
    status = rpc_status.to_status(_status(error))
    await context.abort(status.code, status.details, (*status.trailing_metadata, ("x-request-id", caller.request_id)))


def _status(error: errors.RequestError) -> status_pb2.Status:
    code = status_for(type(error), _CODES) or grpc.StatusCode.INTERNAL
    status = status_pb2.Status(code=code.value[0], message=str(error))
    if isinstance(error, errors.InvalidArgumentError):
        violation = {"field": error.field, "description": str(error)}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    elif isinstance(error, errors.OverloadedError):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": error.retry_after_seconds}))
    return status
