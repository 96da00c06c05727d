"""Speculation with a model's own head for multi-token prediction."""

import pytest
import torch

import checkpoints
import draft_heads
from comparing import PROMPT, alone, assert_same, in_a_crowd
from embedded import Embedded, plan_of
from servers import stream_bits
from tokenloom_common.decoding import Decoding
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_server.shard import Shard

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
FAMILIES = "deepseek_v3", "glm4_moe", "qwen3_5_moe_text"


@pytest.mark.parametrize("family", FAMILIES)
def test_its_guesses_are_those_of_transformers_layers(family, tmp_path):
    model, head = draft_heads.save(family, tmp_path)
    runner = Shard(plan_of(tmp_path, "--backend", "torch").shard_config, None, 0).runner

    def drawn(start, tokens, draft, sample=True, **step):
        span = wire.Span(start=start, tokens=tokens, sample=sample, saves=[{"end": start + len(tokens)}])
        return next(iter(runner.start(wire.Step(spans=[span], draft=draft, **step))().spans[0].sampled), None)

    tokens, decoding = PROMPT[:20], Decoding(logprobs=True).to_json()
    admit = wire.Admit(tokens=tokens, prompt_length=20, decoding=decoding)
    tokens = [*tokens, drawn(0, tokens, False, admit=[admit], new_blocks=[{"blocks": [5, 2]}]).id]
    hidden = model.model(torch.tensor([tokens[:-1]])).last_hidden_state
    for start, end in (0, 1), (1, 9):
        drawn(start, tokens[start:end], True, sample=False)
    for start in 9, 21, 22:
        guess, last = drawn(start, tokens[start:], True), head(model, tokens[1:], hidden)[:, -1:]
        right = model.lm_head(last)[0, 0].log_softmax(0).max(0)
        assert (guess.id, guess.logprob) == (right.indices, pytest.approx(right.values.item(), abs=1e-3))
        tokens, hidden = [*tokens, guess.id], torch.cat([hidden, last], dim=1)


def test_it_is_used_by_default_and_changes_no_bit(tmp_path):
    draft_heads.save("qwen3_5_moe_text", tmp_path)
    fields = {"max_new_tokens": 90, "logit_bias": {270: 30, 271: 27}, "temperature": 1, "seed": 3, "logprobs": True}
    with Embedded(tmp_path, "--speculate", 0) as server:
        expected, calm = alone(server), stream_bits(server.stream(PROMPT[:40], **fields))
        assert (server.info().speculate, server.metrics()[ACCEPTED]) == (0, 0)
    for flags in [], ["--num-shard", 3, "--max-batch-prefill-tokens", 29, "--max-batch-total-tokens", 288]:
        with Embedded(tmp_path, *flags) as server:
            assert (server.info().speculate, server.info().draft_model) == (3, "draft head")
            for _ in "cold", "from the cache":
                before = server.metrics()[ACCEPTED]
                assert stream_bits(server.stream(PROMPT[:40], **fields)) == calm
                assert server.metrics()[ACCEPTED] > before + 20
            assert_same(in_a_crowd(server, crowd=4), expected)


def test_a_head_that_lacks_a_part_is_left_out(tmp_path):
    draft_heads.save("glm4_moe", tmp_path)
    checkpoints.edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.2.enorm.weight"))
    with Embedded(tmp_path) as server:
        assert "lacks the parameter layers.2.enorm" in server.log("The model's draft head is not used")["message"]
        assert server.info().draft_model == ""
