"""Plans, for frameworks that own their outputs, workspace and packed weights."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any, NoReturn

from faltung.api.arrays import Array, as_workspace, deliver, overlap, readable, start_of, writable
from faltung.api.call import Call, check_device, checked_strides, planner_for, signature
from faltung.api.dispatch import call_of, choose_call
from faltung.api.entries import entry_point
from faltung.planner.cache import plan_cache
from faltung.problem.layout import significant
from faltung.problem.options import current_options
from faltung.problem.problem import Problem
from faltung.problem.quantization import Quantization, channel_zero_points, encoding_of
from faltung.problem.values import changed, lazy


def plan(problem: Problem) -> Plan:
    """The plan that `conv` would run for a problem under the current options, which it keeps."""
    options = current_options()
    key = checked_problem(problem), options
    return Plan(
        plan_cache.get(key) or plan_cache.build(key, partial(choose_call, problem, options))
    )


def find(problem: Problem) -> list[Plan]:
    """Time the candidate plans that the current options allow, and return them, fastest first.

    They are the promising configurations, and at least one of each algorithm that applies. It
    always measures, on memory of its own. The winner goes to the tuning database.
    """
    plans = timed_plans(problem, store=True)
    plan_cache.forget()
    return plans


def timed_plans(problem: Problem, store: bool = False) -> list[Plan]:
    options = current_options()
    timed = planner_for(checked_problem(problem), options).find(store)
    return [Plan(call_of(problem, options, executable), seconds) for executable, seconds in timed]


def untuned_plan(problem: Problem) -> Plan:
    """The cost model's choice, whatever the tuning database holds."""
    options = current_options()
    return Plan(call_of(problem, options, planner_for(problem, options).estimate()))


def checked_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a faltung.Problem, got {type(problem).__name__}")
    return problem


class PackedWeights:
    """A snapshot of weights in the order that a plan reads them. `Plan.pack` makes it."""

    def __init__(self, packing: Hashable, zero_points: bytes | None, data: Array) -> None:
        self._packing = packing
        self._zero_points = zero_points  # of its channels, which have been taken off
        self._data = data

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        return self._data.nbytes

    def __reduce__(self) -> NoReturn:
        raise TypeError("packed weights suit one process only; keep the raw weights and pack again")


class Plan:
    """One way to compute one problem. It holds no values, and threads may share it."""

    def __init__(self, call: Call, seconds: float | None = None) -> None:
        self._call = call
        self._seconds = seconds
        self._inputs = call.problem.inputs
        self._accepted: Hashable = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a plan suits one process only; keep its problem and plan again")

    def __copy__(self) -> Plan:
        return self

    def __deepcopy__(self, memo: object) -> Plan:
        return self

    @property
    def problem(self) -> Problem:
        """What the plan computes."""
        return self._call.problem

    @property
    def algorithm(self) -> str:
        """The algorithm's name, as `options(algorithm=...)` takes it."""
        return self._call.executable.algorithm

    @property
    def configuration(self) -> str:
        """The algorithm's variant and block sizes, as the tuning database holds them."""
        return self._call.executable.configuration

    @property
    def math(self) -> str:
        """How products are formed. "ieee" is at the full precision of the dtype. A GPU also has
        "tf32", and "half" for exact products of halves that are summed in float32. A CPU may have
        "bfloat16", and "split bfloat16" for float32 as two of them."""
        return self._call.executable.math

    @property
    def seconds(self) -> float | None:
        """The time of a call, for the plans that `find` returns."""
        return self._seconds

    @property
    def deterministic(self) -> bool:
        """Whether it gives the bits of `deterministic=True`. Any plan repeats its own."""
        chosen = self._call.executable
        if self._call.options.deterministic:
            return True
        options = self._call.options._replace(
            deterministic=True, algorithm=None, search="heuristic"
        )
        return planner_for(self.problem, options).estimate().arithmetic == chosen.arithmetic

    @property
    def notes(self) -> tuple[str, ...]:
        """Where its results may differ from those of plain summation."""
        return self._call.executable.notes

    @property
    def origin(self) -> str:
        """What chose it: the cost "model", or a search, "measured" now or "remembered"."""
        return self._call.executable.origin

    @property
    def description(self) -> str:
        """The algorithm and its configuration, for people to read."""
        return self._call.executable.description

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that a call needs, at any alignment."""
        return self._call.executable.workspace_bytes

    def pack(self, w: Any, quantization: Quantization | None = None) -> PackedWeights:
        """Prepare w, of shape `problem.w_shape`, to stand in for itself in calls.

        It needs the `quantization` only if its channels have different zero points.
        """
        if self.problem.direction == "wgrad":
            raise ValueError("a plan with direction='wgrad' reads no weights, so it packs none")
        w = readable("w", w, True)
        self._check_layout("w", w)
        encoding = self.problem.quantization
        needed = quantization is not None or (encoding and encoding.w_zero is None)
        table = self._table(quantization) if needed else None
        call = self._packed_call
        return PackedWeights(call.packing, channel_zero_points(quantization), call.pack(w, table))

    @entry_point
    def __call__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        residual: Any = None,
        out: Any = None,
        workspace: Any = None,
        quantization: Quantization | None = None,
    ) -> Any:
        """Run on (x, w). In their places, "dgrad" takes (dy, w) and "wgrad" takes (x, dy).

        The arrays have the problem's shapes, dtype and strides, and w may be `plan.pack(w)`.
        workspace: any writable, contiguous buffer of at least `workspace_bytes`. Without one,
        scratch comes from a pool.
        quantization: any scales, with the zero points and the dtype that the problem was given.

        Returns `out`, or a new array of shape `problem.result_shape`.
        """
        names = self._inputs
        image = readable(names[0], x, True)
        packed = isinstance(w, PackedWeights) and names[1] == "w"
        raw = None if packed else readable(names[1], w, True)
        bias = None if bias is None else readable("bias", bias, True)
        residual = None if residual is None else readable("residual", residual, True)
        target = None if out is None else writable(out, True)
        arrays = {names[0]: image, names[1]: raw, "bias": bias, "residual": residual, "out": target}
        self._check(arrays)
        table = self._table(quantization)
        if raw is None:
            call, weights = self._packed_call, self._unwrapped(w, quantization)
        else:
            call, weights = self._call, self._as_planned(raw, workspace is not None, table)
        scratch = None if workspace is None else _checked_workspace(workspace, call, arrays)
        start = 0 if scratch is None else start_of(scratch)
        y = call.run_for(x, image, weights, bias, residual, target, start, table)
        return deliver(y, x, out)

    def __repr__(self) -> str:
        timed = "" if self.seconds is None else f", seconds={self.seconds:.3g}"
        return f"<Plan {self.description}, workspace_bytes={self.workspace_bytes}{timed}>"

    @lazy
    def _packed_call(self) -> Call:
        if self.problem.packed:
            return self._call
        problem = changed(self.problem, packed=True)
        return call_of(problem, self._call.options, self._call.executable.with_packed_weights())

    def _unwrapped(self, w: PackedWeights, quantization: Quantization | None) -> Array:
        if w._packing != self._packed_call.packing:
            raise ValueError("w was packed for another shape or layout; use this plan's pack")
        if w._zero_points != channel_zero_points(quantization):
            raise ValueError("w was packed with another w_zero_point; pack it with this one")
        return w._data

    def _as_planned(self, w: Array, own_workspace: bool, table: Array | None) -> Array:
        if not self.problem.packed:
            return w
        if own_workspace:
            raise ValueError(
                "w must come from plan.pack: the problem has packed=True, "
                "so the workspace has no room for packing"
            )
        return self._call.pack(w, table)

    def _table(self, quantization: Quantization | None) -> Array | None:
        planned, given = self.problem.quantization, encoding_of(quantization)
        if given is None and planned and planned.has_table:
            raise ValueError(
                "quantization is missing: a plan keeps no scales or channels' zero points"
            )
        if given and planned != changed(given, y_dtype=given.y_dtype or self.problem.dtype):
            raise ValueError(
                f"quantization must have the zero points and the kinds of scale that the problem "
                f"was given, {planned}, got {quantization}"
            )
        return self._call.table(quantization)

    def _check(self, arrays: dict[str, Array | None]) -> None:
        signatures = tuple(map(signature, arrays.values()))
        if signatures == self._accepted:
            return
        for name, planned in (("bias", self.problem.bias), ("residual", self.problem.residual)):
            if planned != (arrays[name] is not None):
                state = "is missing" if planned else "was given"
                raise ValueError(f"{name} {state}, but the problem has {name}={planned}")
        for name, array in arrays.items():
            if array is not None:
                self._check_layout(name, array)
        self._accepted = signatures

    def _check_layout(self, name: str, array: Array) -> None:
        problem = self.problem
        strides, planned = checked_strides(name, array, problem), problem.strides_of(name)
        if strides != significant(problem.shape_of(name), planned):
            raise ValueError(
                f"{name} has strides {strides}, in elements, but the plan is for {planned}; "
                "give the Problem this memory_format or these strides"
            )


def _checked_workspace(workspace: Any, call: Call, arrays: dict[str, Array | None]) -> Array:
    scratch, needed = as_workspace(workspace), call.executable.workspace_bytes
    check_device("workspace", scratch, call.problem)
    if scratch.nbytes < needed:
        raise ValueError(f"workspace must have at least {needed} bytes, got {scratch.nbytes}")
    for name, array in arrays.items():
        if overlap(array, scratch):
            raise ValueError(f"workspace must not overlap {name}")
    return scratch
