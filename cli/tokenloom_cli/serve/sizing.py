"""Derives threads and limits from the model and the machine, and refuses those that cannot work."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom_cli.serve.devices import Card
from tokenloom_cli.serve.machine import Machine
from tokenloom_common.cache import BLOCK_TOKENS, pool_tokens_for
from tokenloom_common.config import Limits
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend, Settings
from tokenloom_model.footprint import Footprint

# What the interpreters and their libraries take: the launcher with the router, and each shard.
_ROUTER_BYTES = 300_000_000
_SHARD_BYTES = 300_000_000
# Of the memory left after the weights, the default pool takes at most this share.
_POOL_SHARE = 0.8
# More cached tokens than this for each thread would hold more streams than the thread can keep moving.
_POOL_TOKENS_PER_THREAD = 8192
# Recurrent states: a sequence's own, and snapshots of its prompt and its reply. They take at most this share of the
# memory left after the weights. The least is enough for one sequence to start from a snapshot.
_STATES_PER_REQUEST, _STATES_PER_THREAD, _STATE_SHARE, _LEAST_STATES = 4, 64, 0.4, 2
# Multiply-adds for each thread in a step of prompt tokens: under a second, which running streams wait out.
_PREFILL_WORK_PER_THREAD = 90e9
_NARROW_SPEEDUP = 2  # Of AVX-512's bfloat16 and integer products over all others.
_PREFILL_RANGE = 128, 2048
# Encoders are small, so their activations leave the processor's caches long before a step takes too long.
_POOLED_ROWS_PER_THREAD = 256
# On a GPU: the driver's context and a step's temporary buffers, a budget that fills the tensor cores, and threads that
# only load the weights.
_CARD_BYTES = 1_900_000_000
_CARD_PREFILL = 4096
_CARD_THREADS = 8


@dataclass(frozen=True)
class Sizing:
    threads: int  # For each shard.
    spin: bool
    limits: Limits
    doubling_depth: int  # As in `Footprint`. 0 if a given budget counts every token alike.
    pool_range: tuple[int, int] | None  # In tokens, if the shards size the pool.  `limits` then has an estimate.
    pool_bytes: int
    spare_bytes: int  # What a full pool leaves.


def plan(
    settings: Settings,
    model: Footprint,
    decoder_start: int,
    machine: Machine,
    narrow: bool = True,
    cards: Sequence[Card] = (),
) -> Sizing:
    """`decoder_start` counts the tokens that an encoder-decoder's decoder begins with.

    `narrow` says whether the matrices run on AVX-512's bfloat16 or integer products. With `cards`, it is their
    memory that counts.
    """
    shards = settings.shards
    if shards > model.heads:
        raise FatalError(f"--num-shard is {shards}, but the model has only {model.heads} attention heads")
    threads = settings.threads or max(1, machine.cores // shards)
    memory, fraction = machine.memory, settings.cuda_memory_fraction
    if cards:
        memory = shards * min(min(card.free, int(fraction * card.total)) for card in cards)
        threads = settings.threads or min(threads, _CARD_THREADS)
    working = min(threads * shards, machine.cores)

    work = _PREFILL_WORK_PER_THREAD * working / (1 if narrow else _NARROW_SPEEDUP)
    affordable = int(work / model.active_parameters) // 64 * 64
    affordable = affordable if model.generates else min(affordable, _POOLED_ROWS_PER_THREAD * working)
    affordable = _CARD_PREFILL if cards else min(max(affordable, _PREFILL_RANGE[0]), _PREFILL_RANGE[1])
    prefill = settings.max_batch_prefill_tokens or max(affordable, model.least_step)
    if prefill < model.least_step:
        raise FatalError(
            f"--max-batch-prefill-tokens is {prefill}, but this model computes an image's {model.least_step} tokens "
            "together; raise it, or switch images off with --max-image-tokens 0"
        )
    context, total = model.source_context + model.context, settings.max_total_tokens
    if total and total > context:
        raise FatalError(f"--max-total-tokens is {total}, but the model's context is {context}")
    longest = total or context
    fixed = shards * _CARD_BYTES if cards else _ROUTER_BYTES + shards * _SHARD_BYTES
    fixed += model.fixed_bytes + longest * model.position_bytes
    fixed += (prefill + settings.max_concurrent_requests) * model.row_bytes
    states = 0
    if model.state_bytes:
        useful = _STATES_PER_REQUEST * settings.max_concurrent_requests
        useful = useful if cards else min(useful, _STATES_PER_THREAD * working)
        states = max(_LEAST_STATES, min(useful, int(_STATE_SHARE * (memory - fixed)) // model.state_bytes))
        fixed += states * model.state_bytes
    spare_tokens = (memory - fixed) // model.token_bytes
    # A source's last block may be almost empty, and the decoder's first tokens are no part of the total.
    slack = 2 * BLOCK_TOKENS if model.source_context else 0

    def needed(tokens: int) -> int:
        """Of the pool, by one sequence. Windowed layers hold only a part of a long one."""
        return min(tokens, pool_tokens_for(model.cache_groups, tokens, prefill))

    pool = settings.max_batch_total_tokens
    if pool is None:
        useful = settings.max_concurrent_requests * needed(longest)
        if not cards:
            useful = min(useful, max(2 * needed(longest), _POOL_TOKENS_PER_THREAD * working))
        least = total or (settings.max_input_tokens or 1) + 1
        pool = max(min(useful + slack, int(_POOL_SHARE * spare_tokens)), needed(least) + slack)
    pool = -(-pool // BLOCK_TOKENS) * BLOCK_TOKENS
    pool_bytes = pool * model.token_bytes
    if pool > spare_tokens:
        more = ", or raise --cuda-memory-fraction or --num-shard" if cards else ""
        raise FatalError(
            f"too little memory: the weights and buffers need {fixed / 1e9:.1f} GB and a KV pool of {pool:,} tokens "
            f"{pool_bytes / 1e9:.1f} GB, but {memory / 1e9:.1f} GB is available; lower "
            f"--max-batch-total-tokens or --max-total-tokens, or use a smaller model or --dtype{more}"
        )

    room = bisect_right(range(1, context + 1), pool - slack, key=needed)  # The longest sequence that fits.
    total = total or max(2, room)
    if total > room:
        raise FatalError(
            f"--max-total-tokens is {total}, but --max-batch-total-tokens holds only {room} of one request"
        )
    # A model that generates nothing needs no room for it.
    max_input = _max_input(settings.max_input_tokens, total if model.generates else total + 1, model.source_context)
    limits = Limits(
        max_input_tokens=max_input,
        max_total_tokens=total,
        max_batch_prefill_tokens=prefill,
        max_batch_total_tokens=pool,
        max_concurrent_requests=settings.max_concurrent_requests,
        max_output_tokens=min(total - 1, model.context - decoder_start) if model.generates else 0,
        max_prompt_logprobs_tokens=min(max_input, model.scored_context),
        state_slots=states,
    )
    depth = 0 if settings.max_batch_prefill_tokens else model.doubling_depth
    pool_range, spare_bytes = None, memory - fixed - pool_bytes
    if settings.backend is Backend.triton and settings.max_batch_total_tokens is None:
        pool_range = needed(total) + slack, settings.max_concurrent_requests * (needed(total) + slack)
        if cards:  # The pool may take all but what the fraction leaves.
            unused = max(0, memory - fixed - pool_range[1] * model.token_bytes)
            spare_bytes = unused + shards * min(card.free for card in cards) - memory
    return Sizing(threads, threads * shards <= machine.cores, limits, depth, pool_range, pool_bytes, spare_bytes)


def _max_input(asked: int | None, total: int, source_context: int) -> int:
    if asked and asked >= total:
        raise FatalError(
            f"--max-input-tokens is {asked}, but must be below the total of {total} tokens; see --max-total-tokens"
        )
    if asked and 0 < source_context < asked:
        hint = "a model with relative positions takes more when --max-total-tokens is set"
        raise FatalError(f"--max-input-tokens is {asked}, but the encoder's context is {source_context}; {hint}")
    return asked or min(total - 1, source_context or total)
