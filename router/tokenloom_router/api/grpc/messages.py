"""Between the public protos and the router's own types."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.decoding import SAMPLING_OPTIONS
from tokenloom_common.detokenizer import Vocabulary
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.output.choice import Token, Update
from tokenloom_router.output.generation import Generation
from tokenloom_router.requests import checks
from tokenloom_router.requests.prompts.chat import MAX_MESSAGES, check_counts
from tokenloom_router.requests.request import Chat, Image, Infill, LoadedAdapter, Message, RawRequest, Resume, Tool
from tokenloom_router.runtime.service import Service
from tokenloom_router.syntax.spelling import ToolCall

_SIDES = {pb.TRUNCATION_SIDE_LEFT: "left", pb.TRUNCATION_SIDE_RIGHT: "right"}
_TOOL_CHOICES = {pb.TOOL_CHOICE_AUTO: "auto", pb.TOOL_CHOICE_NONE: "none", pb.TOOL_CHOICE_REQUIRED: "required"}


def raw_request(request: pb.GenerateRequest) -> RawRequest:
    fields: dict[str, Any] = {"tokens_per_message": None, **set_fields(request)}
    if "chat" in fields:
        fields["prompt"] = chat_of(fields.pop("chat"))
    if infill := fields.pop("infill", None):
        fields["prompt"] = Infill(infill.prefix, infill.suffix)
    if resume := fields.get("resume"):
        fields["resume"] = Resume(
            [choice.ids for choice in resume.choices], resume.fingerprint, resume.same_fingerprint
        )
    if "one_of" in fields:
        fields["one_of"] = request.one_of.texts
    if "prompt_token_ids" in fields:
        fields["prompt"] = fields.pop("prompt_token_ids").ids
    if "truncation_side" in fields:
        if request.truncation_side not in _SIDES:
            raise InvalidArgumentError("truncation_side", f"must be left or right, but is {request.truncation_side}")
        fields["truncation_side"] = _SIDES[request.truncation_side]
    sampling = {name: fields.pop(name) for name in SAMPLING_OPTIONS if name in fields}
    return RawRequest(**fields, sampling=sampling)


def set_fields(message: Any) -> dict[str, Any]:
    """Only those that the caller set, so a zero is never mistaken for a default."""
    return {field.name: value for field, value in message.ListFields()}


def chat_of(chat: Any) -> Chat:
    check_counts(chat)
    fields = set_fields(chat)
    if "tool_choice" in fields:
        if chat.tool_choice not in _TOOL_CHOICES:
            raise InvalidArgumentError("chat.tool_choice", f"must be auto, none or required, but is {chat.tool_choice}")
        fields["tool_choice"] = _TOOL_CHOICES[chat.tool_choice]
    fields["tools"] = [Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in chat.tools]
    fields["messages"] = [_message(at, one) for at, one in enumerate(chat.messages)]
    return Chat(**fields)


def _message(at: int, given: pb.ChatMessage) -> Message:
    calls = [ToolCall(call.id, call.name, call.arguments) for call in given.tool_calls]
    message = Message(given.role, given.content, given.name, calls, given.tool_call_id, given.reasoning)
    if not given.parts:
        return message
    if given.content:
        raise InvalidArgumentError(f"chat.messages[{at}].parts", "may not be set together with content")
    checks.at_most(f"chat.messages[{at}].parts", given.parts, MAX_MESSAGES)
    kinds = ((part, part.WhichOneof("part") or "text") for part in given.parts)
    return message.with_parts(part.text if kind == "text" else Image(getattr(part, kind)) for part, kind in kinds)


def response(service: Service, generation: Generation, choices: list[Update]) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        text=choices[0].text,
        choices=[pb.Choice(**_choice_fields(service, generation, choice)) for choice in choices],
        details=_details(service, generation),
        prompt_logprobs=_tokens(service.vocabulary, generation.prompt_logprobs),
    )


def stream_message(service: Service, generation: Generation, update: Update, first: bool) -> pb.GenerateStreamResponse:
    fields = _choice_fields(service, generation, update)
    if first or update.finish:
        fields["details"] = _details(service, generation)
    if first:
        fields["prompt_logprobs"] = _tokens(service.vocabulary, generation.prompt_logprobs)
    return pb.GenerateStreamResponse(**fields)


def info(service: Service, payload_limit: int) -> pb.InfoResponse:
    deployment = service.deployment
    limits = replace(deployment.limits, max_batch_total_tokens=service.engine.scheduler.pool_tokens)
    pooling = deployment.text.pooling
    paged = deployment.paged
    features = {
        "exact": deployment.backend in ("native", "triton"),
        "prefix_caching": paged,
        "chunked_prefill": paged,
        "preemption": True,
        "shared_memory": deployment.shared_memory,
        "encoder_decoder": bool(deployment.text.decoder_start),
        "fallback": deployment.fallback,
        "runtime_adapters": deployment.runtime_adapters,
        "chat": service.dialect is not None,
        "infill": service.can_infill,
        "images": bool(deployment.text.images),
        **dict.fromkeys(pooling.tasks if pooling else ["generate"], True),
    }
    shown = {name: value for name, value in asdict(limits).items() if name != "state_slots"}
    syntax = None
    if dialect := service.dialect:
        syntax = pb.ChatSyntax(
            thoughts=dialect.example_thoughts, tool_call=dialect.example_call, tool_call_source=dialect.origin
        )
    return pb.InfoResponse(
        chat_syntax=syntax,
        dimensions=pooling.outputs if pooling and not pooling.labels else 0,
        labels=pooling.labels if pooling else (),
        prompts=pooling.prompts if pooling else {},
        model=deployment.model_id,
        source=deployment.source,
        commit=deployment.commit,
        model_type=deployment.model_type,
        dtype=deployment.dtype,
        quantization=deployment.quantization,
        kv_cache_dtype=deployment.kv_cache_dtype,
        speculate=deployment.speculation.tokens if deployment.speculation else 0,
        draft_model=deployment.speculation.draft_model if deployment.speculation else "",
        device=deployment.device,
        shards=deployment.shards,
        backend=deployment.backend,
        kernel_path=deployment.kernel_path,
        fingerprint=deployment.fingerprint,
        limits=pb.Limits(**shown, payload_limit=payload_limit, max_tokenize_length=limits.max_tokenize_length),
        block_size=BLOCK_TOKENS,
        sliding_window=deployment.window,
        features=[name for name, on in features.items() if on],
        vocab_size=deployment.text.vocab_size,
        eos_token_ids=deployment.text.eos_token_ids,
        version=deployment.version,
        adapters=[adapter_info(service, adapter) for adapter in service.adapters.by_name.values()],
        served_names=deployment.served_names,
    )


def adapter_info(service: Service, adapter: LoadedAdapter) -> pb.Adapter:
    return pb.Adapter(
        name=adapter.contents.name,
        kind="prompt_tuning" if adapter.contents.virtual_tokens else "lora",
        virtual_tokens=adapter.contents.virtual_tokens,
        fingerprint=service.fingerprint(adapter),
    )


def _choice_fields(service: Service, generation: Generation, update: Update) -> dict[str, Any]:
    fields = {"index": update.choice, "text": update.text, "token_ids": [token.id for token in update.tokens]}
    if generation.request.decoding.logprobs:
        fields["tokens"] = _tokens(service.vocabulary, update.tokens)
    if update.reasoning:
        fields["reasoning"] = update.reasoning
    if update.calls:
        fields["tool_calls"] = list(map(asdict, update.calls))
    if update.finish:
        fields |= {"finish_reason": f"FINISH_REASON_{update.finish.name}", "stop": update.stop}
    return fields


def _tokens(vocabulary: Vocabulary, tokens: Iterable[Token]) -> list[pb.Token]:
    def message(id: int, logprob: float | None, top: Iterable[tuple[int, float]] = ()) -> pb.Token:
        return pb.Token(
            id=id,
            text=vocabulary.text(id),
            logprob=logprob,
            special=id in vocabulary.special_ids,
            top=[message(*entry) for entry in top],
        )

    return [message(*token) for token in tokens]


def _details(service: Service, generation: Generation) -> pb.Details:
    fingerprint = service.fingerprint(generation.request.adapter)
    details = pb.Details(
        request_id=generation.id,
        seed=generation.request.decoding.seed,
        fingerprint=fingerprint,
        fingerprint_changed=generation.request.resumed_fingerprint not in ("", fingerprint),
        prompt_tokens=len(generation.request.input),
        cached_tokens=generation.cached_tokens,
        generated_tokens=generation.generated_tokens,
        reasoning_tokens=generation.reasoning_tokens,
        prompt_truncated=generation.request.truncated,
        max_new_tokens=generation.request.max_new_tokens,
        template_time=generation.request.template_time,
    )
    details.queue_time.FromTimedelta(timedelta(seconds=generation.queue_seconds))
    details.generation_time.FromTimedelta(timedelta(seconds=generation.generation_seconds))
    return details
