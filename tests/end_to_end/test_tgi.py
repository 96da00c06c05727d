"""TGI's routes and flags."""

import json

import pytest

from servers import Server


def post(server, path, inputs="Some words", stream=None, **parameters):
    return server.http.post(path, json={"inputs": inputs, "parameters": parameters, "stream": stream})


def events(response):
    assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    return [json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data:")]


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
    response = post(tiny, "/generate", best_of=3, **fields)
    reply, headers = response.json(), x_headers(response)
    assert int(headers["generated-tokens"]) == reply["details"]["generated_tokens"]
    assert int(headers["prompt-tokens"]) == len(tiny.tokenize("Some words"))
    ranked = [reply["details"] | reply, *reply["details"]["best_of_sequences"]]
    means = [sum(token["logprob"] for token in one["tokens"]) / len(one["tokens"]) for one in ranked]
    assert (len(means), means) == (3, sorted(means, reverse=True))
    for one in ranked:
        assert post(tiny, "/generate", seed=one["seed"], **fields).json()["generated_text"] == one["generated_text"]


def x_headers(response):
    assert response.status_code == 200
    others = "x-request-id", "x-accel-buffering"
    return {name[2:]: value for name, value in response.headers.items() if name[:2] == "x-" and name not in others}


@pytest.mark.parametrize(
    ("path", "body", "characters"),
    [
        ("/generate", {"inputs": "Grüße", "parameters": {"max_new_tokens": 4, "details": True}}, 5),
        ("/", {"inputs": "Grüße", "parameters": {"max_new_tokens": 4, "details": True}}, 5),
        ("/v1/completions", {"prompt": ["Grüße", "ab"], "max_tokens": 4}, 7),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Grüße"}], "max_tokens": 4}, 5),
    ],
)
def test_replies_have_tgis_headers_and_streams_the_first_two(smol, path, body, characters):
    response = smol.http.post(path, json=body)
    headers, reply = x_headers(response), response.json()
    if "inputs" in body:
        tokens = len(smol.tokenize("Grüße")), (reply[0] if path == "/" else reply)["details"]["generated_tokens"]
    else:
        tokens = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    assert (int(headers.pop("prompt-tokens")), int(headers.pop("generated-tokens"))) == tokens
    total, *parts = (int(headers.pop(f"{name}-time")) for name in ("total", "validation", "queue", "inference"))
    assert 0 <= int(headers.pop("time-per-token")) <= parts[-1] <= sum(parts) <= total
    assert float(headers.pop("compute-time")) == pytest.approx(total / 1000, abs=0.0011)
    assert headers == {"compute-type": "cpu", "compute-characters": str(characters)}
    streamed = smol.http.post(path.replace("/generate", "/generate_stream"), json=body | {"stream": True})
    assert x_headers(streamed) == headers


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
    env = {"MAX_WAITING_TOKENS": "20", "PROMETHEUS_PORT": "tcp://10.0.0.1:9090"}  # The last is a Service's link.
    with Server(tiny_folder, *flags, env=env) as server:
        assert server.info().limits.max_input_tokens == 99
        (log,) = server.logs("These flags of TGI")
    assert log["ignored"] == ["--disable-custom-kernels", "--max-waiting-tokens", "--waiting-served-ratio"]


def test_a_tgi_flag_that_would_change_the_output_is_refused(tiny_folder):
    assert Server(tiny_folder, "--rope-scaling", "linear").failure().startswith("--rope-scaling")
