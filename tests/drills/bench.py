"""The speed figures of docs/benchmarks.md. Servers that are compared take turns, since the machine's speed drifts."""

import argparse
import itertools
import json
import math
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pydoc_data.topics import topics

import torch
import transformers

from embedded import plan_of
from servers import LAUNCHER, SMOL, Server
from tokenloom_common.cache import BLOCK_TOKENS, blocks_for
from tokenloom_server.backends.interface import Span
from tokenloom_server.shard import Shard

MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
ROUNDS = 3


def workload(server, name, seed):
    """Seconds, and output tokens a second."""
    if own := {"misses": misses, "schema": schema}.get(name):
        return own(server, seed)
    command = [LAUNCHER, "bench", "--address", server.address, "--workload", name, "--seed", str(seed), "--json", "-"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
    return result["median_run"]["seconds"], result["median_run"]["output_tokens_per_second"]


def misses(server, seed, tokens=384):
    """The prompt has every pair of 24 tokens, and the output is random among them: n-grams always draft, and badly."""
    ids = range(5000, 5024)
    pairs = list(itertools.combinations_with_replacement(ids, 2))
    prompt = [id for first, second in random.Random(seed).sample(pairs, len(pairs)) for id in (first, second, first)]
    fields = {"logit_bias": dict.fromkeys(ids, 100), "temperature": 5, "seed": seed, "ignore_eos": True}
    times = [time.monotonic() for _ in server.stream(prompt, max_new_tokens=tokens + 1, **fields)]
    return times[-1] - times[0], tokens / (times[-1] - times[0])


def schema(server, seed):
    """A short record, in JSON with long keys that the prompt does not show."""
    kinds = {
        "customer_full_legal_name_as_registered": "string",
        "delivery_address_city_or_municipality": "string",
        "total_number_of_items_in_the_order": "integer",
        "payment_has_been_confirmed_by_the_bank": "boolean",
        "estimated_delivery_time_in_business_days": "integer",
    }
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    text = json.dumps({"type": "object", "properties": properties, "required": [*kinds], "additionalProperties": False})
    prompt = f"Order {seed}: Ada Byron of Leeds paid for 4 chairs, due in 3 days. As JSON:"
    start = time.monotonic()
    tokens = len(server.generate(prompt, max_new_tokens=200, json_schema=text).choices[0].token_ids)
    return (seconds := time.monotonic() - start), tokens / seconds


def compare(model, variants):
    """`variants` gives the workloads for each set of flags. Each is also run without speculation."""
    with ExitStack() as stack:
        servers = {flags: stack.enter_context(Server(model, *flags_of(flags))) for flags in {"": 0} | variants}
        for name in dict.fromkeys(itertools.chain(*variants.values())):
            runs = {flags: [] for flags in servers if not flags or name in variants[flags]}
            for seed, flags in itertools.product(range(ROUNDS), runs):
                runs[flags].append(workload(servers[flags], name, seed))
            plain = statistics.median(rate for _, rate in runs[""])
            for flags, found in runs.items():
                seconds, rate = map(statistics.median, zip(*found, strict=True))
                spread = ", ".join(f"{one:.1f}" for one, _ in found)
                print(
                    f"{name:7} {seconds:6.1f} s ({spread}) {rate:6.1f} tokens/s {rate / plain:5.2f}x {flags}",
                    flush=True,
                )


def flags_of(variant):
    if variant == "default":
        return []
    return variant.split() + ["--speculate", "0"] * ("--draft-model" not in variant)


def plain():
    quantized = {f"--quantize {kind}": ["single", "batch", "long"] for kind in ("int8", "int4")}
    compare(MEDIUM, {"": ["single", "batch", "long", "prefix"], "--num-shard 2": ["batch"]} | quantized)


def drafts():
    with tempfile.TemporaryDirectory() as untrained:
        config = transformers.AutoConfig.from_pretrained(SMOL, tie_word_embeddings=False)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(untrained)
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(untrained)
        models = {f"--draft-model {SMOL}": ["batch"], f"--draft-model {untrained}": ["single"]}
        compare(MEDIUM, models)


def ngrams():
    compare(MEDIUM, {"default": ["copy", "schema", "chat", "misses"]})


def perplexity(model=MEDIUM, variants=("", "--quantize int8", "--quantize int4", "--kv-cache-dtype int8")):
    """Of the second halves of 12 passages of 512 tokens, as llama.cpp measures it."""
    text = "\n".join(topics[name] for name in sorted(topics))
    ids = transformers.AutoTokenizer.from_pretrained(MEDIUM)(text[:60_000], verbose=False).input_ids
    for flags in variants:
        with Server(model, *flags.split()) as server:
            scored = (
                server.generate(ids[at : at + 512], max_new_tokens=0, prompt_logprobs=True).prompt_logprobs[257:]
                for at in range(0, 12 * 512, 512)
            )
            mean = statistics.fmean(token.logprob for passage in scored for token in passage)
            print(f"{math.exp(-mean):.4f}, in {server.log('Holding')['weight_bytes'] / 1e6:.0f} MB", flags, flush=True)


def deep(streams=8, depth=6000):
    """A step of the shard alone. The cache is filled with constants, since computing the prompts would take minutes."""
    blocks, models = blocks_for(depth + 1), {}
    spans = [Span(depth, 1, [range(at * blocks, (at + 1) * blocks)]) for at in range(streams)]
    for dtype in "auto", "int8":
        plan = plan_of(MEDIUM, "--kv-cache-dtype", dtype, "--max-batch-total-tokens", streams * blocks * BLOCK_TOKENS)
        models[dtype] = Shard(plan.shard_config, None, 0).runner._model
        caches = models[dtype]._decoder._attention._caches
        print(f"{sum(cache.fill_(60).nbytes for cache in caches) / 1e6:.0f} MB of cache in {plan.kv_cache_dtype}")
    for _, (dtype, model) in itertools.product(range(ROUNDS), models.items()):
        start = time.monotonic()
        for _ in range(20):
            model.forward([1000] * streams, spans, streams)
            model.logits(list(range(streams)))
        print(f"{(time.monotonic() - start) * 1000 / 20:.1f} ms", dtype)


def large():
    compare(LARGE, {f"--draft-model {SMOL}": ["chat"]})


def stall():
    """The longest gap in 8 running streams, while a prompt of 4,000 tokens is computed."""

    def longest_gap(stream):
        times = [time.monotonic() for _ in stream]
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    rng, gaps = random.Random(0), []
    with Server(MEDIUM) as server, ThreadPoolExecutor(8) as pool:
        for _ in range(ROUNDS):
            prompts = [rng.choices(range(1000, 30000), k=length) for length in [32] * 8 + [4000]]
            streams = [server.stream(prompt, max_new_tokens=80, ignore_eos=True) for prompt in prompts[:8]]
            for stream in streams:
                next(stream)
            results = pool.map(longest_gap, streams)
            server.generate(prompts[8], max_new_tokens=1)
            assert not any(stream.done() for stream in streams), "the streams ended before the prompt did"
            gaps.append(max(results))
    print("Longest stall, s:", *(f"{gap:.2f}" for gap in gaps))


def start():
    for flags in [], ["--num-shard", "2"], ["--quantize", "int4"]:
        seconds = []
        for _ in range(ROUNDS):
            begin = time.monotonic()
            with Server(MEDIUM, *flags):
                seconds.append(time.monotonic() - begin)
        print("Seconds to ready:", *(f"{one:.1f}" for one in seconds), *flags)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, stall, plain, ngrams, drafts, large, perplexity, deep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        print(f"== {name}", flush=True)
        parts[name]()
