"""Packs a step's draws for the sampling kernel, and reads what it drew."""

import math
import struct
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import next_power_of_2

from tokenloom_common.decoding import Sampling
from tokenloom_server.backends.interface import Draw, Drawn, Score
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels.sampler import BINS, OPTIONS, SCALE, TOP, real_options, sample

# A row's options, in the kernel's order: those that change with every token, and those that last.
_CHANGING = struct.Struct(f"<Q{TOP.value - 2}i")
_LASTING = struct.Struct(f"<{SCALE.value - TOP.value}i{OPTIONS.value - SCALE.value}f")
_NO_LISTS = struct.Struct(f"<Q{4 * (TOP.value - 2)}x")
_BLOCK = 8192


class _Lasting(NamedTuple):
    sampling: Sampling
    top_logprobs: int | None
    adjusted_top: bool
    packed: bytes
    adjusts: bool  # Whether it has a bias or a penalty.


class GpuSampler:
    def __init__(self, device: Device, latest: Tensor, rows: int) -> None:
        self._device, self._latest, self._rows = device, latest, rows
        # Made once: torch would keep the memory of every size of step that it has seen.
        self._scratch = torch.empty(2, 0, device=device.place)
        self._histograms = torch.empty(rows, BINS.value, dtype=torch.int64, device=device.place)
        self._lasting: dict[int, _Lasting] = {}  # By slot.

    def start(self, logits: Tensor, draws: list[Draw | Score]) -> Iterator[Drawn | None]:
        vocab, stride = logits.shape[1], logits.stride(0)
        if self._scratch.shape[1] < self._rows * stride:
            self._scratch = logits.new_empty(2, self._rows * stride)
        words = self._pack(draws, vocab)
        tops = words[TOP.value : len(draws) * OPTIONS.value : OPTIONS.value].tolist()
        options = torch.empty(len(words), dtype=torch.int32, device=self._device.place)
        self._device.upload(torch.from_numpy(words), options)
        results = options.new_empty(len(draws), 2 + 2 * max(0, *tops))
        scratch = self._scratch[0], self._scratch[1].view(torch.int32), self._histograms
        block = min(next_power_of_2(vocab), _BLOCK)
        arguments = logits, stride, options, *scratch, self._latest, results, results.stride(0)
        self._device.launch(sample, (len(draws),), *arguments, VOCAB=vocab, BLOCK=block, num_warps=max(block // 512, 4))
        return _read(self._device.download(results), tops)

    def _pack(self, draws: list[Draw | Score], vocab: int) -> NDArray[np.int32]:
        options, lists, known = bytearray(), bytearray(), self._lasting
        for draw in draws:
            if isinstance(draw, Score):
                options += _NO_LISTS.pack(0)
                options += _LASTING.pack(
                    min(draw.top_logprobs, vocab), draw.target, *[0] * (OPTIONS.value - TOP.value - 2)
                )
                continue
            sampling, key, _, _, banned, top_logprobs, mask, slot, _, adjusted_top = draw
            one = known.get(slot)
            if not (one and one[0] is sampling and one[1] == top_logprobs and one[2] == adjusted_top):
                one = known[slot] = _lasting(draw, vocab)
            if one.adjusts or banned or mask:
                at = len(draws) * OPTIONS.value + len(lists) // 4
                options += _CHANGING.pack(key, *_append_lists(lists, at, draw))
            else:
                options += _NO_LISTS.pack(key)
            options += one.packed
        return np.frombuffer(options + lists, np.int32)


def _lasting(draw: Draw, vocab: int) -> _Lasting:
    sampling, top = draw.sampling, -1 if draw.top_logprobs is None else min(draw.top_logprobs, vocab)
    packed = _LASTING.pack(top, -1, draw.slot, draw.adjusted_top, *real_options(sampling, vocab))
    adjusts = bool(sampling.logit_bias) or sampling.penalized
    return _Lasting(sampling, draw.top_logprobs, draw.adjusted_top, packed, adjusts)


def _append_lists(lists: bytearray, at: int, draw: Draw) -> tuple[int, ...]:
    """Returns the options from CARRIED to MASKED."""
    sampling, penalized = draw.sampling, draw.sampling.penalized
    history = draw.history if penalized else draw.history[:0]
    lists += array("i", [id for id, _ in sampling.logit_bias])
    lists += array("f", [bias for _, bias in sampling.logit_bias])
    lists += history.tobytes()
    lists += array("i", draw.banned)
    lists += draw.mask + bytes(-len(draw.mask) % 4)
    lengths = len(sampling.logit_bias), len(history), draw.prompt_length, len(draw.banned)
    return penalized and draw.carried, at, *lengths, bool(draw.mask)


def _read(wait: Callable[[], Tensor], tops: list[int]) -> Iterator[Drawn | None]:
    results = wait().numpy()
    ids, logprobs = results[:, ::2], results.view(np.float32)[:, 1::2]
    for row, (token, top) in enumerate(zip(ids[:, 0].tolist(), tops, strict=True)):
        if token < 0:
            yield None
        elif top < 0:
            yield token, 0.0, []
        else:
            logprob, *top_logprobs = logprobs[row, : 1 + top].tolist()
            likeliest = zip(ids[row, 1 : 1 + top].tolist(), top_logprobs, strict=True)
            yield token, logprob, [one for one in likeliest if one[1] > -math.inf]
