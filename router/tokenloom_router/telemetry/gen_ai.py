"""A call's span, as OpenTelemetry's GenAI conventions name and describe it. It holds none of the caller's text."""

from opentelemetry.util.types import AttributeValue

from tokenloom_router.admission.caller import Caller, Inference
from tokenloom_router.output.choice import Finish
from tokenloom_router.output.generation import Generation

_OPERATIONS = {"embed": "embeddings"}  # The conventions have no names for reranking and classifying.
_FINISH_REASONS = {Finish.LENGTH: "length", Finish.TOOL_CALLS: "tool_calls"}
_SAMPLING = "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty"


def span_name(inference: Inference) -> str:
    return f"{_operation(inference)} {inference.asked_model or inference.model}"


def attributes(caller: Caller, inference: Inference) -> dict[str, AttributeValue]:
    found: dict[str, AttributeValue] = {
        "operation.name": _operation(inference),
        "provider.name": "tokenloom",
        "request.model": inference.asked_model or inference.model,
    }
    if inference.streamed:
        found["request.stream"] = True
    if generations := caller.generations:
        found |= {"response.model": inference.model, "usage.input_tokens": caller.input_tokens}
        found["usage.cache_read.input_tokens"] = sum(one.cached_tokens for one in generations)
        found["usage.output_tokens"] = sum(one.new_tokens for one in generations)
        if not generations[0].request.pooled:
            found |= _of_request(generations[0], inference) | _of_reply(caller, inference)
    return {f"gen_ai.{name}": value for name, value in found.items()}


def _operation(inference: Inference) -> str:
    return _OPERATIONS.get(inference.operation, inference.operation)


def _of_request(generation: Generation, inference: Inference) -> dict[str, AttributeValue]:
    """With the defaults resolved."""
    request = generation.request
    found: dict[str, AttributeValue] = {"request.max_tokens": request.max_new_tokens}
    found |= {f"request.{name}": float(getattr(request.decoding.sampling, name)) for name in _SAMPLING}
    if request.n != 1:
        found["request.choice.count"] = request.n
    if inference.seed is not None:  # An attribute is signed, as OpenAI's seeds are.
        found["request.seed"] = inference.seed - 2**64 if inference.seed >= 2**63 else inference.seed
    if request.grammar_source and request.grammar_source.field in ("json_object", "json_schema"):
        found["output.type"] = "json"
    return found


def _of_reply(caller: Caller, inference: Inference) -> dict[str, AttributeValue]:
    generations = caller.generations
    found: dict[str, AttributeValue] = {"response.id": caller.request_id}
    finishes = [finish for one in generations for _, finish in sorted(one.finishes.items())]
    if finishes:
        found["response.finish_reasons"] = [_FINISH_REASONS.get(finish, "stop") for finish in finishes]
    if thoughts := sum(one.reasoning_tokens for one in generations):
        found["usage.reasoning.output_tokens"] = thoughts
    if inference.streamed and (answers := [one.answered_at for one in generations if one.answered_at]):
        found["response.time_to_first_chunk"] = min(answers) - caller.arrived_at
    return found
