"""The first use of each family of kernels, which is checked against the vendor's library."""

from dataclasses import replace
from subprocess import CalledProcessError
from unittest.mock import Mock

import pytest
import torch
from support.gpu_harness import GpuCase

import faltung
from faltung.gpu import trials
from faltung.gpu.trials import _try

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DENSE = GpuCase((1, 16, 4, 5), (16, 16, 2, 2), {"padding": 1}, bias=True)
DEPTHWISE = GpuCase((1, 8, 4, 9), (8, 1, 2, 5), {"padding": 1, "groups": 8})
CASES = {
    "tiles": ("direct", DENSE),
    "folded": ("direct", GpuCase((1, 3, 4, 5), (16, 3, 3, 3), {"padding": 1})),
    "lanes": ("depthwise", DEPTHWISE),
    "toeplitz": ("depthwise", DEPTHWISE.but(dtype="float16")),
}


@pytest.fixture
def tried(gpu, monkeypatch):
    """The trials, which other tests do without."""
    monkeypatch.setattr(trials, "_try", spy := Mock(wraps=_try))
    return spy


def spoil(gpu, monkeypatch, kernel, change):
    launcher = gpu.launcher

    def spoiled(launch, aligned):
        return launcher(change(launch) if launch.kernel.__name__ == kernel else launch, aligned)

    monkeypatch.setattr(gpu, "launcher", spoiled)


def passes(tried, family, **changes):
    algorithm, case = CASES[family]
    plan = case.but(**{"bias": False} | changes).plan_like(algorithm, f"^{family}")
    (choice,) = plan._call.executable.choices
    fault = trials.fault_of(choice.schedule)
    return fault is None and [c.args[0].family for c in tried.call_args_list].count(family) == 1


@pytest.mark.parametrize("family", ["folded", "toeplitz"])
def test_a_sound_family_passes(tried, family):
    assert passes(tried, family)


@pytest.mark.gpu_sweep
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize("dtype", ["float32", "tf32", "float16", "bfloat16"])
@pytest.mark.parametrize("family", CASES)
def test_every_family_passes_in_every_way(gpu, tried, family, dtype, direction, layout):
    if family == "toeplitz" and (direction == "wgrad" or dtype == "float32"):
        pytest.skip("it is not offered")
    if dtype == "bfloat16" and not gpu.real:
        pytest.skip("the interpreter cannot compute in it")
    shapes = {"x_shape": (1, 3, 4, 5), "w_shape": (3, 3, 3, 3)} if family == "folded" else {}
    with faltung.options(allow_tf32=dtype == "tf32"):
        stored = dtype.replace("tf32", "float32")
        assert passes(tried, family, dtype=stored, direction=direction, layout=layout, **shapes)


def test_a_family_that_is_wrong_is_left_out_with_one_warning(gpu, tried, monkeypatch):
    def without_residual(launch):
        return replace(launch, form=replace(launch.form, residual=False))

    spoil(gpu, monkeypatch, "lanes", without_residual)
    state, arrays = torch.get_rng_state(), DEPTHWISE.tensors()
    with faltung.options(algorithm="depthwise"):
        with (
            pytest.warns(RuntimeWarning, match="its lanes kernel .* differs from") as caught,
            pytest.raises(faltung.UnsupportedError, match="failed its trial"),
        ):
            DEPTHWISE.call(**arrays)
        assert (len(caught), tried.call_count) == (1, 1)
        tried.side_effect = lambda schedule, _: None
    with faltung.options(numerics="strict"):
        assert faltung.plan(DEPTHWISE.problem()).algorithm == "direct"
        DEPTHWISE.assert_right(DEPTHWISE.call(**arrays))
    assert torch.equal(state, torch.get_rng_state())


def test_without_a_compiler_the_library_serves_searches_and_layers(gpu, tried, monkeypatch):
    monkeypatch.setattr(gpu, "launcher", Mock(side_effect=CalledProcessError(1, "gcc")))
    x, w, bias = DENSE.tensors().values()
    DENSE.assert_right(faltung.Conv(w, bias, padding=1)(x))
    assert not tried.called
    with pytest.warns(RuntimeWarning, match="its tiles kernel .* Triton cannot build") as caught:
        found = [faltung.find(DENSE.but(dtype=kind).problem()) for kind in ("float32", "float16")]
    assert [plan.algorithm for plans in found for plan in plans] == ["vendor"] * 2
    assert (len(caught), tried.call_count) == (1, 2)


def test_a_remembered_choice_is_tried_before_it_runs(gpu, tried):
    tried.side_effect = lambda *_: None
    with faltung.options(algorithm="direct", search="measure"):
        gpu.computes = False
        assert faltung.plan(DENSE.problem()).origin == "measured"
        faltung.cache_clear(), trials._faults.clear()
        tried.side_effect = lambda *_: "it is wrong"
        with pytest.warns(RuntimeWarning), pytest.raises(faltung.UnsupportedError, match="wrong"):
            faltung.plan(DENSE.problem())


def test_a_shortage_of_memory_is_no_verdict(tried, monkeypatch):
    monkeypatch.setattr(torch, "full_like", Mock(side_effect=torch.OutOfMemoryError("none")))
    with faltung.options(algorithm="direct"), pytest.raises(MemoryError, match="a trial"):
        faltung.plan(DENSE.problem())
    assert not trials._faults
