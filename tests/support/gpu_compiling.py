"""Compiling kernels for cards that are not here, in a process that does not interpret them."""

import json
import re
import subprocess
import tempfile
from itertools import product

import triton

import faltung
from faltung.algorithms.base import Request
from faltung.gpu.algorithms import ALGORITHMS
from faltung.gpu.launch import compiled
from faltung.problem.nest import Slot
from support.gpu_targets import H100, MI300X

TARGETS = {"sm_90": H100, "gfx942": MI300X}


def report(architecture, family, keywords, which):
    """Print what the kernels of some schedules of a family use.

    `which` is a setting, "likely" for the cost model's choice, or "largest" for the tiles with the
    most sums for each thread and with the most loads.
    """
    target, tf32 = TARGETS[architecture], keywords.pop("tf32", False)
    nest = faltung.Problem(
        **{"memory_format": "channels_last", "dtype": "float16"} | keywords
    ).nest()
    request = Request(target, 1, False, False, False, False, True, tf32=tf32)
    name = "direct" if family in ("tiles", "folded") else "depthwise"
    algorithm = next(each for each in ALGORITHMS if each.name == name)
    offer = next(each for each in algorithm.families(nest, request) if each.name == family)
    launches = [step for each in _schedules(offer, which) for step in each.steps(Slot.W, 0)]
    print(json.dumps([_usage(launch, target) for launch in launches]))


def _schedules(family, which):
    if not isinstance(which, str):
        return [family.build(*which)]
    settings = family.likely if which == "likely" else product(*family.knobs.values())
    built = [schedule for setting in settings if (schedule := family.build(*setting))]
    if which == "likely":
        return [min(built, key=lambda schedule: schedule.cycles())]

    def sizes(schedule):
        tile = schedule.tile
        sums = tile.rows * tile.columns * tile.run / schedule.warps
        return sums, (tile.rows + tile.columns) * tile.depth * schedule.pipeline_stages

    return {max(built, key=sizes), max(built, key=lambda schedule: sizes(schedule)[::-1])}


def _usage(launch, target):
    kernel = compiled(launch.variant(), target)
    if target.backend == "cuda":
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        code, spilled = kernel.asm["ptx"], re.search(r"STACK:(\d+)", usage)[1]
        matrix, vector = r"wgmma\.mma_async|mma\.sync", r"cp\.async\.cg|ld\.global[.\w]*\.v[24]"
    else:
        code = kernel.asm["amdgcn"]
        spilled = re.search(r"\.private_segment_fixed_size: +(\d+)", code)[1]
        matrix, vector = r"v_mfma", r"_load_dwordx[24]"
    form = launch.form
    return {
        "kernel": launch.kernel.__name__,
        "tile": f"{form.rows}x{form.columns}x{form.depth}",
        "matrix_instructions": sorted(set(re.findall(matrix, code))),
        "loads_vectors": bool(re.search(vector, code)),
        "spare_shared_bytes": target.shared_bytes - kernel.metadata.shared,
        "spilled_bytes": int(spilled),
    }
