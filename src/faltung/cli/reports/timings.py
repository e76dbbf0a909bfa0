"""The measurements of `faltung bench`, as a table, as JSON and as a chart."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import geometric_mean

from rich.table import Table
from rich.text import Text

from faltung.api.log import spell
from faltung.bench.charts import Panel
from faltung.bench.measure import BASELINE, Measured, Settings, Total
from faltung.cli.console import counted, milliseconds, new_table
from faltung.cli.progress import Skipped
from faltung.cli.reports.summaries import Json, by_direction, headline, layer_json, plan_json

ABSENT = Text("-", style="dim")
_INEXACT = 1.5  # Steps. More than another way of rounding explains.
_CLIFF = 0.9  # A speed-up that noise does not explain.


def listed(results: Sequence[Measured], worst: int | None) -> list[Measured]:
    """All, or in each direction the `worst` with the lowest speed-up, lowest first."""
    if worst is None:
        return list(results)
    groups = by_direction(result for result in results if result.peer_seconds).values()
    return [row for group in groups for row in sorted(group, key=lambda r: r.speed_up)[:worst]]


def results_table(
    results: Sequence[Measured | Skipped],
    settings: Settings,
    peak_flops: float,
    worst: int | None = None,
) -> Table:
    """A row for each layer of one direction, then their sum. With `worst`, rows for those alone."""
    measured = [result for result in results if isinstance(result, Measured)]
    peers = _peers_in(measured)
    headings = ["layer", ">count", "algorithm", ">ms", ">GFLOP/s", ">of peak"]
    headings += [">error"] * settings.verify
    has_baseline = any(result.float32_seconds for result in measured)
    headings += [f">{BASELINE}\nms", f">speed-up\nover {BASELINE}"] * has_baseline
    headings += [*(f">{peer}\nms" for peer in peers), *[">speed-up\nover best"] * bool(peers)]
    table = new_table(*headings, *["problem"] * bool(worst))

    def figures(terms: Sequence[Measured], weighted: bool) -> list[Text | str]:
        total = Total.of(terms, weighted)
        # The peak is that of float32, and a register holds half as many float64.
        width = 2 if all(term.layer.problem.dtype == "float64" for term in terms) else 1
        cells: list[Text | str] = [milliseconds(total.seconds), f"{total.flops / 1e9:.1f}"]
        cells += [f"{width * total.flops / peak_flops:.0%}"]
        if settings.verify:
            furthest = max(terms, key=lambda term: (term.wrong, term.error))
            cells += [Text(f"{furthest.error:.1e}", style="red" if furthest.wrong else "")]
        if wide := total.float32_seconds:
            cells += [milliseconds(wide), _speed_up(wide / total.seconds)]
        elif has_baseline:
            cells += [ABSENT, ABSENT]
        times = total.peer_seconds
        cells += [
            "*" * bool(_inexact(terms, peer)) + milliseconds(times[peer])
            if peer in times
            else ABSENT
            for peer in peers
        ]
        return cells + [_speed_up(total.speed_up)] * bool(peers)

    for result in listed(measured, worst) if worst else results:
        layer = result.layer.name, str(result.layer.count)
        if isinstance(result, Skipped):
            table.add_row(*layer, "not supported", style="dim")
        else:
            problem = [spell(result.layer.problem)] if worst else []
            table.add_row(
                *layer, headline(result.plan), *figures([result], weighted=False), *problem
            )
    if measured:
        count, cells = Total.of(measured).count, figures(measured, weighted=True)
        table.add_row()
        table.add_row("total", str(count), "weighted by count", *cells, style="bold")
    return table


def inexact_lines(results: Sequence[Measured | Skipped]) -> Iterator[str]:
    """The footnotes of the table, on peers whose int8 is wrong."""
    measured = [result for result in results if isinstance(result, Measured)]
    for peer in _peers_in(measured):
        if errors := _inexact(measured, peer):
            steps, name = max(errors)
            ran = counted(sum(peer in result.peer_errors for result in measured), "layer")
            yield f"* {peer} is inexact on {len(errors)} of {ran}: {steps:.0f} steps off in {name}"


def spread_line(results: Sequence[Measured | Skipped]) -> str:
    """What a list of the worst layers does not show of the rest."""
    ratios = [r.speed_up for r in results if isinstance(r, Measured) and r.peer_seconds]
    if not ratios:
        return "No peer ran any of these layers"
    slower, cliffs = (sum(ratio < limit for ratio in ratios) for limit in (1, _CLIFF))
    return (
        f"{counted(len(ratios), 'layer')} with a peer: {slower} below 1x, "
        f"{cliffs} below {_CLIFF}x; geometric mean {geometric_mean(ratios):.2f}x"
    )


def results_json(results: Sequence[Measured], worst: int | None = None) -> Json:
    def row(result: Measured) -> Json:
        figures = asdict(Total.of([result], weighted=False))
        outcome = {"plan": plan_json(result.plan), "error": result.error}
        outcome |= {"peer_errors": dict(result.peer_errors)}
        return figures | layer_json(result.layer) | outcome

    totals = {name: asdict(Total.of(group)) for name, group in by_direction(results).items()}
    return {"layers": [row(result) for result in listed(results, worst)], "totals": totals}


def results_panel(title: str, results: Sequence[Measured]) -> Panel:
    """Rates rather than times, so that layers of any size fit one scale."""

    def rates(result: Measured) -> dict[str, float]:
        wide = {f"faltung in {BASELINE}": result.float32_seconds} if result.float32_seconds else {}
        times = {"faltung": result.seconds, **wide, **result.peer_seconds}
        return {engine: result.layer.flop / seconds / 1e9 for engine, seconds in times.items()}

    return Panel(title, "GFLOP/s", [(result.layer.name, rates(result)) for result in results])


def _peers_in(results: Sequence[Measured]) -> list[str]:
    return list(dict.fromkeys(peer for result in results for peer in result.peer_seconds))


def _inexact(results: Sequence[Measured], peer: str) -> list[tuple[float, str]]:
    errors = [(result.peer_errors.get(peer, 0), result.layer.name) for result in results]
    return [(steps, name) for steps, name in errors if steps > _INEXACT]


def _speed_up(ratio: float | None) -> Text:
    if ratio is None:
        return ABSENT
    return Text(f"{ratio:.2f}x", style="green" if ratio >= 1 else "yellow")
