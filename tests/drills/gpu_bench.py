"""`python -m drills.gpu_bench PART SHAPE FOLDER`: one benchmark of `make gpu-check`."""

import json
import random
import statistics
import sys
import time
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
import triton

from drills import shapes
from gpu.place import ON_GPU, device
from operations import transformer
from servers import Server, bits, request
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.config import Limits
from tokenloom_common.decoding import GREEDY
from tokenloom_server.backends.interface import Draw, Span
from tokenloom_server.backends.triton import tiles as tiling
from tokenloom_server.backends.triton.backend import TritonBackend
from tokenloom_server.backends.triton.products import Products

PLACE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float16)
PROMPT, OUTPUT, LONG, STREAMS, REPEATS = (128, 256, 4096, (32, 256), 7) if ON_GPU else (4, 3, 20, (2,), 1)
TARGETS = {"1B": 0.60, "8B": 0.80}  # Of the bandwidth, for one stream.
# A long context, the tokens that are compared after it, and the long prompts that are timed at once.
FAR, CHECKED, PROMPTS = (16_000, 64, 8) if ON_GPU else (100, 3, 2)


def seconds(work):
    """The median, after a first run that may compile."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def card(_, work):
    print(f"{torch.cuda.get_device_name()} × {torch.cuda.device_count()}" if ON_GPU else "The CPU stands in for a GPU")
    print(f"torch {torch.__version__}, Triton {triton.__version__}, transformers {transformers.__version__}")
    if torch.cuda.device_count() == 1:
        print("With one GPU, ranks are compared in one process, and NCCL has a group of one. No server has shards.")
    size, side = (1 << 31, 8192) if ON_GPU else (1 << 20, 64)
    source, target = (torch.randn(size, dtype=DTYPE, device=PLACE) for _ in range(2))
    square = torch.randn(side, side, dtype=DTYPE, device=PLACE)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source))
    rate = 10 * 2 * side**3 / seconds(lambda: [square @ square for _ in range(10)])
    print(
        f"A copy moves {bandwidth / 1e9:,.0f} GB/s, read and written. cuBLAS multiplies at {rate / 1e12:,.0f} TFLOP/s."
    )
    (work / "card.json").write_text(json.dumps([bandwidth, rate]))


def report_stream(shape, work, each):
    """Only the weights count as read."""
    share = 2 * sum(shapes.sizes(shape)) / each / json.loads((work / "card.json").read_text())[0]
    print(
        f"One stream: {1 / each:,.0f} tokens/s, {share:.0%} of the bandwidth; the target is {TARGETS.get(shape, 0):.0%}"
    )


def report_prefill(shape, work, elapsed):
    """Only the layers' matrices count as computed, and attention does not."""
    share = 2 * shapes.sizes(shape)[0] * LONG / elapsed / json.loads((work / "card.json").read_text())[1]
    print(f"Prompts of {LONG:,}: {LONG / elapsed:,.0f} tokens/s, {share:.0%} of the matrix rate; the target is 65%")


def serve(shape, work):
    folder, rng = shapes.checkpoint(shape, work, DTYPE, PLACE), random.Random(0)

    def ask(prompt, output, **fields):
        return request(rng.choices(range(3, 400), k=prompt), max_new_tokens=output, ignore_eos=True, **fields)

    def between_tokens(prompt=PROMPT, **fields):
        times = [time.perf_counter() for _ in server.stub.GenerateStream(ask(prompt, OUTPUT, **fields))]
        return (times[-1] - times[0]) / (OUTPUT - 1)

    def all_at_once(count, *lengths, **fields):
        batch, start = (
            pb.GenerateBatchRequest(requests=[ask(*lengths, **fields) for _ in range(count)]),
            time.monotonic(),
        )
        server.stub.GenerateBatch(batch)
        return time.monotonic() - start

    start, sampled = time.monotonic(), {"temperature": 0.8, "top_p": 0.95}
    checked = [ask(length, CHECKED, logprobs=True, seed=1, **sampled) for length in (PROMPT, LONG, FAR)]
    flags = "--backend", "triton", "--device", PLACE, "--max-concurrent-requests", max(STREAMS) + len(checked)
    with Server(folder, *flags, "--max-total-tokens", FAR + 2 * CHECKED + OUTPUT) as server:
        print(f"Ready in {time.monotonic() - start:.0f} s. {server.log('The KV pool holds')['message']}.")
        print(
            *(log["message"] for log in server.logs() if log["message"].startswith(("Prepared", "A product"))), sep="\n"
        )
        alone = [server.stub.Generate(one) for one in checked]
        report_stream(shape, work, statistics.median(between_tokens() for _ in range(3)))
        print(f"One stream with top_p: {1 / between_tokens(**sampled):,.0f} tokens/s")
        print(f"One stream after {FAR:,} tokens: {1 / between_tokens(FAR):,.0f} tokens/s")
        report_prefill(shape, work, statistics.median(all_at_once(PROMPTS, LONG, 1) for _ in range(3)) / PROMPTS)
        for count in STREAMS:
            elapsed = all_at_once(count, PROMPT, OUTPUT, **sampled)
            print(f"{count} requests at once: {count * OUTPUT / elapsed:,.0f} tokens/s")
        # Another tenant has no cached prefix, so the prompts are computed again, in other chunks.
        crowd = [ask(rng.randint(1, PROMPT), rng.randint(1, OUTPUT), **sampled) for _ in range(max(STREAMS))]
        batch = pb.GenerateBatchRequest(requests=[*crowd[::2], *checked, *crowd[1::2]])
        crowded = server.stub.GenerateBatch(batch, metadata=[("x-tenant-id", "other")]).responses[len(crowd[::2]) :]
        assert list(map(bits, crowded[: len(alone)])) == list(map(bits, alone)), "a crowd changed the bits"
        print(f"After {PROMPT}, {LONG:,} and {FAR:,} tokens, a reply has the same bits alone and among {len(crowd)}")
    compare(
        folder, [([*one.prompt_token_ids.ids], reply.choices[0]) for one, reply in zip(checked, alone, strict=True)]
    )


@torch.no_grad()
def compare(folder, replies):
    """With transformers in float32. Its own error in the served dtype is the yardstick."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE, device_map=PLACE)

    def logprobs():
        found = []
        for prompt, reply in replies:
            ids = torch.tensor([[*prompt, *reply.token_ids]], device=PLACE)
            # In float32, torch's attention for grouped heads would hold every score at once.
            with mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False):
                logits = peer(ids[:, :-1], logits_to_keep=CHECKED, use_cache=False).logits[0].float()
            found.append(logits.log_softmax(1).gather(1, ids[0, -CHECKED:, None]).flatten().cpu())
        return torch.stack(found)

    theirs, ours = logprobs(), torch.tensor([[token.logprob for token in reply.tokens] for _, reply in replies])
    peer.float()
    right = logprobs()
    for (prompt, _), *errors in zip(replies, *((one - right).abs().mean(1) for one in (ours, theirs)), strict=True):
        print(f"After {len(prompt):,} tokens, a logprob errs by {errors[0]:.4f}, and transformers' by {errors[1]:.4f}")
        assert errors[0] <= max(2 * errors[1], 1e-3), "the output is not accurate"


def load(shape, work):
    limits = Limits(FAR, FAR + BLOCK_TOKENS, LONG, 0, max(STREAMS), LONG, LONG)
    backend = TritonBackend(device(), DTYPE, limits, limits.step_rows(encoder=False), adapters=False)
    served, _ = transformer(shapes.description(shape, work, DTYPE, PLACE), backend, limits)
    backend.finish_loading()
    backend.make_pool((FAR + max(STREAMS) * 2 * PROMPT) // BLOCK_TOKENS + max(STREAMS))
    for cache in backend._caches:
        cache.normal_()
    return served, backend


def step(shape, work):
    """The same steps with cuBLAS for every product. It is spared what ours fuse in: the activation and the addition."""
    multiply, scratch = Products.multiply, {}

    def switched(self, one, tile, rows, adapters=None):
        if not scratch:
            return multiply(self, one, tile, rows, adapters)
        result = scratch["all"][: rows * one.matrix.outputs].view(rows, -1)
        return torch.mm(one.x[:rows], one.matrix.values.T, out=result)

    def run(spans):
        rows = sum(span.length for span in spans)
        for _ in range(REPEATS):
            served.forward([5 + row % 300 for row in range(rows)], spans, len(spans))
            draws = [Draw(GREEDY, 0, np.zeros(0, np.int32), 0, [], None)] * len(spans)
            backend.sample(served.logits(list(range(rows - len(spans), rows))), draws)

    Products.multiply = switched
    served, backend = load(shape, work)
    held = PROMPT // BLOCK_TOKENS + 1
    steps = {f"A prompt of {LONG:,}": [Span(0, LONG, [range(LONG // BLOCK_TOKENS + 1)])]}
    for count in 1, *STREAMS:
        steps[f"{count} streams"] = [Span(PROMPT, 1, [range(at * held, (at + 1) * held)]) for at in range(count)]
    times = defaultdict(list)

    def measure():
        backend.capture([1, *STREAMS])
        for name, spans in steps.items():
            times[name].append(seconds(partial(run, spans)) / REPEATS)

    measure()
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as waits:
            for spans in steps.values():
                run(spans)
        torch.cuda.set_sync_debug_mode("default")
        print("Places where a step waits for the device:", {f"{one.filename}:{one.lineno}" for one in waits} or "none")
    scratch["all"] = torch.empty(LONG * 32768 if ON_GPU else LONG * 400, dtype=DTYPE, device=PLACE)
    measure()
    for name, (ours, theirs) in times.items():
        cost = f"{ours / theirs - 1:+.0%}; the target is under +10%"
        print(f"{name}: {ours * 1e3:.2f} ms, and {theirs * 1e3:.2f} with cuBLAS: {cost}")


def tiles(shape, work):
    """For tuning: microseconds for each product. The layers take turns, so that no matrix stays in the cache."""
    (_, backend), every = load(shape, work), tiling.candidates(DTYPE)
    print("inputs, outputs, rows:", *(tuple(tile) for tile in every), "(* is in use)")
    for variant in backend.tuner.variants.values():
        matrix = variant.uses[0].matrix
        for rows in (one for one in (1, *STREAMS, LONG) if one <= len(variant.uses[0].out)):
            cells = []
            for tile in every:

                def multiply(tile=tile, rows=rows, uses=variant.uses):
                    for one in uses:
                        backend.products.multiply(one, tile, rows)

                multiply()
                each = seconds(device().record(multiply)) / len(variant.uses)
                cells.append(f"{each * 1e6:9,.1f}" + " *"[tile == variant.tile(rows)])
            print(f"{matrix.inputs:6} {matrix.outputs:6} {rows:5}:", *cells)


@torch.no_grad()
def compiled_transformers(shape, work):
    """With a static cache, `generate` compiles its decoding step. The prompt's is compiled here."""
    peer = transformers.AutoModelForCausalLM.from_pretrained(shapes.checkpoint(shape, work, DTYPE, PLACE), dtype=DTYPE)
    peer, ids = peer.to(PLACE), torch.randint(3, 400, (1, LONG), device=PLACE)

    def generate(tokens):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0, "do_sample": False}
        return seconds(lambda: peer.generate(ids[:, :PROMPT], cache_implementation="static", **options))

    longer, shorter = generate(OUTPUT // 2 + 1), generate(1)  # The longer first, so that its cache serves both.
    report_stream(shape, work, (longer - shorter) / (OUTPUT // 2))
    forward = torch.compile(peer, disable=not ON_GPU)
    report_prefill(shape, work, seconds(lambda: forward(ids, logits_to_keep=1, use_cache=False)))


if __name__ == "__main__":
    parts = {"card": card, "serve": serve, "step": step, "tiles": tiles, "transformers": compiled_transformers}
    parts[sys.argv[1]](sys.argv[2], Path(sys.argv[3]))
