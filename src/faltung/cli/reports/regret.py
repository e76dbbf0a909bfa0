"""The results of `faltung bench --regret`, as a table, as JSON and as a chart."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from faltung.bench.charts import Panel
from faltung.bench.regret import Regret, is_same
from faltung.cli.console import milliseconds, new_table
from faltung.cli.progress import Skipped
from faltung.cli.reports.summaries import (
    Json,
    by_direction,
    full_name,
    headline,
    layer_json,
    plan_json,
)

# What the cost model is meant to stay within. Figures above are shown in colour.
LAYER_GOAL, TOTAL_GOAL = 0.25, 0.05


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
