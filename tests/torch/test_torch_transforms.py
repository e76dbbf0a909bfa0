"""Derivatives of every order, `torch.func`, and the operator that tracing sees."""

import itertools
from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import faltung
import faltung.torch

CASES = {
    "conv1d": ([(2, 4, 7), (6, 2, 2), (6,)], {"padding": "same", "groups": 2}),
    "conv2d": ([(2, 2, 5, 4), (4, 1, 3, 2), (4,)], {"stride": (2, 1), "padding": 1, "groups": 2}),
    "conv3d": ([(2, 3, 4, 3), (3, 2, 2, 2, 1), (3,)], {"dilation": (1, 2, 1)}),
    "conv_transpose1d": ([(2, 2, 4), (2, 3, 2), (3,)], {"dilation": 3, "output_padding": 2}),
    "conv_transpose2d": (
        [(2, 4, 3, 2), (4, 1, 3, 2), (2,)],
        {"stride": 2, "padding": (1, 0), "output_padding": (1, 0), "groups": 2},
    ),
    "conv_transpose3d": ([(1, 2, 2, 2, 2), (2, 3, 2, 1, 2), (3,)], {"stride": (2, 2, 1)}),
}
ALL = (0, 1, 2)

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit")
each_function = pytest.mark.parametrize("name", CASES)
each_kind = pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def tensors(name, **settings):
    return tuple(torch.randn(shape, dtype=torch.float64, **settings) for shape in CASES[name][0])


def ours(name):
    return partial(getattr(faltung.torch, name), **CASES[name][1])


def theirs(name):
    return partial(getattr(functional, name), **CASES[name][1])


def loss(conv):
    return lambda x, w, bias: conv(x, w, bias).sin().sum()


def assert_agree(name, use):
    assert_close(use(ours(name)), use(theirs(name)), rtol=1e-10, atol=1e-10)


def operator_calls(graph):
    return [node for node in graph.graph.nodes if node.target is torch.ops.faltung.convolve.default]


@each_function
def test_gradcheck(name):
    inputs = tensors(name, requires_grad=True)
    assert gradcheck(
        ours(name),
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


@each_function
def test_gradgradcheck(name):
    inputs = tensors(name, requires_grad=True)
    assert gradgradcheck(ours(name), inputs, check_fwd_over_rev=True, check_batched_grad=True)


@each_function
def test_grad_vjp_and_jvp(name):
    inputs, tangents = tensors(name), tensors(name)
    dy = torch.randn_like(theirs(name)(*inputs))
    assert_agree(name, lambda conv: func.grad(loss(conv), ALL)(*inputs))
    assert_agree(name, lambda conv: func.vjp(conv, *inputs)[1](dy))
    assert_agree(name, lambda conv: func.jvp(conv, inputs, tangents))
    assert_agree(name, lambda conv: func.jvp(partial(conv, *inputs[:2]), inputs[2:], tangents[2:]))


@each_function
def test_vmap_of_grad_over_every_set_of_arguments(name):
    for axes in itertools.product((None, 1), (None, 0), (None, 1)):
        if axes == (None, None, None):
            continue
        inputs = [
            stack[0] if axis is None else torch.stack(stack, axis)
            for axis, *stack in zip(axes, tensors(name), tensors(name), tensors(name), strict=True)
        ]
        got, want = (
            func.vmap(func.grad_and_value(loss(conv), ALL), axes)(*inputs)
            for conv in (ours(name), theirs(name))
        )
        assert_close(got, want, rtol=1e-10, atol=1e-10)


@each_kind
@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_second_derivatives_in_every_mode(name, outer, inner):
    inputs = tensors(name)
    assert_agree(name, lambda conv: outer(inner(loss(conv), ALL), ALL)(*inputs))


@each_kind
def test_functionalize(name):
    inputs = tensors(name)
    assert_agree(name, lambda conv: func.functionalize(conv)(*inputs))


@each_kind
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_opcheck_on_forward_and_both_gradients(name, memory_format):
    x, w, bias = tensors(name)
    x, w = (t.to(memory_format=memory_format) for t in (x, w))

    def step(*inputs):
        return torch.autograd.grad(ours(name)(*inputs).square().sum(), inputs)

    graph = make_fx(step)(*(t.requires_grad_() for t in (x, w, bias)))
    nodes = operator_calls(graph)
    assert sorted(node.args[3] for node in nodes) == ["w", "x", "y"]

    def example(node):
        like = node.meta["val"]
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype).normal_()

    for node in nodes:
        args = torch.fx.map_arg(node.args, lambda node: example(node).requires_grad_())
        torch.library.opcheck(node.target, args)


def test_the_operator_has_a_forward_mode():
    inputs = tensors("conv2d", requires_grad=True)
    graph = make_fx(lambda x, w, bias: ours("conv2d")(x, w, bias))(*inputs)
    assert gradcheck(graph, inputs, check_forward_ad=True, fast_mode=True)


@each_kind
def test_compiles_once_for_all_sizes(name):
    torch.compiler.reset()
    conv = ours(name)
    compiled = torch.compile(
        lambda x, w, bias: conv(x, w, bias), backend="aot_eager", fullgraph=True, dynamic=True
    )
    _, w, bias = tensors(name, requires_grad=True)
    for batch, size, stance in [(5, 7, "default"), (6, 10, "fail_on_recompile")]:
        shape = batch, CASES[name][0][0][1], size, size + 2
        inputs = torch.randn(shape, dtype=torch.float64, requires_grad=True), w, bias
        with torch.compiler.set_stance(stance), torch.profiler.profile() as profile:
            got = torch.autograd.grad(loss(compiled)(*inputs), inputs)
        assert_close(got, torch.autograd.grad(loss(theirs(name))(*inputs), inputs))
        assert "faltung::convolve" in {event.name for event in profile.events()}


class Layer(torch.nn.Module):
    def forward(self, x, w, bias):
        return ours("conv2d")(x, w, bias)


def test_an_exported_program_keeps_its_options():
    inputs = tensors("conv2d")
    with faltung.options(numerics="strict"):
        program = torch.export.export(Layer(), inputs)
    (node,) = operator_calls(program)
    assert '"numerics": "strict"' in node.args[-1]
    assert_close(program.module()(*inputs), theirs("conv2d")(*inputs))


def test_onnx_and_torchscript_get_ordinary_nodes():
    inputs = tuple(t.float() for t in tensors("conv2d"))
    program = torch.onnx.export(Layer().eval(), inputs, verbose=False)
    assert [node.op_type for node in program.model_proto.graph.node] == ["Conv"]
    assert "aten::_convolution" in str(torch.jit.trace(Layer(), inputs).graph)
