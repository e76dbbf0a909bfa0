"""The types that a layer can run in, and what each is held to."""

from dataclasses import replace
from typing import NamedTuple

from faltung.problem.activation import resolve_activation
from faltung.problem.dtypes import BYTE_RANGES, BYTES, FLOATS, WIDE_FLOATS
from faltung.problem.options import current_options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Encoding

NO_GRADIENTS = "int8 has no gradients"
# What the engine promises, by the dtype of the result. For bytes it is in steps, and float32 scales
# may tip a result that is all but a tie. For the others it is a relative L2 error.
TOLERANCES = {
    "float32": 1e-5,
    "float64": 1e-12,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "int32": 0.0,
    **dict.fromkeys(BYTES, 0.501),
}
_RECTIFIERS = [resolve_activation(name) for name in ("relu", "relu6")]


class Types(NamedTuple):
    x: str
    w: str
    y: str

    @classmethod
    def named(cls, dtype: str) -> "Types":
        """What `--dtype` means: int8 is the usual mixture of a quantised network."""
        return cls("uint8", "int8", "uint8") if dtype in BYTES else cls(dtype, dtype, dtype)

    @property
    def exist(self) -> bool:
        if self.x in BYTES:
            return self.w in BYTES and self.y in (*BYTES, "int32", "float32")
        return self.x in FLOATS and len(set(self)) == 1


def dtype_name(problem: Problem) -> str:
    """As `--dtype` spells it."""
    return "int8" if problem.quantization else problem.dtype


def is_narrow(problem: Problem) -> bool:
    return problem.dtype not in WIDE_FLOATS


def may_round(problem: Problem) -> bool:
    """Whether the options let its float32 be multiplied as bfloat16."""
    return problem.dtype == "float32" and current_options().allows_bfloat16


def in_types(problem: Problem, types: Types) -> Problem:
    """Quantised, x is as a ReLU leaves it, the weights are symmetric, and there is a bias."""
    if types.x not in BYTES:
        return replace(problem, dtype=types.x, w_dtype=None, residual_dtype=None, quantization=None)
    requantized = types.y in BYTES
    y_zero = _zero_point(types.y, problem.activation not in _RECTIFIERS) if requantized else 0
    scaled_residual = requantized and problem.residual
    encoding = Encoding(
        w_zero=_zero_point(types.w, centred=True),
        y_zero=y_zero,
        residual_zero=_zero_point(types.y, centred=True) if scaled_residual else 0,
        y_dtype=types.y,
        scaled_residual=scaled_residual,
    )
    return replace(
        problem,
        dtype=types.x,
        w_dtype=types.w,
        residual_dtype=None,
        quantization=encoding,
        bias=True,
    )


def _zero_point(dtype: str, centred: bool) -> int:
    return BYTE_RANGES[dtype][0] + 128 * centred
