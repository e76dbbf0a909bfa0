"""Plans for a layer whose images keep changing their size, as in detection.

Planning takes longer than most calls. So such a layer keeps the configuration of a nearby size,
and the way from its sizes to its steps is traced once and replayed, as a graph's lowering is.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any

from torch import Tensor

from faltung.api.call import Call, planner_for
from faltung.api.dispatch import choose_call
from faltung.jit.tracing import GuardError, Replay, Tape, UntraceableError
from faltung.planner.cache import plan_cache
from faltung.planner.nearby import PACKING_REACH, distance
from faltung.problem.layout import significant, strides_in_order
from faltung.problem.nest import Shape
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.problem.values import changed
from faltung.runtime.program import Program
from faltung.torch._job import Job
from faltung.torch._request import memory_order

_FIXED_SIZES = 5  # so many are each planned in full, as are the levels of a feature pyramid
_MOST_LAYERS, _MOST_PLANS, _MOST_REPLAYS = 512, 8, 12
_REACH = 2  # the factor on each axis within which a replay keeps the number of threads
# Tracing takes as long as adapting a plan thrice, so it is paid for from what replays have saved.
_TRACE_COST, _FIRST_CREDIT, _CREDIT_OF_A_MISS = 3, 12, 0.25


def call_at_this_size(
    job: Job, images: Sequence[Tensor], rest: Hashable, pose: Callable[[], Problem]
) -> Call:
    """The `images` are the operands that are not weights, and `rest` is what else `pose` reads."""
    options, shapes = job.options, [tuple(image.shape) for image in images]
    layouts = tuple(_layout(shape, x.stride()) for shape, x in zip(shapes, images, strict=True))
    is_free = not (options.deterministic or options.search == "measure")
    if not is_free or options.workspace_limit is not None or None in layouts:
        return choose_call(pose(), options)
    is_image = job.result != "w"
    sizeless = changed(job, shape=job.shape[1:2]) if is_image else job
    layers = plan_cache.build(_Layer, _layers)  # which forgets them when tuning changes
    numbers = [n for shape in (*shapes, *[job.shape] * is_image) for n in shape]
    return layers((sizeless, layouts, rest)).call(numbers, pose, options)


def _layers() -> Callable[[Hashable], _Layer]:
    return lru_cache(maxsize=_MOST_LAYERS)(lambda _: _Layer())


class _Layer:
    """In one direction. Its `numbers` are the shapes of its two images, the first operand first."""

    def __init__(self) -> None:
        self._plans: list[Call] = []
        self._replays: list[Replay] = []
        self._sizes, self._credit = 0, float(_FIRST_CREDIT)

    def call(self, numbers: list[int], pose: Callable[[], Problem], options: Options) -> Call:
        for replay in self._replays:
            with suppress(GuardError):
                found = _assembled(options, *replay(numbers))
                self._credit += 1
                return found
        problem, self._sizes = pose(), self._sizes + 1
        for earlier in self._plans if self._sizes > _FIXED_SIZES else ():
            is_near = distance(earlier.problem.x_shape, problem.x_shape) <= PACKING_REACH
            if is_near and (executable := _adapted(earlier, problem)):
                call = Call(problem, options, executable)
                self._learn(numbers, earlier, call)
                return call
        call = choose_call(problem, options)
        self._plans = [call, *self._plans][:_MOST_PLANS]
        return call

    def _learn(self, numbers: list[int], earlier: Call, call: Call) -> None:
        self._credit += _CREDIT_OF_A_MISS
        if self._credit < _TRACE_COST or len(self._replays) == _MOST_REPLAYS:
            return
        self._credit -= _TRACE_COST
        expected, tape = _essence(call.problem, call.executable), Tape(numbers)
        try:
            with tape.recording():
                problem = _resized(call.problem, tape.inputs, numbers)
                found = _essence(problem, _adapted(earlier, problem))
            replay = tape.replay_of(found)
            if replay(numbers)[2:] != expected[2:]:
                raise UntraceableError("the replay differs from what was planned")
        except (UntraceableError, TypeError, ValueError, AttributeError) as error:
            logging.getLogger("faltung.torch").debug("no range of sizes: %r", error, exc_info=True)
        else:
            self._replays = [*self._replays, replay]


def _assembled(options: Options, problem: Problem, executable: Any, *parts: Any) -> Call:
    vars(executable)["program"] = Program(*parts)
    return Call(problem, options, executable)


def _adapted(earlier: Call, problem: Problem) -> Any:
    """Its time is taken to grow with the image. None if the configuration does not apply."""
    found = planner_for(problem, earlier.options).choose_like(earlier.executable)
    if found is None:
        return None
    growth = prod(problem.x_shape) / prod(earlier.problem.x_shape)
    pairs = zip(found.choices, earlier.executable.choices, strict=True)
    return changed(found, choices=tuple(changed(a, cycles=b.cycles * growth) for a, b in pairs))


def _essence(problem: Problem, executable: Any) -> tuple[Any, ...]:
    program = executable.program
    return problem, executable, program._steps, program.workspace_bytes, program._runner


def _resized(problem: Problem, traced: Sequence[int], now: Sequence[int]) -> Problem:
    """With traced shapes. The comparisons guard the range."""
    rank, changes = len(problem.x_shape), dict[str, Shape]()
    sizes = [
        size if at % rank != 1 and max(2, n // _REACH) <= size <= n * _REACH else int(size)
        for at, (size, n) in enumerate(zip(traced, now, strict=True))
    ]
    x, y = tuple(sizes[:rank]), tuple(sizes[rank:])
    if not _fit(problem, *((y, x) if problem.transposed else (x, y))):
        raise UntraceableError("the images do not belong together")
    for name, shape in ("x", x), ("y", y):
        layout = _layout(problem.shape_of(name), problem.strides_of(name))
        assert layout
        changes |= {f"{name}_shape": shape, f"{name}_strides": _strides(shape, *layout)}
    return changed(problem, **changes)


def _fit(problem: Problem, image: Shape, result: Shape) -> bool:
    """A replay skips the checks of `Problem`, so its guards must include this one."""
    axes = image[2:], problem.padding, problem.w_shape[2:], problem.dilation, problem.stride
    positions = [
        (size + sum(ends) - (taps - 1) * gap - 1) // step + 1
        for size, ends, taps, gap, step in zip(*axes, strict=True)
    ]
    return (image[0], *positions) == (result[0], *result[2:])


def _layout(shape: Shape, strides: Shape) -> tuple[Shape, bool] | None:
    """The order of a dense image, and whether it is one number instead. Otherwise None."""
    strides = significant(shape, strides)
    layout = memory_order(shape, strides), not any(strides)
    return layout if _strides(shape, *layout) == strides else None


def _strides(shape: Shape, order: Shape, is_broadcast: bool) -> Shape:
    return (0,) * len(shape) if is_broadcast else significant(shape, strides_in_order(shape, order))
