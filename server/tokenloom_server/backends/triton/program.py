"""Records launches on fixed buffers. A small step is padded to the next size that has a graph, and replays that."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_model.parts import Activation
from tokenloom_server.backends.interface import Attention, Convolution, Norm, Recurrence, Router, Span
from tokenloom_server.backends.triton import recurrent
from tokenloom_server.backends.triton.attention import Attentions
from tokenloom_server.backends.triton.batch import Batch, Sections, Shape
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels import experts as expert_kernels
from tokenloom_server.backends.triton.kernels import rows as row_kernels
from tokenloom_server.backends.triton.kernels.product import RUN
from tokenloom_server.backends.triton.matrix import Matrix
from tokenloom_server.backends.triton.products import Product, Products
from tokenloom_server.backends.triton.tiles import THIN
from tokenloom_server.backends.triton.tuning import Tuner
from tokenloom_server.backends.triton.variants import variant_of

Operation = Callable[[Shape, Sections], object]

_BLOCK = 1024


class Launchers(NamedTuple):
    """What a backend's programs share."""

    device: Device
    products: Products
    tuner: Tuner
    attentions: Attentions
    latest: Tensor


class Call(NamedTuple):
    """An operation as it was recorded, for the start's checks."""

    method: str
    arguments: tuple[Any, ...]
    out: Tensor


@dataclass(frozen=True)
class Routing:
    router: Router
    chosen: Tensor  # [rows, choices], as are the slots and the weights.
    slots: Tensor
    weights: Tensor
    runs: Tensor


class TritonProgram:
    """Rows of padding are computed like any others, but for writing no cache. Nothing reads what they give."""

    def __init__(self, launchers: Launchers, batch: Batch) -> None:
        self._device, self._products, self._tuner, self._attentions, self._latest = launchers
        self._batch = batch
        self._operations: list[Operation] = []
        self._kernels: list[Operation] = []  # The same, without the calls to the host.
        self.calls: list[Call] = []
        self.capacity = sys.maxsize  # The rows of its smallest buffer.
        self._ids: Tensor | None = None
        self._state_slots = math.inf
        # The cache groups in which it reads or writes the spans' own tokens, and those in which it reads sources.
        self._own_tables: set[int] = set()
        self._source_tables: set[int] = set()
        self._graphs: dict[Shape, Callable[[], None]] = {}
        self._decodes = False  # Whether it has other launches for a step that only decodes.
        self.graph_sizes: list[int] = []

    def _record(self, out: Tensor, operation: Operation, method: str, *arguments: object) -> None:
        self.capacity = min(self.capacity, len(out))
        self._operations.append(operation)
        self._kernels.append(operation)
        self.calls.append(Call(method, arguments, out))

    def _ints(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._device.place)

    def embed(self, table: Matrix, out: Tensor) -> None:
        self._record(out, self._take_by_id(table.values, self._latest, out), "embed", table, out)

    def select(self, x: Tensor, out: Tensor) -> None:
        self._record(out, self._take_by_id(x, None, out), "select", x, out)

    def _take_by_id(self, table: Tensor, latest: Tensor | None, out: Tensor) -> Operation:
        ids = self._ids = self._ints(len(out)) if self._ids is None else self._ids
        return lambda shape, _: self._take(table, ids, latest, out, shape.rows)

    def add_positions(self, table: Matrix, out: Tensor) -> None:
        def operation(shape: Shape, step: Sections) -> None:
            self._take(table.values, step.positions, None, out, shape.rows, add=True)

        self._record(out, operation, "add_positions", table, out)

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        width = norm.group or x.shape[1]
        block, groups = next_power_of_2(width), x.shape[1] // width
        arguments = x, x.stride(0), norm.weight, norm.bias, out, out.stride(0), float(norm.epsilon)
        constants = {"WIDTH": width, "CENTERED": norm.centered, "BLOCK": block}
        constants["num_warps"] = min(max(block // 512, 1), 16)

        def operation(shape: Shape, _: Sections) -> None:
            self._device.launch(row_kernels.norm, (shape.rows, groups), *arguments, **constants)

        self._record(out, operation, "norm", x, norm, out)

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None = None, add: bool = False
    ) -> None:
        one, products = Product(x, matrix, out, activation, add), self._products
        variant = self._tuner.add(one)
        if products.adapters:
            products.descriptors(matrix)  # Now, since a graph keeps their addresses.

        def operation(shape: Shape, step: Sections) -> None:
            if shape.runs:
                products.reduce(one, step.runs, shape.runs)
            products.multiply(one, variant.tile(shape.rows), shape.rows, step.adapters if shape.runs else None)

        self._record(out, operation, "linear", x, matrix, out, activation, add)

    def write_cache(self, keys_and_values: Tensor, attention: Attention) -> None:
        self._own_tables.add(attention.table)
        operation = self._attentions.write_cache(keys_and_values, attention)
        self._record(keys_and_values, operation, "write_cache", keys_and_values, attention)

    def attention(self, queries: Tensor, attention: Attention, out: Tensor) -> None:
        self._batch.readers = tuple(sorted({*self._batch.readers, self._attentions.reader(attention)}))
        (self._own_tables if attention.causal else self._source_tables).add(attention.table)
        new = None
        last = self.calls[-1] if self.calls and self._operations[-1] is self._kernels[-1] else None
        if last and last.method == "write_cache" and last.arguments[1] is attention:
            new, write = last.out, self._operations[-1]
            self._operations[-1] = lambda shape, step: shape.decoding or write(shape, step)
            self._decodes = True
        operation = self._attentions.attend(queries, attention, out, new)
        self._record(out, operation, "attention", queries, attention, out, new)

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        self._keep_states(convolution.states)
        self._record(out, recurrent.convolve(self._device, x, convolution, out), "convolve", x, convolution, out)

    def recur(self, x: Tensor, controls: Tensor, recurrence: Recurrence, out: Tensor) -> None:
        self._keep_states(recurrence.states)
        arguments = x, controls, recurrence, out
        self._record(out, recurrent.recur(self._device, *arguments), "recur", *arguments)

    def _keep_states(self, states: Tensor) -> None:
        self._state_slots, self._batch.recurrent = min(self._state_slots, len(states)), True

    def gate(self, x: Tensor, gate: Tensor, out: Tensor, activation: Activation | None = None) -> None:
        arguments = x, x.stride(0), gate, gate.stride(0), out, out.stride(0), out.shape[1]
        operation = self._by_rows(row_kernels.gate, out, *arguments, ONE_GATE=gate.shape[1] == 1, ACTIVATION=activation)
        self._record(out, operation, "gate", x, gate, out, activation)

    def scale(self, x: Tensor, out: Tensor, factor: float = 1, add: bool = False) -> None:
        self._record(out, self._scale(x, out, factor, CAP=False, ADD=add), "scale", x, out, float(factor), add)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._record(x, self._scale(x, x, cap, CAP=True, ADD=False), "soft_cap", x, float(cap))

    def _scale(self, x: Tensor, out: Tensor, factor: float, **constants: bool) -> Operation:
        arguments = x, x.stride(0), out, out.stride(0), out.shape[1], float(factor)
        return self._by_rows(row_kernels.scale, out, *arguments, **constants)

    def route(self, logits: Tensor, x: Tensor, router: Router, spread: Tensor) -> Routing:
        chosen, slots, sources = (self._ints(len(x), router.active) for _ in range(3))
        runs = self._ints(len(spread) // THIN.rows + router.count, RUN.value)
        routing = Routing(router, chosen, slots, torch.zeros_like(slots, dtype=torch.float32), runs)
        choosing = {"COUNT": router.count, "NORMALIZE": router.normalize, "BLOCK": next_power_of_2(router.count)}
        choosing |= {"SIGMOID": router.sigmoid, "GROUPS": router.groups, "ACTIVE_GROUPS": router.active_groups}

        def operation(shape: Shape, _: Sections) -> None:
            choices, active, launch = shape.rows * router.active, {"ACTIVE": router.active}, self._device.launch
            arguments = logits, logits.stride(0), router.choice_bias, router.gains, chosen, routing.weights
            launch(expert_kernels.choose, (shape.rows,), *arguments, **choosing, **active, num_warps=1)
            sorting = chosen, choices, self._products.run_rows(shape.rows, router), slots, sources, runs
            launch(expert_kernels.sort, (router.count,), *sorting, **active, BLOCK=_BLOCK)
            self._take(x, sources, None, spread, choices)

        self._record(x, operation, "route", logits, x, router, spread)
        return routing

    def expert_linear(
        self, x: Tensor, matrices: list[Matrix], routing: Routing, out: Tensor, activation: Activation | None = None
    ) -> None:
        multiply = self._products.by_experts(x, matrices, out, activation)
        for matrix in {one.kind: one for one in matrices}.values():
            self._tuner.add_expert(Product(x, matrix, out, activation))

        def operation(shape: Shape, _: Sections) -> None:
            router, run_rows = routing.router, self._products.run_rows(shape.rows, routing.router)
            multiply(run_rows, routing.runs, shape.rows * router.active // run_rows + router.count)

        self._record(out, operation, "expert_linear", x, matrices, out, activation)

    def merge(self, x: Tensor, routing: Routing, out: Tensor, add: bool) -> None:
        arguments = x, x.stride(0), routing.slots, routing.weights, out, out.stride(0), out.shape[1]
        operation = self._by_rows(expert_kernels.merge, out, *arguments, ACTIVE=routing.router.active, ADD=add)
        self._record(out, operation, "merge", x, routing.router, out, add)

    def call(self, function: Callable[[int], object]) -> None:
        self._operations.append(lambda shape, _: function(shape.rows))

    def run(self, ids: list[int], spans: Sequence[Span] = ()) -> None:
        shape = self.stage(ids, spans)
        if graph := self._graphs.get(shape):
            graph()
        else:
            self.launch(shape)

    def stage(self, ids: list[int], spans: Sequence[Span]) -> Shape:
        padded = next((size for size in self.graph_sizes if size >= len(ids)), None)
        rows = padded or len(ids)
        if rows > self.capacity:
            raise ValueError("the step does not fit the buffers")
        if self._ids is not None:
            self._device.upload(torch.from_numpy(np.array(ids + [0] * (rows - len(ids)), np.int32)), self._ids[:rows])
        if not spans:
            return Shape.largest(rows, self._batch.readers, False)
        shape, hold_spans, hold_sources, states = self._batch.stage(spans, padded)
        if not (self._own_tables <= hold_spans and self._source_tables <= hold_sources):
            raise ValueError("a span is outside its blocks")
        if states > self._state_slots:
            raise ValueError("a span's states are outside their slots")
        return shape if self._decodes else shape._replace(decoding=False)

    def launch(self, shape: Shape) -> None:
        step = self._batch.sections(shape)
        for operation in self._operations:
            operation(shape, step)

    def compile(self) -> None:
        """For `Device.compiling`: one launch of each variant of its kernels, in steps of all sizes."""
        distinct = {variant_of(call[:2]): one for call, one in zip(self.calls, self._kernels, strict=True)}
        for rows in {min(4**power, self.capacity) for power in range(8)} if distinct else ():
            shape = Shape.largest(rows, self._batch.readers, self._products.adapters)
            step = self._batch.sections(shape)
            for operation in distinct.values():
                operation(shape._replace(wide=rows > self._batch.wide_rows), step)
                operation(shape._replace(decoding=True), step)

    def rehearse(self, rows: int, adapted: bool, decoding: bool = False) -> Shape:
        """Run a step of nothing but padding."""
        shape = Shape.largest(rows, self._batch.readers, adapted)._replace(decoding=decoding)
        self._batch.stage_padding(shape)
        self.launch(shape)
        return shape

    def capture(self, sizes: Sequence[int]) -> None:
        """Every buffer must by now be where it will stay."""
        self.graph_sizes = sorted(size for size in sizes if size <= self.capacity and self._operations)
        adapts = self._products.adapters and self._ids is None
        for options in product(self.graph_sizes, sorted({False, adapts}), sorted({False, self._decodes})):
            shape = self.rehearse(*options)
            self._graphs[shape] = self._device.record(partial(self.launch, shape))

    def _by_rows(self, kernel: object, out: Tensor, *arguments: object, **constants: object) -> Operation:
        return lambda shape, _: self._across(kernel, shape.rows, out, *arguments, **constants)

    def _across(self, kernel: object, rows: int, out: Tensor, *arguments: object, **constants: object) -> None:
        self._device.launch(kernel, (rows, cdiv(out.shape[1], _BLOCK)), *arguments, **constants, BLOCK=_BLOCK)

    def _take(
        self, table: Tensor, ids: Tensor, latest: Tensor | None, out: Tensor, rows: int, add: bool = False
    ) -> None:
        arguments = table, table.stride(0), ids, latest, out, out.stride(0), out.shape[1]
        self._across(row_kernels.take, rows, out, *arguments, ADD=add)
