"""Run real applications with and without `python -m faltung.onnx`, and compare their answers.

    python benchmarks/applications/compare.py [NAME ...]

It prints each model's share of convolution work on faltung, and fails if an answer differs.
Only Piper's voice is downloaded, from Hugging Face.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import programs

FOLDER = Path(__file__).parents[2] / "build" / "applications"
TOLERANCE = 2e-3  # of the largest number in an answer, after a whole network and its decoding
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_CONFIG_DIR": str(FOLDER),
    "YOLO_OFFLINE": "1",  # which turns its analytics off too
    "YOLO_VERBOSE": "0",
}


def run(name, *launcher):
    """The answers, the seconds for a call, and the shares."""
    result = FOLDER / "result.pickle"
    command = [sys.executable, *launcher, programs.__file__, name, result]
    done = subprocess.run(
        command, cwd=FOLDER, env=os.environ | QUIET, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
    return pickle.loads(result.read_bytes())


def agree(ours, theirs):
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if np.asarray(theirs).dtype.kind != "f":
        return np.array_equal(ours, theirs)
    limit = TOLERANCE * np.abs(theirs).max(initial=0)
    return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, 0, limit)


def compare(name):
    (wanted, before, _), (answers, after, shares) = run(name), run(name, "-m", "faltung.onnx")
    if not len(wanted):
        sys.exit(f"{name} gave no answer to compare")
    same = agree(answers, wanted)
    verdict = "the same answers" if same else f"DIFFERENT: {answers} instead of {wanted}"
    print(f"{name}: {verdict}, in {after * 1e3:.1f} ms instead of {before * 1e3:.1f} ms")
    for model, share in sorted(shares.items()):
        print(f"  {share:7.1%} of the convolution work on faltung  {model}", flush=True)
    return same


def main(names):
    if unknown := set(names) - programs.PROGRAMS.keys():
        sys.exit(f"the applications are {', '.join(programs.PROGRAMS)}, got {', '.join(unknown)}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    verdicts = [compare(name) for name in names or programs.PROGRAMS]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(sys.argv[1:])
