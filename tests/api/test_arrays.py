"""Arrays in and out: their types, memory orders, alignment and overlap."""

import numpy as np
import pytest
from support.harness import assert_close, channels_last, normal

import faltung
from faltung.api.arrays import address
from faltung.api.reference import reference_conv

X, W, BIAS = normal((2, 5, 8, 9)), normal((5, 5, 3, 3), 1), normal(5, 2)
Y = reference_conv(X, W, BIAS, padding=1)


@pytest.fixture(params=["conv", "Conv"])
def convolve(request):
    if request.param == "conv":
        return lambda x, w=W, bias=BIAS, **rest: faltung.conv(x, w, bias, padding=1, **rest)
    return lambda x, w=W, bias=BIAS, **rest: faltung.Conv(w, bias, padding=1)(x, **rest)


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "uint8")])
    records["value"] = array
    return records["value"]


def test_address():
    for array in (X, X[1:, ::-1], X.T, np.zeros(3, "uint8")[1:]):
        assert address(array) == array.ctypes.data


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, channels_last, np.asfortranarray])
def test_the_result_has_the_memory_order_of_x(convolve, arrange):
    x = arrange(X)
    y = convolve(x)
    assert_close(y, Y)
    assert y.strides == x.strides == convolve(x[:, ::-1]).strides
    assert y.ctypes.data % 64 == 0
    assert y.flags.writeable


def test_one_channel_follows_how_x_was_made():
    w = normal((4, 1, 3, 3))
    for plain in (normal((2, 1, 6, 6)), normal((2, 6, 6))[:, None]):
        assert faltung.conv(plain, w).flags.c_contiguous
    assert faltung.conv(normal((2, 6, 6, 1)).transpose(0, 3, 1, 2), w).strides[1] == 4


def test_one_pixel_follows_how_x_was_made(convolve):
    assert faltung.conv(normal((2, 5, 1, 1)), W, padding=2).flags.c_contiguous
    assert faltung.conv(normal((2, 1, 1, 5)).transpose(0, 3, 1, 2), W, padding=2).strides[1] == 4


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("batched", [True, False])
def test_data_formats_with_and_without_a_batch(rank, batched):
    x, w = normal((2, 6, *(7, 8, 9)[:rank])), normal((4, 3, *(2, 3, 1)[:rank]), 1)
    geometry = {"stride": (2, 1, 3)[:rank], "padding": (1, 0, 2)[:rank], "groups": 2}
    sample = slice(None) if batched else 1
    expected = reference_conv(x, w, BIAS[:4], **geometry)
    assert_close(faltung.conv(x[sample], w, BIAS[:4], **geometry), expected[sample])

    x, w = np.moveaxis(x, 1, -1)[sample].copy(), np.moveaxis(w, (1, 0), (-2, -1)).copy()
    geometry["data_format"] = "channels_last"
    layer = faltung.Conv(w, **geometry)
    for y in (faltung.conv(x, w, BIAS[:4], **geometry), layer(x, residual=BIAS[:4])):
        assert_close(y, np.moveaxis(expected, 1, -1)[sample])
        assert y.flags.c_contiguous


def test_empty_batch(convolve):
    assert convolve(X[:0]).shape == (0, 5, 8, 9)
    assert convolve(X[:0], residual=X[:1], out=X[:0].copy()).shape == (0, 5, 8, 9)


@pytest.mark.parametrize("spoil", [unaligned, byte_swapped, in_records])
def test_arrays_that_kernels_cannot_address(convolve, spoil):
    out = spoil(X)
    assert convolve(spoil(X), spoil(W), spoil(BIAS), residual=out, out=out) is out
    assert_close(out, Y + X)


def test_read_only_inputs(convolve):
    x, w = (np.frombuffer(a.tobytes(), "float32").reshape(a.shape) for a in (X, W))
    assert_close(convolve(x, w), Y)


def test_out_may_be_x(convolve):
    x = X.copy()
    assert convolve(x, residual=x, out=x) is x
    assert_close(x, Y + X)


def test_out_may_overlap_weights_and_bias():
    out = np.zeros_like(X)
    w, bias = out.reshape(-1)[: W.size].reshape(W.shape), out[0, 4, 0, :5]
    w[...], bias[...] = W, BIAS
    assert_close(faltung.conv(X, w, bias, padding=1, out=out), Y)


@pytest.mark.parametrize(
    "part", [np.s_[...], np.s_[::-1], np.s_[..., ::-1], np.s_[:1], np.s_[:, :, :1, :1]], ids=str
)
def test_the_residual_may_be_any_view_of_out(convolve, part):
    out = X.copy()
    assert_close(convolve(X, residual=out[part], out=out), Y + X[part])


def test_x_and_out_may_interleave(convolve):
    both = channels_last(np.concatenate([X, X], axis=1))
    convolve(both[:, :5], out=both[:, 5:])
    assert_close(both[:, 5:], Y)
    assert np.array_equal(both[:, :5], X)


def test_dlpack(convolve):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    class Namespaced(Foreign):
        def __array_namespace__(self):
            return self

        def from_dlpack(self, array):
            return Namespaced(array)

    assert_close(convolve(Foreign(X), Foreign(W), Foreign(BIAS)), Y)
    y = convolve(Namespaced(X))
    assert isinstance(y, Namespaced)
    assert_close(np.from_dlpack(y), Y)


def test_tensors(torch, convolve):
    x, w, bias = map(torch.from_numpy, (X, W, BIAS))
    y = convolve(x.contiguous(memory_format=torch.channels_last), w, bias)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y.numpy(), Y)
    assert isinstance(convolve(X, w, bias), np.ndarray)
    assert convolve(x, residual=y, out=y) is y
    assert_close(y.numpy(), 2 * Y)


def test_a_lazily_negated_tensor(torch, convolve):
    x = torch.complex(torch.zeros(X.shape), torch.from_numpy(-X)).conj().imag
    assert x.is_neg()
    assert_close(convolve(x).numpy(), Y)
    with pytest.raises(TypeError, match="out"):
        convolve(X, out=x)


def test_gradients_are_never_dropped_silently(torch, convolve):
    w = torch.nn.Parameter(torch.from_numpy(W))
    with pytest.raises(ValueError, match="w requires grad"):
        convolve(X, w)
    with torch.no_grad():
        assert_close(convolve(X, w), Y)


def test_autograd_notices_an_overwritten_tensor(torch, convolve):
    out = torch.zeros(X.shape)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    convolve(X, out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_that_cannot_be_viewed(torch, convolve):
    x = torch.from_numpy(X)
    with pytest.raises(ValueError, match="x must be on the CPU"):
        convolve(x.to("meta"))
    for other in (x.to(torch.float8_e5m2), x.to_sparse(), x.bfloat16().to_sparse()):
        with pytest.raises(TypeError, match="x must"):
            convolve(other)
