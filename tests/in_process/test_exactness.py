"""A request's bits depend on the model, the request and its seed, and on nothing else.

Every way of running a server belongs in `SETUPS`.
"""

import functools

import pytest
import transformers

from comparing import alone, assert_same, in_a_crowd
from embedded import Embedded, serving
from servers import SMOL, request
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_server.backends.cpu.kernel_paths import deviation, supported_paths


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """The real model's first layers. The rest would repeat the same operations, at several times the cost."""
    folder = tmp_path_factory.mktemp("shallow")
    transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=4).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@functools.cache
def undisturbed(model, dtype):
    with Embedded(model, "--dtype", dtype, "--speculate", 0) as server:
        responses = alone(server)
        assert responses[0].details.cached_tokens == 0
        return responses


SETUPS = {
    "as it is": [],
    "one thread": ["--threads", 1],
    "more threads than cores": ["--threads", 64],
    "chunks of 1": ["--max-batch-prefill-tokens", 1],
    "chunks of 23": ["--max-batch-prefill-tokens", 23],
    "a small pool": ["--max-batch-total-tokens", 288],
    "drafts from a draft model": [
        "--dtype",
        "float32",
        "--draft-model",
    ],  # In bfloat16 it would cost too much to be asked.
    **{f"{count} shards": ["--num-shard", count] for count in (2, 3, 4)},
    **{f"{count} shards over gloo": ["--num-shard", count, "--no-shared-memory"] for count in (2, 3, 4)},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_real_model_among_32_others(setup, shallow, smol):
    model = SMOL if setup in ("as it is", "2 shards") else shallow
    expected = undisturbed(model, "float32" if "float32" in SETUPS[setup] else "auto")
    with serving(model, *SETUPS[setup], *[model] * setup.endswith("draft model")) as server:
        assert_same(in_a_crowd(server), expected)
        assert ("shared_memory" in server.info().features) == setup.endswith("shards")
        if setup in ("one thread", "drafts from a draft model"):  # A crowd leaves no room for them.
            assert_same(alone(server), expected)
            assert server.metrics()["vllm:spec_decode_num_accepted_tokens_total"] > 0
    if setup == "2 shards":
        shares, whole = [log["weight_bytes"] for log in server.logs("Holding")], smol.log("Holding")["weight_bytes"]
        assert [0.5 <= share / whole <= 0.7 for share in shares] == [True, True], "a rank holds much more than half"


def test_on_a_prefix_hit(smol):
    alone(smol)
    responses = alone(smol)
    assert responses[0].details.cached_tokens == 256
    assert_same(responses, undisturbed(SMOL, "auto"))


def test_after_preemption(shallow):
    """All eight start at once, and together they need over five times the pool."""
    fields = {
        "max_new_tokens": 150,
        "temperature": 1.2,
        "repetition_penalty": 1.1,
        "ignore_eos": True,
        "logprobs": True,
    }
    batch = pb.GenerateBatchRequest(requests=[request([100 + seed] * 20, seed=seed, **fields) for seed in range(8)])
    with Embedded(shallow, "--max-batch-total-tokens", 256, "--num-shard", 2) as server:
        squeezed = server.stub.GenerateBatch(batch, timeout=300).responses
    first_end = squeezed[0].details.generation_time.ToNanoseconds()
    assert all(response.details.queue_time.ToNanoseconds() < first_end for response in squeezed)
    with Embedded(shallow) as server:
        assert_same(squeezed, server.stub.GenerateBatch(batch, timeout=300).responses)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_awkward_sizes_on_each_path(dtype, tiny_folder):
    with Embedded(tiny_folder, "--dtype", dtype, "--kernel-path", "portable") as server:
        expected = alone(server)
    squeezed = "--num-shard", 3, "--threads", 2, "--max-batch-prefill-tokens", 19, "--max-batch-total-tokens", 288
    for path in (path for path in supported_paths() if not deviation(path)):
        with Embedded(tiny_folder, "--dtype", dtype, "--kernel-path", path, *squeezed) as server:
            assert (server.info().kernel_path, server.info().dtype) == (path, dtype)
            assert_same(in_a_crowd(server), expected)


def test_the_fingerprint_follows_what_decides_the_bits(tiny, tiny_copy):
    def fingerprint(*flags):
        with Embedded(tiny_copy, *flags) as server:
            return server.info().fingerprint

    assert fingerprint() == tiny.info().fingerprint
    assert fingerprint("--dtype", "bfloat16") != tiny.info().fingerprint
    assert fingerprint("--kv-cache-dtype", "int8") != tiny.info().fingerprint
    assert fingerprint("--speculate", 0) == tiny.info().fingerprint
    assert fingerprint("--default-stop", "a") != tiny.info().fingerprint
    weights = tiny_copy / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    assert fingerprint() != tiny.info().fingerprint
