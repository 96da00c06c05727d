"""Threads and limits follow the model and the container."""

import pytest
import transformers

from tokenloom_cli import footprint, machine, sizing
from tokenloom_cli.machine import Machine
from tokenloom_cli.settings import Dtype, Settings
from tokenloom_common.errors import FatalError
from tokenloom_server.models import llama, t5
from tokenloom_server.models.description import Description, Source

GB = 10**9
CONFIG = transformers.LlamaConfig(num_key_value_heads=8, max_position_embeddings=131_072)  # About 12 GB in bfloat16.
MODEL = Description(llama.describe(CONFIG, 1024)[0], {"embedding.weight": Source("a"), "head.weight": Source("b")})


def plan(host, model=MODEL, **flags):
    settings = Settings("model", **flags)
    size = footprint.of_description(model, Dtype.bfloat16, settings.num_shard)
    return sizing.plan(settings, size, int(bool(size.source_context)), host)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000", "memory.max": 4 * GB}, (2, 4 * GB)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (64, 1024 * 10**8)),
        ("0::/", {"cpu.max": "50000 100000"}, (1, 1024 * 10**8)),
        (
            "0::/pod/box",
            {"pod/cpu.max": "350000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": GB},
            (3, GB),
        ),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 200000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": GB,
            },
            (2, GB),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, (64, 1024 * 10**8)),
    ],
)
def test_the_cgroup_limits_a_large_host(tmp_path, groups, files, expected):
    contents = {"proc/self/cgroup": groups, "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   100000000 kB"}
    for name, content in (contents | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert machine.inspect(tmp_path, visible_cores=64) == Machine(*expected)


@pytest.mark.parametrize(("shards", "threads", "spin"), [(1, 8, True), (3, 2, True), (16, 1, False)])
def test_cores_are_split_among_ranks(shards, threads, spin):
    size = plan(Machine(8, 100 * GB), num_shard=shards)
    assert (size.threads, size.spin) == (threads, spin)


def test_the_pool_and_the_context_shrink_to_fit_the_memory():
    roomy, tight = plan(Machine(8, 200 * GB)), plan(Machine(8, 16 * GB))
    assert (roomy.limits.max_total_tokens, roomy.limits.max_input_tokens) == (131_072, 131_071)
    assert 10_000 < tight.limits.max_total_tokens == tight.limits.max_batch_total_tokens
    assert 2 * MODEL.parameter_count() + tight.pool_bytes < 16 * GB


@pytest.mark.parametrize(
    ("memory", "flags", "message"),
    [
        (10, {}, "too little memory"),
        (16, {"max_total_tokens": 100_000}, "too little memory"),
        (99, {"max_total_tokens": 200_000}, "the model's context is 131072"),
        (99, {"max_total_tokens": 2000, "max_batch_total_tokens": 1024}, "holds only 1024"),
        (99, {"max_total_tokens": 2000, "max_input_tokens": 2000}, "below the total of 2000"),
        (99, {"num_shard": 33}, "only 32 attention heads"),
    ],
)
def test_limits_that_cannot_work_are_refused(memory, flags, message):
    with pytest.raises(FatalError, match=message):
        plan(Machine(8, memory * GB), **flags)


def test_an_encoder_decoder_has_a_context_for_each_side():
    model = Description(t5.describe(transformers.T5Config(), None)[0], MODEL.parameters)
    limits = plan(Machine(8, 99 * GB), model).limits
    assert (limits.max_input_tokens, limits.max_output_tokens, limits.max_total_tokens) == (512, 511, 1024)
    assert plan(Machine(8, 99 * GB), model, max_batch_total_tokens=256).limits.max_total_tokens == 256 - 32
    with pytest.raises(FatalError, match="the encoder's context is 512"):
        plan(Machine(8, 99 * GB), model, max_input_tokens=600)
