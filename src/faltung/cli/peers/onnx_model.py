"""A layer as an ONNX model, for the peers that read one."""

from onnx import numpy_helper, parser

from faltung.cli.cases import Case
from faltung.cli.layers import image_shape


def onnx_model(case: Case) -> bytes:
    """A serialised graph from `x` to `y`, with the weights as a constant."""
    problem = case.problem
    begins, ends = zip(*problem.padding, strict=True)
    extra = f"output_padding = {list(problem.output_padding)}," * problem.transposed
    model = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 13]>
        layer (float{list(case.x.shape)} x) => (float{list(image_shape(problem, "y"))} y) {{
            y = {"ConvTranspose" if problem.transposed else "Conv"} <
                strides = {list(problem.stride)},
                pads = {[*begins, *ends]}, {extra}
                dilations = {list(problem.dilation)},
                group = {problem.groups}
            > (x, w)
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(case.w, "w"))
    return bytes(model.SerializeToString())
