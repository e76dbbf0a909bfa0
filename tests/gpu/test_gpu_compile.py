"""Each kernel, compiled for an H100 and an MI300X: what its machine code uses."""

import json

import pytest
from support import harness

ARCHITECTURES = ["sm_90", "gfx942"]
KERNELS = {"gemm", "gemm_wgrad", "lanes", "lanes_wgrad", "toeplitz", "add_up"}
DENSE = {"x_shape": (64, 256, 28, 28), "w_shape": (256, 256, 3, 3), "padding": 1}
DEPTHWISE = {"x_shape": (64, 128, 56, 56), "w_shape": (128, 1, 7, 7), "padding": 3, "groups": 128}
STEM = {"x_shape": (64, 3, 224, 224), "w_shape": (64, 3, 7, 7), "padding": 3, "stride": 2}
VOLUME = {"x_shape": (2, 64, 9, 30, 30), "w_shape": (128, 64, 3, 3, 3), "padding": 1}
FUSED = {"bias": True, "residual": True, "activation": "gelu"}
LAYERS = {
    "dense": ("tiles", DENSE | {"stride": 2}),
    "pointwise": ("tiles", DENSE | {"w_shape": (512, 256, 1, 1), "padding": 0}),
    "odd": ("tiles", DENSE | {"x_shape": (9, 75, 30, 30), "w_shape": (130, 75, 3, 3)}),
    "volume": ("tiles", VOLUME | {"padding_mode": "reflect"}),
    "huge": ("tiles", DENSE | {"x_shape": (64, 256, 512, 512)}),
    "stem": ("folded", STEM),
    "depthwise": ("lanes", DEPTHWISE),
    "narrow": ("lanes", DEPTHWISE | {"w_shape": (128, 4, 3, 3), "groups": 32}),
    "large": ("toeplitz", DEPTHWISE | {"w_shape": (128, 1, 31, 31), "padding": 15}),
}
WAYS = {
    "fused": FUSED,
    "relu": {"bias": True, "activation": "relu", "dtype": "bfloat16"},
    "tf32": FUSED | {"dtype": "float32", "tf32": True},
    "ieee": FUSED | {"dtype": "float32"},
    "planar": FUSED | {"memory_format": "contiguous"},
    "dgrad": {"direction": "dgrad", "padding_mode": "zeros"},
    "wgrad": {"direction": "wgrad"},
    "wgrad tf32": {"direction": "wgrad", "dtype": "float32", "tf32": True},
    "wgrad planar": {"direction": "wgrad", "dtype": "float32", "memory_format": "contiguous"},
}
SWEEP = {
    "dense": WAYS,
    "pointwise": ["relu", "wgrad"],
    "odd": ["fused", "wgrad"],
    "volume": ["relu", "planar", "wgrad"],
    "huge": ["relu", "wgrad"],
    "stem": ["fused", "ieee", "wgrad"],
    "depthwise": ["fused", "ieee", "planar", "wgrad planar"],
    "narrow": ["dgrad", "wgrad"],
    "large": ["tf32", "dgrad"],
}


def compile_all(architecture, jobs, folder):
    """For each job of a family, a problem's keywords and which schedules, its kernels' usage."""
    script = f"""
    from support.gpu_compiling import report
    for job in {jobs!r}:
        report({architecture!r}, *job)
    """
    printed = harness.run_python(script, 300, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(folder))
    return [usage for line in printed.splitlines() for usage in json.loads(line)]


def assert_fits(usage, multiplies_matrices):
    assert usage["spilled_bytes"] == 0, usage
    assert usage["spare_shared_bytes"] >= 0, usage
    if multiplies_matrices and usage["kernel"] in ("gemm", "gemm_wgrad", "toeplitz"):
        assert usage["matrix_instructions"], usage


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_kernel_compiles_well(architecture, tmp_path):
    stages, gradient = 3 if architecture == "sm_90" else 2, {"direction": "wgrad"}
    fused = {"bias": True, "activation": "relu"}
    jobs = [
        ("tiles", DENSE | fused, (128, 64, 64, stages, "packed", 0, "ordered")),
        (
            "tiles",
            DENSE | gradient | {"dtype": "bfloat16"},
            (64, 64, 32, stages, "raw", 0, "ordered"),
        ),
        ("lanes", DEPTHWISE | {"direction": "dgrad"}, (64, 2, "packed", 0, "ordered")),
        ("lanes", DEPTHWISE | gradient, (64, 1, "raw", 8, "ordered")),
        ("toeplitz", DEPTHWISE | {"memory_format": "contiguous"}, (64, 16, 16, "direct", "packed")),
    ]
    usages = compile_all(architecture, jobs, tmp_path)
    assert {usage["kernel"] for usage in usages} == KERNELS
    for usage in usages:
        assert_fits(usage, multiplies_matrices=True)
        assert usage["loads_vectors"], usage
    assert usages[0]["matrix_instructions"] in (["wgmma.mma_async"], ["v_mfma"])


@pytest.mark.gpu_sweep
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("layer", "way"),
    [(layer, way) for layer, ways in SWEEP.items() for way in ways],
)
def test_sweep_of_the_largest_tiles(layer, way, architecture, tmp_path):
    family, keywords = LAYERS[layer]
    for usage in compile_all(architecture, [(family, keywords | WAYS[way], "largest")], tmp_path):
        assert_fits(
            usage, multiplies_matrices=WAYS[way].get("tf32") or "float32" not in WAYS[way].values()
        )
