import pytest

from tokenloom_cli.serve import numa


def nodes(*sizes):
    return [numa.Node(at, frozenset(range(100 * at, 100 * at + size))) for at, size in enumerate(sizes)]


def test_nodes_have_only_the_allowed_cpus_and_the_current_one_is_first(tmp_path):
    for node, cpus in {0: [0, 1, 10], 1: [2, 3], 2: [], 10: [4, 5]}.items():
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        for name in "cpulist", "cpumap", *(f"cpu{cpu}" for cpu in cpus):
            (folder / name).touch()
    assert numa.find_nodes(tmp_path, frozenset({1, 4, 5, 10}), current=5) == [(10, {4, 5}), (0, {1, 10})]
    assert numa.find_nodes(tmp_path / "no sysfs") == []


@pytest.mark.parametrize(
    ("sizes", "cores", "heads", "placed"),
    [
        ((32,), 32, 32, []),
        ((32, 32), 64, 32, [[0], [1]]),
        ((32, 32), 8, 32, [[0]]),  # A container's quota fits on one node.
        ((32, 32), 32, 32, [[0], [1]]),  # On one node, it would leave a second such container no room.
        ((16, 16, 16, 16), 24, 32, [[0], [1], [2]]),
        ((16, 16, 16, 16), 64, 3, [[0, 1], [2, 3]]),
        ((32, 32), 64, 1, [[0, 1]]),
        ((6, 2), 8, 32, [[0, 1]]),  # Two shards of four threads would crowd the second node.
    ],
)
def test_by_default_each_shard_gets_one_node_where_that_leaves_no_core_idle(sizes, cores, heads, placed):
    shards = numa.default_shards(nodes(*sizes), cores, heads)
    found = numa.place(nodes(*sizes), range(shards), cores // shards)
    assert ([sorted({cpu // 100 for cpu in cpus}) for cpus in found], shards) == (placed, len(placed) or 1)


@pytest.mark.parametrize(
    ("shards", "threads", "placed"), [(4, 16, [0, 1, 0, 1]), (2, 4, [0, 1]), (3, 21, []), (2, 40, [])]
)
def test_given_shards_spread_over_the_nodes_or_stay_unbound(shards, threads, placed):
    assert [min(cpus) // 100 for cpus in numa.place(nodes(32, 32), range(shards), threads)] == placed
