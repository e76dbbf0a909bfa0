"""MIOpenDriver commands, typed or as MIOpen logs them."""

import re
from functools import partial

from faltung.bench.layers import DIRECTIONS, usual_problem
from faltung.bench.notations.reading import Reading, has_marked_line, whole_number
from faltung.problem.checks import choice

_DRIVER, _BARE = re.compile("MIOpenDriver"), re.compile(r"\s*+conv\w*+ +-")
# A search is logged under its own tag, and is not a call. A pipe or a second command ends one.
_ENTRY = re.compile(
    r"(LogCmdFind\w{1,64}\] \S{0,256})?"
    r"(MIOpenDriver(\.exe)?\s++conv|^\s*+conv(?=\w*+ +-))[^|;&>\"]*"
)
# The long flag: (the short one, the default)
_FLAGS = {
    "batchsize": ("n", "100"),
    "in_channels": ("c", "3"),
    "out_channels": ("k", "32"),
    "group_count": ("g", "1"),
    "spatial_dim": ("_", "2"),
    "mode": ("m", "conv"),
    "bias": ("b", "0"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", "NCHW"),
    "forw": ("F", "0"),
} | {
    f"{quantity}_{axis}": (letter, default)
    for quantity, letters, default in [
        ("in", "!HW", "32"),
        ("fil", "@yx", "3"),
        ("conv_stride", "#uv", "1"),
        ("pad", "$pq", "0"),
        ("dilation", "^lj", "1"),
        ("trans_output_pad", "%YX", "0"),
    ]
    for axis, letter in zip("dhw", letters, strict=True)
}
_NAMES = {flag: name for name, (short, _) in _FLAGS.items() for flag in (f"--{name}", f"-{short}")}
# These control the run, or describe what follows from the input's layout and type.
_IGNORED = re.compile(
    r"-[tiVwsSfOPCoGrZLdeaDRUT]|--(time|iter|verify|wall|search|solution|printconv|dump_output"
    r"|verification_cache|gpualloc|gpu|pad_val|tensor_vect|vector_length|weights|\w+_layout"
    r"|\w+_data|\w+_cast_type|in_bias)"
)
_LAYOUTS = {
    "NCHW": "contiguous",
    "NCDHW": "contiguous",
    "NHWC": "channels_last",
    "NDHWC": "channels_last",
}


def recognises(text: str) -> bool:
    return bool(_BARE.match(text)) or has_marked_line(text, _DRIVER)


def read(text: str, reading: Reading) -> None:
    # A continued command moves up to its first line, and the lines after it keep their numbers.
    text = re.sub(
        r"^(?:.*+(?<=\\)\n)++.*",
        lambda command: command[0].replace("\\\n", " ") + "\n" * command[0].count("\n"),
        text,
        flags=re.MULTILINE,
    )
    reading.each_entry(text, "conv", _ENTRY, partial(_add, reading))


def _add(reading: Reading, entry: str) -> None:
    operation, *words = re.sub(r"^.*MIOpenDriver\S*", "", entry).split()
    values = _values(words)

    def number(name: str, least: int = 1) -> int:
        return whole_number(f"-{_FLAGS[name][0]} (--{name})", values[name], least)

    def axes(quantity: str, least: int = 1) -> tuple[int, ...]:
        return tuple(number(f"{quantity}_{axis}", least) for axis in "dhw"[-rank:])

    rank = int(choice("--spatial_dim", values["spatial_dim"], ["2", "3"]))
    transposed = choice("--mode", values["mode"], ["conv", "trans"]) == "trans"
    pad_mode = choice("--pad_mode", values["pad_mode"], ["default", "valid", "same"])
    if (mask := number("forw", least=0) or 7) > 7:
        raise ValueError(f"-F is {mask}; expected a sum of 1 (forward), 2 (dgrad) and 4 (wgrad)")
    problem = usual_problem(
        number("batchsize"),
        (number("in_channels"), number("out_channels")),
        axes("in"),
        axes("fil"),
        groups=number("group_count", least=0) or 1,
        transposed=transposed,
        stride=axes("conv_stride"),
        padding=axes("pad", least=0) if pad_mode == "default" else pad_mode,
        dilation=axes("dilation"),
        output_padding=axes("trans_output_pad", least=0) if transposed else 0,
        bias=number("bias", least=0) > 0,
        memory_format=_LAYOUTS[choice("--in_layout", values["in_layout"].upper(), _LAYOUTS)],
    )
    dtype = operation.removeprefix("conv") or "f32"
    types = reading.types(["s8", "s8", "s32"] if dtype == "int8" else [dtype])
    for bit, direction in enumerate(DIRECTIONS):
        if mask >> bit & 1:
            reading.add(problem, "", int("LogCmdFind" not in entry), direction, types)


def _values(words: list[str]) -> dict[str, str]:
    values = {name: default for name, (_, default) in _FLAGS.items()}
    remaining = iter(words)
    for word in remaining:
        if word == "#":
            break
        flag = word.replace("\\", "").strip("'")  # Some escape -! and -$ for the shell.
        if flag not in _NAMES and not _IGNORED.fullmatch(flag):
            raise ValueError(f"{word} is a flag neither of faltung nor of MIOpenDriver conv")
        if (value := next(remaining, None)) is None or value in _NAMES:
            raise ValueError(f"{flag} has no value")
        if flag in _NAMES:
            values[_NAMES[flag]] = value
    return values
