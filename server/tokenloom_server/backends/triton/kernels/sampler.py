"""Sampling. One program has a whole row, and every option is a value at run time, so no request compiles anything.

A token's surprise is log2 of the best token's weight over its own. Each filter is then a bound on the surprise, or on
its distance from a center, which a radix selection finds in three passes. Nothing is sorted. The selection adds up
integers, so the order of its atomic additions changes nothing.
"""

import math

import triton
import triton.language as tl

from tokenloom_common.decoding import Sampling
from tokenloom_server.backends.triton.kernels.overlap import follow

# A row's options are int32 and then float32. Its lists lie one after another, from LISTS on. If that is 0, nothing
# adjusts its logits. The options from TOP on stay the same while a sequence runs.
KEY_LOW, KEY_HIGH, CARRIED, LISTS, BIASES, HISTORY, PROMPT, BANS, MASKED, TOP, TARGET, SLOT, ADJUSTED_TOP = (
    tl.constexpr(field) for field in range(13)
)
SCALE, TOP_K, TOP_P, MOST_SURPRISE, TYPICAL_P, REPETITION, FREQUENCY, PRESENCE, OPTIONS = (
    tl.constexpr(field) for field in range(13, 22)
)
DIGIT_BITS = tl.constexpr(12)
BINS = tl.constexpr(1 << DIGIT_BITS.value)
LARGEST = tl.constexpr(3.4028234663852886e38)
_INFINITY = tl.constexpr(float("inf"))
_NONE = tl.constexpr(1 << 30)
_UNIT = tl.constexpr(2.0**40)  # The best token's weight, as an integer.


def real_options(sampling: Sampling, vocab: int) -> tuple[float, ...]:
    """A row's options from SCALE on."""
    largest = LARGEST.value
    # Neither zero nor infinite, since it multiplies both zero and a banned token's infinity.
    scale = min(max(math.log2(math.e) / sampling.temperature, 1e-30), largest) if sampling.temperature else 0
    most_surprise = abs(math.log2(sampling.min_p)) if sampling.min_p else largest
    filters = sampling.top_k if sampling.top_k < vocab else 0, sampling.top_p, most_surprise, sampling.typical_p
    repetition = min(max(sampling.repetition_penalty, 1e-37), 1e37)  # A GPU's division flushes what lies beyond.
    return scale, *filters, repetition, sampling.frequency_penalty, sampling.presence_penalty


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, _NONE))


@triton.jit
def _best_after(
    row: tl.tensor, last: tl.tensor, last_id: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next value and its id, in the order of the highest first, and among equals the lowest id."""
    peaks, peak_ids = tl.full([BLOCK], -_INFINITY, tl.float32), tl.full([BLOCK], _NONE, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB, -_INFINITY)
        better = (values > peaks) & ((values < last) | ((values == last) & (ids > last_id)))
        peaks, peak_ids = tl.where(better, values, peaks), tl.where(better, ids, peak_ids)
    best, id = _first_best(peaks, peak_ids)
    return best, id


@triton.jit
def _penalize(
    row: tl.tensor,
    seen: tl.tensor,
    history: tl.tensor,
    options: tl.tensor,
    latest: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`seen` gets 1 for a token of the prompt, and 2 for each time in the output."""
    length, prompt_length = tl.load(options + HISTORY), tl.load(options + PROMPT)
    carried = tl.load(latest + tl.load(options + SLOT), tl.load(options + CARRIED) != 0, -1)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(seen + ids, tl.where(ids == carried, 2, 0), ids < VOCAB)
    tl.debug_barrier()
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        entries = seen + tl.load(history + at, at < length, 0)
        tl.atomic_or(entries, 1, at < prompt_length, sem="relaxed")
        tl.atomic_add(entries, 2, (at >= prompt_length) & (at < length), sem="relaxed")
    tl.debug_barrier()
    repetition, frequency, presence = _real(options + REPETITION), _real(options + FREQUENCY), _real(options + PRESENCE)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        marks = tl.load(seen + ids, ids < VOCAB, 0, volatile=True)
        values = tl.load(row + ids, ids < VOCAB, 0.0)
        values = tl.where(values > 0, values / repetition, values * repetition)
        values -= tl.where(marks > 1, frequency * (marks >> 1) + presence, 0.0)
        tl.store(row + ids, tl.minimum(tl.maximum(values, -LARGEST), LARGEST), marks > 0)
    tl.debug_barrier()


@triton.jit
def _adjust(
    logits: tl.tensor,
    row: tl.tensor,
    seen: tl.tensor,
    options: tl.tensor,
    lists: tl.tensor,
    latest: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the logits to `row`, with the biases, the penalties, the bans and the mask."""
    biases, bans = tl.load(options + BIASES), tl.load(options + BANS)
    history = lists + 2 * biases
    banned = history + tl.load(options + HISTORY)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(row + ids, tl.load(logits + ids, ids < VOCAB), ids < VOCAB)
    tl.debug_barrier()
    for start in range(0, biases, BLOCK):
        at = start + tl.arange(0, BLOCK)
        biased = row + tl.load(lists + at, at < biases, 0)
        bias = tl.load(lists + biases + at, at < biases, 0).to(tl.float32, bitcast=True)
        tl.store(biased, tl.load(biased, at < biases) + bias, at < biases)
    tl.debug_barrier()
    if tl.load(options + HISTORY) + tl.load(options + CARRIED) > 0:
        _penalize(row, seen, history, options, latest, VOCAB, BLOCK)
    for start in range(0, bans, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(row + tl.load(banned + at, at < bans, 0), -_INFINITY, at < bans)
    if tl.load(options + MASKED) != 0:
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            words = tl.load(banned + bans + ids // 32, ids < VOCAB, -1)
            tl.store(row + ids, -_INFINITY, (words >> ids % 32) & 1 == 0)
    tl.debug_barrier()


@triton.jit
def _moments(
    row: tl.tensor, peak: tl.tensor, scale: tl.tensor, limit: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The total weight and the mean surprise of the tokens whose surprise is at most `limit`."""
    weights, surprises = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        surprise = (peak - tl.load(row + ids, ids < VOCAB, -_INFINITY)) * scale
        weights += tl.where(surprise <= limit, tl.exp2(-surprise), 0.0)
        surprises += tl.where(surprise <= limit, tl.exp2(-surprise) * surprise, 0.0)
    return tl.sum(weights), tl.sum(surprises) / tl.sum(weights)


@triton.jit
def _bin(digit: tl.tensor) -> tl.tensor:
    """Neighbouring digits go to different cache lines, whose atomic additions can then run side by side."""
    return digit * 33 & BINS - 1


@triton.jit
def _radius(
    row: tl.tensor,
    histogram: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    limit: tl.tensor,
    center: tl.tensor,
    wanted: tl.tensor,
    COUNTING: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The least around `center` that holds the `wanted` count of tokens, or share of their weight, and one token.

    Only tokens whose surprise is at most `limit` count. Each pass finds the next digit of the radius's bits.
    """
    found, needed, digits = tl.full([], 0, tl.int32), tl.full([], 0, tl.int64), tl.arange(0, BINS)
    for known in range(31, 0, -DIGIT_BITS):
        shift = tl.maximum(known - DIGIT_BITS, 0)
        tl.store(histogram + digits, 0)
        tl.debug_barrier()
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            surprise = (peak - tl.load(row + ids, ids < VOCAB, -_INFINITY)) * scale
            bits = tl.abs(surprise - center).to(tl.int32, bitcast=True)
            mass = tl.full([BLOCK], 1, tl.int64) if COUNTING else (tl.exp2(-surprise) * _UNIT).to(tl.int64)
            counted = (surprise <= limit) & (bits >> known == found >> known) & (mass > 0)
            tl.atomic_add(histogram + _bin(bits >> shift), mass, counted, sem="relaxed")
        tl.debug_barrier()
        masses = tl.load(histogram + _bin(digits), volatile=True)
        if known == 31:
            total = tl.sum(masses)
            needed = (wanted if COUNTING else tl.ceil(wanted.to(tl.float64) * total.to(tl.float64))).to(tl.int64)
            needed = tl.maximum(tl.minimum(needed, total), 1)
        short = tl.cumsum(masses, 0) < needed
        found |= tl.sum(short.to(tl.int32)) << shift
        needed -= tl.sum(tl.where(short, masses, 0))
        tl.debug_barrier()
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _draw(
    row: tl.tensor, histogram: tl.tensor, peak: tl.tensor, options: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    scale, top_k, top_p = _real(options + SCALE), _real(options + TOP_K), _real(options + TOP_P)
    limit, center = tl.full([], LARGEST, tl.float32), tl.full([], 0, tl.float32)
    radius = limit
    if top_k > 0:
        limit = _radius(row, histogram, peak, scale, limit, center, top_k, True, VOCAB, BLOCK)
    if top_p < 1:
        limit = _radius(row, histogram, peak, scale, limit, center, top_p, False, VOCAB, BLOCK)
    limit, typical_p = tl.minimum(limit, _real(options + MOST_SURPRISE)), _real(options + TYPICAL_P)
    if typical_p < 1:
        _total, center = _moments(row, peak, scale, limit, VOCAB, BLOCK)
        radius = _radius(row, histogram, peak, scale, limit, center, typical_p, False, VOCAB, BLOCK)

    # An exponential race: each token waits -log(1 - u), with u hashed from the key and its id.
    key_low, key_high = tl.load(options + KEY_LOW).to(tl.uint32), tl.load(options + KEY_HIGH).to(tl.uint32)
    speeds, winners = tl.full([BLOCK], -1, tl.float32), tl.full([BLOCK], _NONE, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        surprise = (peak - tl.load(row + ids, ids < VOCAB, -_INFINITY)) * scale
        u = (_mixed(_mixed(ids.to(tl.uint32) ^ key_low) + key_high).to(tl.float32) + 0.5) * 2.3283064365386963e-10
        # The winners are the small ones, whose digits 1 - u would lose.
        wait = tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u))
        speed = tl.exp2(-surprise) / wait
        faster = (speed > speeds) & (surprise <= limit) & (tl.abs(surprise - center) <= radius)
        speeds, winners = tl.where(faster, speed, speeds), tl.where(faster, ids, winners)
    _, winner = _first_best(speeds, winners)
    return winner


@triton.jit(do_not_specialize=["result_stride"])
def sample(
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    all_options: tl.tensor,
    scratch: tl.tensor,
    all_seen: tl.tensor,
    histograms: tl.tensor,
    latest: tl.tensor,
    results: tl.tensor,
    result_stride: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A result is int32: the token or -1, the bits of its logprob, and then the same for each of the likeliest."""
    if OVERLAP:
        follow()
    index = tl.program_id(0).to(tl.int64)
    logits, options = all_logits + index * logits_stride, all_options + index * OPTIONS
    result, token = results + index * result_stride, tl.load(options + TARGET)
    peaks, peak_ids = tl.full([BLOCK], -_INFINITY, tl.float32), tl.full([BLOCK], _NONE, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + ids, ids < VOCAB, -LARGEST)
        values = tl.where(tl.abs(values) < _INFINITY, values, _INFINITY)  # So that the peak shows any fault.
        peaks, peak_ids = tl.maximum(peaks, values), tl.where(values > peaks, ids, peak_ids)
    peak, peak_id = _first_best(peaks, peak_ids)
    above_all, before_all, row = tl.full([], _INFINITY, tl.float32), tl.full([], -1, tl.int32), logits

    if peak == _INFINITY:
        token = before_all
    elif token < 0:
        best, token = peak, peak_id
        if tl.load(options + LISTS) != 0:
            row, seen = scratch + index * logits_stride, all_seen + index * logits_stride
            _adjust(logits, row, seen, options, all_options + tl.load(options + LISTS), latest, VOCAB, BLOCK)
            best, token = _best_after(row, above_all, before_all, VOCAB, BLOCK)
        if best == -_INFINITY:
            token = before_all
        elif _real(options + SCALE) > 0:
            token = _draw(row, histograms + index * BINS, best, options, VOCAB, BLOCK)
        # A step that is already on its way reads this, whether or not the draw failed.
        tl.store(latest + tl.load(options + SLOT), tl.maximum(token, 0))
    tl.store(result, token)

    if (token >= 0) & (tl.load(options + TOP) >= 0):
        total, _mean = _moments(logits, peak, 1.4426950408889634, LARGEST, VOCAB, BLOCK)
        log_total = tl.log(total)
        tl.store(result + 1, (tl.load(logits + token) - peak - log_total).to(tl.int32, bitcast=True))
        value, id, ranked = above_all, before_all, logits
        if tl.load(options + ADJUSTED_TOP) != 0:
            ranked = row
        for place in range(tl.load(options + TOP)):
            value, id = _best_after(ranked, value, id, VOCAB, BLOCK)
            tl.store(result + 2 + 2 * place, id)
            tl.store(result + 3 + 2 * place, (value - peak - log_total).to(tl.int32, bitcast=True))
