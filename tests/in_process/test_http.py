"""OpenAI's routes, and what all HTTP routes share."""

import json
import socket
from contextlib import ExitStack

import pytest

import checkpoints
from embedded import Embedded
from servers import eventually
from tokenloom_common.detokenizer import Vocabulary
from tokenloom_router.api.openai.completions import _alternatives
from tokenloom_router.output.choice import Token


def events(server, **body):
    response = server.complete(stream=True, **body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, done = (line[6:] for line in response.text.split("\n") if line.startswith("data: "))
    assert done == "[DONE]"
    return list(map(json.loads, chunks))


def test_health(tiny):
    assert tiny.http.get("/health").status_code == 200


def test_a_seeded_request_gives_the_text_that_grpc_gives(tiny):
    common = {"seed": 5, "n": 2, "top_p": 0.9, "frequency_penalty": 0.5, "ignore_eos": True}
    reply = tiny.complete(prompt="Some words", logit_bias={"270": 4}, **common).json()
    response = tiny.generate("Some words", max_new_tokens=16, logit_bias={270: 4}, **common)
    assert [choice["text"] for choice in reply["choices"]] == [choice.text for choice in response.choices]
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length"] * 2
    assert (reply["object"], reply["system_fingerprint"]) == ("text_completion", response.details.fingerprint)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (
        response.details.prompt_tokens,
        32,
    )


def test_the_reported_seed_repeats_the_reply(tiny):
    (choice,) = tiny.complete(prompt="a", ignore_eos=True).json()["choices"]
    assert tiny.complete(prompt="a", ignore_eos=True, seed=choice["seed"]).json()["choices"] == [choice]


def test_stalled_large_uploads_are_bounded_and_small_requests_pass_them(tiny):
    large = {"prompt": "a", "max_tokens": 1, "user": "x" * 100_000}
    with ExitStack() as stack:
        for _ in range(32):
            stalled = stack.enter_context(socket.create_connection((tiny.http.base_url.host, tiny.http.base_url.port)))
            stalled.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000\r\n\r\n" + b" " * 100_000
            )
            assert tiny.complete(prompt="a", max_tokens=1).status_code == 200
        assert tiny.complete(**large).status_code == 429
    eventually(lambda: tiny.complete(**large).status_code == 200)


def test_the_stream_joins_to_the_whole_reply_and_ends_with_usage(tiny):
    body = {
        "prompt": [[5, 6, 7], [8]],
        "n": 2,
        "seed": 1,
        "echo": True,
        "logprobs": 2,
        "max_tokens": 5,
        "ignore_eos": True,
    }
    whole = tiny.complete(**body).json()
    *chunks, last = events(tiny, stream_options={"include_usage": True}, **body)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 24)
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    for choice in whole["choices"]:
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * 4 + ["length"]
        for key, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][key]] == values


def test_echo_scores_a_prompt_as_evaluation_harnesses_expect(smol):
    prompt = "The capital of France is Paris"
    (choice,) = smol.complete(prompt=prompt, echo=True, logprobs=1, max_tokens=0).json()["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(logprobs["tokens"]) == prompt
    assert logprobs["text_offset"] == [0, 3, 11, 14, 21, 24]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["top_logprobs"][-1] == {" Paris": logprobs["token_logprobs"][-1]}


@pytest.mark.parametrize("which", ["smol", "tiny"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_text_offsets_point_into_the_text(request, which, as_ids):
    server, text = request.getfixturevalue(which), "A 🦑 swam far"
    ids = server.tokenize(text, add_special_tokens=not as_ids)
    forced = {"guided_regex": " 🦑 a", "max_tokens": 9, "temperature": 0}
    (choice,) = server.complete(prompt=ids if as_ids else text, echo=True, logprobs=0, **forced).json()["choices"]
    assert choice["text"] == text + " 🦑 a"
    placed = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert [offset for token, offset in placed if token.startswith(" f")] == [8]
    assert {offset for token, offset in placed if token == "\ufffd"} == {2, 13}
    for token, offset in placed:
        assert offset == 0 or choice["text"][offset:].startswith(token.rstrip("\ufffd"))


def test_alternatives_that_spell_alike_are_all_kept(tiny):
    ours = tiny.generate("a b c d e f g", max_new_tokens=0, prompt_logprobs=True, top_logprobs=20).prompt_logprobs
    logprobs = tiny.complete(prompt="a b c d e f g", echo=True, logprobs=20, max_tokens=0).json()["choices"][0][
        "logprobs"
    ]
    for token, alternatives in zip(ours[1:], logprobs["top_logprobs"][1:], strict=True):
        assert sorted(alternatives.values()) == sorted({one.id: one.logprob for one in [token, *token.top]}.values())
        assert alternatives[token.text] == token.logprob
    kinds = {key.partition(":")[0] for alternatives in logprobs["top_logprobs"][1:] for key in alternatives}
    assert "bytes" in kinds


def test_two_tokens_with_one_text_keep_a_key_each():
    tokenizer = checkpoints.sentencepiece_tokenizer()
    letter, byte = map(tokenizer.token_to_id, ["A", "<0x41>"])
    token = Token(byte, -2.0, ((letter, -1.0), (byte, -2.0)))
    assert _alternatives(Vocabulary(tokenizer), token) == {f"token_id:{letter}": -1.0, "A": -2.0}


def test_a_completion_has_16_tokens_unless_the_model_is_called_tgi(tiny):
    for model, count in ("", 16), ("tgi", 40):
        usage = tiny.complete(model=model, prompt=[5] * 600, ignore_eos=True).json()["usage"]
        assert usage["completion_tokens"] == count


def test_fields_that_cannot_change_the_output_are_accepted(tiny):
    part = {"type": "text", "text": "Hi"}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 4, "seed": 1}
    extra = {
        "prediction": {"type": "content", "content": "Hello"},
        "prompt_cache_options": {"mode": "explicit"},
        "messages": [{"role": "user", "content": [part | {"prompt_cache_breakpoint": {"mode": "explicit"}}]}],
    }
    plain, hinted = (tiny.http.post("/v1/chat/completions", json=one).json() for one in (body, body | extra))
    assert hinted["choices"] == plain["choices"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": "a" * 700}, "prompt"),
        ({"prompt": "a" * 600, "max_tokens": 100}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 100_000}, "max_tokens"),
    ],
    ids=["prompt", "both", "reply"],
)
def test_an_overflow_has_openais_code_and_words(tiny, body, field):
    error = tiny.complete(**body).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert error["message"].endswith("This model's maximum context length is 640 tokens")


@pytest.mark.parametrize("stop", [".", ["nothing", "."]])
def test_stop(smol, stop):
    (choice,) = smol.complete(prompt="The capital of France is", temperature=0, stop=stop).json()["choices"]
    assert (choice["text"], choice["finish_reason"], choice["logprobs"]) == (" Paris", "stop", None)


def test_what_clients_really_send_is_accepted(tiny):
    plain = {"prompt": "é", "temperature": 0, "max_tokens": 4, "seed": -1}
    padded = plain | {
        "stop": None,
        "logprobs": None,
        "suffix": None,
        "best_of": 1,
        "user": "x",
        "top_k": -1,
    }
    bodies = [json.dumps(padded).encode(), json.dumps(plain, ensure_ascii=False, indent=1).encode("utf-8-sig")]
    for body in bodies:
        assert (
            tiny.http.post("/v1/completions", content=body).json()["choices"]
            == tiny.complete(**plain).json()["choices"]
        )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"max_tokens": 9999}, "max_tokens"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"prompt": [401]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": ["a"] * 129}, "prompt"),
        ({"temperature": float("nan")}, "temperature"),
        ({"logprobs": 99}, "logprobs"),
        ({"logit_bias": {"the": 1}}, "logit_bias.the"),
        ({"seed": 2**64}, "seed"),
        ({"n": 10**400}, "n"),
        ({"top_k": -(10**400)}, "top_k"),
        ({"suffix": "x", "echo": True}, "suffix"),
        ({"\ud800": 1}, "\\ud800"),
        ({"max_new_tokens": 3}, "max_new_tokens"),
        ({"best_of": 2, "n": 3}, "best_of"),
        ({"prompt": [5] * 100, "echo": True, "logprobs": 20, "n": 7}, "n"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(tiny, body, param, stream):
    response = tiny.http.post("/v1/completions", content=json.dumps(body | {"stream": stream}))
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param)


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 100_000, 400),
        (b" " * (5 << 20), 413),
        (b'{"model": "x"}', 404),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_body_gets_an_error_in_openais_shape(tiny, content, status):
    response = tiny.http.post("/v1/completions", content=content)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_an_unknown_route_says_where_the_routes_are(tiny):
    response = tiny.http.get("/v1/audio")
    assert response.status_code == 404
    assert "/docs" in response.json()["error"]["message"]
    assert "/openapi.json" in tiny.http.get("/docs").text


def test_best_of_keeps_the_likeliest(tiny):
    body = {"prompt": "a", "seed": 3, "logprobs": 0, "ignore_eos": True}
    ranked = sorted(
        tiny.complete(n=4, **body).json()["choices"], key=lambda one: -sum(one["logprobs"]["token_logprobs"])
    )
    reply = tiny.complete(best_of=4, n=2, **body).json()
    assert [choice["text"] for choice in reply["choices"]] == [choice["text"] for choice in ranked[:2]]
    assert reply["usage"]["completion_tokens"] == 64


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages[0].content[0].image_url.url",
        ),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "response_format"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_chat_field_is_a_400_that_names_it(tiny, body, param):
    response = tiny.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "a"}]} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_browsers_are_let_in_only_by_the_flag(tiny, tiny_folder):
    def allowed(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options("/generate", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(tiny, "https://a.example") is None
    with Embedded(tiny_folder, "--cors-allow-origin", "https://A.example/", "--served-model-name", "x,y") as server:
        assert allowed(server, "https://a.example") == "https://a.example"
        assert allowed(server, "https://b.example") is None
        assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["x", "y", str(tiny_folder)]
        assert server.complete(model="y", prompt="a").json()["model"] == "x"


def test_an_option_that_is_not_implemented_passes_only_when_it_asks_for_nothing(tiny):
    assert tiny.complete(prompt="a", length_penalty=1.0, use_beam_search=False).status_code == 200
    error = tiny.complete(prompt="a", spaces_between_special_tokens=False).json()["error"]
    assert error["param"] == "spaces_between_special_tokens"


@pytest.mark.parametrize(
    "field", [{"guided_choice": []}, {"structured_outputs": {"regex": "("}}, {"guided_json": {"type": "objekt"}}]
)
def test_a_bad_format_is_blamed_on_the_field_that_was_sent(tiny, field):
    assert [tiny.complete(prompt="a", **field).json()["error"]["param"]] == list(field)
