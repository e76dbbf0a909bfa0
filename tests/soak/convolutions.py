"""Random convolutions against the reference, on arrays that touch protected pages.

Compiling a kernel takes as long as dozens of cases. So a theme fixes what kernels are specialised
on, and each of its cases draws what they read at run time: sizes, padding and values.
"""

import math
import random
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from support import hard_data
from support.harness import (
    ALGORITHM_NAMES,
    CONTRACT,
    HALF_ULP,
    LAYOUTS,
    POISON,
    Case,
    as_plan,
)
from support.quantized_harness import QuantizedCase

import faltung
from faltung.algorithms.parts import parts_of
from faltung.api.call import planner_for
from faltung.planner.database import tuning_database
from faltung.problem.dtypes import BYTE_RANGES, BYTES, WIDE_FLOATS, numpy_dtype
from faltung.problem.geometry import PADDING_MODES, PADDING_NAMES
from faltung.problem.options import current_options

DTYPES = ["float32", "float32", "float32", "float64", "float16", "bfloat16", "uint8", "int8"]
DIRECTIONS = ["forward", "forward", "transposed", "dgrad", "wgrad"]
ENTRIES = ["function", "keras", "layer", "graph", "plan", "packed", "loser", "packed loser"]
ACTIVATIONS = ["relu", "relu6", "gelu", "silu", "sigmoid", "tanh", "hardswish"]
ACTIVATIONS += [faltung.LeakyReLU(0.3), faltung.Clip(-0.5, 2)]
# The most groups, and the most inputs and outputs in each.
CHANNELS = {
    "dense": (1, 35, 35),
    "deep": (1, 330, 70),
    "grouped": (5, 9, 18),
    "depthwise": (35, 1, 1),
    "multiplier": (19, 1, 4),
    "narrow": (1, 3, 3),
}
TAPS = {1: [1, 2, 3, 3, 5, 8, 33, 150], 2: [1, 1, 2, 3, 3, 3, 4, 5, 7, 11], 3: [1, 2, 3, 3, 4]}
# What makes a forced algorithm likely to apply.
_SUITS = {"depthwise": ["depthwise", "multiplier"], "winograd": ["dense", "deep"]}
_SPECIAL_FAMILIES = "split", "matrix", "bfloat16"
_DIRECT = ["direct", "direct", "pointwise"]
_FEWEST_TAPS = {"winograd": 2, "fft": 4}
_MOST_PRODUCTS = 2_000_000  # of a case
_LEAST_ROUNDED = 2.0**-55  # products of bfloat16 from here on have no bit among the denormals


def is_special(focus):
    """Whether the cases are for the instructions that multiply pairs, or whole matrices."""
    return "transforms" not in focus and bool(focus)


@dataclass(frozen=True)
class Theme:
    dtype: str
    direction: str
    entry: str
    channels: list  # a few of (groups, inputs, outputs), which decide the register tile
    kernel: tuple
    stride: tuple
    dilation: tuple
    padding_mode: str
    bias: bool
    residual: str | None
    activation: object
    layouts: dict
    options: dict
    loser: float  # seeds the choice of a candidate
    hard: bool  # its data is, and it has no epilogue that would hide an output's error
    w_dtype: str  # this and the rest are for bytes
    result: str  # "exact", "real", or the dtype that it is requantised to
    w_zero_point: bool
    special: bool

    @classmethod
    def draw(cls, draw: random.Random, focus=()):
        def mostly(usual, others, share=0.6):
            return usual if draw.random() < share else draw.choice(others)

        def per_axis(usual, others):
            return tuple(mostly(usual, others, 0.8) for _ in range(rank))

        transforms, special, rounded = "transforms" in focus, is_special(focus), "bfloat16" in focus
        left_out = (*BYTES * (transforms or rounded), *["float64"] * special)
        dtype = draw.choice([dtype for dtype in DTYPES if dtype not in left_out])
        rank = draw.choice([1, 2, 2, 2, 3])
        direction = draw.choice(DIRECTIONS[:3] if dtype in BYTES else DIRECTIONS)
        result = draw.choice(["exact", "real", *BYTES])
        activations = ["relu"] if dtype in BYTES and result == "exact" else ACTIVATIONS
        is_layer = direction in ("forward", "transposed")
        if focus:
            algorithm = draw.choice(_DIRECT if special else list(_FEWEST_TAPS))
        else:
            algorithm = mostly(None, ALGORITHM_NAMES, 0.25)
        taps = [1] if algorithm == "pointwise" else TAPS[rank]
        taps = [n for n in taps if n >= _FEWEST_TAPS.get(algorithm, 1)]
        suits = _SUITS.get(algorithm, ["dense", *CHANNELS])
        most = CHANNELS[draw.choice(["dense", "deep", "deep", "grouped"] if special else suits)]
        layout = draw.choice(["channels_last", "contiguous", *LAYOUTS])
        layouts = {name: mostly(layout, LAYOUTS, 0.8) for name in ("x", "dy", "residual", "out")}
        hard = dtype not in BYTES and (transforms or draw.random() < 0.5)
        serves = {"layer": is_layer, "graph": dtype in WIDE_FLOATS}
        return cls(
            dtype=dtype,
            direction=direction,
            entry=draw.choice([entry for entry in ENTRIES if serves.get(entry, True)]),
            channels=[[_up_to(n, draw) for n in most] for _ in range(2)]
            + [[draw.choice([1, 2]), *draw.choices([32, 64], k=2)]] * special,
            kernel=per_axis(draw.choice(taps), taps),
            stride=per_axis(mostly(1, [2, 2, 3]), [1, 2, 3, 5]),
            dilation=per_axis(mostly(1, [2], 0.8), [1, 2, 3, 7]),
            padding_mode=mostly("zeros", PADDING_MODES) if direction != "transposed" else "zeros",
            bias=is_layer and not hard and draw.random() < 0.5,
            residual=None if hard else mostly(None, ["full", "out", "broadcast"], 0.5),
            activation=mostly(None, activations, 0.5) if is_layer and not hard else None,
            layouts=layouts | {name: mostly("contiguous", LAYOUTS) for name in ("w", "bias")},
            options={
                "algorithm": algorithm,
                "numerics": mostly("fast", ["strict"], 1 if focus else 0.85),
                "deterministic": draw.random() < 0.15 and not special,
                "precision": "bfloat16" if rounded else "float32",
                "workspace_limit": mostly(None, [0, 50_000, 300_000], 1 if transforms else 0.8),
            },
            loser=draw.random(),
            hard=hard,
            w_dtype=draw.choice(BYTES),
            result=result,
            w_zero_point=draw.random() < 0.4 and not special,
            special=special,
        )

    def case(self, draw: random.Random):
        """One that is legal, and small enough for the reference."""
        most = _MOST_PRODUCTS
        while True:
            with suppress(ValueError):
                case = self._any_case(draw)
                products = math.prod(case.w_shape) * case.x_shape[0] * _pixels(case)
                if products <= most:
                    return case
                most *= 1.5  # some themes have no small case

    def _any_case(self, draw):
        rank, transposed = len(self.kernel), self.direction == "transposed"
        groups, inputs, outputs = draw.choice(self.channels)
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True)]
        reach = [2 if self.padding_mode == "replicate" else span + 1 for span in spans]
        pairs = [(draw.randint(0, most), draw.randint(0, most)) for most in reach]
        named = PADDING_NAMES if self.padding_mode != "replicate" or max(spans) < 8 else ["valid"]
        geometry = {
            "stride": self.stride,
            "padding": draw.choice(named) if draw.random() < 0.4 else pairs,
            "dilation": self.dilation,
            "groups": groups,
            "padding_mode": self.padding_mode,
        }
        w_shape = (groups * outputs, inputs, *self.kernel)
        if transposed:
            extra = [
                draw.randrange(max(pair)) for pair in zip(self.stride, self.dilation, strict=True)
            ]
            geometry |= {"transposed": True, "output_padding": draw.choice([0, extra])}
            w_shape = (groups * inputs, outputs, *self.kernel)
        sizes = [_up_to((700, 40, 10)[rank - 1] + span, draw) for span in spans]
        batch = draw.choice([1, 1, 2, 3, 5]) if draw.random() < 0.99 else 0
        case = Case(
            (batch, groups * inputs, *sizes),
            w_shape,
            geometry,
            bias=self.bias,
            activation=self.activation,
            dtype=self.dtype,
            layouts=self.layouts,
            direction="forward" if transposed else self.direction,
        )
        broadcast = tuple(draw.choice([1, size]) for size in case.dense.result_shape)
        case = case.but(residual=broadcast if self.residual == "broadcast" else self.residual)
        return self._quantized(case, draw) if self.dtype in BYTES else case

    def _quantized(self, case, draw):
        def zero_point(dtype):
            low, high = BYTE_RANGES[dtype]
            return draw.choice([0, low, high, draw.randint(low, high)])

        numbers = {"x_zero_point": zero_point(self.dtype)}
        if self.w_zero_point:
            numbers["w_zero_point"] = draw.choice(["each", zero_point(self.w_dtype)])
        if self.result != "exact":
            numbers |= {"x_scale": 0.02, "w_scale": draw.choice(["each", 0.01])}
        if self.result in BYTES:
            numbers |= {"y_scale": "fit", "y_dtype": self.result, "residual_scale": 0.1}
            numbers |= {f"{name}_zero_point": zero_point(self.result) for name in ("y", "residual")}
        return QuantizedCase.of(case, dtype=self.dtype, w_dtype=self.w_dtype, numbers=numbers)


def check(theme: Theme, draw: random.Random, say):
    """Run one case of a theme. Returns the features that it had."""
    case, edge = theme.case(draw), draw.choice(list(POISON))
    first = case.values[case.dense.inputs[0]]
    if theme.hard:
        say(*hard_data.fill(case, np.random.default_rng(draw.getrandbits(32))))
    elif first.size and theme.dtype not in BYTES and draw.random() < 0.05:
        first.flat[draw.randrange(first.size)] = np.nan
    if _may_round(theme, theme.options):
        _round_factors(case)
    measures = draw.random() < 0.0004
    options = theme.options | {"threads": draw.choice([1, 1, 2, 3])}
    say(case, f"through {theme.entry}, guarded at the {edge}, {measures=}", options)
    with faltung.options(**options, search="measure" if measures else "heuristic"):
        try:
            try:
                result, algorithm = _run(theme, case, edge)
            except faltung.UnsupportedError:
                if not options["algorithm"]:
                    raise
                options["algorithm"] = None
                if _may_round(theme, options):
                    _round_factors(case)
                with faltung.options(algorithm=None):
                    result, algorithm = _run(theme, case, edge)
        finally:
            if measures:  # what a later case runs must not depend on this one
                tuning_database.clear()
    if theme.hard:
        _compare_each(case, result, theme.entry)
    else:
        _compare(case, result)
    if options["deterministic"] and theme.entry != "graph":
        with faltung.options(**options | {"threads": 4}):
            assert np.array_equal(case.call(), result, equal_nan=True), "the bits differ"
    features = [algorithm, "hard data" * theme.hard]
    return [theme.dtype, theme.direction, f"through {theme.entry}", *filter(None, features)]


def _may_round(theme, options):
    allowed = "bfloat16" in (theme.dtype, options["precision"]) and options["numerics"] != "strict"
    return allowed and not options["deterministic"] and options["algorithm"] in (None, *_DIRECT)


def _round_factors(case):
    """What bfloat16 holds is multiplied exactly, denormals aside, so the usual bounds apply."""
    for factors in map(case.values.get, case.dense.inputs):
        with np.errstate(invalid="ignore"):
            factors[abs(factors.astype(np.float32)) < _LEAST_ROUNDED] = 0
        factors[...] = factors.astype(numpy_dtype("bfloat16"))


def _run(theme, case, edge):
    """The result, and the algorithm and the form of product if they are known."""
    options = current_options()
    if theme.entry not in _ON_ARRAYS:
        problem = case.problem("packed" in theme.entry and case.direction != "wgrad")
        plan = _loser(problem, theme) if "loser" in theme.entry else faltung.plan(problem)
        assert options.workspace_limit is None or plan.workspace_bytes <= options.workspace_limit
        leading = plan._call.executable.leading
        form = leading and leading.schedule.form
        return case.run(plan, edge), " in ".join(filter(None, (plan.algorithm, form)))
    placed = case.place(edge)
    result = _ON_ARRAYS[theme.entry](case, {name: item.array for name, item in placed.items()})
    assert placed["out"].gaps_are_untouched(), "it wrote between the elements of out"
    for name, values in case.values.items():
        if placed[name] is not placed["out"]:
            assert np.array_equal(placed[name].array, values, equal_nan=True), f"{name} changed"
    return result, options.algorithm


def _loser(problem, theme):
    """What a measured search might pick: some setting of some family, for each part."""
    options = current_options()
    planner = planner_for(problem, options)
    choices = []
    for part in planner.parts:
        draw, families = random.Random(theme.loser), part._all_families
        if theme.special:
            families = [each for each in families if each[1].name in _SPECIAL_FAMILIES]
        algorithm, family = draw.choice(families or [(None, None)])
        setting = family and tuple(map(draw.choice, family.knobs.values()))
        priced = family and part._priced([(algorithm, family, setting)], options.threads)
        choices.append(priced[0] if priced else part.best())
    return as_plan(problem, options, planner._executable(choices))


def _function(case, arrays):
    return case.call(**arrays)


def _keras(case, arrays):
    """The same memory, shaped with its channels last."""
    weights = (*range(2, len(case.w_shape)), 1, 0)
    image = (0, *range(2, len(case.x_shape)), 1)
    result = weights if case.direction == "wgrad" else image
    axes = {"w": weights, "bias": (0,), "residual": result, "out": result}
    shaped = {name: array.transpose(axes.get(name, image)) for name, array in arrays.items()}
    settings = case.geometry | case.extras
    if case.direction == "forward":
        settings["activation"] = case.activation
    name = "transpose" if settings.pop("transposed", False) else case.direction
    function = getattr(faltung, f"conv_{name}", faltung.conv)
    function(**shaped, **settings, data_format="channels_last")
    return arrays["out"]


def _layer(case, arrays):
    settings = case.geometry | case.extras
    kind = faltung.ConvTranspose if settings.pop("transposed", False) else faltung.Conv
    layer = kind(arrays.pop("w"), arrays.pop("bias", None), **settings, activation=case.activation)
    return layer(**arrays)


def _graph(case, arrays):
    del arrays["out"]
    graph, settings = faltung.Graph(), dict(case.geometry)
    constants = {name: arrays.pop(name) for name in ("w", "bias") if name in arrays}
    inputs = {name: graph.input(name, array.shape, array.dtype) for name, array in arrays.items()}
    if case.direction == "forward":
        node = graph.conv
        if settings.pop("transposed", False):
            node = graph.conv_transpose
            del settings["padding_mode"]
        y = node(**inputs, **constants, **settings, activation=case.activation)
    else:
        residual = inputs.pop("residual", 0)
        node = getattr(graph, f"conv_{case.direction}")
        y = node(*inputs.values(), *constants.values(), case.dense.result_shape, **settings)
        y += residual
    return graph.compile(y)(**arrays)


_ON_ARRAYS = {"function": _function, "keras": _keras, "layer": _layer, "graph": _graph}


def _up_to(most, draw):
    """Half the time, each scale is as likely as the next, so that small counts come often."""
    return int((most + 1) ** draw.random()) if draw.random() < 0.5 else draw.randint(1, most)


def _pixels(case):
    """At least the positions of the kernel, and the elements of an image."""
    return max(
        math.prod(case.x_shape[2:]) // math.prod(case.dense.stride), math.prod(case.y_shape[2:])
    )


def _roundings(case):
    """Halves are rounded once, and again by each part that adds padding's share."""
    parts = parts_of(case.dense.nest(), may_depend_on_strides=False)
    return 1 + sum(part.residual is not None for part in parts)


def _compare_each(case, result, entry):
    snapshot = case.direction != "wgrad" and ("packed" in entry or entry in ("layer", "graph"))
    excess = hard_data.excess(case, result, _roundings(case), snapshot)
    assert excess <= 1, f"an output's error is {excess:.2g} times what the contract allows"


def _compare(case, result):
    assert result.shape == case.dense.result_shape
    if case.dtype in BYTES:
        case.assert_right(result)
        return
    result, expected = result.astype(np.float64), case.expected()
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(result), finite), "NaN is in other places"
    result, expected = result[finite], expected[finite]
    # As in `Case.check`: outputs are near 1, and few of them may cancel or be unlucky.
    relative = 3 * CONTRACT.get(case.dtype, CONTRACT["float32"])
    if case.dtype in HALF_ULP:
        relative += HALF_ULP[case.dtype] * _roundings(case) ** 0.5
    allowed = relative * max(np.linalg.norm(expected), expected.size**0.5)
    error = np.linalg.norm(result - expected)
    assert error <= allowed, f"the error is {error:.2g}, and at most {allowed:.2g} is allowed"
