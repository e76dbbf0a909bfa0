"""Machines as Linux describes them, in mock trees."""

import os
import sys

import pytest

from faltung.system import cores
from faltung.system.topology import read_topology


def machine(root, count, siblings, l3, node=lambda cpu: 0, capacity=None):
    """Each function gives a file's text for a CPU. None leaves the file out."""
    files, nodes = {}, {}
    for cpu in range(count):
        nodes.setdefault(node(cpu), []).append(str(cpu))
        own = {"topology/thread_siblings_list": siblings(cpu), "cache/index0/level": 1}
        own |= {"cache/index0/shared_cpu_list": cpu, "cpu_capacity": capacity and capacity(cpu)}
        if l3(cpu):
            own |= {"cache/index3/level": 3, "cache/index3/shared_cpu_list": l3(cpu)}
        files |= {f"cpu/cpu{cpu}/{name}": text for name, text in own.items() if text is not None}
    files |= {f"node/node{number}/cpulist": ",".join(cpus) for number, cpus in nodes.items()}
    for name, text in (files | {"node/node9/cpulist": ""}).items():  # a node of memory alone
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return lambda cpus=range(count): read_topology(frozenset(cpus), root)


@pytest.fixture
def epyc(tmp_path):
    """Two sockets of two dies of four cores. CPU n + 16 is the sibling of CPU n."""

    def die(cpu):
        first = cpu % 16 // 4 * 4
        return f"{first}-{first + 3},{first + 16}-{first + 19}"

    return machine(tmp_path, 32, lambda c: f"{c % 16},{c % 16 + 16}", die, lambda c: c % 16 // 8)


def test_siblings_dies_and_sockets(epyc):
    assert (epyc().fast_cores, epyc().nodes) == (16, 2)
    assert epyc().groups == [{*range(n, n + 4), *range(n + 16, n + 20)} for n in (0, 4, 8, 12)]


def test_only_the_allowed_cpus_count(epyc):
    assert [epyc(cpus).fast_cores for cpus in ([0, 16], [0, 1], [16, 17, 1], [31])] == [1, 2, 2, 1]
    assert (epyc([3, 20, 21]).groups, epyc([3, 20, 21]).nodes) == ([{3}, {20, 21}], 1)


def test_nodes_that_divide_one_cache(tmp_path):
    xeon = machine(tmp_path, 8, str, lambda cpu: "0-7", lambda cpu: cpu // 4)
    assert xeon().groups == [{0, 1, 2, 3}, {4, 5, 6, 7}]


def test_a_laptop_uses_its_efficient_cores_but_not_those_without_l3(tmp_path):
    def siblings(cpu):
        return f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" if cpu < 4 else cpu

    laptop = machine(tmp_path, 14, siblings, lambda cpu: cpu < 12 and "0-11")
    assert (len(laptop().cores), laptop().fast_cores, laptop([12, 13]).fast_cores) == (12, 10, 2)


def test_little_cores_count_only_if_there_are_no_others(tmp_path):
    speeds = [280] * 4 + [700] * 3 + [1024]
    board = machine(tmp_path, 8, str, lambda cpu: None, capacity=speeds.__getitem__)
    assert (board().fast_cores, board(range(4)).fast_cores, len(board().groups)) == (4, 4, 1)


def test_files_that_are_hidden_or_make_no_sense(tmp_path):
    assert read_topology(frozenset(range(6)), tmp_path / "absent").fast_cores == 6
    odd = machine(
        tmp_path, 4, ["", "x", "2-", "9"].__getitem__, lambda _: "-", capacity=lambda _: "?"
    )
    assert (odd().fast_cores, odd().groups) == (4, [{0, 1, 2, 3}])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count their own cores")
def test_the_default_is_the_physical_cores_within_the_quota(epyc, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(12), *range(16, 28)})
    monkeypatch.setattr(cores, "read_topology", epyc)
    for quotas, expected in [([], 12), ([20], 12), ([20, 5], 5)]:
        monkeypatch.setattr(cores, "cpu_quotas", quotas.copy)
        assert cores.usable_cores() == expected
