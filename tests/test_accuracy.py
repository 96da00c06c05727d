"""Served logprobs and text, against transformers."""

import functools

import pytest
import torch
import transformers

import checkpoints
from servers import GPT2, SMOL, Server
from tokenloom_server.ops.kernel_paths import supported_paths

PROMPTS = [
    "The three primary colours of light are",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Zürich, 北京 and São Paulo 😀 are far apart. In 1969, 3 men flew 384,400 km",
    " ".join(f"On day {day} the miller ground {day * 7 % 23} sacks of grain, and the river rose." for day in range(30)),
]


@functools.cache
def oracle(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")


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


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models_in_fp32(name, record_property):
    model, tokenizer = oracle(name), transformers.AutoTokenizer.from_pretrained(name)
    errors = []
    with Server(name, "--dtype", "float32") as server:
        for prompt in PROMPTS:
            ids, ours, response = served(server, prompt, 24)
            assert ids == tokenizer(prompt).input_ids
            errors.append(float((ours - logprobs(model, ids)).abs().max()))
            greedy = model.generate(
                torch.tensor([ids]), max_new_tokens=24, do_sample=False, eos_token_id=None, pad_token_id=0
            )
            assert response.choices[0].token_ids == greedy[0, len(ids) :].tolist()
            assert response.text == tokenizer.decode(greedy[0, len(ids) :], skip_special_tokens=True)
    record_property("largest_error", max(errors))
    assert max(errors) < 1e-3


@pytest.mark.parametrize(
    ("name", "dtype", "path"),
    [*((SMOL, "bfloat16", path) for path in supported_paths()), (GPT2, "bfloat16", None), (SMOL, "float16", None)],
)
def test_half_precision_errs_no_more_than_transformers_own(name, dtype, path, record_property):
    ours, theirs = [], []
    with Server(name, "--dtype", dtype, *(["--kernel-path", path] if path else [])) as server:
        for prompt in PROMPTS:
            ids, values, _ = served(server, prompt[:900])
            right = logprobs(oracle(name), ids)
            ours.append((values - right).abs())
            theirs.append((logprobs(oracle(name, getattr(torch, dtype)), ids) - right).abs())
    ours, theirs = float(torch.cat(ours).mean()), float(torch.cat(theirs).mean())
    record_property("mean_errors", (ours, theirs))
    assert ours <= theirs


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **options}}


ORIGINAL = {"original_max_position_embeddings": 160}
VARIANTS = {
    "untied, with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, []),
    "tied, linear scaling": ("llama", {"tie_word_embeddings": True} | rope("linear"), []),
    "dynamic scaling": ("llama", rope("dynamic"), []),
    "llama3 scaling": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL), []),
    "yarn scaling": ("llama", rope("yarn", **ORIGINAL), []),
    "yarn's options": (
        "llama",
        rope("yarn", beta_fast=8, mscale=2.0, mscale_all_dim=0.5, truncate=False, **ORIGINAL),
        [],
    ),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}, []),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}, ["--num-shard", 2]),
    "llama on torch": ("llama", {"attention_bias": True}, ["--backend", "torch", "--num-shard", 4]),
    "gpt2 on torch": ("gpt2", {}, ["--backend", "torch"]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_options_that_change_the_maths(variant, tmp_path):
    family, options, flags = VARIANTS[variant]
    model = checkpoints.random_model(family, **options)
    prompt = torch.randint(3, 300, (300,), generator=torch.Generator().manual_seed(0)).tolist()
    with Server(
        checkpoints.save(model, tmp_path, max_shard_size="200KB"), "--max-batch-prefill-tokens", 128, *flags
    ) as server:
        _, values, response = served(server, prompt, 20)
        assert ("exact" in server.info().features) == ("torch" not in flags)
    (choice,) = response.choices
    ours = torch.cat([values, torch.tensor([token.logprob for token in choice.tokens])])
    torch.testing.assert_close(ours, logprobs(model, prompt + list(choice.token_ids)), atol=1e-3, rtol=0)
