"""Threads and limits follow the model and the container."""

import subprocess
import sys

import pytest
import transformers

from checkpoints import unstored
from tokenloom_cli.serve import machine, sizing
from tokenloom_cli.serve.machine import Machine
from tokenloom_common.cache import CacheGroup
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_model import footprint
from tokenloom_model.cache_plan import plan_cache
from tokenloom_model.families import gemma, llama, t5

MB, GB = 10**6, 10**9
CONFIG = transformers.LlamaConfig(num_key_value_heads=8, max_position_embeddings=131_072)  # About 12 GB in bfloat16.
MODEL = unstored(llama.describe(CONFIG, 1024)[0])


def plan(host, model=MODEL, **flags):
    settings = Settings("model", **flags)
    size = footprint.of_description(model, 2, settings.shards)
    return sizing.plan(settings, size, int(bool(size.source_context)), host)


def lay_out(root, groups, files):
    contents = {"proc/self/cgroup": groups, "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   100000000 kB"}
    for name, content in (contents | {f"sys/fs/cgroup/{name}": value for name, value in files.items()}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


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
    lay_out(tmp_path, groups, files)
    assert machine.inspect(tmp_path, visible_cores=64, own_memory=0) == Machine(*expected)


def version_2(group, limit, anonymous, cache=0, tmpfs=0):
    slab = cache // 10
    statistics = {"anon": anonymous, "file": cache + tmpfs, "shmem": tmpfs, "slab_reclaimable": slab}
    statistics |= {"active_anon": tmpfs, "inactive_anon": anonymous}
    statistics |= {"active_file": cache // 2, "inactive_file": cache // 2}
    files = {"max": limit or "max", "current": anonymous + cache + tmpfs + slab, "stat": table(statistics)}
    return {f"{group}/memory.{name}": content for name, content in files.items()}


def version_1(group, limit, anonymous, cache=0, tmpfs=0):
    statistics = {"total_rss": anonymous, "total_cache": cache + tmpfs, "total_shmem": tmpfs}
    statistics |= {"total_active_anon": tmpfs, "total_inactive_anon": anonymous}
    statistics |= {"total_active_file": cache // 2, "total_inactive_file": cache // 2}
    usage = anonymous + cache + tmpfs + cache // 10
    files = {"limit_in_bytes": limit or 2**63 - 4096, "usage_in_bytes": usage, "stat": table(statistics)}
    return {f"memory/{group}/memory.{name}": content for name, content in files.items()}


def table(statistics):
    return "\n".join(f"{name} {value}" for name, value in statistics.items())


@pytest.mark.parametrize(("groups", "version"), [("0::/pod/box", version_2), ("4:memory:/pod/box", version_1)])
@pytest.mark.parametrize(
    ("pod", "box", "expected"),
    [
        pytest.param((None, 500 * MB), (8 * GB, 500 * MB), 8 * GB, id="the server itself"),
        pytest.param((None, 540 * MB), (8 * GB, 540 * MB), 8 * GB, id="a little more"),
        pytest.param((None, 400 * MB), (8 * GB, 400 * MB), 8 * GB, id="a little less"),
        pytest.param((None, 3500 * MB), (8 * GB, 3500 * MB), 5 * GB, id="another process"),
        pytest.param((None, 500 * MB, 6 * GB), (8 * GB, 500 * MB, 6 * GB), 8 * GB, id="page cache"),
        pytest.param((None, 500 * MB, GB, 2 * GB), (8 * GB, 500 * MB, GB, 2 * GB), 6 * GB, id="a tmpfs"),
        pytest.param((10 * GB, 6500 * MB), (8 * GB, 500 * MB), 4 * GB, id="another container in the pod"),
        pytest.param((GB, 2 * GB), (None, 500 * MB), 0, id="over the limit"),
    ],
)
def test_memory_that_others_hold_is_not_available(tmp_path, groups, version, pod, box, expected):
    lay_out(tmp_path, groups, version("pod", *pod) | version("pod/box", *box))
    assert machine.inspect(tmp_path, own_memory=500 * MB).memory == expected


def test_a_limit_above_the_visible_cgroups_holds(tmp_path):
    statistics = table({"hierarchical_memory_limit": 4 * GB, "total_active_anon": GB})
    lay_out(tmp_path, "4:memory:/pod/box", {"memory/memory.limit_in_bytes": 8 * GB, "memory/memory.stat": statistics})
    assert machine.inspect(tmp_path, own_memory=0).memory == 3 * GB


def test_the_memory_that_a_child_has_taken_is_still_the_servers(tmp_path):
    lay_out(tmp_path, "0::/", {})
    command = [
        sys.executable,
        "-c",
        f"import sys; input(); held = b'x' * {300 * MB}; print(flush=True); sys.stdin.read()",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        before = machine.inspect(tmp_path).memory
        child.stdin.write(b"\n")
        child.stdout.readline()
        assert machine.inspect(tmp_path).memory - before == pytest.approx(300 * MB, abs=100 * MB)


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
    model = unstored(t5.describe(transformers.T5Config(), None)[0])
    limits = plan(Machine(8, 99 * GB), model).limits
    assert (limits.max_input_tokens, limits.max_output_tokens, limits.max_total_tokens) == (512, 511, 1024)
    assert plan(Machine(8, 99 * GB), model, max_batch_total_tokens=256).limits.max_total_tokens == 256 - 32
    with pytest.raises(FatalError, match="the encoder's context is 512"):
        plan(Machine(8, 99 * GB), model, max_input_tokens=600)


def gemma_3(layers=48):
    config = transformers.Gemma3TextConfig(
        num_hidden_layers=layers, sliding_window=1024, max_position_embeddings=131_072
    )
    return unstored(gemma.describe_3_text(config, None)[0])


@pytest.mark.parametrize(
    ("layers", "full", "windowed", "depth"), [(48, 1, 5, 8), (26, 1, 6, 4), (34, 1, 6, 5), (62, 1, 6, 10), (5, 0, 1, 5)]
)
def test_layers_are_grouped_by_their_window(layers, full, windowed, depth):
    cache = plan_cache(gemma_3(layers).architecture)
    assert (cache.groups, len(cache.tensors)) == ((CacheGroup(),) * full + (CacheGroup(1024),) * windowed, depth)
    assert len(set(cache.places.values())) == layers, "two layers would overwrite each other"


def test_windows_let_a_pool_hold_a_sequence_longer_than_itself():
    flags = {"max_batch_total_tokens": 8192, "max_batch_prefill_tokens": 2048}
    # Of 6 * 512 blocks, each of the five windowed groups takes 193.
    assert plan(Machine(8, 64 * GB), gemma_3(), **flags).limits.max_total_tokens == 16 * (6 * 512 - 5 * 193)
    with pytest.raises(FatalError, match="holds only 33712 of one request"):
        plan(Machine(8, 64 * GB), gemma_3(), max_total_tokens=33713, **flags)
