"""Which problems other engines can take, and how they spell the padding."""

from faltung import Problem
from faltung.bench.layers import image_shape, weight_shape
from faltung.problem.dtypes import BYTES
from faltung.problem.geometry import Shape


def is_common(problem: Problem) -> bool:
    return problem.padding_mode == "zeros" and 0 not in problem.x_shape


def is_frozen(problem: Problem) -> bool:
    """Whether an engine that compiles a model does the same job."""
    return problem.direction == "forward" and problem.packed and is_common(problem)


def is_inference(problem: Problem) -> bool:
    return is_frozen(problem) and problem.dtype == "float32"


def is_requantized(problem: Problem) -> bool:
    return is_frozen(problem) and problem.dtype_of("y") in BYTES


def even_padding(problem: Problem) -> tuple[Shape, Shape] | None:
    """The padding of both ends, and the output padding, that give the same result. Maybe none."""
    begins = tuple(begin for begin, _ in problem.padding)
    if problem.transposed:
        pairs = zip(problem.padding, problem.output_padding, strict=True)
        extras = tuple(extra + begin - end for (begin, end), extra in pairs)
        limits = map(max, problem.stride, problem.dilation)
        fits = all(0 <= extra < limit for extra, limit in zip(extras, limits, strict=True))
        return (begins, extras) if fits else None
    shapes = image_shape(problem, "x"), image_shape(problem, "y"), weight_shape(problem)
    axes = zip(*(s[2:] for s in shapes), problem.stride, problem.dilation, begins, strict=True)
    fits = all(
        (size + 2 * begin - (taps - 1) * gap - 1) // stride + 1 == outputs
        for size, outputs, taps, stride, gap, begin in axes
    )
    return (begins, problem.output_padding) if fits else None
