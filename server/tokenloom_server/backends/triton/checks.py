"""What a start checks, so that a faulty compiler or device ends it, and never gives a caller wrong output."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.decoding import GREEDY, Sampling
from tokenloom_common.errors import FatalError
from tokenloom_server.backends.interface import Draw, Drawn, Score, Span
from tokenloom_server.backends.torch.sampler import sample_row
from tokenloom_server.backends.triton.program import Call, Launchers, TritonProgram
from tokenloom_server.backends.triton.trials import Side
from tokenloom_server.backends.triton.variants import like, variant_of

_KERNELS = {
    "add_positions": "take",
    "attention": "attend",
    "embed": "take",
    "expert_linear": "product_by_runs",
    "linear": "product",
    "route": "choose or sort",
    "select": "take",
    "soft_cap": "scale",
}
# An error is measured against its row's largest value. A miscompiled kernel errs by far more than rounding does.
_LEAST_TOLERANCE, _ROUNDINGS = 1e-3, 4
_LOGPROB_TOLERANCE = 1e-3


def check_kernels(launchers: Launchers, dtype: torch.dtype, calls: Iterable[Call]) -> int:
    """Each variant against the torch backend, and a row's bits alone and in a batch. Returns how many there are."""
    distinct = list({variant_of(call[:2]): call for call in calls}.values())
    if launchers.products.adapters:
        distinct += [call._replace(arguments=(*call.arguments, True)) for call in distinct if call.method == "linear"]
    ours, reference = (Side(one, dtype, launchers.device.place) for one in (launchers, None))
    # The router's kernels come first, since the experts' trials use them.
    for call in sorted(distinct, key=lambda call: call.method != "route"):
        (found, apart, columns, step), right = ours.run(call), reference.run(call).together
        # A checkpoint's own faults, and values beyond the dtype's range, are not the kernel's.
        finite = right.abs() < torch.finfo(dtype).max / 2
        errors, largest = (one.where(finite, 0).abs().amax(1) for one in (found[:, columns] - right, right))
        largest = largest.clamp(min=largest.mean())  # A row of few values may be near zero by chance.
        if not (errors <= largest * max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(dtype).eps, 2 * step)).all():
            raise _failure(call, f"differs from the torch backend by {(errors / largest).max():.1%}")
        if not all(_same(one, found[-len(one) :]) for one in apart):
            raise _failure(call, "gives a row other bits alone than in a batch")
    return len(distinct)


def check_graphs(programs: Sequence[TritonProgram], cache_groups: int, most_rows: int) -> None:
    """Each graph's replay against the same launches one by one, from the same random buffers."""
    most = max((size for one in programs for size in one.graph_sizes), default=0)
    arguments = (one for program in programs for call in program.calls for one in call.arguments)
    buffers = {(one.data_ptr(), one.shape): one[:most] for one in arguments if isinstance(one, Tensor)}
    kept = [(one, one.clone(), like(one, len(one))) for one in buffers.values()]
    for program in programs:
        for size, length in product(program.graph_sizes, (1, BLOCK_TOKENS)):
            rows = min(size, length, most_rows)
            step = [0] * size, [Span(0, rows, [[at] for at in range(cache_groups)], rows, saves=[(rows, 0)])]
            outs, results = {(call.out.data_ptr(), call.out.shape): call for call in program.calls}.values(), []
            for replay in False, True:
                for buffer, _, values in kept:
                    buffer[:size] = values[:size]
                if replay:
                    program.run(*step)
                else:
                    program.launch(program.stage(*step))
                results.append([call.out[:rows].clone() for call in outs])
            for call, eager, replayed in zip(outs, *results, strict=True):
                if not _same(eager, replayed):
                    raise _failure(call, f"gives other bits in the graph of {size} rows; try --cuda-graphs 0")
    for buffer, values, _ in kept:
        buffer.copy_(values)


def check_sampler(sample: Callable[[Tensor, list[Draw | Score]], Iterable[Drawn | None]], logits: Tensor) -> None:
    vocab = logits.shape[1]
    history = np.array([0, vocab - 1, vocab // 2], np.int32)
    settings = GREEDY, Sampling(top_k=40, top_p=0.7), Sampling(typical_p=0.6, min_p=0.01, repetition_penalty=2)
    draws: list[Draw | Score] = [Draw(one, 7 + at, history, 1, [], 2) for at, one in enumerate(settings)]
    biased = replace(GREEDY, logit_bias=[(vocab - 1, 50), (vocab // 2, 40)], presence_penalty=1)
    draws += [Draw(biased, 0, history, 1, [vocab - 1], 2, adjusted_top=True), Score(vocab // 3, 1)]
    logits = like(logits, len(draws)).mul_(3)
    together = list(sample(logits, draws))
    for row, draw, found in zip(logits.cpu(), draws, together, strict=True):
        ours, right = (_flat(one) for one in (found, sample_row(row, draw)))
        if len(ours) != len(right) or not np.allclose(ours, right, rtol=0, atol=_LOGPROB_TOLERANCE):
            raise _failure("sample", "differs from the torch backend")
    logits[0] = logits[1]
    if list(sample(logits, draws[1:2])) != together[1:2]:
        raise _failure("sample", "gives a row other bits alone than in a batch")


def _flat(drawn: Drawn | None) -> list[float]:
    return [*drawn[:2], *(value for pair in drawn[2] for value in pair)] if drawn else []


def _same(first: Tensor, second: Tensor) -> bool:
    return first.nan_to_num().equal(second.nan_to_num())


def _failure(call: Call | str, what: str) -> FatalError:
    name = call if isinstance(call, str) else _KERNELS.get(call.method, call.method)
    return FatalError(
        f"the start's check failed: the kernel {name} {what}. This device or this version of Triton cannot be trusted; "
        "install another version, or pass --backend torch"
    )
