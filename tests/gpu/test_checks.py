"""A start's checks pass on sound kernels, and name one that has a planted fault."""

from dataclasses import replace

import pytest
import torch

import checkpoints
from embedded import failure
from families import OPTIONS
from gpu.place import CHECKS, FLAGS, HALF, SHARDS, backend
from operations import buffer, codes, head_norm
from servers import Server
from tokenloom_common.errors import FatalError
from tokenloom_server.backends.interface import Attention, Convolution, Norm, Recurrence, Router
from tokenloom_server.backends.triton import checks
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.exchange import CollectiveExchange

KERNELS = ["take", "norm", "scale", "gate", "product", "write_cache", "attend", "convolve", "recur", "choose", "sort"]
KERNELS += ["merge", "product_by_runs", "sample"]
# The argument in which each kernel leaves its result.
RESULTS = {"write_cache": "cache", "choose": "weights", "sort": "sources", "sample": "results"}


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    for name, check in CHECKS.items():
        monkeypatch.setattr(checks, name, check)


def plant(monkeypatch, name, spoil):
    """`spoil` gets the kernel's result, and all its arguments."""
    launch = Device.launch

    def faulty(self, kernel, grid, *arguments, **constants):
        launch(self, kernel, grid, *arguments, **constants)
        if kernel.fn.__name__ == name:
            named = dict(zip(kernel.arg_names, arguments, strict=False), grid=grid)
            spoil(named[RESULTS.get(name, "out")], named)

    monkeypatch.setattr(Device, "launch", faulty)


def start(kernel, adapters=False, int8=False):
    """Of a model that has little but this kernel."""
    one = backend(HALF, adapters)
    program, on = one.program(), one.device
    x, y, z = (buffer(one, torch.zeros(40, 44), torch.float32) for _ in range(3))
    operand, spread = (buffer(one, torch.zeros(rows, 44), HALF) for rows in (40, 80))
    ones, norm = torch.ones(44, device=on), replace(head_norm(0), weight=torch.ones(22, device=on))
    layer = Attention(
        one.kv_cache(1, one.kv_size(1, 22, int8), int8), torch.ones(9, 22), 2, 22, 2, 0, 0.2, key_norm=norm
    )
    match kernel:
        case "take":
            program.embed(table := one.matrix(torch.randn(7, 44).to(HALF)), x)
            program.add_positions(table, x)
            program.select(x, y)
        case "norm":
            program.norm(x, Norm(ones, ones, 1e-5, True), operand)
        case "scale":
            program.scale(x, y, 2, add=True)
            program.soft_cap(x, 3)
        case "gate":
            program.gate(x, y, z, "sigmoid")
        case "product":
            program.linear(operand, one.matrix(codes(88, 44, 4), torch.randn(88), gated=True), x, "silu", add=True)
        case "write_cache":
            program.write_cache(x, layer)
        case "attend":
            program.write_cache(z, layer)
            program.attention(x, layer, operand)
        case "convolve":
            program.convolve(x, Convolution(one.zeros(2, 88, torch.float32), ones.repeat(3, 1), None, "silu"), y)
        case "recur":
            states = one.zeros(2, 16 * 12, torch.float32)
            program.recur(x, y[:, :2], Recurrence(states, 1, 16, 12, 1, 0, True, ones[:1], ones[:1]), z[:, :12])
        case "choose" | "sort" | "merge":
            routing = program.route(x[:, :3], operand, Router(3, 2, True), spread)
            if kernel == "merge":
                program.merge(buffer(one, spread, torch.float32), routing, y, True)
        case "product_by_runs":
            routing = program.route(x[:, :2], operand, Router(2, 2, True), spread)
            program.expert_linear(spread, [one.matrix(torch.randn(44, 44).to(HALF))] * 2, routing, spread.clone())
            del program.calls[0], program._kernels[0]
        case "sample":
            one.sample(x, [])
    one.finish_loading()
    return one


@pytest.mark.parametrize(
    "kernel",
    KERNELS,
)
def test_a_wrong_result_ends_the_start_and_names_its_kernel(kernel, monkeypatch):
    plant(monkeypatch, kernel, lambda result, _: result.copy_(result.roll(1, -1 if kernel != "sort" else 0)))
    with pytest.raises(FatalError, match=rf"the kernel .*\b{kernel}\b.* differs from the torch backend"):
        start(kernel)


def test_an_int8_cache_passes_unless_it_is_wrong(monkeypatch):
    start("attend", int8=True)
    plant(monkeypatch, "write_cache", lambda cache, _: cache.bitwise_and_(~4))
    with pytest.raises(FatalError, match="the kernel write_cache differs"):
        start("write_cache", int8=True)


def test_one_bit_that_depends_on_the_batch_ends_the_start(monkeypatch):
    plant(monkeypatch, "gate", lambda out, named: out.view(torch.int32).add_(named["grid"][0] == 1))
    with pytest.raises(FatalError, match="the kernel gate gives a row other bits alone than in a batch"):
        start("gate")


def test_a_decoding_step_that_caches_nothing_ends_the_start(monkeypatch):
    launch = Device.launch

    def forgetful(self, kernel, grid, *arguments, **constants):
        named = zip(kernel.arg_names, arguments, strict=False)
        launch(self, kernel, grid, *(None if name == "new" else one for name, one in named), **constants)

    monkeypatch.setattr(Device, "launch", forgetful)
    with pytest.raises(FatalError, match="the kernel attend gives a row other bits alone"):
        start("attend")


def test_a_fault_that_only_adapters_meet_ends_the_start(monkeypatch):
    plant(monkeypatch, "product_by_runs", lambda out, _: out.zero_())
    with pytest.raises(FatalError, match="the kernel product differs"):
        start("product", adapters=True)


def test_a_product_with_one_output_is_not_refused_for_a_result_near_zero():
    one = backend(HALF, adapters=True)
    x, out = buffer(one, torch.zeros(40, 64), HALF), buffer(one, torch.zeros(40, 1), torch.float32)
    for seed in range(10):
        weight = torch.randn(1, 64, generator=torch.Generator().manual_seed(seed)) / 50
        (program := one.program()).linear(x, one.matrix(weight.to(HALF)), out)
        assert checks.check_kernels(one._launchers, HALF, program.calls) == 2


def test_a_graph_that_leaves_out_its_work_ends_the_start():
    one = start("gate")
    one._graph_rows, one._device.record = [4], lambda _: lambda: None
    with pytest.raises(FatalError, match="the kernel gate gives other bits in the graph of 4 rows"):
        one.start(2)


def test_a_gather_that_loses_a_ranks_columns_ends_the_start(monkeypatch):
    monkeypatch.setattr("tokenloom_server.exchange._all_gather", lambda received, own: received.copy_(own.repeat(2, 1)))
    with pytest.raises(FatalError, match="a gather gave shard 1 wrong values"):
        CollectiveExchange(backend(HALF), 1, 2).check()


@pytest.mark.extended
@pytest.mark.parametrize("family", OPTIONS)
def test_every_family_passes(family, tmp_path):
    folder = checkpoints.save(checkpoints.random_model(family, **OPTIONS[family]), tmp_path)
    flags = *FLAGS, "--cuda-graphs", 2, "--num-shard", min(SHARDS, 2), "--runtime-adapters", "--admin-key", "key"
    with Server(folder, *flags, env={"CHECK_AT_START": "1"}) as server:
        assert server.logs("Prepared and checked")


def test_a_server_checks_every_other_kernel_and_then_refuses_to_start(tmp_path, monkeypatch):
    """The sampler's check is the last."""
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 3}
    sizes |= {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "num_key_value_heads": 1,
        "num_attention_heads": 2,
    }
    folder = checkpoints.save(checkpoints.random_model("qwen3_next", **OPTIONS["qwen3_next"] | sizes), tmp_path)
    plant(monkeypatch, "sample", lambda results, _: results[:, 0].add_(1))
    assert "the kernel sample differs" in failure(folder, *FLAGS, "--cuda-graphs", 2, "--dtype", "float16")
