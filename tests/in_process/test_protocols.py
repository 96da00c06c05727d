"""Every protocol is an adapter over the same request."""

import json

import pytest

import kserve
from servers import PATIENCE, bits, chat
from tokenloom import Client
from tokenloom.v1 import generation_pb2 as pb

PROMPT, TOKENS = "Once upon a time", 20
COMMON = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def events(server, path, body):
    lines = server.http.post(path, json=body | {"stream": True}).text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_one_seeded_request_gives_the_same_text_through_every_protocol(smol):
    ours = COMMON | {"seed": 11, "max_new_tokens": TOKENS}
    theirs = COMMON | {"seed": 11, "max_tokens": TOKENS}
    tgi, openai = {"inputs": PROMPT, "parameters": ours}, {"prompt": PROMPT, **theirs}
    triton = kserve.Stub(smol.channel)
    with Client(smol.address) as client:
        texts = {
            "gRPC": smol.generate(PROMPT, **ours).text,
            "gRPC stream": "".join(message.text for message in client.stream(PROMPT, **ours)),
            "TGI": smol.http.post("/generate", json=tgi).json()["generated_text"],
            "TGI stream": "".join(event["token"]["text"] for event in events(smol, "/generate_stream", tgi)),
            "OpenAI": smol.complete(**openai).json()["choices"][0]["text"],
            "OpenAI stream": "".join(event["choices"][0]["text"] for event in events(smol, "/v1/completions", openai)),
        }
    dialects = {"vLLM": {"sampling_parameters": theirs}, "TensorRT": COMMON | {"random_seed": 11, "max_tokens": TOKENS}}
    for name, inputs in dialects.items():
        (texts[name],) = kserve.texts(
            triton.ModelInfer(kserve.infer(text_input=PROMPT, exclude_input_in_output=True, **inputs))
        )
        stream = triton.ModelStreamInfer(
            iter([kserve.infer(text_input=PROMPT, stream=True, **inputs)]), timeout=PATIENCE
        )
        texts[f"{name} stream"] = "".join(kserve.texts(message.infer_response)[0] for message in stream)
    assert texts == dict.fromkeys(texts, texts["gRPC"])
    assert texts["gRPC"] != smol.generate(PROMPT, **ours | {"seed": 12}).text


def test_so_does_a_chat(smol):
    text = smol.generate(chat(PROMPT), seed=11, max_new_tokens=TOKENS, **COMMON).text
    body = COMMON | {"seed": 11, "max_tokens": TOKENS, "messages": [{"role": "user", "content": PROMPT}]}
    assert smol.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == text
    assert (
        "".join(event["choices"][0]["delta"]["content"] for event in events(smol, "/v1/chat/completions", body)) == text
    )


def test_a_salt_keeps_a_prefix_from_other_callers_in_every_protocol(tiny):
    triton = kserve.Stub(tiny.channel)
    senders = {
        "gRPC": lambda text, salt: tiny.generate(text, max_new_tokens=1, cache_salt=salt),
        "OpenAI": lambda text, salt: tiny.complete(prompt=text, max_tokens=1, cache_salt=salt),
        "TGI": lambda text, salt: tiny.http.post(
            "/generate", json={"inputs": text, "parameters": {"max_new_tokens": 1, "cache_salt": salt}}
        ),
        "vLLM": lambda text, salt: triton.ModelInfer(
            kserve.infer(text_input=text, sampling_parameters={"max_tokens": 1, "cache_salt": salt})
        ),
        "TensorRT": lambda text, salt: triton.ModelInfer(kserve.infer(text_input=text, max_tokens=1, cache_salt=salt)),
    }
    for name, send in senders.items():
        send(text := f"{name} sends a secret that fills some blocks", "right")
        with Client(tiny.address) as client:
            guesses = [client.generate(text, max_new_tokens=3, cache_salt=salt) for salt in (None, "wrong", "right")]
        assert [one.details.cached_tokens > 0 for one in guesses] == [False, False, True], name
        assert len({bits(one) for one in guesses}) == 1


@pytest.mark.parametrize("cut", [False, True])
def test_every_protocol_says_that_a_prompt_was_cut(tiny, cut):
    text = "A" * (700 if cut else 7)
    tgi = {"inputs": text, "parameters": {"truncate": 20, "max_new_tokens": 1, "details": True}}
    openai = {"prompt": text, "truncate_prompt_tokens": 20, "max_tokens": 1}
    sampling = {"truncate_prompt_tokens": 20, "max_tokens": 1}
    inferred = kserve.Stub(tiny.channel).ModelInfer(kserve.infer(text_input=text, sampling_parameters=sampling))
    said = [
        tiny.generate(text, truncate=20, max_new_tokens=1).details.prompt_truncated,
        tiny.generate(chat(*"abc", last_turns=1 if cut else 2), max_new_tokens=1).details.prompt_truncated,
        tiny.generate(pb.Infill(prefix=text), max_new_tokens=1).details.prompt_truncated,
        tiny.complete(**openai).json()["choices"][0].get("prompt_truncated", False),
        events(tiny, "/v1/completions", openai)[0]["choices"][0].get("prompt_truncated", False),
        tiny.http.post("/generate", json=tgi).json()["details"].get("prompt_truncated", False),
        events(tiny, "/generate_stream", tgi)[-1]["details"].get("prompt_truncated", False),
        inferred.parameters["prompt_truncated"].bool_param,
    ]
    assert said == [cut] * len(said)
    details = tiny.generate(pb.Infill(prefix=text[:600]), max_new_tokens=639, stop_token_ids=range(256)).details
    assert details.prompt_tokens + details.max_new_tokens == 640
