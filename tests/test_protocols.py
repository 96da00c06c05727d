"""Every protocol is an adapter over the same request."""

import json

import kserve
from servers import PATIENCE, chat
from tokenloom import Client

PROMPT, TOKENS = "Once upon a time", 20
COMMON = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}


def events(server, path, body):
    lines = server.http.post(path, json=body | {"stream": True}).text.split("\n\n")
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
