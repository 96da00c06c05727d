"""From the router's errors to gRPC's statuses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenloom_router import errors
from tokenloom_router.service import Gate, Service

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_CODES = {
    errors.InvalidArgumentError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.NameTakenError: grpc.StatusCode.ALREADY_EXISTS,
    errors.SwitchedOffError: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.GenerationError: grpc.StatusCode.INTERNAL,
}


@asynccontextmanager
async def serving(gate: Gate, context: Context) -> AsyncIterator[Service]:
    try:
        yield gate.service
    except errors.RequestError as error:
        await context.abort_with_status(rpc_status.to_status(_status(error)))


def _status(error: errors.RequestError) -> status_pb2.Status:
    status = status_pb2.Status(code=_CODES[type(error)].value[0], message=str(error))
    if isinstance(error, errors.InvalidArgumentError):
        violation = {"field": error.field, "description": str(error)}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    elif isinstance(error, errors.OverloadedError):
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": error.retry_after_seconds}))
    return status
