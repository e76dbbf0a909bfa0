"""The first use of a family of kernels on a device: does it compile, and agree with the library?

A small layer runs with the tile that is asked about. Verdicts last for the process, since a new
driver or C compiler may change them, and Triton keeps the machine code.
"""

from __future__ import annotations

import threading
import warnings
from dataclasses import replace
from typing import Any

import torch

from faltung.gpu import devices
from faltung.gpu.launch import dtype_of
from faltung.gpu.program import GpuProgram, random_operands
from faltung.gpu.schedule import GpuSchedule, KernelSchedule
from faltung.gpu.vendor import VendorSchedule
from faltung.problem.errors import UnsupportedError, WorkspaceError
from faltung.problem.nest import Nest, Slot
from faltung.problem.problem import Problem
from faltung.system.caches import CACHE_LINE

# The shapes of x and w, and the geometry. The layers are padded, and fill no whole tile.
_SAMPLES: dict[str, tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]] = {
    "tiles": ((2, 48, 7, 9), (48, 48, 2, 2), {"stride": (2, 1)}),
    "folded": ((2, 5, 7, 9), (5, 5, 4, 4), {"stride": (2, 1)}),
    "lanes": ((2, 16, 7, 9), (16, 1, 3, 3), {"groups": 16}),
    "toeplitz": ((2, 2, 7, 19), (2, 1, 2, 7), {"groups": 2}),
}
# Of the largest result. The library rounds a half after each step of the epilogue.
_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 3e-2}

_faults: dict[tuple[object, ...], str | None] = {}
_reported: set[tuple[object, ...]] = set()
_lock = threading.RLock()


def fault_of(schedule: GpuSchedule) -> str | None:
    """Why its family is left out, in this direction and precision. Asking may run the trial."""
    if not isinstance(schedule, KernelSchedule):
        return None
    family, nest = (schedule.target, schedule.family), schedule.nest
    precision = "tf32" if schedule.math == "tf32" else dtype_of(nest.x)
    with _lock:
        if (key := (*family, nest.kind, precision)) not in _faults:
            name = f"its {schedule.family} kernel ({nest.kind}, {precision})"
            fault = _try(schedule, _TOLERANCES[precision])
            _faults[key] = fault and f"{name} failed its trial on {schedule.target.name}: {fault}"
            if fault and family not in _reported:
                _reported.add(family)
                warnings.warn(f"faltung does without {_faults[key]}", RuntimeWarning, stacklevel=2)
        return _faults[key]


def _try(schedule: KernelSchedule, tolerance: float) -> str | None:
    gpu, nest = devices.gpu(schedule.target.device), _sample(schedule)
    forms = replace(schedule, nest=nest).trial_forms()
    vendor = VendorSchedule(nest, schedule.target, "half" if nest.x.dtype else "ieee", "raw")
    programs = [
        GpuProgram(gpu, each.steps(Slot.W, 0), each.shared_bytes + CACHE_LINE)
        for each in (vendor, *forms)
    ]
    try:
        with gpu.selected():
            gpu.compile(launch for program in programs for launch in program.launches)
            x, w, y, bias, residual = random_operands(nest, gpu)
            results = [torch.full_like(y, torch.nan) for _ in programs]
            for program, result in zip(programs, results, strict=True):
                program(x, w, result, bias, residual, 0, lambda: y)
            expected, *ours = (result.cpu().float() for result in results)
    except (torch.OutOfMemoryError, WorkspaceError) as error:  # which is no verdict
        raise MemoryError(f"cannot allocate a trial of a kernel: {error}") from None
    except (UnsupportedError, RuntimeError) as error:
        return str(error)
    worst = float((torch.stack(ours) - expected).abs().max() / expected.abs().max())
    if worst <= tolerance:
        return None
    return f"it differs from {schedule.target.library} by {worst:.2g} of the largest result"


def _sample(schedule: KernelSchedule) -> Nest:
    x_shape, w_shape, geometry = _SAMPLES[schedule.family]
    nest, is_forward = schedule.nest, schedule.nest.kind == "forward"
    by_planes = schedule.tile.planar or schedule.family == "toeplitz"
    return Problem(
        x_shape,
        w_shape,
        **geometry,
        padding=1,
        direction=nest.kind,
        dtype=dtype_of(nest.x),
        memory_format="contiguous" if by_planes else "channels_last",
        bias=is_forward,
        residual=True,
        activation="leaky_relu" if is_forward else None,
        device=schedule.target.device,
    ).nest()
