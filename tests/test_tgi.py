"""TGI's routes and flags."""

import json

import pytest

from servers import Server


def post(server, path, inputs="Some words", stream=None, **parameters):
    return server.http.post(path, json={"inputs": inputs, "parameters": parameters, "stream": stream})


def events(response):
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    return [json.loads(event.removeprefix("data:")) for event in response.text.strip().split("\n\n")]


def test_an_editor_plug_in_reads_its_text_from_the_tokens(smol):
    sent = {"max_new_tokens": 20, "temperature": 0.2, "repetition_penalty": 1.1, "top_p": 1, "do_sample": True}
    prompt, sent = "Grüße 😀😀 and then", sent | {"stop": ["\n", "."], "seed": 1}
    *middle, last = stream = events(post(smol, "/generate_stream", prompt, **sent))
    assert [event["index"] for event in stream] == list(range(1, len(stream) + 1))
    assert {(event["generated_text"], event["details"]) for event in middle} == {(None, None)}
    assert (
        "".join(event["token"]["text"] for event in stream if not event["token"]["special"]) == last["generated_text"]
    )
    assert last["generated_text"] == smol.generate(prompt, include_stop=True, **sent).text
    assert (last["details"]["generated_tokens"], last["details"]["seed"]) == (len(stream), 1)


def test_details(smol):
    fields = {"stop": ["."], "decoder_input_details": True, "top_n_tokens": 2, "top_p": 1, "temperature": 1}
    reply = post(smol, "/generate", "The capital of France is", **fields).json()
    details = reply["details"]
    assert (reply["generated_text"], details["finish_reason"], details["seed"]) == (" Paris.", "stop_sequence", None)
    assert [token["text"] for token in details["prefill"]] == ["The", " capital", " of", " France", " is"]
    assert details["prefill"][0]["logprob"] is None
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]


def test_the_root_answers_with_a_list_and_the_full_text(tiny):
    text = post(tiny, "/generate", max_new_tokens=5).json()["generated_text"]
    assert post(tiny, "/", max_new_tokens=5).json() == [{"generated_text": "Some words" + text}]
    assert events(post(tiny, "/", stream=True, max_new_tokens=5, return_full_text=False))[-1]["generated_text"] == text


def test_best_of_returns_the_likeliest_and_each_seed_repeats_its_text(tiny):
    fields = {"do_sample": True, "max_new_tokens": 6, "details": True}
    reply = post(tiny, "/generate", best_of=3, **fields).json()
    ranked = [reply["details"] | reply, *reply["details"]["best_of_sequences"]]
    means = [sum(token["logprob"] for token in one["tokens"]) / len(one["tokens"]) for one in ranked]
    assert (len(means), means) == (3, sorted(means, reverse=True))
    for one in ranked:
        assert post(tiny, "/generate", seed=one["seed"], **fields).json()["generated_text"] == one["generated_text"]


def test_tokenize_and_info(smol):
    tokens = post(smol, "/tokenize", "Hello world").json()
    assert [(one["text"], one["start"], one["stop"]) for one in tokens] == [("Hello", 0, 5), (" world", 5, 11)]
    assert [one["id"] for one in tokens] == smol.tokenize("Hello world")
    info, own = smol.http.get("/info").json(), smol.info()
    assert (info["model_id"], info["model_sha"]) == (own.model, own.commit)
    assert info["max_input_tokens"] == own.limits.max_input_tokens


@pytest.mark.parametrize(
    ("parameters", "field"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_n_tokens": 21}, "top_n_tokens"),
        ({"max_new_tokens": 9999}, "max_new_tokens"),
        ({"best_of": 2}, "best_of"),
        ({"grammar": {"type": "regex", "value": "("}}, "grammar"),
        ({"inputs": "a" * 999}, "inputs"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_has_tgis_shape_and_is_an_event_in_a_stream(tiny, parameters, field):
    response = post(tiny, "/generate", **parameters)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert response.json()["error"].startswith(field)
    assert events(post(tiny, "/generate_stream", **parameters)) == [response.json()]


@pytest.mark.parametrize("name", ["watermark", "num_beams"])
def test_what_is_not_implemented_is_refused_by_name(tiny, name):
    response = post(tiny, "/generate", **{name: True})
    assert (response.status_code, response.json()["error"].split()[0]) == (422, f"parameters.{name}")


def test_a_tgi_command_line_starts(tiny_folder):
    flags = "--max-input-length", 99, "--waiting-served-ratio", 1.2, "--disable-custom-kernels"
    with Server(tiny_folder, *flags, env={"MAX_WAITING_TOKENS": "20"}) as server:
        assert server.info().limits.max_input_tokens == 99
        (log,) = server.logs("These flags of TGI")
    assert log["ignored"] == ["--disable-custom-kernels", "--max-waiting-tokens", "--waiting-served-ratio"]


def test_a_tgi_flag_that_would_change_the_output_is_refused(tiny_folder):
    assert Server(tiny_folder, "--rope-scaling", "linear").failure().startswith("--rope-scaling")
