"""A reply that is continued from the tokens that its caller has."""

import grpc
import pytest

from servers import chat, refusal, stream_bits

SCHEMA = '{"properties": {"a": {"type": "integer"}, "b": {"enum": ["x y z"]}}, "required": ["a", "b"]}'
CASES = {
    "penalties": ("a b", {"repetition_penalty": 1.5, "frequency_penalty": 1, "bad_words": ["a b"]}),
    "bytes of characters": ("", {"temperature": 5}),
    "a stop string": ("a", {"regex": "one two three four", "stop": ["o three"]}),
    "a schema": ("a", {"json_schema": SCHEMA, "tokens_per_message": 3}),
    "a stop token": ("a", {"stop_token_ids": range(3, 150), "min_new_tokens": 4}),
    "a tool call": (chat("Hi", tools=[{"name": "f", "parameters": SCHEMA}], tool_name="f"), {}),
}


def resume(messages, n=2, **fields):
    ids = [[id for one in messages if one.index == index for id in one.token_ids] for index in range(n)]
    return {"choices": [{"ids": one} for one in ids], **fields}


@pytest.mark.parametrize("case", CASES)
def test_a_stream_goes_on_from_any_message(tiny, case):
    prompt, fields = CASES[case]
    fields = {"n": 2, "max_new_tokens": 24, "temperature": 1, "top_logprobs": 2, "seed": 3} | fields
    whole = list(tiny.stream(prompt, **fields))
    for cut in range(len(whole) + 1):
        rest = list(tiny.stream(prompt, resume=resume(whole[:cut]), **fields))
        ended = {one.index: (one.finish_reason, one.stop) for one in whole[:cut] if one.finish_reason}
        repeats = [one for one in rest if one.index in ended]
        assert {one.index: (one.finish_reason, one.stop) for one in repeats if not one.text} == ended
        assert stream_bits(whole[:cut] + [one for one in rest if one not in repeats]) == stream_bits(whole)
        assert rest[-1].details.generated_tokens == whole[-1].details.generated_tokens


def test_another_fingerprint_is_reported_and_prompt_logprobs_are_not_repeated(tiny):
    fields = {"max_new_tokens": 9, "ignore_eos": True, "prompt_logprobs": True}
    whole = tiny.generate("a", **fields)
    ids = whole.choices[0].token_ids
    for fingerprint, changed in (whole.details.fingerprint, False), ("", False), ("another", True):
        rest = tiny.generate("a", resume={"choices": [{"ids": ids[:4]}], "fingerprint": fingerprint}, **fields)
        assert (rest.choices[0].token_ids, rest.details.fingerprint_changed) == (ids[4:], changed)
        assert not rest.prompt_logprobs


@pytest.mark.parametrize(
    ("choices", "fields", "message"),
    [
        ([[5]], {"temperature": 1}, "seed must be set"),
        ([[5], [5]], {}, "resume may have at most 1 entries"),
        ([[10**6]], {}, "a token id"),
        ([[5] * 4], {"max_new_tokens": 3}, "tokens long in each choice"),
        ([[5, 6]], {"stop_token_ids": [5]}, "goes on after choice 0 has ended"),
        ([[5]], {"regex": "a"}, "does not follow the format"),
    ],
    ids=str,
)
def test_what_cannot_have_been_the_reply_is_refused(tiny, choices, fields, message):
    error = refusal(tiny.generate, "a", resume={"choices": [{"ids": ids} for ids in choices]}, **fields)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in error.details()
