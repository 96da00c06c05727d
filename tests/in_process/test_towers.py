"""Each image tower against transformers, and against itself under everything that moves or shares its work."""

import pytest
import torch
import transformers

import checkpoints
import vision
from comparing import assert_same
from embedded import Embedded, serving
from servers import PATIENCE, SMOL_VLM, extended, request
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_model.families.towers import TOWERS
from vision import asking, picture, shape

QUESTIONS = [
    ("What is this?", picture(131, 57)),
    (picture(40, 90, 1), "Is it like", picture(9, 11, 2), "or not? " * 3),
    ("What is this?", picture(131, 57, 3)),
]
FIELDS = {"max_new_tokens": 12, "temperature": 1, "seed": 0, "logprobs": True, "ignore_eos": True}
FIELDS["logit_bias"] = dict.fromkeys(range(311, 326), -100)  # transformers would look for an image for these.


def assert_accurate(server, model, processor):
    responses, errors = [], []
    for parts in QUESTIONS:
        inputs = vision.inputs_of(processor, *parts)
        assert server.prompt_ids(asking(*parts), cache_salt="ids") == inputs["input_ids"][0].tolist()
        responses.append(server.generate(asking(*parts), **FIELDS))
        (choice,) = responses[-1].choices
        ours = torch.tensor([token.logprob for token in choice.tokens])
        errors.append(float((ours - vision.reply_logprobs(model, inputs, list(choice.token_ids))).abs().max()))
    assert max(errors) < 1e-3
    return responses, max(errors)


def test_every_tower_has_a_case():
    assert {case.split()[0] for case in vision.CASES} == TOWERS.keys()


@pytest.mark.parametrize("case", vision.CASES)
def test_a_tower_is_accurate_and_exact(case, tmp_path, record_property):
    model, processor = vision.save(case, tmp_path)
    with Embedded(tmp_path) as server:
        expected, error = assert_accurate(server, model, processor)
        record_property("largest_error", error)
        assert expected[2].details.cached_tokens < 32, "it has another image's blocks"
        again = [server.generate(asking(*parts), **FIELDS) for parts in QUESTIONS]
        assert all(one.details.cached_tokens >= one.details.prompt_tokens - 32 for one in again)
        assert_same(again, expected)
        encoded = server.metrics()["tokenloom_image_tiles_encoded_total"]
        server.generate(asking("Here is one that you know.", QUESTIONS[0][1]), **FIELDS)
        assert server.metrics()["tokenloom_image_tiles_encoded_total"] == encoded > 0
    others = [request([5 + at] * at, max_new_tokens=30, temperature=1) for at in range(1, 9)]
    batch = pb.GenerateBatchRequest(requests=others + [request(asking(*parts), **FIELDS) for parts in QUESTIONS * 2])
    chunk = {"gemma3": 16, "gemma4 both ways": 70}.get(case, 13)
    flags = "--num-shard", 3, "--max-batch-prefill-tokens", chunk, "--max-batch-total-tokens", 288, "--speculate", 3
    with serving(tmp_path, *flags, *["--no-shared-memory"] * (case == "qwen3_vl")) as server:
        assert_same(server.stub.GenerateBatch(batch, timeout=PATIENCE).responses[8:], expected * 2)


@pytest.mark.parametrize("case", ["gemma3", "qwen3_vl"])
def test_the_torch_backend_agrees(case, tmp_path):
    oracle = vision.save(case, tmp_path)
    with Embedded(tmp_path, "--backend", "torch") as server:
        assert_accurate(server, *oracle)


def test_experts_may_be_stacked_as_they_are_published(tmp_path):
    oracle = vision.save("qwen3_vl_moe", tmp_path)
    checkpoints.edit_tensors(
        tmp_path,
        lambda tensors: tensors.update(
            {name: one.mT.contiguous() for name, one in tensors.items() if ".experts." in name}
        ),
    )
    with Embedded(tmp_path) as server:
        assert_accurate(server, *oracle)


@pytest.mark.parametrize("tiled", [False, extended(True)])
def test_a_real_model_gives_the_text_of_transformers(tiled):
    """Its own sizes would take nine tiles for each image, and minutes."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    first, second = shape("red", True), shape("blue", False)
    longest, tokens = (1024, 320) if tiled else (512, 64)
    parts = (first, "What is in this image?") if tiled else (first, second, "What colours do you see?")
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, size={"longest_edge": longest})
    inputs = vision.inputs_of(processor, *parts)
    right = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with Embedded(SMOL_VLM, "--dtype", "float32", "--max-image-tokens", tokens) as server:
        response = server.generate(asking(*parts), max_new_tokens=12)
    assert (list(response.choices[0].token_ids), response.details.prompt_tokens) == (
        right.tolist(),
        inputs["input_ids"].shape[1],
    )
    assert "red" in response.text.lower()
