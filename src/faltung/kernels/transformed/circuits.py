"""Linear maps as straight-line code, for matrices that factor into far fewer operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from faltung.problem.frozen import dataclass

T = TypeVar("T")
Gate = tuple[tuple[float, int], ...]  # a weighted sum of inputs and earlier gates, numbered as one
Wire = tuple[float, int] | None  # a multiple of one of them, or zero
_NEGLIGIBLE = 1e-12  # as is the cosine of a right angle


@dataclass(frozen=True)
class Circuit:
    """Its results are the last `outputs` gates."""

    inputs: int
    gates: tuple[Gate, ...]
    outputs: int

    def run(self, values: Sequence[T], combine: Callable[[list[float], list[T]], T]) -> list[T]:
        """Depth first, so that few values are alive at once."""
        known = dict(enumerate(values))

        def value(number: int) -> T:
            if number not in known:
                gate = self.gates[number - self.inputs]
                known[number] = combine([c for c, _ in gate], [value(source) for _, source in gate])
            return known[number]

        end = self.inputs + len(self.gates)
        return [value(number) for number in range(end - self.outputs, end)]

    def rows(self) -> list[list[float]]:
        rows = self.run(
            list(np.eye(self.inputs)), lambda c, v: np.dot(c, v) + np.zeros(self.inputs)
        )
        return [row.tolist() for row in rows]

    @property
    def transposed(self) -> Circuit:
        """The same wires, run backwards."""
        wiring, end = Wiring(self.outputs), self.inputs + len(self.gates)
        arriving: list[list[tuple[float, Wire]]] = [[] for _ in range(end - self.outputs)]
        arriving += [[(1.0, wire)] for wire in wiring.inputs]
        for number in reversed(range(self.inputs, end)):
            total = wiring.mix(*arriving[number])
            for coefficient, source in self.gates[number - self.inputs]:
                arriving[source].append((coefficient, total))
        return wiring.circuit([wiring.mix(*terms) for terms in arriving[: self.inputs]])


class Wiring:
    """Builds a circuit. Zeros and plain multiples take no gate."""

    def __init__(self, inputs: int) -> None:
        self.inputs: list[Wire] = [(1.0, number) for number in range(inputs)]
        self._gates: list[Gate] = []

    def mix(self, *terms: tuple[float, Wire]) -> Wire:
        gate = tuple((c * wire[0], wire[1]) for c, wire in terms if wire and abs(c) > _NEGLIGIBLE)
        if len(gate) < 2:
            return gate[0] if gate else None
        # Taking out the largest factor leaves one term that needs no multiplication.
        scale = max((c for c, _ in gate), key=abs)
        self._gates.append(tuple((_snapped(c / scale), source) for c, source in gate))
        return scale, len(self.inputs) + len(self._gates) - 1

    def circuit(self, results: Iterable[Wire]) -> Circuit:
        last = [((_snapped(wire[0]), wire[1]),) if wire else () for wire in results]
        return Circuit(len(self.inputs), (*self._gates, *last), len(last))


def _snapped(coefficient: float) -> float:
    return float(np.sign(coefficient)) if abs(abs(coefficient) - 1) < 1e-15 else coefficient
