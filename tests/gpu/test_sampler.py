"""The sampling kernel against the torch backend's sampler."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from gpu.place import ON_GPU, backend
from operations import REFERENCE, buffer
from tokenloom_common.decoding import GREEDY
from tokenloom_server.backends.interface import Draw, Score

LOGITS = torch.randn(101, generator=torch.Generator().manual_seed(0)) * 1.5


def draw(key=0, history=(), prompt_length=0, banned=(), top_logprobs=None, mask=b"", **sampling):
    history = np.array(history, np.int32)
    return Draw(replace(GREEDY, **sampling), key, history, prompt_length, list(banned), top_logprobs, mask)


def sample(logits, draws, one=None):
    one = one or backend(torch.float16)
    return list(one.sample(buffer(one, logits.expand(len(draws), -1), torch.float32), draws))


def tokens(logits, draws):
    return [drawn and drawn[0] for drawn in sample(logits, draws)]


def test_it_draws_what_the_reference_draws_and_a_row_has_the_same_bits_alone():
    rows, vocab, rng = *((256, 128_256) if ON_GPU else (24, 9001)), random.Random(0)
    logits = torch.randn(rows, vocab, generator=torch.Generator().manual_seed(1)) * 3
    draws = [
        draw(
            key=rng.getrandbits(64),
            history=rng.choices(logits[row].topk(10).indices.tolist(), k=12),
            prompt_length=5,
            banned=rng.sample(range(vocab), 500),
            top_logprobs=rng.choice([None, 0, 3]),
            mask=rng.choice([b"", rng.randbytes(-(-vocab // 16) * 2)]),
            logit_bias=[(id, rng.uniform(-10, 10)) for id in rng.sample(range(vocab), 30)],
            temperature=rng.choice([0, 0.5, 1, 2]),
            top_k=rng.choice([0, 3, 200]),
            top_p=rng.choice([1, 0.3, 0.95]),
            min_p=rng.choice([0, 0.02]),
            typical_p=rng.choice([1, 0.7]),
            repetition_penalty=rng.choice([1, 1.3]),
            frequency_penalty=rng.choice([0, 0.5]),
            presence_penalty=rng.choice([0, -1]),
        )
        for row in range(rows - 1)
    ] + [Score(17, 20)]
    drawn = sample(logits, draws)
    torch.testing.assert_close(drawn, REFERENCE.sample(logits, draws), atol=1e-5, rtol=0)
    assert [sample(logits[row], [draws[row]])[0] for row in (5, -1)] == [drawn[5], drawn[-1]]


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's loads")
def test_top_k_with_top_p_takes_eight_passes_over_the_logits(monkeypatch):
    one, loads, load = backend(torch.float16), [], InterpreterBuilder.create_masked_load
    logits = buffer(one, LOGITS[None], torch.float32)

    def counting(self, pointers, *rest):
        loads.append(pointers.data.size > 1 and pointers.data.min() == logits.data_ptr())
        return load(self, pointers, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counting)
    list(one.sample(logits, [draw(temperature=1, top_k=30, top_p=0.8)]))
    assert sum(loads) == 8


def test_its_noise_is_the_references():
    draws = [draw(key * 0x9E3779B97F4A7C15 % 2**64, temperature=1.5) for key in range(60)]
    assert tokens(LOGITS, draws) == [drawn[0] for drawn in REFERENCE.sample(LOGITS.repeat(60, 1), draws)]


def test_extreme_settings_are_greedy_and_never_keep_a_banned_token():
    greedy = {"temperature": 1e-30}, {"temperature": 5e-324}, {"top_p": 1e-60}, {"min_p": 1}, {"top_k": 1}
    assert set(tokens(LOGITS, [draw(**{"temperature": 1} | one) for one in greedy])) == {int(LOGITS.argmax())}
    flat = {"temperature": 1e300, "typical_p": 0.5}, {"temperature": 1, "typical_p": 0}, {"repetition_penalty": 1e300}
    assert set(tokens(LOGITS, [draw(banned=range(90), history=[95], **one) for one in flat])) <= set(range(90, 101))


def test_equal_logits_go_by_the_lowest_id():
    ((token, _, top),) = sample(torch.tensor([0.0, 2, 1, 2]), [draw(top_logprobs=20)])
    assert (token, [id for id, _ in top]) == (1, [1, 3, 2, 0])


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_row_and_one_with_every_token_banned_fail_alone(bad):
    logits = LOGITS.repeat(3, 1)
    logits[1, -1] = bad
    drawn = sample(logits, [draw(), draw(top_logprobs=2), draw(banned=range(101), temperature=1)])
    assert [one is None for one in drawn] == [False, True, True]


def test_a_carried_token_is_penalized_as_one_in_the_history():
    one, logits = backend(torch.float16), torch.tensor([4.0, 3.0, -1.0, -2.0])
    first, penalized = draw()._replace(slot=7), draw(history=[0], frequency_penalty=0.6)
    assert sample(logits, [first], one)[0][0] == 0
    drawn = sample(logits, [penalized._replace(slot=7, carried=True), penalized._replace(slot=3)], one)
    assert [token for token, *_ in drawn] == one.latest[[7, 3]].tolist() == [1, 0]
