"""What the operations compute, in plain torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_model.parts import Activation
from tokenloom_server.backends.interface import Attention, Convolution, Norm, Recurrence, Router, Span
from tokenloom_server.backends.torch import kv_cache

ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "clamped_swiglu": lambda x: x.clamp(max=7) * torch.sigmoid(1.702 * x.clamp(max=7)),
}


@dataclass(frozen=True)
class Batch:
    rows: int
    ids: list[int]
    spans: Sequence[Span]
    positions: list[int]
    adapters: list[int]

    def by_span(self, x: Tensor) -> list[tuple[Span, Tensor]]:
        return list(zip(self.spans, torch.split(x[: self.rows], [span.length for span in self.spans]), strict=True))


def normalize(x: Tensor, norm: Norm) -> Tensor:
    groups = torch.unflatten(x, -1, (-1, norm.group or x.shape[-1]))
    if norm.centered:
        groups = groups - groups.mean(-1, keepdim=True)
    normed = functional.rms_norm(groups, [groups.shape[-1]], eps=norm.epsilon).flatten(-2) * norm.weight
    return normed if norm.bias is None else normed + norm.bias


def choose(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each row's weights and experts."""
    shares = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    scores = shares if router.choice_bias is None else shares + router.choice_bias
    if router.active_groups < router.groups:
        grouped = scores.view(len(scores), router.groups, -1)
        idle = grouped.topk(2).values.sum(2).topk(router.groups - router.active_groups, largest=False).indices
        scores = grouped.scatter(1, idle[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    chosen = scores.topk(router.active).indices
    weights = shares.gather(1, chosen)
    if router.normalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return weights if router.gains is None else weights * router.gains[chosen], chosen


def convolve(x: Tensor, layer: Convolution, span: Span) -> Tensor:
    past = len(layer.weights) - 1
    history = layer.states[span.state].view(past, -1) if span.start else x.new_zeros(past, x.shape[1])
    inputs = torch.cat([history, x])
    for end, slot in span.saves:
        layer.states[slot] = inputs[end - span.start :][:past].flatten()
    sums = (inputs.unfold(0, past + 1, 1) * layer.weights.T).sum(2)
    return ACTIVATIONS[layer.activation](sums if layer.bias is None else sums + layer.bias)


def recur(x: Tensor, controls: Tensor, layer: Recurrence, span: Span) -> Tensor:
    keys, own = layer.key_heads * layer.key_dim, (torch.arange(layer.heads) + layer.first_head) // layer.group
    query, key = (x[:, at : at + keys].view(len(x), -1, layer.key_dim)[:, own] for at in (0, keys))
    value = x[:, 2 * keys :].view(len(x), layer.heads, -1)
    strength = step = functional.softplus(controls[:, : layer.heads] + layer.step_bias).clamp(*layer.step_limits)
    if layer.delta:
        query, key = (one * (one.square().sum(2, keepdim=True) + 1e-6).rsqrt() for one in (query, key))
        query, strength = query / math.sqrt(layer.key_dim), controls[:, layer.heads :].sigmoid()
    fading, saves, outputs = (-layer.rates * step).exp(), dict(span.saves), []
    state = layer.states[span.state].view(layer.heads, layer.key_dim, -1)
    state = state if span.start else torch.zeros_like(state)
    for at in range(len(x)):
        state = state * fading[at, :, None, None]
        change = value[at] - torch.einsum("hk,hkv->hv", key[at], state) if layer.delta else value[at]
        state = state + torch.einsum("h,hk,hv->hkv", strength[at], key[at], change)
        outputs.append(torch.einsum("hk,hkv->hv", query[at], state))
        if (slot := saves.get(span.start + at + 1)) is not None:
            layer.states[slot] = state.flatten()
    return (torch.stack(outputs) + (0 if layer.skip is None else layer.skip[:, None] * value)).flatten(1)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cosine, sine = angles[:, None].chunk(2, dim=-1)
    first, second = x[..., : angles.shape[1]].chunk(2, dim=-1)
    return torch.cat(
        [first * cosine - second * sine, second * cosine + first * sine, x[..., angles.shape[1] :]], dim=-1
    )


def _prepare(x: Tensor, norm: Norm | None, attention: Attention, batch: Batch) -> Tensor:
    heads = x.view(batch.rows, -1, attention.head_dim)
    if norm:
        heads = normalize(heads, norm)
    if attention.rotary is not None:
        heads = _rotate(heads, attention.rotary[slice(batch.rows) if attention.rotary_by_row else batch.positions])
    return kv_cache.spread(heads) if attention.cache.dtype == torch.int8 else heads


def write_cache(keys_and_values: Tensor, attention: Attention, batch: Batch) -> None:
    keys, values = keys_and_values.chunk(2, dim=1)
    keys = _prepare(keys, attention.key_norm, attention, batch)  # [rows, kv_heads, head_dim]
    pairs = torch.stack([keys, values.view_as(keys)], dim=2)
    for span, own in batch.by_span(pairs):
        kv_cache.write(attention, *_slots(span.tables[attention.table], span.start + torch.arange(span.length)), own)


def attend(queries: Tensor, attention: Attention, batch: Batch) -> Tensor:
    queries = _prepare(queries, attention.query_norm, attention, batch)
    return torch.cat([_attend_span(query, attention, span) for span, query in batch.by_span(queries)])


def _attend_span(query: Tensor, attention: Attention, span: Span) -> Tensor:
    end = span.start + span.length
    window = attention.window or end
    context = torch.arange(max(0, span.start - window + 1), end if attention.causal else span.source_length)
    cached = kv_cache.read(attention, *_slots(span.tables[attention.table], context))
    kv_head_of = (torch.arange(attention.heads) + attention.first_head) // attention.group
    key, value = cached[:, kv_head_of].permute(2, 1, 0, 3)  # [heads, context, head_dim]

    scores = query.transpose(0, 1) @ key.mT * attention.scale  # [heads, queries, context]
    scores = soft_cap(scores, attention.soft_cap)
    distance = torch.arange(span.start, end)[:, None] - context
    if attention.slopes:
        scores -= torch.tensor(attention.slopes)[:, None, None] * distance
    if attention.distance_bias is not None:
        columns = attention.distance_bias.shape[1]
        scores += attention.distance_bias[:, (columns // 2 - distance).clamp(0, columns - 1)]
    if attention.causal:
        ahead = (distance < 0) & (context >= (span.source_length if attention.sees_source else 0))
        scores = scores.masked_fill((ahead | (distance >= window)).to(scores.device), -math.inf)
    elif attention.window:
        scores = scores.masked_fill((distance.abs() >= window).to(scores.device), -math.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, span.length, 1)], dim=2)
    return torch.matmul(scores.softmax(-1)[..., : len(context)], value).transpose(0, 1).flatten(1)


def _slots(blocks: Sequence[int], positions: Tensor) -> tuple[Tensor, Tensor]:
    return torch.tensor(blocks)[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
