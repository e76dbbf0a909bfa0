"""ncnn, the only one of the peers with Winograd on x86."""

from pathlib import Path
from tempfile import TemporaryDirectory

import ncnn

from faltung.api.arrays import Array
from faltung.bench.cases import Case
from faltung.bench.layers import image_shape
from faltung.bench.peers.terms import is_inference
from faltung.bench.timing import Runnable

FLOAT32_TAG = bytes(4)  # Precedes the weights in ncnn's binary format.


def calls(case: Case, threads: int) -> list[Runnable]:
    """Images only: ncnn has no batch axis, and its fast kernels are the 2-D ones."""
    if case.problem.rank != 2 or not is_inference(case.problem):
        return []

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
    with TemporaryDirectory() as folder:
        graph, weights = Path(folder, "layer.param"), Path(folder, "layer.bin")
        graph.write_text(_describe(case))
        weights.write_bytes(FLOAT32_TAG + _outputs_first(case).tobytes())
        if net.load_param(str(graph)) != 0 or net.load_model(str(weights)) != 0:
            return []

    def run(sample: Array) -> object:
        with net.create_extractor() as extractor:
            extractor.input("x", ncnn.Mat(sample))
            _, y = extractor.extract("y")
        return y

    return [lambda: [run(sample) for sample in case.x]]


def _outputs_first(case: Case) -> Array:
    """Within each group, transposed layers too have their output channels outermost."""
    if not case.problem.transposed:
        return case.w
    return case.w.reshape(case.problem.groups, -1, *case.w.shape[1:]).swapaxes(1, 2)


def _describe(case: Case) -> str:
    """The layer in ncnn's text format, where each parameter has a number."""
    problem = case.problem
    kind = "Deconvolution" if problem.transposed else "Convolution"
    kind += "DepthWise" * (problem.groups > 1)
    (top, bottom), (left, right) = problem.padding
    parameters = {0: image_shape(problem, "y")[1], 6: case.w.size, 7: problem.groups}
    parameters |= {4: left, 14: top, 15: right, 16: bottom}
    per_axis = {1: case.w.shape[2:], 2: problem.dilation, 3: problem.stride}
    for number, (height, width) in per_axis.items():
        parameters |= {number: width, number + 10: height}
    if problem.transposed:
        parameters |= {18: problem.output_padding[1], 19: problem.output_padding[0]}
    settings = " ".join(f"{number}={value}" for number, value in parameters.items())
    # A magic number; the counts of layers and arrays; then kind, name, inputs and outputs.
    return f"7767517\n2 2\nInput input 0 1 x\n{kind} layer 1 1 x y {settings}\n"
