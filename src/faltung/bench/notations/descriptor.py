"""oneDNN's problem descriptor, as in mb1ic3ih224oc64kh7sh2ph3, and its tags and post-ops."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from faltung.bench.layers import usual_problem
from faltung.bench.notations.reading import Reading, whole_number
from faltung.problem.activation import ActivationLike, Clip, LeakyReLU
from faltung.problem.problem import Problem

PAIR = re.compile(r"(g|mb|ic|oc|[ioksdp][dhw])(-?[0-9]+)_?")
_QUANTITIES = "ioksdp"
_MOST_DIGITS = 18
_ACTIVATIONS = {
    "gelu_erf": "gelu",
    "hardswish": "hardswish",
    "logistic": "sigmoid",
    "swish": "silu",
    "tanh": "tanh",
}


class Axis(NamedTuple):
    """In our terms, except that the padding may be negative."""

    size: int
    taps: int
    stride: int
    dilation: int
    begin: int
    end: int
    output_padding: int = 0


@dataclass(frozen=True)
class Descriptor:
    name: str
    count: int
    batch: int
    groups: int
    channels: tuple[int, int]
    axes: tuple[Axis, ...]
    transposed: bool

    def problem(self, reading: Reading, **settings: Any) -> Problem:
        fit = _fit_output if self.transposed else _fit_input
        axes = [fit(axis, reading) for axis in self.axes]
        size, kernel, stride, dilation, begin, end, output_padding = zip(*axes, strict=True)
        return usual_problem(
            self.batch,
            self.channels,
            size,
            kernel,
            groups=self.groups,
            transposed=self.transposed,
            stride=stride,
            dilation=dilation,
            padding=list(zip(begin, end, strict=True)),
            output_padding=output_padding,
            **settings,
        )


def parse_descriptor(text: str, transposed: bool = False) -> Descriptor:
    values: dict[str, int] = {}
    position = 0
    while pair := PAIR.match(text, position):
        if len(pair[2]) > _MOST_DIGITS:
            raise ValueError(f"{pair[1]} has more than {_MOST_DIGITS} digits")
        key, value, position = pair[1], int(pair[2]), pair.end()
        least = 0 if key[0] == "d" else 1
        if key[0] != "p" and value < least:
            raise ValueError(f"{key} is {value} in {text!r}; expected {least} or more")
        values[key] = value
    rest = text[position:]
    if rest[:1] not in ("", "n"):
        raise ValueError(f"cannot read {rest!r} in {text!r}; expected a key and a number, as ih7")
    name, star, repeats = rest[1:].strip("\"'").rpartition("*")
    if not (star and repeats.isdecimal()):
        name, repeats = name + star + repeats, "1"

    written = [axis for axis in "dhw" if any(key + axis in values for key in _QUANTITIES)]
    in_use = "dhw"["dhw".index(written[0]) :] if written else "h"
    sources = written * len(in_use) if len(written) == 1 else list(in_use)
    needed = dict.fromkeys(["ic", "oc", *(key + axis for axis in sources for key in "ik")])
    if missing := [key for key in needed if key not in values]:
        raise ValueError(f"{text!r} lacks {', '.join(missing)}")
    return Descriptor(
        name=name,
        count=whole_number("the count", repeats, least=0),
        batch=values.get("mb", 2),
        groups=values.get("g", 1),
        channels=(values["ic"], values["oc"]),
        axes=tuple(_axis(values, axis, transposed) for axis in sources),
        transposed=transposed,
    )


def memory_format(tag: str) -> str | None:
    """None for a blocked layout, or for one that is left to the library."""
    if re.fullmatch(r"abx|abc(de?)?|ncd?h?w|ncx", tag):
        return "contiguous"
    return "channels_last" if re.fullmatch(r"axb|ac(de?)?b|nd?h?wc|nxc", tag) else None


def epilogue(post_ops: str, reading: Reading) -> dict[str, Any]:
    """The keywords of `Problem` for a chain such as sum+eltwise_relu, as far as it is ours too."""
    chain = [op.removeprefix("eltwise_") for op in post_ops.lower().split("+") if op]
    settings: dict[str, Any] = {}
    if chain and re.fullmatch(r"sum(:.*)?|(binary_)?add:\w+:(7|15|31|per_tensor)(:.*)?", chain[0]):
        settings["residual"] = bool(chain.pop(0))
    if chain and (activation := _activation(*chain[0].split(":"))):
        settings["activation"] = activation
        chain.pop(0)
    if chain:
        reading.note(f"the post-op {'+'.join(chain)} is left out of the epilogue")
    return settings


def _activation(kind: str, *parameters: str) -> ActivationLike:
    if kind not in ("relu", "clip", "clip_v2"):
        return _ACTIVATIONS.get(kind)
    alpha, beta, *_ = *map(float, parameters), 0.0, 0.0
    if kind == "relu":
        return LeakyReLU(alpha) if alpha else "relu"
    return Clip(alpha, beta)


def _axis(values: dict[str, int], axis: str, transposed: bool) -> Axis:
    size, taps, stride = values[f"i{axis}"], values[f"k{axis}"], values.get(f"s{axis}", 1)
    dilation = values.get(f"d{axis}", 0) + 1
    span = (taps - 1) * dilation + 1
    outputs, begin = values.get(f"o{axis}"), values.get(f"p{axis}")
    if outputs is None:
        begin = begin or 0
        if transposed:
            outputs = (size - 1) * stride + span - 2 * begin
        else:
            outputs = (size - span + 2 * begin) // stride + 1
        if outputs < 1:
            raise ValueError(
                f"i{axis}{size} leaves no output, with a kernel that spans {span} "
                f"and padding of {begin}"
            )
    positions, extent = (size, outputs) if transposed else (outputs, size)
    total = (positions - 1) * stride + span - extent
    begin = math.trunc(total / 2) if begin is None else begin
    return Axis(size, taps, stride, dilation, begin, total - begin)


def _fit_input(axis: Axis, reading: Reading) -> Axis:
    """Negative padding skips inputs. Less than a stride at the end is skipped in any case."""
    cut = max(-axis.begin, 0) + (-axis.end if -axis.end >= axis.stride else 0)
    if cut >= axis.size:
        raise ValueError(f"padding of ({axis.begin}, {axis.end}) leaves none of the input")
    if cut:
        reading.note("negative padding: the input is cropped to the part that is read")
    return axis._replace(size=axis.size - cut, begin=max(axis.begin, 0), end=max(axis.end, 0))


def _fit_output(axis: Axis, reading: Reading) -> Axis:
    """Transposed, negative padding adds outputs, as output padding does within its limit."""
    wanted = max(-axis.end, 0)
    extra = min(wanted, max(axis.stride, axis.dilation) - 1)
    if extra < wanted or axis.begin < 0:
        reading.note("negative padding: outputs at the edge that no tap reaches are left out")
    return axis._replace(begin=max(axis.begin, 0), end=max(axis.end, 0), output_padding=extra)
