"""`faltung tune --calibrate`: fit the cost model's prices to this machine, and store them."""

from time import perf_counter

import typer

from faltung.algorithms.prices import shipped_prices
from faltung.cli.console import counted, new_table, show
from faltung.cli.progress import with_progress
from faltung.cli.reports.summaries import Json
from faltung.jit.target import host_target
from faltung.planner.calibration import SAMPLES, calibrate
from faltung.planner.pricing import store_prices
from faltung.problem.options import Options

_SECONDS = 40.0  # after which no layer is begun, so that it ends within a minute


def run_calibration(threads: int, as_json: bool) -> Json:
    began, target = perf_counter(), host_target()
    samples = with_progress(SAMPLES, lambda sample: f"{sample.inputs} to {sample.outputs} channels")
    result = calibrate(samples, Options(threads=threads), _SECONDS)
    store_prices(target, result.prices, perf_counter() - began)
    if not as_json:
        table, shipped = (
            new_table("work", ">shipped\ncycles", ">fitted\ncycles"),
            shipped_prices(target),
        )
        for name, price in result.prices.items():
            table.add_row(name, f"{shipped[name]:g}", f"{price:g}")
        show(table)
        typer.echo(
            f"On {counted(result.layers, 'layer')}, the model's choices took "
            f"{result.regret_before:.2f} times as long as the best, "
            f"and now take {result.regret_after:.2f}."
        )
    return result._asdict()
