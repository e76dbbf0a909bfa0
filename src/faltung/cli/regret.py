"""`faltung bench --regret`: the time lost by trusting the cost model instead of measuring."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.table import Table
from rich.text import Text

from faltung.api.plan import Plan, timed_plans, untuned_plan
from faltung.cli.cases import Case
from faltung.cli.console import milliseconds, new_table
from faltung.cli.layers import Layer
from faltung.cli.plot import Panel
from faltung.cli.selection import Skipped
from faltung.cli.summaries import (
    Json,
    by_direction,
    full_name,
    headline,
    is_same,
    layer_json,
    plan_json,
)

# What the cost model is meant to stay within. Figures above are shown in colour.
LAYER_GOAL, TOTAL_GOAL = 0.25, 0.05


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
    case = Case.of(layer.problem)
    rivals = {"model": [case.call(model)]}
    if not is_same(model, measured):
        rivals["measured"] = [case.call(measured)]
    seconds = case.time(rivals, rounds, pause=False)
    return Regret(
        layer, model, measured, seconds["model"], seconds.get("measured", seconds["model"])
    )


def regret_table(results: Sequence[Regret | Skipped]) -> Table:
    table = new_table(
        "layer",
        ">count",
        "the model's choice",
        ">ms",
        "measured best, where it differs",
        ">ms",
        ">regret",
    )
    for result in results:
        layer = result.layer.name, str(result.layer.count)
        if isinstance(result, Skipped):
            table.add_row(*layer, "not supported", style="dim")
            continue
        same = is_same(result.model, result.measured)
        table.add_row(
            *layer,
            headline(result.model),
            milliseconds(result.model_seconds),
            Text("the same", style="dim") if same else _difference(result),
            milliseconds(result.measured_seconds),
            _percent(result.regret, LAYER_GOAL),
        )
    if timed := [result for result in results if isinstance(result, Regret)]:
        total = _total(timed)
        table.add_row()
        table.add_row(
            "total",
            str(total["count"]),
            "weighted by count",
            milliseconds(total["model_seconds"]),
            "the faster of the two",
            milliseconds(total["best_seconds"]),
            _percent(total["regret"], TOTAL_GOAL),
            style="bold",
        )
        worst = _percent(total["worst_regret"], LAYER_GOAL)
        table.add_row("worst", "", total["worst_layer"], "", "", "", worst, style="bold")
    return table


def regret_json(results: Sequence[Regret]) -> Json:
    def row(result: Regret) -> Json:
        return layer_json(result.layer) | {
            "model": plan_json(result.model) | {"seconds": result.model_seconds},
            "measured": plan_json(result.measured) | {"seconds": result.measured_seconds},
            "same": is_same(result.model, result.measured),
            "regret": result.regret,
        }

    totals = {name: _total(group) for name, group in by_direction(results).items()}
    return {"layers": [row(result) for result in results], "totals": totals}


def regret_panel(title: str, results: Sequence[Regret]) -> Panel:
    rows = [(result.layer.name, {"regret": 100 * result.regret}) for result in results]
    return Panel(title, f"regret in % (summed: {_total(results)['regret']:.1%})", rows)


def _total(results: Sequence[Regret]) -> Json:
    model = sum(result.layer.count * result.model_seconds for result in results)
    best = sum(result.layer.count * result.best_seconds for result in results)
    worst = max(results, key=lambda result: result.regret)
    return {
        "count": sum(result.layer.count for result in results),
        "model_seconds": model,
        "best_seconds": best,
        "regret": model / best - 1,
        "worst_layer": worst.layer.name,
        "worst_regret": worst.regret,
    }


def _difference(result: Regret) -> str:
    if headline(result.measured) != headline(result.model):
        return headline(result.measured)
    shared = full_name(result.model).split()
    words = [word for word in full_name(result.measured).split() if word not in shared]
    return " ".join(words) or "in a smaller part"


def _percent(regret: float, goal: float) -> Text:
    return Text(f"{regret:.1%}", style="yellow" if regret > goal else "")
