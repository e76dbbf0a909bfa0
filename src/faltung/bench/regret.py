"""The time lost by trusting the cost model instead of measuring."""

from dataclasses import dataclass

from faltung.api.plan import Plan, timed_plans, untuned_plan
from faltung.bench.layers import Layer
from faltung.bench.measure import case_for


@dataclass(frozen=True)
class Regret:
    layer: Layer
    model: Plan
    measured: Plan
    model_seconds: float
    measured_seconds: float

    @property
    def best_seconds(self) -> float:
        """A search may be lucky, so its winner need not win again."""
        return min(self.model_seconds, self.measured_seconds)

    @property
    def regret(self) -> float:
        return self.model_seconds / self.best_seconds - 1


def measure_regret(layer: Layer, rounds: int) -> Regret:
    """The two are timed afresh, since the least of a search's many noisy times is too low."""
    model, measured = untuned_plan(layer.problem), timed_plans(layer.problem)[0]
    case = case_for(layer.problem)
    rivals = {"model": [case.call(model)]}
    if not is_same(model, measured):
        rivals["measured"] = [case.call(measured)]
    seconds = case.time(rivals, rounds, pause=False)
    return Regret(
        layer, model, measured, seconds["model"], seconds.get("measured", seconds["model"])
    )


def is_same(first: Plan, second: Plan) -> bool:
    """Unlike a comparison of names, it covers every part."""

    def choices(plan: Plan) -> list[object]:
        parts = plan._call.executable.choices
        return [(c.algorithm, c.schedule.identity, c.threads, c.packs_ahead) for c in parts]

    return choices(first) == choices(second)
