"""faltung's measured choice beside cuDNN in benchmark mode, in float16 at batch 64.

    python benchmarks/gpu.py [--seconds 240]

Worker processes first compile the kernels that the searches will race. Then one process searches
and times, with the card to itself. Layers that the time does not reach are listed as left out.
"""

import argparse
import multiprocessing
import os
import time
from dataclasses import replace

import faltung
from faltung.api.plan import timed_plans
from faltung.bench.gpu import GpuCase, library_calls, measure_peak_flops
from faltung.bench.measure import Measured, Settings, Total
from faltung.bench.selection import select
from faltung.cli.console import show
from faltung.cli.reports.timings import results_table
from faltung.gpu import devices

DEVICE, BATCH, ROUNDS = "cuda:0", 64, 5
EACH_LAYER = 0.97  # the goal for every layer on an H100, as a speed-up
AGREEMENT = 2**-8  # with the library's result, both being rounded to float16 a few times


def layers(workload, patterns=None, directions=("forward",)):
    return select(
        [workload], patterns, directions, BATCH, None, None, False, "float16", DEVICE
    ).layers


def fused(layer):
    """As in the network: a folded batch norm and a ReLU, and at the end of a block, its input."""
    residual = layer.name.endswith("branch2c")
    problem = replace(layer.problem, bias=True, residual=residual, activation="relu")
    return replace(layer, problem=problem)


def suites():
    """Each one's layers, and the goal for their total."""
    depthwise = layers("convnext_tiny", ["*_dw"]) + layers("large_kernel", ["replknet_*"])
    gradients = layers("resnet50", ["res4b_*"], ["dgrad", "wgrad"])
    return {
        "resnet50, fused": ([fused(layer) for layer in layers("resnet50")], 1.15),
        "depthwise, 7 x 7 to 31 x 31": (depthwise, 2.0),
        "resnet50": (layers("resnet50"), EACH_LAYER),
        "resnet50, some gradients": (gradients, EACH_LAYER),
    }


def compile_for(problem):
    """A search of its own, whose timings are dropped since others share the card."""
    timed_plans(problem, store=False)


def measure(layer, library):
    case = GpuCase(layer.problem)
    (theirs,) = library_calls(case, 1)
    expected = theirs().float()
    with faltung.options(search="measure"):
        plan = faltung.plan(layer.problem)
    ours = case.call(plan)
    error = float((ours().float() - expected).norm() / expected.norm())
    if not error <= AGREEMENT:
        raise SystemExit(f"{layer.name}: {plan} differs from {library} by {error:.1e}")
    seconds = case.time({"faltung": [ours], library: [theirs]}, ROUNDS, pause=False)
    return Measured(layer, plan, seconds.pop("faltung"), seconds, None)


def report(name, results, goal, peak_flops):
    total, slowest = Total.of(results).speed_up, min(result.speed_up for result in results)
    print(f"\n{name}")
    show(results_table(results, Settings(1, ROUNDS, False, {}), peak_flops))
    for what, figure, wanted in (("in all", total, goal), ("at worst", slowest, EACH_LAYER)):
        verdict = "met" if figure >= wanted else "missed"
        print(f"{figure:.2f}x {what}: the goal of {wanted}x is {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=240, help="after which no layer starts")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count(), 12))
    arguments = parser.parse_args()
    deadline, chosen = time.monotonic() + arguments.seconds, suites()
    problems = [layer.problem for suite, _ in chosen.values() for layer in suite]
    if arguments.workers:
        with multiprocessing.get_context("spawn").Pool(arguments.workers) as pool:
            pool.map_async(compile_for, problems, chunksize=1).wait(arguments.seconds / 2)

    target, peak_flops = devices.gpu(DEVICE).target, measure_peak_flops(problems[0])
    print(f"{target.machine}; measured peak {peak_flops / 1e12:.0f} TFLOP/s")
    for name, (suite, goal) in chosen.items():
        results = [measure(each, target.library) for each in suite if time.monotonic() < deadline]
        if results:
            report(name, results, goal, peak_flops)
        if left_out := suite[len(results) :]:
            print(f"{name}: out of time, so left out: {', '.join(each.name for each in left_out)}")


if __name__ == "__main__":
    main()
