"""A filter's whole plan: its stages, dealt to as few trips through memory as pays."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.algorithms.filters.arithmetic import arithmetic_for
from faltung.algorithms.filters.factors import factors
from faltung.algorithms.filters.schedule import Tables, Terms, Trip
from faltung.algorithms.filters.sums import Stage, counted_weights, merged, stage_of
from faltung.jit import steps
from faltung.jit.target import Target
from faltung.problem.filters import Layout, Pass, Recipe, Weights
from faltung.problem.frozen import dataclass
from faltung.problem.options import Options
from faltung.runtime.program import Program

_SHORT_HALO = 8  # three passes with no more always gain from meeting
_BYTES_A_PLAN = 4 << 10


@dataclass(frozen=True)
class FilterPlan:
    """The program takes x, the weights, y and, as the table, the offsets."""

    program: Program
    weights: Weights
    offsets: Weights

    @property
    def nbytes(self) -> int:
        """With the weights in its key."""
        return _BYTES_A_PLAN + 2 * self.weights.nbytes + self.offsets.nbytes


def plan_filter(
    recipe: Recipe, x: Layout, y: Layout, options: Options, target: Target
) -> FilterPlan:
    plain = options.numerics == "strict"
    split = [[factors_of(each, y.dtype, plain) for each in chain] for chain in recipe.chains]
    longest = max(factor.size for chain in split for parts in chain for factor in parts)
    arithmetic = arithmetic_for(recipe, x.dtype, y.dtype, longest)
    chains = tuple(
        tuple(
            stage_of(
                each,
                [counted_weights(each)] if arithmetic.literal else parts,
                len(x.shape),
                arithmetic,
                plain,
            )
            for each, parts in zip(chain, parted, strict=True)
        )
        for chain, parted in zip(recipe.chains, split, strict=True)
    )
    adds_singles = len(chains) == len(recipe.passes) > 1 and not recipe.magnitude
    if adds_singles and not arithmetic.literal and (total := merged([c[0] for c in chains])):
        chains = ((total,),)
    terms = Terms(
        arithmetic, recipe.cval, recipe.magnitude, options.deterministic, target, options.threads
    )
    tables = Tables(arithmetic.dtype)
    stages = [
        steps.Stage([trip.step(tables)], trip.blocking.threads)
        for trip in _trips(chains, x, y, terms)
    ]
    return FilterPlan(steps.compile_program(stages, target), tables.weights, tables.offsets)


def factors_of(each: Pass, result: np.dtype[Any], plain: bool) -> list[Weights]:
    weights = counted_weights(each)
    return [weights] if plain else factors(weights, result)


def _trips(chains: tuple[tuple[Stage, ...], ...], x: Layout, y: Layout, terms: Terms) -> list[Trip]:
    """Where halos would outgrow the blocks, the later stages run one by one, in place."""
    whole, stages = [Trip(chains, x, y, terms)], chains[0]
    short = all(max(each.halo) <= _SHORT_HALO for stage in stages for each in stage.sums)
    if len(chains) > 1 or terms.magnitude or len(stages) == 1 or (short and len(stages) <= 3):
        return whole
    singles = [Trip(((stage,),), None, y, terms) for stage in stages]
    ways = [[Trip((stages[:n],), x, y, terms), *singles[n:]] for n in range(1, len(stages))]
    if terms.in_order:  # The threads must not decide where results are rounded.
        return ways[0]
    return min([whole, *ways], key=lambda way: sum(trip.blocking.cycles for trip in way))
