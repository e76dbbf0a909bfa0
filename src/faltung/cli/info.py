"""`faltung info`: what decides the plans here, for a bug report or a look at a new machine."""

import os
import platform
from importlib import metadata

import typer

from faltung import __version__
from faltung.algorithms import KERNEL_VERSION
from faltung.bench.peers import PACKAGES
from faltung.cli import flags
from faltung.cli.cache import usage_json, usage_lines
from faltung.cli.console import byte_size, counted, print_json
from faltung.cli.reports.summaries import Json
from faltung.jit.target import host_target
from faltung.planner.cache import plan_cache
from faltung.planner.machine import machine_name
from faltung.problem.options import current_options
from faltung.runtime.code_cache import code_cache
from faltung.system.cores import cpu_model, topology, usable_cores
from faltung.system.folders import cache_folder

_PACKAGES = ("numpy", "llvmlite", "triton", "dask", "onnx", *PACKAGES)
_PARTS = {"physical_cores": "physical core", "l3_groups": "L3 group", "numa_nodes": "NUMA node"}


def info(as_json: flags.Json = False) -> None:
    """Show the versions, the CPU, the options in force and what is cached."""
    facts = _facts()
    if as_json:
        print_json(facts | usage_json())
        return
    cpu, caches = facts["cpu"], facts["cpu"]["cache_bytes"]
    lines = {
        "versions": ", ".join(f"{name} {number}" for name, number in facts["versions"].items()),
        "system": facts["system"],
        "CPU": f"{cpu['model']} ({cpu['name']})",
        "instruction set": "{isa}, {registers} registers of {vector_bits} bits".format(**cpu),
        "special products": ", ".join(cpu["products"]) or "none",
        "CPU caches": ", ".join(f"{level} {byte_size(size)}" for level, size in caches.items()),
        "cores": f"{cpu['usable_cores']} usable of {cpu['cores']}{_layout(cpu['topology'])}",
        "algorithms": ", ".join(facts["algorithms"]),
        "options": _assignments(facts["options"]),
        "environment": _assignments(facts["environment"]) or "no variable is set",
        "tuning is for": f"{facts['machine']}, kernel version {KERNEL_VERSION}",
        "cache folder": facts["cache_folder"],
    }
    if refusal := facts["cache_refusal"]:
        lines["cache is refused"] = refusal
    for name, text in (lines | usage_lines()).items():
        typer.echo(f"{name:17}{text}")


def _facts() -> Json:
    target = host_target()
    versions = {name: number for name in _PACKAGES if (number := _version(name))}
    return {
        "versions": {"faltung": __version__} | versions | {"python": platform.python_version()},
        "system": platform.platform(),
        "cpu": {
            "model": cpu_model(),
            "name": target.cpu,
            "isa": target.isa,
            "products": [*["AMX"] * target.has_matrix_unit, *target.dots],
            "registers": target.registers,
            "vector_bits": 8 * target.vector_bytes,
            "cache_bytes": {"L1": target.l1_bytes, "L2": target.l2_bytes, "L3": target.l3_bytes},
            "cores": os.cpu_count(),
            "usable_cores": usable_cores(),
            "topology": _topology(),
        },
        "algorithms": flags.ALGORITHM_NAMES,
        "options": current_options()._asdict() | {"plan_cache_limit": plan_cache.limit},
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(("FALTUNG_", "OMP_"))
        },
        "machine": machine_name(),
        "kernel_version": KERNEL_VERSION,
        "cache_folder": str(cache_folder()),
        "cache_refusal": code_cache.refusal(),
    }


def _topology() -> Json:
    found = topology()
    counts = len(found.cores), len(found.groups), found.nodes
    return dict(zip(_PARTS, counts, strict=True)) if found.cores else {}


def _layout(counts: Json) -> str:
    parts = [counted(n, _PARTS[name]) for name, n in counts.items()]
    return f" ({', '.join(parts)})" if parts else ""


def _version(package: str) -> str | None:
    """From the installer's records, so that nothing heavy is imported."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _assignments(values: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())
