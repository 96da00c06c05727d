"""TGI's generation routes."""

import json

from tokenloom_common.detokenizer import Vocabulary
from tokenloom_router.api.http.route import Call
from tokenloom_router.api.tgi import shapes
from tokenloom_router.api.tgi.bodies import GenerateRequest
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.output.choice import Finish, Update
from tokenloom_router.output.generation import Generation

_FINISH_REASONS: dict[Finish | None, shapes.FinishReason] = {
    Finish.LENGTH: "length",
    Finish.STOP_SEQUENCE: "stop_sequence",
}


async def whole(call: Call, full_text: bool = False) -> str:
    """`full_text` is the route's default for return_full_text."""
    body: GenerateRequest = call.body
    given, vocabulary, start = body.parameters, call.service.vocabulary, _start(body, full_text)
    raws = body.raw_requests(streamed=False, scorable=not call.service.deployment.text.decoder_start)
    # Read as streams, since the details give each token with its own part of the text.
    async with call.service.generate(call.caller, raws, streamed=True) as generations:
        candidates = [(one, [update async for update in one.updates()]) for one in generations]
    candidates.sort(key=lambda candidate: -Update.join(candidate[1]).mean_logprob)
    call.chosen.append(candidates[0][0])

    def text(updates: list[Update]) -> str:
        return start + "".join(update.text for update in updates)

    def details(generation: Generation, updates: list[Update]) -> shapes.SequenceDetails:
        scored, sampled = generations[0].prompt_logprobs, [update for update in updates if update.tokens]
        sequence: shapes.SequenceDetails = {
            **_ending(generation, updates[-1]),  # type: ignore[typeddict-item]
            "prefill": [{"id": id, "text": vocabulary.text(id), "logprob": logprob} for id, logprob, _ in scored],
            "tokens": [_token(vocabulary, update) for update in sampled],
        }
        if given.top_n_tokens:
            sequence["top_tokens"] = [_top_tokens(vocabulary, update) for update in sampled]
        return sequence

    def encode() -> str:
        best, *others = candidates
        reply: shapes.Generated = {"generated_text": text(best[1])}
        if given.details or given.decoder_input_details:
            reply["details"] = {**details(*best)}  # type: ignore[typeddict-item]
            if others:
                reply["details"]["best_of_sequences"] = [
                    {**details(*one), "generated_text": text(one[1])} for one in others
                ]
        return json.dumps(reply)

    return await call.service.write_reply(generations, encode)


async def stream(call: Call, full_text: bool = False) -> None:
    body: GenerateRequest = call.body
    if body.parameters.max_new_tokens == 0:
        raise InvalidArgumentError("max_new_tokens", "must be at least 1 in a stream, whose every event has a token")
    vocabulary, texts = call.service.vocabulary, [_start(body, full_text)]
    raws = body.raw_requests(streamed=True, scorable=False)
    async with call.generate(raws, stream=True) as (generation,):
        async for _, update in call.events.updates([generation]):
            event: shapes.StreamEvent = {
                "index": len(texts),
                "token": _token(vocabulary, update),
                "generated_text": None,
                "details": None,
            }
            texts.append(update.text)
            if body.parameters.top_n_tokens:
                event["top_tokens"] = _top_tokens(vocabulary, update)
            if update.finish:
                event["generated_text"] = "".join(texts)
                event["details"] = {**_ending(generation, update), "input_length": len(generation.request.input)}
            call.events.emit(json.dumps(event))


def _start(body: GenerateRequest, default: bool) -> str:
    asked = body.parameters.return_full_text
    return body.inputs if (default if asked is None else asked) else ""


def _ending(generation: Generation, last: Update) -> shapes.Ending:
    decoding = generation.request.decoding
    ending: shapes.Ending = {
        "finish_reason": _FINISH_REASONS.get(last.finish, "eos_token"),
        "generated_tokens": generation.generated_tokens,
        "seed": decoding.seed if decoding.sampling.temperature else None,
    }
    if generation.request.truncated:
        ending["prompt_truncated"] = True
    return ending


def _token(vocabulary: Vocabulary, update: Update) -> shapes.Token:
    """The texts of the tokens that are not special join to the generated text."""
    ((id, logprob, _),) = update.tokens
    special = id in vocabulary.special_ids
    return {"id": id, "text": vocabulary.text(id) if special else update.text, "logprob": logprob, "special": special}


def _top_tokens(vocabulary: Vocabulary, update: Update) -> list[shapes.Token]:
    return [
        {"id": id, "text": vocabulary.text(id), "logprob": logprob, "special": id in vocabulary.special_ids}
        for id, logprob in update.tokens[0].top
    ]
