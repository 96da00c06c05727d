"""Choosing a device and sizing for it, with a torch that is told of devices which are not there."""

import json

import pytest
import torch
from test_sizing import GB, MODEL

import checkpoints
from families import OPTIONS
from operations import transformer
from servers import FEIGNING, Server, extended
from tokenloom_cli.loading import model
from tokenloom_cli.serve import devices, sizing
from tokenloom_cli.serve.devices import Card
from tokenloom_cli.serve.machine import Machine
from tokenloom_common.config import Limits
from tokenloom_common.errors import FatalError
from tokenloom_common.flags import graph_sizes
from tokenloom_common.settings import Backend, Device, KernelPath, Settings
from tokenloom_model import footprint
from tokenloom_server.backends.interface import Span
from tokenloom_server.backends.torch.backend import TorchBackend
from tokenloom_server.config import ShardConfig

H100, T4, A10 = Card("H100", 90, 79 * GB, 80 * GB), Card("T4", 75, 15 * GB, 16 * GB), Card("A10", 86, 23 * GB, 24 * GB)


def choose(cards, kind=Device.cuda, **flags):
    found = devices.Devices(kind, len(cards), tuple(cards))
    return devices.choose(Settings("model", **flags), found)


def pretending(*cards):
    return FEIGNING | {"CARDS": json.dumps([vars(one) for one in cards])}


def test_auto_takes_cuda_when_there_is_a_driver_and_a_device(monkeypatch):
    for name, value in pretending(H100, H100, H100).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(devices, "_has_cuda_driver", lambda: True)
    asked = Settings("model", num_shard=2)
    hardware = devices.choose(asked, devices.find(asked))
    assert (hardware.backend, hardware.kernel_path) == (Backend.triton, "sm_90")
    assert (hardware.devices.count, hardware.devices.cards) == (3, (H100, H100))
    for flags in {"device": Device.cpu}, {"backend": Backend.native}, {"kernel_path": KernelPath.portable}:
        assert devices.find(Settings("model", **flags)).kind is Device.cpu
    monkeypatch.setenv("CARDS", "[]")
    assert devices.find(asked).kind is Device.cpu


def test_more_shards_than_devices_are_refused(tiny_folder):
    failure = Server(tiny_folder, "--device", "cuda", "--num-shard", 3, env=pretending(H100, H100)).failure()
    assert "would run 3 shards, but has 2 cuda devices" in failure


@pytest.mark.parametrize("kind", ["cuda", extended("xpu"), extended("mps")])
def test_a_device_that_is_not_there_is_refused(tiny_folder, kind):
    cause = "sees no such device" if kind == "cuda" and torch.version.cuda else f"is not built for {kind}"
    assert cause in Server(tiny_folder, "--device", kind, env=pretending()).failure()


@pytest.mark.parametrize(
    ("cards", "flags", "message"),
    [
        ([T4], {}, "needs compute capability 8.0, and T4 has 7.5"),
        ([H100, A10], {"num_shard": 2}, "may round differently"),
        ([H100], {"kind": Device.xpu, "backend": Backend.triton}, "runs on CUDA"),
        ([], {"kind": Device.cpu, "backend": Backend.triton}, "needs a CUDA device"),
        ([H100], {"cuda_memory_fraction": float("nan")}, "above 0 and at most 1"),
        ([H100], {"cuda_memory_fraction": 90}, "above 0 and at most 1"),
    ],
)
def test_what_cannot_run_is_refused(cards, flags, message):
    with pytest.raises(FatalError, match=message):
        choose(cards, **flags)


def test_other_devices_get_the_torch_backend_and_each_host_counts_only_its_own_shards():
    assert [choose([T4], kind).backend for kind in (Device.xpu, Device.mps)] == [Backend.torch] * 2
    assert choose([T4], backend=Backend.torch).backend is Backend.torch
    assert (
        choose([H100, H100], num_shard=4, num_hosts=2, master_addr="a", cluster_secret="s" * 16).backend
        is Backend.triton
    )


def test_graph_sizes_are_read_as_people_write_them():
    assert [graph_sizes([value]) for value in ("0", " 8, 1,2,2,", "4 2")] == [(), (1, 2, 8), (2, 4)]
    for value in "-1", "1.5", "none":
        with pytest.raises(FatalError, match="--cuda-graphs takes"):
            graph_sizes([value])


def test_limits_follow_the_cards_memory_and_not_the_hosts():
    def plan(card, **flags):
        size = footprint.of_description(MODEL, 2, 1)
        return sizing.plan(Settings("model", backend=Backend.triton, **flags), size, 0, Machine(64, GB), cards=[card])

    large, small = plan(H100), plan(A10)
    assert (large.limits.max_total_tokens, large.pool_range) == (131_072, (131_072, 128 * 131_072))
    assert 16_000 < small.limits.max_total_tokens == small.pool_range[0] < 64_000
    assert plan(H100, max_batch_total_tokens=4096).pool_range is None
    with pytest.raises(FatalError, match=r"12\.0 GB is available.*--cuda-memory-fraction"):
        plan(A10, cuda_memory_fraction=0.5)


@pytest.mark.parametrize("family", ["bloom", "gemma3_text", "gpt2", "t5"])
def test_the_torch_backend_leaves_only_the_embedding_on_the_host(family, tmp_path):
    """The meta device holds no values, and refuses to mix with the host's tensors."""
    folder = checkpoints.save(checkpoints.random_model(family, **OPTIONS[family]), tmp_path)
    loaded, backend = model.load(folder, Settings(str(folder))), TorchBackend(torch.float32, "meta")
    made, matrix = [], backend.matrix
    backend.matrix = lambda *args, **options: made.append(matrix(*args, **options)) or made[-1]
    served, weights = transformer(loaded.form, backend, Limits(63, 64, 64, 128, 4, 63, 63), cpu_embedding=True)
    tables = [[0, 1], [2, 3]]
    if family == "t5":
        served.encode([5] * 9, [Span(0, 9, tables, 9)])
    served.forward([5] * 20, [Span(0, 20, tables, 9)], answered=1)
    assert served.logits([19]).is_meta
    assert sum(one.weight.is_cpu for one in made) == (not weights.head_is_embedding)


def test_a_torch_that_is_built_for_the_device_points_to_the_driver():
    """A CPU build of torch never gets this far."""
    assert "sees no such device; check the driver" in devices.Devices(Device.cuda, torch="2.13.0", built=True).absence


def test_each_of_a_hosts_ranks_takes_the_next_device():
    def device(kind, rank):
        hosts = {"num_hosts": 2, "host_rank": 1, "master_addr": "a", "cluster_secret": "s" * 16}
        config = ShardConfig(Settings(device=kind, num_shard=4, **hosts), MODEL, 1, False, "", "", "", 1, False, None)
        return config.device(rank)

    assert [device(Device.cuda, 2), device(Device.xpu, 3), device(Device.mps, 2)] == ["cuda:0", "xpu:1", "mps"]
