"""From a process's start to a model's first result, and its peak memory, beside ONNX Runtime.

"cold" has an empty cache folder and "warm" a used one. "saved" loads the file of `faltung compile`,
with an empty one. A ratio is ONNX Runtime's figure over ours.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

PEER = "ONNX Runtime"
OPENING = {
    PEER: "import onnxruntime; session = onnxruntime.InferenceSession(model)",
    "cold": "import faltung.onnx; session = faltung.onnx.InferenceSession(model)",
    "warm": "import faltung.onnx; session = faltung.onnx.InferenceSession(model)",
    "saved": "import faltung; session = faltung.load(saved)",
}
# The high-water mark of getrusage would include the parent's.
CHILD = """
import sys, time
import numpy as np
model, saved, shape = sys.argv[1:]
{opening}
x = np.full([int(size) for size in shape.split("x")], 0.5, np.float32)
session.run(None, {{session.get_inputs()[0].name: x}})
print(time.time(), *(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""


def python(cache: Path, *words: object) -> str:
    variables = os.environ | {"FALTUNG_CACHE_DIR": str(cache), "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output([sys.executable, *map(str, words)], env=variables, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file with one input, of float32")
    parser.add_argument("shape", help="of that input, as in 1x3x224x224")
    parser.add_argument("--start", action="append", choices=list(OPENING)[1:])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    figures = {start: [] for start in [PEER, *(args.start or OPENING)]}
    with TemporaryDirectory() as name:
        folder, saved = Path(name), Path(name, "model.faltung")
        python(folder / "own", "-m", "faltung.cli", "compile", args.model, args.shape, "-o", saved)
        for turn in range(1 + args.rounds):  # The first fills the warm cache, and does not count.
            for start, samples in figures.items():
                cache = folder / (start if start == "warm" else f"{start} {turn}")
                script, began = CHILD.format(opening=OPENING[start]), time.time()
                ended, peak = python(cache, "-c", script, args.model, saved, args.shape).split()
                samples.append((float(ended) - began, int(peak) / 1024))
        print(f"The saved model has {saved.stat().st_size / 2**20:.0f} MiB")
    medians = {
        start: list(map(median, zip(*samples[1:], strict=True)))
        for start, samples in figures.items()
    }
    for start, (seconds, peak) in medians.items():
        speed, memory = medians[PEER][0] / seconds, medians[PEER][1] / peak
        print(f"{start:12} {seconds:5.2f} s {speed:5.2f}x {peak:5.0f} MiB {memory:5.2f}x")


if __name__ == "__main__":
    main()
