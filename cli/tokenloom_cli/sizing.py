"""Derives threads and limits from the model and the machine, and refuses those that cannot work."""

from dataclasses import dataclass

from tokenloom_cli.machine import Machine
from tokenloom_cli.settings import Dtype, Settings
from tokenloom_common.config import BLOCK_TOKENS, Limits
from tokenloom_common.errors import FatalError
from tokenloom_server.config import LOGIT_ROWS
from tokenloom_server.models.description import Architecture, Description
from tokenloom_server.sharding import kv_heads_for, length, split

# What the interpreters and their libraries take: the launcher with the router, and each shard.
_ROUTER_BYTES = 300_000_000
_SHARD_BYTES = 300_000_000
# Of the memory left after the weights, the default pool takes at most this share.
_POOL_SHARE = 0.8
# More cached tokens than this for each thread would hold more streams than the thread can keep moving.
_POOL_TOKENS_PER_THREAD = 8192
# Multiply-adds for each thread in a step of prompt tokens: about half a second, which running streams wait out.
_PREFILL_WORK_PER_THREAD = 90e9
_PREFILL_RANGE = 128, 2048


@dataclass(frozen=True)
class Sizing:
    threads: int  # For each shard.
    spin: bool
    limits: Limits
    pool_bytes: int


def plan(settings: Settings, description: Description, dtype: Dtype, machine: Machine) -> Sizing:
    architecture, shards = description.architecture, settings.num_shard
    if shards > architecture.heads:
        raise FatalError(f"--num-shard is {shards}, but the model has only {architecture.heads} attention heads")
    threads = settings.threads or max(1, machine.cores // shards)
    working = min(threads * shards, machine.cores)

    affordable = int(_PREFILL_WORK_PER_THREAD * working / description.active_parameter_count()) // 64 * 64
    prefill = settings.max_batch_prefill_tokens or min(max(affordable, _PREFILL_RANGE[0]), _PREFILL_RANGE[1])
    itemsize = 4 if dtype is Dtype.float32 else 2
    total = _asked_total(settings, architecture.context)
    longest = total or architecture.context
    fixed = _fixed_bytes(description, itemsize, shards, prefill + settings.max_concurrent_requests, longest)
    token_bytes = _kv_bytes_per_token(architecture, itemsize, shards)
    spare_tokens = (machine.memory - fixed) // token_bytes

    pool = settings.max_batch_total_tokens
    if pool is None:
        useful = min(settings.max_concurrent_requests * longest, max(2 * longest, _POOL_TOKENS_PER_THREAD * working))
        pool = max(min(useful, int(_POOL_SHARE * spare_tokens)), total or (settings.max_input_tokens or 1) + 1)
    pool = -(-pool // BLOCK_TOKENS) * BLOCK_TOKENS
    if pool > spare_tokens:
        raise FatalError(
            f"too little memory: the weights and buffers need {fixed / 1e9:.1f} GB and a KV pool of {pool:,} tokens "
            f"{pool * token_bytes / 1e9:.1f} GB, but {machine.memory / 1e9:.1f} GB is available; lower "
            "--max-batch-total-tokens or --max-total-tokens, or use a smaller model or --dtype"
        )

    total = total or min(architecture.context, pool)
    if total > pool:
        raise FatalError(f"--max-total-tokens is {total}, but --max-batch-total-tokens holds only {pool}")
    max_input = settings.max_input_tokens or total - 1
    if max_input >= total:
        raise FatalError(f"--max-input-tokens is {max_input}, but must be below the total of {total} tokens")
    limits = Limits(max_input, total, prefill, pool, settings.max_concurrent_requests)
    return Sizing(threads, threads * shards <= machine.cores, limits, pool * token_bytes)


def _asked_total(settings: Settings, context: int) -> int | None:
    if settings.max_total_tokens and settings.max_total_tokens > context:
        raise FatalError(f"--max-total-tokens is {settings.max_total_tokens}, but the model's context is {context}")
    return settings.max_total_tokens


def _fixed_bytes(description: Description, itemsize: int, shards: int, rows: int, positions: int) -> int:
    model = description.architecture
    # Several shards keep a tied table twice, and loading holds one more matrix for a moment.
    weights = (description.parameter_count() + 2 * model.vocab_size * model.hidden) * itemsize
    row = 4 * model.hidden + 2 * (model.heads + model.kv_heads) * model.head_dim + model.mlp
    if model.experts:
        row += model.experts.active * (2 * model.hidden + model.experts.mlp)
    buffers = 4 * (rows * row + LOGIT_ROWS * model.vocab_size)
    # Each rotary table, and as much as five more while one is being made.
    buffers += (len({layer.rotary for layer in model.layers}) + 5) * 4 * positions * model.head_dim
    return weights + _ROUTER_BYTES + shards * (_SHARD_BYTES + buffers)


def _kv_bytes_per_token(model: Architecture, itemsize: int, shards: int) -> int:
    kv_heads = sum(length(kv_heads_for(heads, model)) for heads in split(model.heads, shards))
    padded_head_dim = -(-model.head_dim // 16) * 16
    return 2 * len(model.layers) * kv_heads * padded_head_dim * itemsize
