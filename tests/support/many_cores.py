"""A server in place of this machine, for `pytest --cores`. Tests' scripts see the real one."""

import os

from faltung.system import cores
from faltung.system.topology import Core, Topology


def pretend(count):
    """Neighbouring CPUs are in different L3 groups, so that the real ones are too."""
    server = Topology(tuple(Core(frozenset([cpu]), 0, cpu % 8, 0) for cpu in range(count)))
    cores.read_topology, cores.cpu_quotas = lambda _: server, list
    os.environ["OMP_NUM_THREADS"] = str(count)  # for PyTorch's team
