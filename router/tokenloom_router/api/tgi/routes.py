"""TGI's routes and errors."""

import functools
import json

from tokenloom_router import errors
from tokenloom_router.api.http.route import Call, Protocol, Route, TooLargeError, TooSlowError
from tokenloom_router.api.tgi import generate, shapes
from tokenloom_router.api.tgi.bodies import MAX_BEST_OF, GenerateRequest
from tokenloom_router.requests.inputs import MAX_INPUTS
from tokenloom_router.requests.prompts.tokenizing import Prompts
from tokenloom_router.requests.validation import MAX_STOPS, Validator

# Clients decide by this which of TGI's features they may use.
_PIPELINES = {"embed": "feature-extraction", "rerank": "text-ranking", "classify": "text-classification"}
_PROTOCOL_VERSION = "3.3.0"
_STATUSES = {
    errors.UnauthenticatedError: 401,
    TooSlowError: 408,
    errors.FingerprintMismatchError: 409,
    TooLargeError: 413,
    errors.InvalidArgumentError: 422,
    errors.UnknownModelError: 422,
    errors.GenerationError: 424,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
}
_ERROR_TYPES = {401: "unauthenticated", 403: "forbidden", 424: "generation", 429: "overloaded", 503: "unavailable"}


def _error_body(error: errors.RequestError, status: int) -> shapes.TGIError:
    return {"error": str(error), "error_type": _ERROR_TYPES.get(status, "validation")}


async def _stream(call: Call, full_text: bool = False) -> None:
    """Here even a refusal is an event, under status 200."""
    try:
        with call.body.naming():
            await generate.stream(call, full_text)
    except errors.RequestError as error:
        call.caller.fail(error)
        call.events.emit_failure(json.dumps(_error_body(error, PROTOCOL.status_of(error))), may_be_first=True)


async def _either(call: Call) -> str | None:
    full_text = not call.service.deployment.text.decoder_start
    if call.body.stream:
        await _stream(call, full_text)
        return None
    return f"[{await generate.whole(call, full_text)}]"


async def _tokenize(call: Call) -> str:
    body: GenerateRequest = call.body
    text, special = body.inputs, body.add_special_tokens

    def work(prompts: Prompts, validator: Validator) -> str:
        spell = functools.cache(json.dumps)
        # Several times as fast as encoding a dict for each token, and the event loop gets the GIL in between.
        tokens = (
            f'{{"id": {id}, "text": {spell(text[start:stop])}, "start": {start}, "stop": {stop}}}'
            for id, (start, stop) in zip(*prompts.spans(text, special), strict=True)
        )
        return f"[{', '.join(tokens)}]"

    return await call.service.with_text(call.caller, body.parameters.adapter_id, "prompt", len(text), work)


async def _info(call: Call) -> str:
    deployment = call.service.deployment
    limits, pooling = deployment.limits, deployment.text.pooling
    tag = "text2text-generation" if deployment.text.decoder_start else "text-generation"
    info: shapes.Info = {
        "model_id": deployment.names[0],
        "model_sha": deployment.commit or None,
        "fingerprint": deployment.fingerprint,
        "model_pipeline_tag": _PIPELINES[pooling.tasks[0]] if pooling else tag,
        "max_concurrent_requests": limits.max_concurrent_requests,
        "max_best_of": min(MAX_BEST_OF, limits.max_concurrent_requests),
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": limits.max_input_tokens,
        "max_total_tokens": limits.max_total_tokens,
        "validation_workers": 2,
        "max_client_batch_size": MAX_INPUTS if pooling else limits.max_concurrent_requests,
        "router": f"tokenloom {deployment.version}",
        "version": _PROTOCOL_VERSION,
        "sha": None,
        "docker_label": None,
    }
    return json.dumps(info)


PROTOCOL = Protocol("TGI", _STATUSES, _error_body, shapes.TGIError)
_EVENT = shapes.StreamEvent | shapes.TGIError
ROUTES = (
    Route(PROTOCOL, "/generate", "Continue a prompt", generate.whole, shapes.Generated, GenerateRequest),
    Route(PROTOCOL, "/generate_stream", "Continue it token by token", _stream, None, GenerateRequest, _EVENT),
    Route(PROTOCOL, "/", "Either of them, by `stream`", _either, list[shapes.Generated], GenerateRequest, _EVENT),
    Route(
        PROTOCOL,
        "/tokenize",
        "Split a text into tokens",
        _tokenize,
        list[shapes.PlacedToken],
        GenerateRequest,
        generates=False,
    ),
    Route(PROTOCOL, "/info", "Describe the model and the limits", _info, shapes.Info),
)
