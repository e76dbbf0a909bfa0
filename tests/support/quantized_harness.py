"""Seeded convolutions of bytes, and their results by definition."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import faltung
from faltung.api.reference import reference_conv, reference_epilogue
from support.harness import POISON, Case


def random_bytes(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


@dataclass(frozen=True)
class QuantizedCase(Case):
    """`numbers` are the keywords of its `Quantization`. A `y_scale` of "fit" suits the sums."""

    dtype: str = "uint8"
    w_dtype: str = "int8"
    residual_dtype: str | None = None
    numbers: dict = field(default_factory=dict)

    @classmethod
    def of(cls, case, **changes):
        names = case.__dataclass_fields__.keys() - {"dtype"}
        return cls(**{name: getattr(case, name) for name in names} | changes)

    @property
    def channels(self):
        return self.dense.shape_of("bias")[0]

    @property
    def result_dtype(self):
        if "y_scale" in self.numbers:
            return self.numbers.get("y_dtype", self.dtype)
        return "float32" if "x_scale" in self.numbers else "int32"

    @cached_property
    def values(self):
        random = np.random.default_rng(2)
        values = {
            "x": random_bytes(self.x_shape, self.dtype),
            "w": random_bytes(self.w_shape, self.w_dtype, 1),
        }
        if self.bias:
            values["bias"] = random.integers(-20_000, 20_000, self.channels, np.int32)
        if self.residual is not None:
            shape = self.y_shape if isinstance(self.residual, str) else self.residual
            dtype = self.residual_dtype or self.result_dtype
            values["residual"] = random.integers(-128, 128, shape).astype(dtype)
        return values

    @cached_property
    def resolved(self):
        """Its numbers, where "each" has become one for each channel."""
        random, numbers = np.random.default_rng(3), dict(self.numbers)
        if isinstance(numbers.get("w_scale"), str):
            numbers["w_scale"] = random.uniform(0.005, 0.02, self.channels).astype("float32")
        if isinstance(numbers.get("w_zero_point"), str):
            numbers["w_zero_point"] = random_bytes(self.channels, self.w_dtype, 4)
        return numbers

    @cached_property
    def extras(self):
        numbers = dict(self.resolved)
        if numbers.get("y_scale") == "fit":
            numbers["y_scale"] = self._y_scale
        return {"quantization": faltung.Quantization(**numbers)}

    @cached_property
    def _y_scale(self):
        fitting = max(abs(self._real()).max(initial=0) / 200, 1e-3)  # so that some saturate
        return np.float32(fitting if self.numbers["y_scale"] == "fit" else self.numbers["y_scale"])

    def sums(self):
        """In int64. The float64 reference is exact, since they stay below 2**53."""
        x, w = (self.values[name].astype(np.int64) for name in "xw")
        zeros = np.broadcast_to(self.resolved.get("w_zero_point", 0), self.channels)
        if self.geometry.get("transposed"):
            groups = self.geometry.get("groups", 1)
            zeros = np.repeat(zeros.reshape(groups, -1), len(w) // groups, axis=0)
        w = w - zeros.reshape(zeros.shape + (1,) * (w.ndim - zeros.ndim))
        x = x - self.resolved.get("x_zero_point", 0)
        return reference_conv(x, w, self.values.get("bias"), **self.geometry).astype(np.int64)

    def _real(self):
        numbers, residual = self.resolved, self.values.get("residual")
        scales = np.float64(numbers.get("x_scale", 1)) * np.asarray(numbers.get("w_scale", 1))
        if "residual_scale" in numbers and residual is not None:
            residual = residual.astype(np.int64) - numbers.get("residual_zero_point", 0)
            residual = residual * numbers["residual_scale"]
        real = self.sums() * scales.reshape(-1, *[1] * (len(self.w_shape) - 2))
        return reference_epilogue(real, residual, self.activation)

    def expected(self):
        """Not yet rounded."""
        if "y_scale" not in self.numbers:
            return self._real()
        levels, ends = self._real() / self._y_scale, np.iinfo(self.result_dtype)
        return np.clip(levels + self.numbers.get("y_zero_point", 0), ends.min, ends.max)

    def assert_right(self, actual, message=""):
        expected = self.expected()
        assert actual.dtype == self.result_dtype
        # The scales and the epilogue are float32, which may tip a result that is all but a tie.
        slack = 1e-6 * abs(self.but(activation=None)._real()).max(initial=0)
        allowed = {"int32": 0, "float32": slack}.get(self.result_dtype, 0.5 + 1e-3)
        np.testing.assert_allclose(actual, expected, 0, allowed, err_msg=message)

    def check(self, plans=None):
        plans = self.a_few_plans() if plans is None else plans
        assert plans, f"nothing serves {self}"
        results = [self.run(plan, list(POISON)[i % 2]) for i, plan in enumerate(plans)]
        self.assert_right(results[0], f"{plans[0]} on {self}")
        for plan, result in zip(plans, results, strict=True):
            assert np.array_equal(result, results[0]), f"{plan} differs from {plans[0]} on {self}"


EXACT = {"x_zero_point": 7}
REAL = EXACT | {"x_scale": 0.02, "w_scale": "each"}
REQUANTIZED = REAL | {"y_scale": "fit", "y_zero_point": 11}
