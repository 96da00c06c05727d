"""Served logprobs and text, against transformers."""

import functools

import pytest
import torch
import transformers

from comparing import logprobs, served
from embedded import Embedded
from servers import GPT2, SMOL, extended

PROMPTS = [
    "The three primary colours of light are",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Zürich, 北京 and São Paulo 😀 are far apart. In 1969, 3 men flew 384,400 km",
    " ".join(f"On day {day} the miller ground {day * 7 % 23} sacks of grain, and the river rose." for day in range(30)),
]


@functools.cache
def oracle(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_in_fp32(name, record_property):
    model, tokenizer = oracle(name), transformers.AutoTokenizer.from_pretrained(name)
    errors = []
    with Embedded(name, "--dtype", "float32") as server:
        for prompt in PROMPTS:
            ids, ours, response = served(server, prompt, 24)
            assert ids == tokenizer(prompt).input_ids
            reply = list(response.choices[0].token_ids)
            with torch.no_grad():  # One pass over the reply shows each greedy choice that would have led to it.
                rows = model(torch.tensor([ids + reply[:-1]])).logits[0].log_softmax(-1)
            errors.append(float((ours - rows[range(len(ids) - 1), ids[1:]]).abs().max()))
            assert (len(reply), reply) == (24, rows[len(ids) - 1 :].argmax(1).tolist())
            assert response.text == tokenizer.decode(reply, skip_special_tokens=True)
    record_property("largest_error", max(errors))
    assert max(errors) < 1e-3


@pytest.mark.parametrize(("name", "dtype"), [(SMOL, "bfloat16"), (SMOL, "float16"), extended(GPT2, "bfloat16")])
def test_half_precision_errs_no_more_than_transformers_own(name, dtype, record_property):
    ours, theirs = [], []
    with Embedded(name, "--dtype", dtype) as server:
        for prompt in PROMPTS:
            ids, values, _ = served(server, prompt[:900])
            right = logprobs(oracle(name), ids)
            ours.append((values - right).abs())
            theirs.append((logprobs(oracle(name, getattr(torch, dtype)), ids) - right).abs())
    ours, theirs = float(torch.cat(ours).mean()), float(torch.cat(theirs).mean())
    record_property("mean_errors", (ours, theirs))
    assert ours <= theirs
