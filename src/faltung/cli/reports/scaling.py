"""The results of `faltung bench --threads 1,2,4`, as a table, as JSON and as a chart."""

from rich.table import Table

from faltung.bench.charts import Curves
from faltung.bench.scaling import OURS, Scaling
from faltung.cli.console import milliseconds, new_table
from faltung.cli.reports.summaries import Json


def scaling_table(scaling: Scaling) -> Table:
    peers = [name for name in scaling.engines if name != OURS]
    headings = [">threads", ">ms", ">scaling", ">efficiency"]
    headings += [f">{peer}\n{what}" for peer in peers for what in ("ms", "scaling")]
    table = new_table(*headings, *[">speed-up\nover best"] * bool(peers))
    for threads, seconds in scaling.seconds.items():
        ours, *theirs = (
            (milliseconds(seconds[name]), f"{scaling.speed_up(name, threads):.2f}x")
            for name in (OURS, *peers)
        )
        cells = [*ours, f"{scaling.efficiency(threads):.0%}", *(c for pair in theirs for c in pair)]
        if peers:
            cells.append(f"{min(map(seconds.__getitem__, peers)) / seconds[OURS]:.2f}x")
        table.add_row(str(threads), *cells)
    return table


def scaling_json(scaling: Scaling) -> Json:
    rows = [
        {"threads": threads, "seconds": dict(seconds), "efficiency": scaling.efficiency(threads)}
        for threads, seconds in scaling.seconds.items()
    ]
    return {"title": scaling.title, "rows": rows}


def scaling_curves(scaling: Scaling) -> Curves:
    """All engines on one scale, so that the height of a curve is its speed."""
    fewest = min(scaling.seconds)
    standard = scaling.seconds[fewest][OURS]
    speeds = {
        name: [standard / seconds[name] for seconds in scaling.seconds.values()]
        for name in scaling.engines
    }
    return Curves(scaling.title, f"speed over faltung's on {fewest}", list(scaling.seconds), speeds)
