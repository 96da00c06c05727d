"""OpenAI's routes and errors."""

import json
import time
from dataclasses import replace

from tokenloom_router import errors
from tokenloom_router.api.http.route import Call, Protocol, Route, TooLargeError, TooSlowError
from tokenloom_router.api.openai import shapes
from tokenloom_router.api.openai.bodies import ChatRequest, CompletionRequest
from tokenloom_router.api.openai.chat import chat, render
from tokenloom_router.api.openai.completions import complete
from tokenloom_router.api.openai.embeddings import EmbeddingRequest, Embeddings, embed
from tokenloom_router.api.openai.responses import shapes as response_shapes
from tokenloom_router.api.openai.responses.bodies import ResponseRequest
from tokenloom_router.api.openai.responses.writer import respond
from tokenloom_router.runtime.service import Service

_STARTED = int(time.time())
_STATUSES = {
    errors.InvalidArgumentError: 400,
    errors.UnauthenticatedError: 401,
    errors.UnknownModelError: 404,
    TooSlowError: 408,
    errors.FingerprintMismatchError: 409,
    TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
}
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ERROR_CODES = {
    errors.UnknownModelError: "model_not_found",
    errors.UnauthenticatedError: "invalid_api_key",
    errors.ContextOverflowError: "context_length_exceeded",
}


def _error_body(error: errors.RequestError, status: int) -> shapes.OpenAIError:
    return {
        "error": {
            "message": str(error),
            "type": _ERROR_TYPES.get(status, "invalid_request_error"),
            "param": error.field if isinstance(error, errors.InvalidArgumentError) else None,
            "code": _ERROR_CODES.get(type(error)),
        }
    }


def _model(service: Service, name: str) -> shapes.Model:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "tokenloom",
        "parent": service.name(None) if name in service.adapters.by_name else None,
        "max_model_len": service.deployment.limits.max_total_tokens,
    }


async def _list_models(call: Call) -> str:
    names = *call.service.deployment.names, *call.service.adapters.by_name
    return json.dumps(shapes.Models(object="list", data=[_model(call.service, name) for name in names]))


async def _get_model(call: Call) -> str:
    call.service.check_model(call.path["model"])
    return json.dumps(_model(call.service, call.path["model"]))


PROTOCOL = Protocol("OpenAI", _STATUSES, _error_body, shapes.OpenAIError)
ROUTES = (
    Route(
        PROTOCOL,
        "/v1/completions",
        "Continue prompts",
        complete,
        shapes.Completion,
        CompletionRequest,
        shapes.Completion | shapes.OpenAIError,
    ),
    Route(
        PROTOCOL,
        "/v1/chat/completions",
        "Reply in a chat",
        chat,
        shapes.ChatCompletion,
        ChatRequest,
        shapes.ChatChunk | shapes.OpenAIError,
    ),
    Route(
        PROTOCOL,
        "/v1/chat/completions/render",
        "Give a chat's prompt",
        render,
        shapes.RenderedChat,
        ChatRequest,
        generates=False,
    ),
    Route(
        replace(PROTOCOL, named_events=True, tgi_headers=False),
        "/v1/responses",
        "Reply in a chat, as a list of items",
        respond,
        response_shapes.Response,
        ResponseRequest,
        response_shapes.ResponseEvent | shapes.OpenAIError,
    ),
    Route(replace(PROTOCOL, tgi_headers=False), "/v1/embeddings", "Embed texts", embed, Embeddings, EmbeddingRequest),
    Route(PROTOCOL, "/v1/models", "List the model's names and its adapters", _list_models, shapes.Models),
    Route(PROTOCOL, "/v1/models/{model:path}", "Describe one of them", _get_model, shapes.Model),
)
