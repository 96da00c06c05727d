"""Speculation changes when tokens come, and never which."""

import json
import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import checkpoints
from comparing import PROMPT, alone, assert_same, in_a_crowd
from embedded import Embedded, serving
from families import OPTIONS
from servers import UNTIMED, Server, request, stream_bits
from simulation import Simulation
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_cli.loading import model
from tokenloom_cli.serve import drafting
from tokenloom_common.config import Speculation
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_router.scheduler.speculation.draft import Draft
from tokenloom_router.scheduler.speculation.step_times import StepTimes

DRAFTED = Speculation(8, "draft", draft_cost=0.1, draft_context=10_000)
SCHEMA = '{"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 9, "maxItems": 9}'
# Few tokens are likely, so that the text repeats itself, and yet no token is certain.
REPEATING = {"logit_bias": dict.fromkeys(range(270, 273), 30), "temperature": 0.7, "seed": 3, "top_logprobs": 2}


def draft_counts(server):
    """How many were checked, and how many were accepted."""
    metrics = server.metrics()
    return [metrics[f"vllm:spec_decode_num_{kind}_tokens_total"] for kind in ("draft", "accepted")]


def streams(server):
    """One at a time, so that there is room for drafts. Each must end in the middle of some."""
    cases = [
        {"max_new_tokens": 61, "frequency_penalty": 0.05, "bad_words": ["kkk"], "n": 2, **REPEATING},
        {"max_new_tokens": 200, "min_new_tokens": 30, "stop": ["kl"], **REPEATING},
        {"max_new_tokens": 200, "min_new_tokens": 30, "stop_token_ids": [271], **REPEATING},
        {"max_new_tokens": 200, "json_schema": SCHEMA, "logprobs": True},
    ]
    found = []
    for fields in cases:
        before = draft_counts(server)[1]
        found.append((stream_bits(server.stream(PROMPT[:40], **fields)), draft_counts(server)[1] > before))
    return found


@pytest.fixture(scope="module")
def undisturbed(tiny_folder):
    with Embedded(tiny_folder, "--speculate", 0) as server:
        return alone(server), [(bits, True) for bits, _ in streams(server)]


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    """The tiny model, a little changed and with another padding of its vocabulary, and a model of another family."""
    near = checkpoints.random_model()
    near.resize_token_embeddings(389, mean_resizing=False)
    near.lm_head.weight.data += 0.02 * torch.randn(389, 78, generator=torch.Generator().manual_seed(0))
    other = checkpoints.random_model("gpt2", vocab_size=420, n_positions=64)
    return {
        name: checkpoints.save(one, tmp_path_factory.mktemp(name)) for name, one in (("near", near), ("other", other))
    }


@pytest.mark.parametrize(
    ("draft", "flags"),
    [
        (None, ["--speculate", 5, "--max-batch-prefill-tokens", 7]),
        ("near", ["--num-shard", 2, "--max-batch-prefill-tokens", 19, "--max-batch-total-tokens", 320]),
        (None, ["--speculate", 64, "--num-shard", 3]),
        ("other", ["--speculate", 2, "--num-shard", 3]),
    ],
)
def test_no_bit_changes(draft, flags, tiny_folder, drafts, undisturbed):
    if draft:
        flags = [*flags, "--draft-model", drafts[draft]]
    with (partial(Server, env=UNTIMED) if draft == "near" else serving)(tiny_folder, *flags) as server:
        assert_same(alone(server), undisturbed[0])
        found = streams(server)
        assert [bits for bits, _ in found] == [bits for bits, _ in undisturbed[1]]
        assert all(drafted for _, drafted in found) or draft == "other"
        assert_same(in_a_crowd(server, crowd=5), undisturbed[0])
        checked, accepted = draft_counts(server)
        assert 0 < accepted < checked

        if draft == "near":
            fields = {"max_new_tokens": 250, "ignore_eos": True, **REPEATING}
            calm = stream_bits(server.stream("a", **fields))
            rank, stream = server.ranks[-1], server.stream("a", **fields)
            first = next(stream)
            rank.kill()
            assert stream_bits([first, *stream]) == calm
            assert server.metrics()["tokenloom_shard_restarts_total"] == 1


def with_steps(server, call):
    before = server.metrics().get("tgi_batch_inference_count", 0)
    return call(server), server.metrics()["tgi_batch_inference_count"] - before


def test_by_default_a_real_model_copies_in_few_steps(smol):
    text = "The ferry left at dawn with forty passengers, two goats and a piano. By noon the wind had turned. "
    response, steps = with_steps(
        smol, lambda server: server.generate((text * 3).strip(), max_new_tokens=60, ignore_eos=True)
    )
    assert (response.choices[0].text[:80].strip(), smol.info().speculate) == (text[:79], 8)
    assert steps < 20


@pytest.mark.parametrize(("family", "streams"), [("llama", 70), ("qwen3_next", 1)])
def test_tokens_that_a_grammar_forces_take_no_steps_even_on_a_busy_server(family, streams, tmp_path, monkeypatch):
    """No part of a key comes twice, so n-grams cannot tell it."""
    for budget in (
        "scheduler.speculation.drafter._FORCING_SECONDS",
        "requests.grammars.matcher._QUICK_SECONDS",
        "requests.grammars.matcher.SLOW_SECONDS",
        "requests.grammars.compiler.SLOW_SECONDS",
        "runtime.masks.BUDGET_SECONDS",
    ):
        monkeypatch.setattr(f"tokenloom_router.{budget}", math.inf)  # Or the steps would depend on the machine's load.
    keys = "qwertyuiopasdfghjklzxcvbnm", "MNBVCXZLKJHGFDSAPOIUYTREWQ"
    schema = {"properties": {key: {"type": "boolean"} for key in keys}, "required": keys, "type": "object"}
    fields = {"json_schema": json.dumps(schema | {"additionalProperties": False}), "temperature": 1, "logprobs": True}
    batch = pb.GenerateBatchRequest(
        requests=[request([5], seed=at, max_new_tokens=200, **fields) for at in range(streams)]
    )
    folder, found = checkpoints.save(checkpoints.random_model(family, **OPTIONS.get(family, {})), tmp_path), []
    for flags in ["--speculate", 0], ["--num-shard", 2]:
        with Embedded(folder, *flags) as server:
            found.append(with_steps(server, lambda server: server.stub.GenerateBatch(batch, timeout=300).responses))
    (plain, plain_steps), (forced, steps) = found
    assert_same(forced, plain)
    assert steps < plain_steps - 35


def test_forced_text_gets_its_usual_tokens_also_after_a_resume_unless_one_is_banned(smol):
    key = "customer_full_legal_name"
    schema = json.dumps({"type": "object", "properties": {key: {"const": "Ada Byron, née 東京"}}, "required": [key]})
    fields = {"json_schema": schema, "max_new_tokens": 25, "temperature": 2, "seed": 1}
    ids = list(smol.generate("JSON:", **fields).choices[0].token_ids)
    usual = list(smol.stub.Tokenize(pb.TokenizeRequest(text=key)).token_ids)
    assert any(ids[at : at + len(usual)] == usual for at in range(4))
    for cut in range(1, len(ids), 3):
        assert (
            smol.generate("JSON:", resume={"choices": [{"ids": ids[:cut]}]}, **fields).choices[0].token_ids == ids[cut:]
        )
    (choice,) = smol.generate("JSON:", logit_bias={usual[0]: -100}, **fields).choices
    assert (key in choice.text, usual[0] in choice.token_ids) == (True, False)


def test_what_a_draft_token_costs_is_learnt_from_the_quickest_recent_steps():
    times = StepTimes(guess=8)
    for rows, seconds in (1, 0.02), (1, 0.5), (9, 0.001):
        times.add(rows, seconds)
    assert times.cheap_rows == 8
    times.add(100, 0.4)
    assert times.cheap_rows == 5
    for _ in range(40):
        times.add(1, 0.08)
    assert times.cheap_rows == 20


def test_a_draft_token_that_is_not_finite_fails_no_request(tmp_path):
    """Only a draft token beyond the stop string reaches the broken position."""
    broken = checkpoints.random_model("gpt2")
    broken.transformer.wpe.weight.data[13] = torch.nan
    fields = {"logit_bias": {270: 100}, "stop": ["kkkk"], "max_new_tokens": 30, "logprobs": True}
    with Embedded(checkpoints.save(broken, tmp_path), "--speculate", 8) as server:
        response = server.generate([270] * 10, **fields)
    assert (list(response.choices[0].token_ids), response.choices[0].stop) == ([270] * 4, "kkkk")


def rows(simulation, draft):
    return sum(len(span.tokens) for step in simulation.steps if step.draft == draft for span in step.spans)


def run(speculation, streams=1, miss_every=0, tokens=400):
    simulation = Simulation(2000, 512, speculation=speculation, miss_every=miss_every)
    for index in range(streams):
        simulation.add([index] * 4, tokens)
    simulation.drain()
    return simulation


def test_good_drafts_grow_to_the_limit():
    simulation = run(DRAFTED)
    assert max(len(span.draft_tokens) for step in simulation.steps if not step.draft for span in step.spans) == 8
    assert sum(not step.draft for step in simulation.steps) < 400 / 7


def test_drafts_that_always_miss_are_seldom_tried():
    simulation = run(DRAFTED, miss_every=1)
    assert 0 < sum(step.draft for step in simulation.steps) < 400 / 20
    assert rows(simulation, draft=False) < 1.05 * 400


def test_a_new_sequence_learns_from_the_misses_of_earlier_ones():
    simulation = run(DRAFTED, miss_every=1, tokens=40)
    first = simulation.scheduler.draft_tokens
    simulation.add([9] * 4, 40)
    simulation.drain()
    assert simulation.scheduler.draft_tokens - first < first


def test_a_full_batch_gets_no_drafts():
    assert run(DRAFTED, streams=16, tokens=40).scheduler.draft_tokens == 0


@pytest.mark.parametrize(("row_seconds", "streams", "drafts"), [(0.5, 6, False), (0.001, 20, True)])
def test_the_times_of_steps_overturn_the_first_guess_of_what_is_full(row_seconds, streams, drafts, monkeypatch):
    simulation = Simulation(2000, 512, speculation=replace(DRAFTED, timed=True))
    clock = SimpleNamespace(monotonic=lambda: len(simulation.steps) + row_seconds * rows(simulation, draft=False))
    monkeypatch.setattr("tokenloom_router.runtime.engine.time", clock)
    simulation.add([99] * 200, 2)
    simulation.drain()
    for index in range(streams):
        simulation.add([index] * 4, 8)
    simulation.drain()
    guessed = run(DRAFTED, streams, tokens=8)
    assert [one.scheduler.draft_tokens > 0 for one in (simulation, guessed)] == [drafts, not drafts]


def test_the_draft_model_reads_a_shared_prefix_once():
    simulation = Simulation(2000, 512, speculation=DRAFTED)
    for index in range(2):
        simulation.add([1] * 400 + [index], 40, n=2)
        simulation.drain()
    assert 400 < rows(simulation, draft=True) < 400 + 4 * 2 * 41


@pytest.mark.parametrize("speculation", [DRAFTED, Speculation(4)])
def test_a_crash_that_only_drafting_causes_happens_once(speculation):
    simulation, crashes = Simulation(100, 512, speculation=speculation), 0
    (sequence,) = simulation.add([1] * 8, 100)
    while simulation.open:
        step = simulation.plan()
        if step.draft or any(span.draft_tokens for span in step.spans):
            crashes += 1
            simulation.crash()
        else:
            simulation.step()
    assert (crashes, sequence.choice.generated) == (1, 100)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5, 6]),
        ([7, 8, 1, 2, 3, 0, 1, 2, 4, 7, 8, 1, 2], [3, 0, 1, 2]),
        ([9, 1, 2, 3, 1, 2], [3, 1, 2, 3]),
        ([0xD800, 70_000, 5, 0xD800, 70_000], [5, 0xD800, 70_000, 5]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_the_longest_and_then_the_latest_match_is_continued(tokens, expected):
    draft = Draft()
    draft.wanted = 4
    draft.look_up(tokens[:1])
    assert draft.look_up(tokens) == expected


@pytest.mark.parametrize(
    ("served", "draft", "message"),
    [
        ("llama", "qwen2", "needs the served model's vocabulary"),
        ("llama", "t5", "t5 is an encoder-decoder"),
        ("t5", "llama", "takes no --draft-model"),
        ("llama", None, "--draft-model: .*no such folder"),
    ],
)
def test_a_draft_model_that_cannot_work_is_refused(served, draft, message, tmp_path):
    for family in filter(None, (served, draft)):
        checkpoints.save(checkpoints.random_model(family), tmp_path / family)
    settings = Settings("", draft_model=str(tmp_path / str(draft)))
    with pytest.raises(FatalError, match=message):
        drafting.read_draft(settings, model.load(tmp_path / served, settings))
