"""Which tensors are likely to be about half zeros. It bears on the choice of plans alone."""

from __future__ import annotations

from faltung.graph.network import Nodes
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.stencils import Spatial
from faltung.graph.ops.views import Concat
from faltung.problem.activation import Activation
from faltung.problem.formula import Formula

_FURTHEST = 8  # nodes to look back over


def reads_rectified(nodes: Nodes, index: int) -> bool:
    """Whether a convolution multiplies what a ReLU has left."""
    op = nodes[index].op
    assert isinstance(op, Convolution)
    formula = op.prologue or ()
    if _rectifies(formula[-1].function if formula else op.input_activation):
        return True
    return _scales(formula) and _is_rectified(nodes, nodes[index].inputs[0], _FURTHEST)


def _is_rectified(nodes: Nodes, index: int, reach: int) -> bool:
    op, inputs = nodes[index].op, nodes[index].inputs
    if isinstance(op, Convolution):
        return _rectifies(op.activation) and not op.residual_last
    if isinstance(op, Map) and any(_rectifies(term.function) for term in op.formula[-1:]):
        return True
    scales = isinstance(op, Map) and _scales(op.formula)
    keeps_zeros = scales or op.is_view or isinstance(op, Concat | Spatial)
    return keeps_zeros and reach > 0 and any(_is_rectified(nodes, i, reach - 1) for i in inputs[:2])


def _scales(formula: Formula) -> bool:
    return all(term.function == "mul" for term in formula)


def _rectifies(operation: object) -> bool:
    if not isinstance(operation, Activation):
        return False
    return operation.kind == "relu" or (operation.kind == "clip" and operation.parameters[0] == 0)
