"""What a size that a session has never seen adds to its first call.

Each size is run twice, and the second call's time is taken from the first's. The mean includes the
calls that compile a kernel or trace a range of sizes, and the median does not.
"""

import argparse
import sys
from statistics import mean, median
from time import perf_counter

import numpy as np
import onnx

from faltung.onnx import InferenceSession


def with_free_sizes(path: str, axes: list[int]) -> bytes:
    """Exporters fix the size of the image, though the layers would take any."""
    model = onnx.load(path)
    del model.graph.value_info[:]
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    return model.SerializeToString()


def seconds_of(session: InferenceSession, x: np.ndarray) -> float:
    feed, began = {session.get_inputs()[0].name: x}, perf_counter()
    session.run(None, feed)
    return perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file with one input, of float32")
    parser.add_argument("shape", help="of that input, with ranges, as in 1x3x160-320x160-320")
    parser.add_argument("--sizes", type=int, default=100)
    parser.add_argument("--most-ms", type=float, default=np.inf, help="a goal for the median")
    parser.add_argument("--most-percent", type=float, default=np.inf, help="the same, of a call")
    args, generator = parser.parse_args(), np.random.default_rng(0)
    ends = [[int(end) for end in axis.split("-")] for axis in args.shape.split("x")]
    free = [axis for axis, own in enumerate(ends) if len(own) > 1]
    session = InferenceSession(with_free_sizes(args.model, free))
    drawn = generator.integers(
        [own[0] for own in ends], [own[-1] + 1 for own in ends], (4 * args.sizes, len(ends))
    )
    added, calls = [], []
    for shape in list(dict.fromkeys(map(tuple, drawn.tolist())))[: 1 + args.sizes]:
        x = generator.random(shape, np.float32)
        first, again = seconds_of(session, x), seconds_of(session, x)
        added.append(first - again)
        calls.append(again)
    del added[0], calls[0]  # which compiles and packs
    for name, average in (("median", median), ("mean", mean)):
        extra, whole = 1e3 * average(added), 1e3 * average(calls)
        print(f"{name:7}{extra:6.2f} ms, {extra / whole:.1%} of {whole:.1f} ms")
    is_met = 1e3 * median(added) < args.most_ms
    sys.exit(not (is_met and 100 * median(added) / median(calls) < args.most_percent))


if __name__ == "__main__":
    main()
