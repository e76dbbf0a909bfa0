"""One kernel packs weights, transposes images, clears partial sums and adds them up."""

import triton
import triton.language as tl

from faltung.gpu.kernels.activations import activate
from faltung.gpu.kernels.indexing import as_index, indices, split
from faltung.gpu.kernels.sums import empty_sums


@triton.jit
def _offset(strides, place):
    at = place[0] * strides[0]
    for a in tl.static_range(1, len(strides)):
        at += place[a] * strides[a]
    return at


@triton.jit
def add_up(x, y, bias, residual, sizes, FORM: tl.constexpr):
    """y = activation(Σ x[share] + bias + residual), in the order of the shares.

    A tile's rows are the box's first axis, and its columns all the others.
    """
    box = sizes
    task = as_index(tl.program_id(0), FORM)
    column_block, row_block = split(task, tl.cdiv(box.extents[0], FORM.rows))
    place, rest = (indices(row_block, FORM.rows, False),), indices(column_block, FORM.columns, True)
    for a in tl.static_range(1, len(box.extents)):
        rest, coordinate = split(rest, box.extents[a])
        place += (coordinate,)
    exists = (place[0] < box.extents[0]) & (rest == 0)

    sums = empty_sums(FORM)
    for share in range(box.shares):
        at = as_index(share, FORM) * box.share_stride + _offset(box.x, place)
        sums += tl.load(x + at, exists, 0.0).to(tl.float32)
    if FORM.bias:
        sums += tl.load(bias + _offset(box.bias, place), exists, 0.0).to(tl.float32)
    if FORM.residual:
        sums += tl.load(residual + _offset(box.residual, place), exists, 0.0).to(tl.float32)
    sums = activate(sums, box.parameters, FORM.activation)
    tl.store(y + _offset(box.y, place), sums.to(y.dtype.element_ty), exists)
