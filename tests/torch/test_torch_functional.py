"""The six functions against PyTorch's: values, errors, memory formats, options and threads."""

import inspect
import itertools
import re
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import faltung
import faltung.torch
from faltung.api import dispatch
from faltung.planner.executable import Executable
from faltung.problem.options import current_options

NAMES = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]
OP_INFOS = {op.name.removeprefix("nn.functional."): op for op in op_db}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """Each executable that runs."""
    seen, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda *args: seen.append(args[0]) or run(*args))
    return seen


@pytest.fixture
def planned(monkeypatch):
    """The options of each plan that is made."""
    seen, choose = [], dispatch.planner_for
    monkeypatch.setattr(
        dispatch, "planner_for", lambda *args: seen.append(args[1]) or choose(*args)
    )
    faltung.cache_clear()
    return seen


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def results(function, args, kwargs):
    """The output, and its gradients for a seeded cotangent."""
    y = function(*args, **kwargs)
    dy = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
    wanted = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return y, *torch.autograd.grad(y, wanted, dy)


def assert_same_results(name, *args, **kwargs):
    got = results(getattr(faltung.torch, name), args, kwargs)
    want = results(getattr(functional, name), args, kwargs)
    for ours, theirs in zip(got, want, strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        tolerance = 1e-12 if theirs.dtype in (torch.float64, torch.complex128) else 2e-5
        assert_close(ours, theirs, rtol=0, atol=tolerance * scale)


def assert_same_error(name, *args, **kwargs):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        getattr(functional, name)(*args, **kwargs)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value)[:30])):
        getattr(faltung.torch, name)(*args, **kwargs)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_opinfo_samples(name, dtype, calls):
    for sample in OP_INFOS[name].sample_inputs("cpu", dtype, requires_grad=True):
        calls.clear()
        assert_same_results(name, sample.input, *sample.args, **sample.kwargs)
        assert calls or not sample.input.numel(), f"left to PyTorch: {sample.summary()}"


@pytest.mark.parametrize("name", [name for name in NAMES if OP_INFOS[name].error_inputs_func])
def test_opinfo_errors(name):
    for case in OP_INFOS[name].error_inputs("cpu"):
        sample = case.sample_input
        with pytest.raises(case.error_type, match=case.error_regex):
            getattr(faltung.torch, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(
    "bad",
    [
        {"padding": "full"},
        {"padding": "same", "stride": 2},
        {"padding": ((0, 1), (1, 0))},
        {"padding": -1},
        {"stride": 0},
        {"stride": 1.0},
        {"stride": (1, 1, 1)},
        {"groups": 3},
        {"bias": torch.zeros(3)},
    ],
    ids=str,
)
def test_errors_are_pytorchs(name, bad):
    x, w = torch.randn(1, 4, 5, 5), torch.randn(4, 4, 3, 3)
    getattr(faltung.torch, name)(x, w, stride=1)  # a warm cache must not let 1.0 pass for 1
    assert_same_error(name, x, w, **bad)


@pytest.mark.parametrize(
    "bad", [{"output_padding": 1}, {"padding": 4}, {"padding": "valid"}], ids=str
)
def test_transposed_errors_are_pytorchs(bad):
    assert_same_error("conv_transpose2d", torch.randn(1, 4, 5, 5), torch.randn(4, 4, 3, 3), **bad)


@pytest.mark.parametrize("name", NAMES)
def test_arguments_come_in_pytorchs_order(name):
    signature = getattr(functional, name).__doc__.partition("->")[0]
    theirs = re.findall(r"[(,] ?(\w+)", signature)
    assert list(inspect.signature(getattr(faltung.torch, name)).parameters) == theirs


def test_every_small_transposed_geometry():
    x, w, bias = (t.double() for t in leaves((2, 4, 5), (4, 3, 3), (6,)))
    for stride, dilation, padding in itertools.product((1, 2, 3), (1, 2, 4), (0, 2)):
        for extra in range(max(stride, dilation)):
            assert_same_results("conv_transpose1d", x, w, bias, stride, padding, extra, 2, dilation)


def test_lists_slices_broadcasts_and_negated_views(calls):
    x, w, bias = leaves((2, 4, 9, 12), (6, 1, 3, 3), (12,))
    x, w = torch._neg_view(x[..., ::2]), w.expand(6, 4, 3, 3)
    assert_same_results("conv2d", x, w, bias[::2], [2, 1], [1])
    assert calls


def test_unaligned_tensors(calls):
    x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    shifted = torch.frombuffer(bytearray(b"\0" + x.numpy().tobytes()), dtype=x.dtype, offset=1)
    assert_close(faltung.torch.conv2d(shifted.view_as(x), w), functional.conv2d(x, w))
    assert calls


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 2, 5, 5), torch.complex64), ((0, 2, 5, 5), torch.float32)]
)
def test_what_is_not_served_goes_to_pytorch(shape, dtype, calls):
    x, w = (torch.randn(s, dtype=dtype, requires_grad=True) for s in (shape, (3, 2, 3, 3)))
    assert_same_results("conv2d", x, w)
    assert not calls


def test_devices_autocast_and_subclasses_are_respected(planned):
    class Tagged(torch.Tensor):
        pass

    x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    assert faltung.torch.conv2d(x.to("meta"), w.to("meta")).is_meta
    assert type(faltung.torch.conv2d(x.as_subclass(Tagged), w)) is Tagged
    assert len(planned) == 1
    with torch.autocast("cpu"):
        assert faltung.torch.conv2d(x, w).dtype == torch.bfloat16
    with torch.device("meta"):
        assert faltung.torch.conv2d(x, w).is_cpu


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(("channels", "size", "taps"), [(4, 5, 3), (4, 5, 1), (1, 5, 3), (4, 1, 1)])
def test_memory_formats_are_pytorchs(name, channels, size, taps):
    formats = torch.contiguous_format, torch.channels_last
    for x_format, w_format in itertools.product(formats, formats):
        x, w = leaves((2, channels, size, size), (channels, channels, taps, taps))
        x, w = x.to(memory_format=x_format), w.to(memory_format=w_format)
        y, dx, dw = results(getattr(faltung.torch, name), (x, w), {})
        their_y, their_dx, _ = results(getattr(functional, name), (x, w), {})
        assert y.stride() == their_y.stride()
        assert all(
            dx.is_contiguous(memory_format=f) == their_dx.is_contiguous(memory_format=f)
            for f in formats
        )
        assert dw.stride() == w.stride()


def test_volumes_stay_channels_last():
    x = torch.randn(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d)
    assert faltung.torch.conv3d(x, torch.randn(4, 4, 1, 1, 1)).stride() == x.stride()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_training_step_copies_no_tensor(memory_format):
    x, w = (t.detach().to(memory_format=memory_format) for t in leaves((2, 4, 6, 6), (4, 4, 3, 3)))
    dy = torch.randn(2, 4, 4, 4)
    with torch.profiler.profile() as profile:
        faltung.torch.conv2d(x.requires_grad_(), w.requires_grad_()).backward(dy)
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone"}


def test_tensors_stay_ordinary():
    x, w = leaves((1, 2, 5, 5), (3, 2, 3, 3))
    faltung.torch.conv2d(x, w).relu_().sum().backward()
    with torch.no_grad():
        y = faltung.torch.conv2d(x, w)
    assert all(t.untyped_storage().resizable() for t in (x, w, y, x.grad, w.grad))
    with torch.inference_mode():
        assert_close(faltung.torch.conv2d(x, w).add_(1), y + 1)


def test_changing_a_saved_tensor_is_noticed():
    x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3, requires_grad=True)
    y = faltung.torch.conv2d(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("index", range(3), ids=["input", "weight", "bias"])
def test_only_the_gradient_asked_for_is_computed(index, calls):
    tensors = leaves((1, 2, 5, 5), (3, 2, 3, 3), (3,))
    torch.autograd.grad(faltung.torch.conv2d(*tensors).sum(), tensors[index])
    alone = [t if i == index else t.detach() for i, t in enumerate(tensors)]
    faltung.torch.conv2d(*alone).sum().backward()
    assert len(calls) == 2 * 2  # forward and one gradient


def test_backward_uses_the_options_of_forward(planned):
    with faltung.options(numerics="strict", threads=1):
        y = faltung.torch.conv2d(*leaves((1, 2, 5, 5), (3, 2, 3, 3), (3,)))
    with faltung.options(algorithm="winograd"):
        y.sum().backward()
    assert [(o.numerics, o.threads, o.algorithm) for o in planned] == [("strict", 1, None)] * 4


def test_threads_follow_pytorch_unless_chosen(planned):
    x, w = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    before, default = torch.get_num_threads(), current_options().threads
    torch.set_num_threads(default + 1)
    try:
        faltung.torch.conv2d(x, w)
        with faltung.options(threads=default):
            faltung.torch.conv2d(x, w)
    finally:
        torch.set_num_threads(before)
    assert [options.threads for options in planned] == [default + 1, default]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_fresh_process_loads_little_and_shares_pytorchs_threads():
    script = """
import os, sys, faltung
assert "torch" not in sys.modules
import torch, faltung.torch
torch.set_num_threads(2)
x, w = torch.ones(4, 32, 64, 64).exp(), torch.ones(32, 32, 1, 1)
threads = len(os.listdir("/proc/self/task"))
faltung.torch.conv2d(x, w)
assert len(os.listdir("/proc/self/task")) == threads
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
