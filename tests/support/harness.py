"""What the tests share: seeded cases, arrays against protected pages, and every candidate plan."""

import ctypes
import math
import mmap
import os
import re
import subprocess
import sys
import textwrap
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import faltung
from faltung.algorithms import ALGORITHMS
from faltung.api.arrays import ALIGNMENT
from faltung.api.call import Call, describe
from faltung.api.plan import PackedWeights
from faltung.api.reference import reference_conv, reference_dgrad, reference_wgrad
from faltung.planner.planner import Planner
from faltung.problem.dtypes import numpy_dtype
from faltung.problem.layout import strides_in_order
from faltung.problem.quantization import channel_zero_points

ALGORITHM_NAMES = [algorithm.name for algorithm in ALGORITHMS]
GRADIENTS = ["dgrad", "wgrad"]
CONTRACT = {"float32": 1e-5, "float64": 1e-12}
HALF_ULP = {"float16": 2**-11, "bfloat16": 2**-8}  # the most that one rounding changes a number by
LAYOUTS = ["contiguous", "channels_last", "fortran", "reversed", "stepped", "cropped"]
# The byte that fills unused memory, by the edge that is guarded. One makes NaN, the other huge
# numbers: a transform that meets a NaN is redone directly, which would hide a stray read.
POISON = {"end": 0xFF, "start": 0x55}

WINDOWS = sys.platform == "win32"
_system = ctypes.CDLL("kernel32" if WINDOWS else None)


def normal(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(numpy_dtype(dtype))


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_close(actual, expected):
    actual = np.asarray(actual)
    assert relative_error(actual, expected) <= CONTRACT[actual.dtype.name]


def guarded_bytes(size, edge):
    """Poisoned bytes whose "start" or "end" touches a page that may be neither read nor written."""
    inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = POISON[edge]
    for offset in (0, mmap.PAGESIZE + inner):
        _forbid(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE))
    start = mmap.PAGESIZE + (inner - size if edge == "end" else 0)
    return memory[start : start + size]


def _forbid(*pages):
    if WINDOWS:
        assert _system.VirtualProtect(*pages, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert _system.mprotect(*pages, 0) == 0


def strides_for(shape, layout):
    forward = list(range(len(shape)))
    last = [0, *forward[2:], 1] if len(shape) > 1 else forward
    return {
        "contiguous": strides_in_order(shape, forward),
        "channels_last": strides_in_order(shape, last),
        "fortran": strides_in_order(shape, forward[::-1]),
        "reversed": tuple(-stride for stride in strides_in_order(shape, forward)),
        "stepped": tuple(3 * s for s in strides_in_order([n + 1 for n in shape], forward)),
        "cropped": strides_in_order([n + 3 for n in shape], last),
    }[layout]


class Placed:
    """Values in a layout, with poison in its gaps and a protected page at one edge."""

    def __init__(self, values, layout, edge):
        strides = [stride * values.itemsize for stride in strides_for(values.shape, layout)]
        reaches = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides, strict=True)]
        self.memory = guarded_bytes(sum(map(abs, reaches)) + values.itemsize, edge)
        self.poison = POISON[edge]
        origin = -sum(reach for reach in reaches if reach < 0)
        self.array = np.ndarray(values.shape, values.dtype, self.memory, origin, strides)
        self.array[...] = values

    def gaps_are_untouched(self):
        values = self.array.copy()
        self.array[...] = np.frombuffer(bytes([self.poison] * 8), values.dtype)[0]
        untouched = (self.memory == self.poison).all()
        self.array[...] = values
        return untouched


def pack_guarded(plan, w, edge, quantization=None):
    """`plan.pack(w)`, into guarded memory."""
    executable, table = plan._call.executable, plan._call.table(quantization)
    packed = guarded_bytes(-(-executable.packed_bytes // ALIGNMENT) * ALIGNMENT, edge)
    executable.pack(w.ctypes.data, packed.ctypes.data, 0 if table is None else table.ctypes.data)
    return PackedWeights(plan._call.packing, channel_zero_points(quantization), packed)


def as_plan(problem, options, executable):
    return faltung.Plan(Call(problem, options, executable))


def one_of_each_form(executables, seed):
    """The best, and a seeded draw for each family, way of reading, and one share or many.

    All tiles of a transform count as one family.
    """
    forms = {}
    for executable in executables:
        form = re.sub(r"(?<!shares=)\d+|(?<=shares=)(?!1\b)\d+", "", executable.configuration)
        forms.setdefault(form, []).append(executable)
    random = np.random.default_rng(seed)
    return [executables[0], *(form[random.integers(len(form))] for form in forms.values())]


@dataclass(frozen=True)
class Case:
    """A seeded convolution, or a gradient of it. `geometry` may say that it is transposed.

    `residual` is a shape, "full", or "out" for one that is updated.
    """

    x_shape: tuple
    w_shape: tuple
    geometry: dict = field(default_factory=dict)
    bias: bool = False
    residual: tuple | str | None = None
    activation: object = None
    dtype: str = "float32"
    layout: str = "channels_last"
    layouts: dict = field(default_factory=dict)  # of the operands that differ from `layout`
    direction: str = "forward"

    def but(self, **changes):
        return replace(self, **changes)

    def going(self, direction):
        """A gradient of this convolution or, with "transposed", the layer that undoes its shape."""
        if direction != "transposed":
            return self.but(direction=direction)
        geometry = self.geometry | {"transposed": True}
        return self.but(x_shape=self.y_shape, geometry=geometry)

    @cached_property
    def dense(self):
        return faltung.Problem(
            self.x_shape, self.w_shape, **self.geometry, direction=self.direction
        )

    @property
    def y_shape(self):
        return self.dense.y_shape

    @property
    def result_dtype(self):
        return self.dtype

    @property
    def extras(self):
        """Further keywords of a call."""
        return {}

    @cached_property
    def values(self):
        """The operands by name, scaled so that outputs are near 1. A test may change them."""
        dense = self.dense
        shapes = {name: dense.shape_of(name) for name in dense.inputs}
        if self.bias:
            shapes["bias"] = dense.shape_of("bias")
        if self.residual is not None:
            whole = isinstance(self.residual, str)
            shapes["residual"] = dense.result_shape if whole else self.residual
        seeded = enumerate(shapes.items())
        values = {name: normal(shape, seed, self.dtype) for seed, (name, shape) in seeded}
        terms = dense.nest().multiplications / max(math.prod(dense.result_shape), 1)
        values[dense.inputs[1]] /= math.sqrt(max(terms, 1))
        return values

    def expected(self):
        if self.direction == "dgrad":
            return reference_dgrad(**self.values, x_shape=self.x_shape, **self.geometry)
        if self.direction == "wgrad":
            return reference_wgrad(**self.values, w_shape=self.w_shape, **self.geometry)
        return reference_conv(**self.values, **self.geometry, activation=self.activation)

    def call(self, **changes):
        """The result of the public function, on the values or on other arrays in their place."""
        arguments = self.values | self.geometry | self.extras | changes
        if self.direction == "dgrad":
            return faltung.conv_dgrad(**arguments, x_shape=self.x_shape)
        if self.direction == "wgrad":
            return faltung.conv_wgrad(**arguments, w_shape=self.w_shape)
        function = faltung.conv_transpose if arguments.pop("transposed", False) else faltung.conv
        return function(**arguments, activation=self.activation)

    def place(self, edge="end"):
        """The operands and a NaN-filled `out`, each in its layout."""
        layouts = {"w": "contiguous", "bias": "contiguous"} | self.layouts
        unwritten = np.nan if "float" in self.result_dtype else 85
        out = np.full(self.dense.result_shape, unwritten, numpy_dtype(self.result_dtype))
        values = self.values | {"out": out}
        placed = {
            name: Placed(array, layouts.get(name, self.layout), edge)
            for name, array in values.items()
        }
        if self.residual == "out":
            placed["out"] = placed["residual"]
        return placed

    def problem(self, packed=False):
        placed = {name: item.array for name, item in self.place().items()}
        arrays = [placed.get(name) for name in (*self.dense.inputs, "bias", "residual", "out")]
        settings = {"activation": self.activation, "direction": self.direction, "packed": packed}
        return describe(
            *arrays, self.dense.result_shape, **self.geometry, **settings, **self.extras
        )

    def planners(self, packed, algorithms=ALGORITHM_NAMES, target=None):
        """For each algorithm that applies, its planner, and what makes a plan of an executable."""
        problem, planners = self.problem(packed and self.direction != "wgrad"), []
        for name in algorithms:
            with faltung.options(algorithm=name) as options, suppress(faltung.UnsupportedError):
                planner = Planner(problem.nest(), options, problem.packed, target)
                planners.append((planner, partial(as_plan, problem, options)))
        return planners

    def plans(self, packings=(False, True), algorithms=ALGORITHM_NAMES, target=None, every=False):
        """The candidates of every algorithm that applies, the losers too.

        There are hundreds, so one of each form stands for the rest, unless `every` is asked for.
        """
        plans = []
        for packed in [False] if self.direction == "wgrad" else packings:
            for planner, plan in self.planners(packed, algorithms, target):
                offered, seed = planner.candidates(), (*self.x_shape, *self.w_shape)
                plans += map(plan, offered if every else one_of_each_form(offered, seed))
        return plans

    def a_few_plans(self, packed=None, target=None):
        """The best candidate of a few algorithms, and another drawn from all those of one.

        Compiling is what takes the time, so sweeps over many geometries spread the losers out.
        """
        random = np.random.default_rng(
            [*self.x_shape, *self.w_shape, len(self.layout), bool(packed)]
        )
        planners = self.planners(random.random() < 0.5 if packed is None else packed, target=target)
        assert planners, f"nothing serves {self}"
        drawn = [planners[i] for i in random.permutation(len(planners))[:3]]
        planner, plan = drawn[0]
        offered = planner.candidates()
        loser = plan(offered[random.integers(len(offered))])
        return [loser, *(plan(planner.estimate()) for planner, plan in drawn[1:] or drawn)]

    def run(self, plan, edge="end"):
        """The plan's result, computed on guarded arrays in a guarded, poisoned workspace."""
        placed = self.place(edge)
        arrays = {name: item.array for name, item in placed.items()}
        if plan.problem.packed:
            arrays["w"] = pack_guarded(plan, arrays["w"], edge, **self.extras)
        inputs = [arrays.pop(name) for name in plan.problem.inputs]
        workspace = guarded_bytes(plan.workspace_bytes, edge)
        out = plan(*inputs, **arrays, **self.extras, workspace=workspace)
        assert placed["out"].gaps_are_untouched(), f"{plan} wrote between the elements of out"
        for name in self.values:
            if placed[name] is not placed["out"]:
                assert np.array_equal(placed[name].array, self.values[name], equal_nan=True)
        return out

    def check(self, plans=None):
        """Compare plans, by default a few, with the reference."""
        plans = self.a_few_plans() if plans is None else plans
        assert plans, f"nothing serves {self}"
        expected = self.expected()
        # Outputs are near 1. Few of them may cancel or be unlucky, hence the slack.
        relative = HALF_ULP.get(self.dtype) or 3 * CONTRACT[self.dtype]
        allowed = relative * max(np.linalg.norm(expected), expected.size**0.5)
        random = np.random.default_rng(0)
        for plan in plans:
            # Where there are many, their neighbours differ in block sizes only: they take turns.
            for edge in POISON if len(plans) < 16 else [random.choice(list(POISON))]:
                error = np.linalg.norm(self.run(plan, edge).astype(np.float64) - expected)
                assert error <= allowed, f"{plan}, packed={plan.problem.packed}, on {self}"


# Between them, these reach every algorithm.
FAMILIES = {
    "dense": Case((2, 19, 13, 15), (21, 19, 3, 3), {"padding": 1}),
    "pointwise": Case((2, 19, 7, 9), (35, 19, 1, 1)),
    "depthwise": Case((2, 19, 11, 13), (19, 1, 3, 3), {"padding": 1, "groups": 19}),
}


def case_for(algorithm, direction="forward"):
    """The first of the families that an algorithm serves."""
    cases = (case.going(direction) for case in FAMILIES.values())
    return next(case for case in cases if case.plans([False], [algorithm]))


def assert_same_places(case):
    expected = case.expected()
    for plan in case.plans():
        np.testing.assert_allclose(case.run(plan), expected, 1e-3, 1e-3, err_msg=repr(plan))


def run_python(source, timeout=120, **environment):
    """Run a script, which may import this module, in a new interpreter. Returns what it prints."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FALTUNG_", "OMP_"))}
    folders = [Path(__file__).parents[1], Path(faltung.__file__).parents[1]]
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(source)],
        env=inherited | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
