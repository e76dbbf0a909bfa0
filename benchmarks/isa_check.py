"""Test each special instruction that this CPU has, time whole networks, and write a report.

The report grows line by line, so a run that is cut short keeps what it found.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import networks
import torch

import faltung
import faltung.torch
from faltung.algorithms.arithmetic import FORMS
from faltung.bench.models import load_model
from faltung.bench.peers import PACKAGES
from faltung.bench.timing import time_interleaved
from faltung.bench.whole_model import race
from faltung.jit.target import host_target
from faltung.planner.trials import WRONG, try_form
from faltung.problem.options import current_options
from faltung.system.cores import cpu_model

TESTS = ["jit/test_matrix_instructions.py", "algorithms/test_matrix_unit.py"]
TESTS += ["algorithms/test_halves.py", "algorithms/test_quantized.py"]
CLASSIC = ["resnet50", "resnet18", "vgg16", "mobilenet_v2", "unet2d", "unet3d"]
# The networks, the precision, whether they train, and the target on a CPU with AMX.
ROWS = [
    (["resnet50"], "float32", False, 2.2),
    (["resnet50", "resnet18", "mobilenet_v2", "unet2d"], "bfloat16", False, 1.0),
    (["resnet50", "mobilenet_v2"], "int8", False, 1.0),
    (["resnet50"], "float32", True, 2.0),
    (["resnet50"], "bfloat16", True, 1.1),
    (CLASSIC, "float32", False, 2.3),
    (["mobilenet_v1", "mobilenet_v2", "regnet", "convnext_tiny"], "float32", False, 1.5),
]


def has(target, form):
    unit, terms = form.split()
    return target.has_matrix_unit if unit == "matrix" else terms in target.dots


def check_forms(say):
    target, right = host_target(), True
    say("| Form | Trial | Speed-up over the plain kernels |\n|---|---|---|")
    for form in FORMS:
        if not has(target, form):
            say(f"| {form} | not on this CPU | |")
            continue
        outcome = try_form(target, form)
        say(f"| {form} | {outcome.verdict} | {outcome.speed_up:.2f}x |")
        right &= outcome.verdict != WRONG
    return right


def run_tests(say, seconds):
    tests = [str(Path(__file__).parents[1] / "tests" / name) for name in TESTS]
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses=logical", "--maxprocesses=8"]
    command += ["--matrix-unit"] * host_target().has_matrix_unit
    try:
        done = subprocess.run([*command, *tests], capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        say(f"\nThe tests did not end within {seconds:.0f} s.")
        return False
    lines = done.stdout.splitlines()[-40 if done.returncode else -1 :]
    say("\n```\n" + "\n".join(lines) + "\n```")
    return done.returncode == 0


def inference(name, precision, folder):
    """Our seconds, and those of ONNX Runtime and OpenVINO."""
    if not (path := folder / f"{name}.onnx").exists():
        model, x = networks.build(name)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), path, dynamo=False, opset_version=17)
    with faltung.options(precision=precision.replace("int8", "float32")) as options:
        model = load_model([str(path)], dtype=precision)
        seconds = race(model, options.threads, 3, PACKAGES, print).seconds
    return seconds["faltung"], {
        peer: seconds[peer] for peer in seconds if peer in PACKAGES.values()
    }


def training(name, precision, _):
    model, x = networks.build(name, batch=8)
    model = model.train().to(memory_format=torch.channels_last)
    x = x.to(memory_format=torch.channels_last)

    def step(net):
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            y = net(x).float()
        net.zero_grad()
        y.square().mean().backward()

    ours = faltung.torch.accelerate(copy.deepcopy(model))
    seconds = time_interleaved({"faltung": [lambda: step(ours)], "torch": [lambda: step(model)]}, 2)
    return seconds.pop("faltung"), seconds


def time_rows(say, deadline, folder):
    say("\n| Networks | Run | Speed-up over the best peer | Target with AMX |\n|---|---|---|---|")
    ratios, multiplies_halves = {}, "bfloat16" in host_target().dots
    for names, precision, trains, target in ROWS:
        if trains and precision == "bfloat16" and not multiplies_halves:
            continue  # PyTorch would take minutes over each step
        for name in names:
            if (name, precision, trains) not in ratios and time.monotonic() < deadline:
                ours, peers = (training if trains else inference)(name, precision, folder)
                ratios[name, precision, trains] = min(peers.values()) / ours
        row = [ratios.get((name, precision, trains)) for name in names]
        result = "out of time"
        if all(row):
            each = ", ".join(f"{ratio:.2f}" for ratio in row)
            result = f"{statistics.geometric_mean(row):.2f}x" + f" ({each})" * (len(row) > 1)
        run = f"{'a training step' if trains else 'inference'}, {precision}"
        say(f"| {', '.join(names)} | {run} | {result} | {target}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", type=Path, default=Path("isa-check.md"))
    parser.add_argument("--seconds", type=float, default=540, help="after which nothing starts")
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    deadline, threads = time.monotonic() + arguments.seconds, current_options().threads
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    torch.set_num_threads(threads)
    with arguments.report.open("w", buffering=1) as report, tempfile.TemporaryDirectory() as folder:

        def say(text):
            for stream in (sys.stdout, report):
                print(text, file=stream, flush=True)

        say(f"# faltung {faltung.__version__} on {cpu_model()}, {threads} threads\n")
        right = check_forms(say)
        right &= arguments.no_tests or run_tests(say, arguments.seconds / 2)
        time_rows(say, deadline, Path(folder))
    sys.exit(not right)


if __name__ == "__main__":
    main()
