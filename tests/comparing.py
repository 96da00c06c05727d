"""Comparing a server with transformers, and with another server. Every request feature belongs in `probes`."""

import random

import torch

from servers import PATIENCE, bits, request
from tokenloom.v1 import generation_pb2 as pb


@torch.no_grad()
def logprobs(model, ids):
    rows = model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1)
    return rows[range(len(rows)), ids[1:]]


def served(server, prompt, max_new_tokens=0):
    """The prompt's ids, the logprobs of all but its first, and the whole response."""
    response = server.generate(
        prompt, max_new_tokens=max_new_tokens, prompt_logprobs=True, logprobs=True, ignore_eos=True
    )
    tokens = response.prompt_logprobs
    return [token.id for token in tokens], torch.tensor([token.logprob for token in tokens[1:]]), response


def probes():
    ids = random.Random(0).choices(range(3, 300), k=270)
    common = {"top_logprobs": 3, "ignore_eos": True, "seed": 7}
    return [
        request(ids, max_new_tokens=6, **common),
        request(ids[:45], max_new_tokens=6, prompt_logprobs=True, **common),
        request("Grüße aus 北京 😀", max_new_tokens=24, temperature=1.4, top_p=0.95, top_k=90, n=2, **common),
        request(
            ids[:33],
            max_new_tokens=30,
            min_new_tokens=25,
            min_p=0.01,
            typical_p=0.9,
            repetition_penalty=1.3,
            frequency_penalty=0.4,
            presence_penalty=0.2,
            logit_bias={40: 3.0},
            bad_words=["the", "a b"],
            stop=["e"],
            stop_token_ids=[41],
            **common,
        ),
    ]


def alone(server):
    return [server.stub.Generate(probe, timeout=PATIENCE) for probe in probes()]


def in_a_crowd(server, crowd=32):
    """The probes come last, so they are the first to be preempted."""
    rng = random.Random(1)
    others = [
        request(rng.choices(range(3, 300), k=rng.randint(1, 14)), max_new_tokens=rng.randint(1, 24), temperature=1)
        for _ in range(crowd)
    ]
    batch = pb.GenerateBatchRequest(requests=others + probes())
    return server.stub.GenerateBatch(batch, timeout=300).responses[crowd:]


def assert_same(responses, expected):
    assert [bits(response) for response in responses] == [bits(response) for response in expected]
    assert responses[0].details.fingerprint == expected[0].details.fingerprint
