"""Planning once for a range of sizes. Lowering is traced, and replayed for each size after that.

A replay takes a twentieth of the time. It has guards for all that lowering decided, so a size that
needs other kernels or plans is lowered anew, and may become the start of another range.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from contextlib import suppress

from faltung.graph.instance import Instance, Layout, Orders, Outline, Runnable, lowered, outline
from faltung.graph.network import Network
from faltung.graph.placed import ABSOLUTE
from faltung.jit.tracing import GuardError, Replay, Tape, UntraceableError
from faltung.problem.layout import significant, strides_in_order
from faltung.problem.options import Options
from faltung.system.memory import collector_paused

FEWEST_LAUNCHES = 12  # fewer are lowered about as quickly as they would be replayed
_MOST_RANGES, _MOST_LOWERED = 16, 4096
_REACH = 2  # the factor on each axis within which choices that only bear on speed are kept
# Tracing takes as long as lowering thrice, so it is paid for from what replays have saved.
_TRACE_COST, _FIRST_CREDIT, _CREDIT_OF_A_MISS = 3, 9, 0.05


class Ranges:
    """Those of one compiled graph, which holds its lock around each method."""

    def __init__(self, network: Network, options: Options) -> None:
        self._network, self._options = network, options
        self._replays: list[tuple[Orders, Replay]] = []
        self._lowered: set[Hashable] = set()  # the sizes that have been served by no replay
        self._seen: list[set[int]] = []  # up to two values of each of the inputs' numbers
        self._credit = float(_FIRST_CREDIT)

    def find(self, inputs: Sequence[Layout], orders: Orders) -> Runnable | None:
        """A size is always served in the way that it was first, which keeps its bits."""
        numbers = _numbers(inputs)
        for own, replay in () if (*numbers, orders) in self._lowered else self._replays:
            with suppress(GuardError):
                if own == orders:
                    found = replay(numbers)
                    self._credit += 1
                    return Runnable(inputs, orders, found)
        return None

    def learn_from(self, instance: Instance) -> None:
        """It has just been lowered, so its plans, kernels and packings all exist."""
        size = *_numbers(instance.inputs), instance.orders
        if size in self._lowered or len(self._lowered) == _MOST_LOWERED:
            return
        if replay := self._try(instance):
            self._replays.append((instance.orders, replay))
        else:
            self._lowered.add(size)

    def clear(self) -> None:
        self._replays, self._lowered = [], set()

    def _try(self, instance: Instance) -> Replay | None:
        numbers, options = _numbers(instance.inputs), self._options
        self._seen = self._seen or [set() for _ in numbers]
        for seen, number in zip(self._seen, numbers, strict=True):
            seen.update([number] * (len(seen) < 2))
        self._credit += _CREDIT_OF_A_MISS
        may_trace = not options.deterministic and options.workspace_limit is None
        can_pay = self._credit >= _TRACE_COST and len(self._replays) < _MOST_RANGES
        is_worth_it = len(instance.launches) >= FEWEST_LAUNCHES and 2 in map(len, self._seen)
        if not (may_trace and can_pay and is_worth_it and instance.reuses_plans):
            return None
        self._credit -= _TRACE_COST
        try:
            with collector_paused():
                return self._traced(instance)
        except (UntraceableError, TypeError, ValueError, AttributeError) as error:
            logging.getLogger("faltung.graph").debug("no range of sizes: %r", error, exc_info=True)
            return None

    def _traced(self, instance: Instance) -> Replay:
        tape = Tape(numbers := _numbers(instance.inputs))
        with tape.recording():
            traced = iter(zip(tape.inputs, numbers, self._seen, strict=True))
            inputs = []
            for layout in instance.inputs:
                shape = tuple(_extent(*next(traced)) for _ in layout.shape)
                strides = tuple(next(traced)[0] for _ in layout.shape)
                inputs.append(Layout(shape, _dense(shape, strides, layout)))
            found = outline(*lowered(self._network, self._options, inputs, instance.orders))
        replay = tape.replay_of(found)
        if _essence(replay(numbers)) != _essence(instance.outline):
            raise UntraceableError("the replay differs from what was lowered")
        return replay


def _numbers(inputs: Sequence[Layout]) -> list[int]:
    return [n for shape, strides in inputs for n in (*shape, *significant(shape, strides))]


def _extent(traced: int, now: int, seen: set[int]) -> int:
    """An axis that has never varied is taken to be fixed. The comparisons guard the range."""
    is_free = len(seen) > 1 and max(2, now // _REACH) <= traced <= now * _REACH
    return traced if is_free else int(traced)


def _dense(shape: Sequence[int], strides: Sequence[int], now: Layout) -> tuple[int, ...]:
    """The strides as they follow from the shape, so that the kernels know which is 1."""
    order = sorted(range(len(shape)), key=lambda axis: -now.strides[axis])
    dense = strides_in_order(tuple(shape), order)
    if tuple(strides) != significant(tuple(shape), dense):
        raise UntraceableError("an input is not dense")
    return dense


def _essence(found: Outline) -> object:
    """Without the addresses of tables, which each lowering makes for itself."""
    places = [(base, offset * (base != ABSOLUTE)) for base, offset in found.places]
    return found._replace(places=places, constants=())
