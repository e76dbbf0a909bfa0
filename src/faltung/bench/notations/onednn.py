"""The lines that oneDNN prints under ONEDNN_VERBOSE, in the forms of its versions 0 to 3."""

import re
from functools import partial

from faltung.bench.notations.descriptor import PAIR, epilogue, memory_format, parse_descriptor
from faltung.bench.notations.reading import Reading, has_marked_line

_MARKER = re.compile(r"dnnl?_verbose,")
# From the kind to the comma before the time, so that repeated calls give equal text.
_ENTRY = re.compile(r"(?<=,exec,)(\w+(:\d+)?,)?(de)?convolution,(.*?,(g\d+)?mb\d[-\w]*,(?=\d)|.*)")
_DIRECTIONS = {
    "forward_training": "forward",
    "forward_inference": "forward",
    "backward_data": "dgrad",
    "backward_weights": "wgrad",
}
_TENSOR = re.compile(r"(?:diff_)?(src|wei|bia|dst)[:_](\w{1,32}):\w*:\w*:(\w*)")


def recognises(text: str) -> bool:
    return has_marked_line(text, _MARKER)


def read(text: str, reading: Reading) -> None:
    reading.each_entry(text, "convolution,", _ENTRY, partial(_add, reading))


def _add(reading: Reading, entry: str) -> None:
    fields = entry.split(",")
    fields = fields if fields[0].endswith("convolution") else fields[1:]
    if len(fields) < 6 or fields[-1] or not PAIR.match(fields[-2]):
        raise ValueError("the line is cut short: it should end in a descriptor and a time")
    kind, _, propagation, operands, *attributes, descriptor, _ = fields
    if propagation not in _DIRECTIONS:
        raise ValueError(
            f"the propagation is {propagation!r}; expected one of {', '.join(_DIRECTIONS)}"
        )

    tensors = {name: (dtype, tag) for name, dtype, tag in _TENSOR.findall(operands)}
    if oldest := re.search(r"fsrc:(\w+)", operands):  # Version 0 names no types.
        tensors["src"] = "f32", oldest[1]
    if "src" not in tensors:
        raise ValueError(f"found no src among the tensors, {operands!r}")
    has_bias = tensors.pop("bia", ("undef",))[0] != "undef" or "fbia:x" in operands
    post_ops = re.search(r"post[-_]ops:'?([^\s']+)", " ".join(attributes))
    problem = parse_descriptor(descriptor, kind == "deconvolution").problem(
        reading,
        memory_format=memory_format(tensors["src"][1]),
        bias=has_bias,
        **epilogue(post_ops[1].replace(";", "+") if post_ops else "", reading),
    )
    types = reading.types([tensors.get(name, tensors["src"])[0] for name in ("src", "wei", "dst")])
    reading.add(problem, direction=_DIRECTIONS[propagation], types=types)
