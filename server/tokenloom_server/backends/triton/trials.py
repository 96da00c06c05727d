"""Runs one recorded operation on stand-ins for its buffers, through the kernels or through the torch backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS, blocks_for
from tokenloom_server.backends.interface import Attention, Convolution, Norm, Program, Recurrence, Router, Span
from tokenloom_server.backends.torch import kv_cache
from tokenloom_server.backends.torch.backend import TorchBackend
from tokenloom_server.backends.triton.batch import Batch
from tokenloom_server.backends.triton.kernels.attention import STRETCH
from tokenloom_server.backends.triton.matrix import Matrix
from tokenloom_server.backends.triton.program import Call, Launchers, TritonProgram
from tokenloom_server.backends.triton.tiles import LARGE, PLAIN
from tokenloom_server.backends.triton.tuning import TRIAL_ADAPTER, Tuner
from tokenloom_server.backends.triton.variants import like

Part = TypeVar("Part", Attention, Convolution, Norm, Recurrence, Router)

ROWS = 19
_CONTEXT = STRETCH.value + 40  # Two stretches.
_BLOCKS = range(blocks_for(_CONTEXT))[::-1]
_COLUMNS = 96  # Of a product's result, that the reference computes.
_RANK = 8
_REFERENCE = TorchBackend(torch.float32)


class Outcome(NamedTuple):
    together: Tensor  # A row of results for each row of a step, on the host.
    apart: Sequence[Tensor] = ()  # The last of those rows, from each smaller step.
    columns: Tensor | slice = slice(None)  # Those that the reference has too.
    step: float = 0  # Between the levels that the operation rounds to, as a share of the largest value.


class Side:
    """With no `launchers`, it is the reference, on the host and in fp32. Both sides get the same values."""

    def __init__(self, launchers: Launchers | None, dtype: torch.dtype, place: torch.device) -> None:
        self._launchers, self._dtype, self._place = launchers, dtype, place

    def run(self, call: Call) -> Outcome:
        trial: Callable[..., Outcome] | None = getattr(self, f"_{call.method}", None)
        return trial(*call.arguments) if trial else self._rowwise(call)

    def _program(self) -> Program:
        if not self._launchers:
            return _REFERENCE.program()
        device, products = self._launchers.device, self._launchers.products
        batch = Batch(device, ROWS, 1, len(_BLOCKS), products.places)
        batch.blocks, batch.wide_rows = len(_BLOCKS), ROWS - 1
        return TritonProgram(self._launchers._replace(tuner=Tuner(device, self._dtype, products)), batch)

    def _own(self, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor if self._launchers else tensor.to("cpu", dtype, copy=True)

    def _like(self, buffer: Tensor, rows: int = ROWS) -> Tensor:
        return self._own(like(buffer, rows))

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        return values.to(self._place) if self._launchers else values.float()

    def _part(self, part: Part, **changes: Any) -> Part:
        values: dict[str, Any] = {field.name: getattr(part, field.name) for field in fields(part)} | changes
        values |= {name: self._own(one) for name, one in values.items() if isinstance(one, Tensor)}
        return type(part)(**values)

    def _steps(
        self,
        program: Program,
        out: Tensor,
        inputs: Sequence[Tensor],
        spans: Callable[[int], list[Span]] = lambda _: [],
        apart: Sequence[int] = (1,),
    ) -> Outcome:
        """Runs all the rows of `out`, and then each number of its last rows. `spans` takes the rows left out."""
        kept, results = [(one, one.clone()) for one in (*inputs, out)], []
        for rows in len(out), *(apart if self._launchers else ()):
            for buffer, values in kept:
                buffer[:rows] = values[-rows:]
            program.run(list(range(len(out) - rows, len(out))), spans(len(out) - rows))
            results.append(out[:rows].to("cpu", torch.float32, copy=True))
        return Outcome(results[0], results[1:])

    def _rowwise(self, call: Call) -> Outcome:
        arguments, program = [], self._program()
        for one in call.arguments:
            part = self._part(one) if isinstance(one, Norm) else one
            arguments.append(self._like(one) if isinstance(one, Tensor) else part)
        getattr(program, call.method)(*arguments)
        *inputs, out = (one for one in arguments if isinstance(one, Tensor))
        return self._steps(program, out, [] if call.method == "select" else inputs)

    def _table(self, table: Matrix) -> Any:
        """Its first rows, repeated if it has too few."""
        values = table.values[torch.arange(ROWS) % table.outputs]
        if not self._launchers:
            return _REFERENCE.matrix(self._own(values[:, : table.inputs]))
        return replace(table, values=self._launchers.device.reachable(values) if values.is_cpu else values)

    def _embed(self, table: Matrix, out: Tensor) -> Outcome:
        (program := self._program()).embed(self._table(table), out := self._like(out))
        return self._steps(program, out, [])

    def _add_positions(self, table: Matrix, out: Tensor) -> Outcome:
        (program := self._program()).add_positions(self._table(table), out := self._like(out))
        return self._steps(program, out, [], lambda skipped: [Span(skipped, ROWS - skipped, [_BLOCKS])])

    def _matrix(self, matrix: Matrix, columns: Tensor) -> Any:
        if self._launchers:
            return replace(matrix, downs=None, ups=None, factors={})
        rows = torch.cat([2 * columns, 2 * columns + 1]) if matrix.kind.gated else columns
        bias = None if matrix.bias is None else matrix.bias.cpu()[rows]
        return _REFERENCE.matrix(matrix.unpacked(rows).to(self._dtype).float(), bias, matrix.kind.gated)

    def _result(self, out: Tensor, columns: Tensor, rows: int = ROWS) -> Tensor:
        return self._like(out, rows) if self._launchers else self._like(out, rows)[:, columns]

    def _linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: Any, add: bool, adapted: bool = False
    ) -> Outcome:
        """If `adapted`, all but the last row have an adapter."""
        program, columns = self._program(), _some_columns(out)
        own, result = self._matrix(matrix, columns), self._result(out, columns)
        program.linear(x := self._like(x), own, result, activation, add)
        owner = self._launchers.products if self._launchers else _REFERENCE
        if adapted:
            down = (self._random(_RANK, matrix.inputs).cpu() * matrix.inputs**-0.5).to(self._dtype)
            up = self._random(matrix.outputs, _RANK, dtype=self._dtype).cpu() / 4
            if not self._launchers:
                down, up = down.float(), up[torch.cat([columns, columns + out.shape[1]]) if own.gated else columns]
            owner.adapt(own, TRIAL_ADAPTER, down, up)
        spans = [Span(0, ROWS - 1, [], adapter=TRIAL_ADAPTER), Span(0, 1, [])] if adapted else []
        outcome = self._steps(program, result, [x], lambda skipped: [] if skipped else spans)
        owner.forget(own, TRIAL_ADAPTER)
        return outcome._replace(columns=columns)

    def _layer(self, layer: Attention) -> Attention:
        """With keys that give moderate scores."""
        pairs = self._random(len(_BLOCKS) * BLOCK_TOKENS, layer.kv_heads, 2, layer.head_dim).cpu()
        pairs[:, :, 0] *= _key_size(layer)
        filled = replace(layer, cache=torch.empty(len(_BLOCKS), layer.cache.shape[1], dtype=layer.cache.dtype))
        kv_cache.write(filled, *_places(range(len(pairs))), pairs)
        cache = like(layer.cache, len(_BLOCKS)).copy_(filled.cache) if self._launchers else filled.cache
        rotary = None
        if layer.rotary is not None:
            angles = self._random(ROWS if layer.rotary_by_row else _CONTEXT, layer.rotary.shape[1] // 2)
            rotary = torch.cat([angles.cos(), angles.sin()], 1)
        gains = 1 + self._random(layer.head_dim) / 8
        query_norm = layer.query_norm and replace(layer.query_norm, weight=gains)
        key_norm = layer.key_norm and replace(layer.key_norm, weight=gains * _key_size(layer))
        return self._part(layer, cache=cache, rotary=rotary, query_norm=query_norm, key_norm=key_norm, table=0)

    def _write_cache(self, x: Tensor, layer: Attention) -> Outcome:
        program, x, layer, results = self._program(), self._like(x), self._layer(layer), []
        program.write_cache(x, layer)
        for rows in ROWS, 1:
            for buffer in [x, layer.rotary] if layer.rotary is not None and layer.rotary_by_row else [x]:
                buffer[:rows] = buffer[-rows:].clone()
            layer.cache.zero_()
            program.run([0] * rows, [Span(ROWS - rows, rows, [range(2)])])
            results.append(kv_cache.read(replace(layer, cache=layer.cache.cpu()), *_places(range(ROWS))).flatten(1))
        return Outcome(results[0], [results[1][-1:]], step=_step(layer))

    def _attention(self, x: Tensor, layer: Attention, out: Tensor, new: Tensor | None) -> Outcome:
        """The steps have wide tiles, plain ones, and one that two programs share, which also cache the `new` row."""
        program, x, layer, out = self._program(), self._like(x), self._layer(layer), self._like(out)
        inputs = [x, layer.rotary] if layer.rotary is not None and layer.rotary_by_row else [x]
        if new is not None:
            inputs.append(new := self._like(new))
            new[:, : new.shape[1] // 2] *= _key_size(layer)
            if self._launchers:  # Or a later step would find the last row's values there already.
                last = _places([_BLOCKS[-1] * BLOCK_TOKENS + (_CONTEXT - 1) % BLOCK_TOKENS])
                zeros = new.new_zeros(1, layer.kv_heads, 2, layer.head_dim)
                program.call(lambda _: kv_cache.write(layer, *last, zeros))
            program.write_cache(new, layer)
        program.attention(x, layer, out)
        source_length = _CONTEXT - 5 if layer.causal else _CONTEXT

        def spans(skipped: int) -> list[Span]:
            return [Span(_CONTEXT - ROWS + skipped, ROWS - skipped, [_BLOCKS], source_length)]

        return self._steps(program, out, inputs, spans, (ROWS - 1, 1))._replace(step=_step(layer))

    def _convolve(self, x: Tensor, layer: Convolution, out: Tensor) -> Outcome:
        program, x, out = self._program(), self._like(x), self._like(out)
        program.convolve(x, self._part(layer, states=like(layer.states, 3)), out)
        return self._steps(program, out, [x], _from_states)

    def _recur(self, x: Tensor, controls: Tensor, layer: Recurrence, out: Tensor) -> Outcome:
        program, x, controls, out = self._program(), self._like(x), self._like(controls), self._like(out)
        program.recur(x, controls, self._part(layer, states=like(layer.states, 3)), out)
        return self._steps(program, out, [x, controls], _from_states)

    def _logits(self, rows: int, experts: int) -> Tensor:
        """No two in a row are close, so both sides choose the same experts."""
        return self._random(rows, experts).argsort(1).float() * (4 / experts) - 2

    def _slots(self, routing: Any, rows: int) -> Tensor:
        """[rows, choices]"""
        return routing.slots[:rows].long() if self._launchers else torch.arange(routing.chosen.numel()).view(rows, -1)

    def _route(self, logits: Tensor, x: Tensor, router: Router, spread: Tensor) -> Outcome:
        """Each expert's weight, and then the mean of the row's slots."""
        program, logits = self._program(), self._like(logits).copy_(self._logits(ROWS, router.count))
        x, spread = self._like(x), self._like(spread, ROWS * router.active)
        routing = program.route(logits, x, self._part(router), spread)
        out = x.new_zeros(ROWS, router.count + x.shape[1], dtype=torch.float32)

        def report(rows: int) -> None:
            out[:rows].scatter_(1, routing.chosen[:rows].long(), routing.weights[:rows])
            out[:rows, router.count :] = spread[self._slots(routing, rows)].float().mean(1)

        program.call(report)
        return self._steps(program, out, [logits, x])

    def _merge(self, x: Tensor, router: Router, out: Tensor, add: bool) -> Outcome:
        program, logits, rows = self._program(), self._logits(ROWS, router.count), self._like(x)
        slots, out = self._like(x, ROWS * router.active), self._like(out)
        routing = program.route(logits, rows, self._part(router), slots)

        def vary(count: int) -> None:
            slots[self._slots(routing, count)] += routing.chosen[:count, :, None] % 7

        program.call(vary)
        program.merge(slots, routing, out, add)
        return self._steps(program, out, [logits, rows])

    def _expert_linear(self, x: Tensor, matrices: list[Matrix], out: Tensor, activation: Any) -> Outcome:
        """Every row goes to the last expert and to one of each kind. The steps have each tile of the experts."""
        some, columns = [matrices[-1], *{one.kind: one for one in matrices[::-1]}.values()], _some_columns(out)
        program, rows, count = self._program(), LARGE.rows + 3, len(some)
        inputs, spread, logits = self._like(x, rows), self._like(x, rows * count), self._logits(rows, count)
        slots = self._result(out, columns, rows * count)
        routing = program.route(logits, inputs, Router(count, count, True), spread)
        program.expert_linear(spread, [self._matrix(one, columns) for one in some], routing, slots, activation)
        program.merge(slots, routing, merged := slots.new_zeros(rows, slots.shape[1], dtype=torch.float32), False)
        return self._steps(program, merged, [logits, inputs], apart=(PLAIN.rows, 1))._replace(columns=columns)


def _places(slots: Sequence[int]) -> tuple[Tensor, Tensor]:
    return torch.tensor(slots) // BLOCK_TOKENS, torch.tensor(slots) % BLOCK_TOKENS


def _step(layer: Attention) -> float:
    return 1 / 127 if layer.cache.dtype == torch.int8 else 0


def _key_size(layer: Attention) -> float:
    """Such keys give scores of about 2."""
    return 2 / (layer.scale * math.sqrt(layer.head_dim))


def _some_columns(out: Tensor) -> Tensor:
    return torch.linspace(0, out.shape[1] - 1, min(out.shape[1], _COLUMNS), dtype=torch.float64).round().long()


def _from_states(skipped: int) -> list[Span]:
    """The whole span goes on from slot 2, and its last row alone from what that saved in slot 1."""
    saves = [(ROWS + 1, 0)] if skipped else [(ROWS, 1), (ROWS + 1, 0)]
    return [Span(1 + skipped, ROWS - skipped, [], state=1 if skipped else 2, saves=saves)]
