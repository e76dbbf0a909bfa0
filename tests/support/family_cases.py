"""Seeded layers for the families of schedules that serve unusual shapes."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import faltung
from faltung.api.call import Call
from faltung.planner.planner import Planner
from support.harness import LAYOUTS, Case

MODES = ("zeros",) * 4 + ("reflect", "replicate", "circular", "symmetric")
COUNTS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 24, 33)
FEW = (1, 1, 2, 3, 5, 9)
EITHER_WAY = ("forward", "forward", "dgrad", "transposed")


@dataclass(frozen=True)
class Corner:
    """What to draw from, so that a family is likely to apply. `taps` has the most for each rank."""

    algorithm: str
    family: str
    channels: tuple = tuple((c, k) for c in COUNTS for k in COUNTS)
    groups: tuple = (1, 1, 2, 3)
    taps: tuple = (9, 5, 3)
    strides: tuple = (1, 1, 2, 3)
    dilations: tuple = (1, 1, 2, 3, 11)
    modes: tuple = MODES
    directions: tuple = EITHER_WAY
    layouts: tuple = (*LAYOUTS, "channels_last")
    sizes: tuple = (150, 22, 8)

    def draw(self, random, form):
        """`form` seeds what kernels are specialised on, so cases that share it compile less."""
        pick, fixed = partial(_pick, random), partial(_pick, np.random.default_rng(form))
        rank = fixed([rank for rank, most in enumerate(self.taps, 1) if most])
        axes = []
        for _ in range(rank):
            taps, dilation = pick(range(self.taps[rank - 1])) + 1, pick(self.dilations)
            span = (taps - 1) * dilation + 1
            most = pick([0, span // 2, span // 2, span + 2])
            padding = pick([(most, most), (pick(range(most + 1)), most // 2)])
            size = max(span - sum(padding), 1) + pick(range(self.sizes[rank - 1]))
            axes.append((size, taps, pick(self.strides), dilation, padding))
        sizes, kernel, stride, dilation, padding = zip(*axes, strict=True)
        (inputs, outputs), groups = pick(self.channels), pick(self.groups)
        direction, layout = fixed(self.directions), fixed(self.layouts)
        geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        if direction != "transposed":
            geometry["padding_mode"] = fixed(self.modes)
        if direction in ("dgrad", "transposed"):
            inputs, outputs = outputs, inputs
        epilogue = direction in ("forward", "transposed") and fixed([False, True])
        return Case(
            (pick((1, 2, 3)), groups * inputs, *sizes),
            (groups * outputs, inputs, *kernel),
            geometry,
            bias=epilogue,
            residual=fixed([None, None, "out", "full"]),
            activation="relu" if epilogue else None,
            dtype=fixed(["float32"] * 3 + ["float64"]),
            layout=layout,
            layouts={"w": fixed(LAYOUTS), "out": fixed([layout, layout, fixed(self.layouts)])},
        ).going(direction)

    def executable(self, planner, random):
        """With a drawn setting of the family in each part that it serves, or None if it is none."""
        drawn = [self._choice(part, random) for part in planner.parts]
        if not any(drawn):
            return None
        choices = [choice or part.best() for choice, part in zip(drawn, planner.parts, strict=True)]
        return replace(planner._executable(choices), leading=next(filter(None, drawn)))

    def _choice(self, part, random):
        offered = part._families(thorough=True, only=self.algorithm)
        families = [family for _, family in offered if family.name.startswith(self.family)]
        for _ in range(8 if families else 0):
            family = _pick(random, families)
            knobs = [f"{knob}={_pick(random, values)}" for knob, values in family.knobs.items()]
            if choice := part.recall(self.algorithm, " ".join([family.name, *knobs])):
                return choice
        return None

    def plan(self, case, random, packed=False, target=None):
        problem = case.problem(packed and case.direction != "wgrad")
        with (
            faltung.options(algorithm=self.algorithm) as options,
            suppress(faltung.UnsupportedError),
        ):
            planner = Planner(problem.nest(), options, problem.packed, target)
            if executable := self.executable(planner, random):
                return faltung.Plan(Call(problem, options, executable))
        return None

    def sample(self, seed, form, target=None):
        """A case that the family serves, and one of its plans."""
        random = np.random.default_rng([form, seed])
        for attempt in range(400):
            try:
                case = self.draw(random, [form, attempt // 40])
                work = math.prod(case.y_shape) * math.prod(case.w_shape[1:])
            except ValueError:  # some padding is too wide to reflect
                continue
            if 0 < work < 1e7 and (plan := self.plan(case, random, form % 2 == 1, target)):
                return case, plan
        raise AssertionError(f"{self.family} is never offered")


def _pick(random, values):
    return values[random.integers(len(values))]


_NARROW = tuple((c, k) for c in FEW for k in FEW)
_ALL_WAYS = (*EITHER_WAY, "wgrad", "wgrad")
CORNERS = {
    "fft": Corner(
        "fft",
        "F(",
        taps=(30, 9, 5),
        strides=(1, 1, 1, 2),
        dilations=(1, 1, 1, 2, 3),
        directions=_ALL_WAYS,
    ),
    "interleaved": Corner(
        "winograd", "F(", strides=(1,), dilations=(1, 2, 2, 3, 7), directions=_ALL_WAYS
    ),
    "split": Corner("winograd", "F(", taps=(20, 11, 0), dilations=(1,), directions=_ALL_WAYS),
    "spectral": Corner("fft", "spectral", _NARROW, taps=(300, 24, 7), strides=(1,), dilations=(1,)),
    "clipped": Corner(
        "direct",
        "clipped",
        tuple((c, k) for c in (8, 9, 17, 300) for k in COUNTS),
        modes=("zeros",),
    ),
    "planar": Corner("direct", "planar", (*_NARROW, (3, 17), (2, 33), (40, 3))),
    "bundles": Corner(
        "depthwise",
        "bundles",
        tuple((c, k) for k in (2, 4, 8, 16) for c in (1, 2, 3, 4, 7, 8, 16) if c <= k),
        groups=(2, 3, 4, 5, 8, 9, 17),
    ),
    "sliding": Corner(
        "depthwise",
        "sliding",
        ((1, 1),),
        groups=(16, 32, 48),
        taps=(40, 23, 9),
        strides=(1, 1, 2),
        dilations=(1, 1, 1, 2),
        directions=_ALL_WAYS,
        modes=("zeros",),
        layouts=("channels_last", "cropped"),
    ),
    "dots": Corner("direct", "dots", tuple((c, k) for c in (8, 16, 48) for k in FEW), groups=(1,)),
    "gemm": Corner("gemm", "", strides=(1, 2, 5, 9)),
    "rows": Corner(
        "direct",
        "rows",
        ((1, 1),) * 6 + ((1, 2), (2, 1), (3, 3), (3, 1), (1, 4), (4, 3), (7, 2)),
        groups=(1, 1, 2, 3, 4, 5),
        taps=(40, 6, 3),
        strides=(1,),
        layouts=(*LAYOUTS, *["contiguous", "channels_last"] * 3),
        sizes=(3000, 120, 40),
    ),
}


def frugal(plan):
    """What a plan for packed weights falls back on when its workspace cannot be allocated."""
    call = plan._call
    return faltung.Plan(Call(call.problem, call.options, replace(call.executable, frugal=True)))


def check_mask(case, plan, seed):
    """A NaN or Inf in the first operand reaches just the results that it does in the reference."""
    case, random = case.but(activation=case.activation), np.random.default_rng(seed)
    first = case.values[case.dense.inputs[0]]
    first.flat[random.integers(first.size)] = random.choice([np.nan, np.inf, -np.inf])
    with np.errstate(invalid="ignore"):
        expected = case.expected()
    np.testing.assert_allclose(case.run(plan), expected, 1e-3, 1e-3, err_msg=f"{plan} on {case}")


# For each family, a layer whose kernels most tests share, and so compile once.
LAYERS = {
    "fft": Case((2, 9, 14, 19), (10, 9, 7, 7), {"padding": 3}),
    "interleaved": Case((2, 9, 13, 16), (10, 9, 3, 3), {"padding": 3, "dilation": 3}),
    "split": Case((2, 9, 41), (10, 9, 13), {"padding": 6}),
    "spectral": Case((2, 2, 40, 70), (3, 2, 9, 11), {"padding": 4}),
    "clipped": Case((2, 9, 5, 6), (10, 9, 7, 7), {"padding": 3}),
    "planar": Case((2, 3, 17, 21), (2, 3, 3, 5), {"padding": 2, "stride": 2}),
    "bundles": Case((2, 10, 9, 11), (10, 2, 3, 3), {"padding": 1, "groups": 5}),
    "sliding": Case((2, 16, 6, 29), (16, 1, 3, 17), {"padding": (1, 8), "groups": 16}),
    "dots": Case((2, 16, 9, 11), (1, 16, 3, 3), {"padding": 1}),
    "gemm": Case((2, 3, 19, 23), (10, 3, 4, 4), {"padding": 1, "stride": 5}),
    "rows": Case((2, 3, 17, 75), (3, 1, 3, 5), {"padding": 2, "groups": 3}),
}


each_family = pytest.mark.parametrize("name", CORNERS)


def plan_for(name, case, packed=True, target=None, seed=0):
    corner = CORNERS[name]
    plan = corner.plan(case, np.random.default_rng(seed), packed, target)
    assert plan.algorithm == corner.algorithm
    assert plan.configuration.startswith(corner.family)
    return plan
