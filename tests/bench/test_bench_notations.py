"""What people paste from other tools: benchdnn, ONEDNN_VERBOSE and MIOpenDriver."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest

from faltung import Clip, LeakyReLU, Problem
from faltung.bench.notations.reading import WorkloadError
from faltung.bench.workloads import load_workload

AS_CONV = {"memory_format": "channels_last", "packed": True}
PLAIN = "mb2_ic8oc8_ih9oh9kh3sh1dh0ph1_iw9ow9kw3sw1dw0pw1"
LOGGED = "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver"


def layers(text, **settings):
    return load_workload([text], **settings).layers


def problem(text):
    (layer,) = layers(text)
    return layer.problem


def verbose(descriptor=PLAIN, *, kind="convolution", pass_="forward_inference", **changes):
    dtype, tag = changes.get("dtype", "f32"), changes.get("tag", "acdb")
    return (
        f"onednn_verbose,v1,primitive,exec,cpu,{kind},jit:avx2,{pass_},"
        f"src:{dtype}:a:blocked:{tag}::f0 wei:{dtype}:a:blocked:Acdb8a::f0 bia:undef::undef::: "
        f"dst:{dtype}:a:blocked:{tag}::f0,attr-scratchpad:user{changes.get('attributes', '')},"
        f"alg:{kind}_direct,{descriptor},{changes.get('ms', 0.0139)}"
    )


# benchdnn


@pytest.mark.parametrize(
    ("descriptor", "y_shape", "padding"),
    [
        ("mb1ic3ih224oc64kh7sh2ph3", (1, 64, 112, 112), [(3, 2)] * 2),
        ("ic3ih224oc64oh112kh7sh2", (2, 64, 112, 112), [(2, 3)] * 2),
        ("ic16ih7oc16kh3dh1", (2, 16, 3, 3), [(0, 0)] * 2),
        ("ic8id10oc8kd3", (2, 8, 8, 8, 8), [(0, 0)] * 3),
        ("ic8iw100oc16kw5", (2, 16, 96), [(0, 0)]),
        ("g32mb1ic32ih112oc32kh3ph1", (1, 32, 112, 112), [(1, 1)] * 2),
        ("kw1_iw6_oc2_kh3_ih5_ic1_ph1_", (2, 2, 5, 6), [(1, 1), (0, 0)]),
        ("ic4ih56oc4kh1sh2", (2, 4, 28, 28), [(0, 0)] * 2),
        ("--deconv ic4iw5oc2kw3sw2pw1", (2, 2, 9), [(1, 1)]),
        ("--deconv ic4iw5oc2ow10kw3sw2pw1", (2, 2, 10), [(1, 0)]),
        ("--deconv ic4iw5oc2ow12kw3sw2", (2, 2, 12), [(0, 0)]),
    ],
)
def test_descriptor(descriptor, y_shape, padding):
    workload = load_workload(descriptor.split())
    (layer,) = workload.layers
    assert (layer.problem.y_shape, list(layer.problem.padding)) == (y_shape, padding)
    assert not workload.notes


@pytest.mark.parametrize(
    ("descriptor", "x_size", "y_size"),
    [
        ("ic1ih10oc1oh4kh1sh2", 7, 4),
        ("ic1iw10oc1kw3pw-2", 6, 4),
        ("--deconv ic1iw4oc1kw2sw2pw-2", 4, 9),
    ],
)
def test_negative_padding_crops_and_says_so(descriptor, x_size, y_size):
    workload = load_workload([descriptor])
    cropped = workload.layers[0].problem
    assert (cropped.x_shape[-1], cropped.y_shape[-1]) == (x_size, y_size)
    assert "line 1" in workload.notes[0]
    assert "negative padding" in workload.notes[0]


def test_batch_file(tmp_path):
    (tmp_path / "shapes").write_text('# stem\nic3ih8oc4kh3n"net:stem*3" ic4iw9oc4kw1ntail # last\n')
    (tmp_path / "set").write_text(
        "--mode=P --mb=5 --dir=FWD_B,BWD_W --stag=abx --match=stem --batch=shapes\n"
        "--reset --dt=f64 --attr-post-ops=sum+relu:0.5\nic2iw4oc2kw1nfused\n"
    )
    stem, gradient, fused = layers(str(tmp_path / "set"))
    assert (stem.name, stem.count, gradient.count) == ("net:stem", 3, 3)
    assert stem.problem == Problem((5, 3, 8, 8), (4, 3, 3, 3), bias=True, packed=True)
    assert gradient.problem == Problem((5, 3, 8, 8), (4, 3, 3, 3), direction="wgrad")
    assert fused.problem == Problem(
        (2, 2, 4), (2, 2, 1), dtype="float64", residual=True, activation=LeakyReLU(0.5), **AS_CONV
    )


def test_batch_file_that_includes_itself(tmp_path):
    (tmp_path / "loop").write_text("\n--batch=loop")
    with pytest.raises(WorkloadError, match=r"loop, line 2: .*includes itself"):
        layers(str(tmp_path / "loop"))


# ONEDNN_VERBOSE


@pytest.mark.parametrize(
    "line",
    [
        verbose(),
        f"[rank0] 12:00:01 \x1b[32m{verbose()}\x1b[0m\r\n",
        verbose().replace(",v1,", ",v1,1693533460193.346924,"),
        "dnnl_verbose,exec,cpu,convolution,jit:avx2,forward_training,src_f32::blocked:aBcd8b:f0 "
        "wei_f32::blocked:ABcd8b8a:f0 bia_undef::undef::f0 dst_f32::blocked:aBcd8b:f0,,"
        f"alg:convolution_direct,{PLAIN},0.03",
        "mkldnn_verbose,exec,convolution,jit:avx2,forward_training,fsrc:nChw8c fwei:OIhw8i8o "
        "fbia:undef fdst:nChw8c,alg:convolution_direct,mb2_g1ic8oc8_ih9kh3ph1,0.03",
    ],
)
def test_verbose_line(line):
    assert problem(line) == Problem((2, 8, 9, 9), (8, 8, 3, 3), padding=1, **AS_CONV)


def test_log_counts_repeats_and_skips_the_rest():
    log = [
        "onednn_verbose,v1,info,cpu,isa:Intel AVX2",
        verbose().replace(",exec,", ",create:cache_miss,"),
        verbose(ms=1.5),
        "epoch 1, loss 0.3",
        verbose(dtype="f8_e5m2"),
        verbose(kind="reorder"),
        verbose(ms=2.5, tag="aBcd8b"),
        verbose(dtype="f8_e5m2", pass_="backward_data"),
        verbose(pass_="backward_data", tag="abcd"),
    ]
    workload = load_workload(["\n".join(log)])
    found = [(row.direction, row.problem.memory_format, row.count) for row in workload.layers]
    assert found == [("forward", "channels_last", 2), ("dgrad", "contiguous", 1)]
    (note,) = workload.notes
    assert re.search("line 5 and 1 more: .* no f8_e5m2;", note)
    assert sum(layer.count for layer in layers("\n".join(log), dtype="float32")) == 5


def test_post_ops():
    fused = problem(verbose(attributes=" attr-post-ops:binary_add:f32:15:acdb+eltwise_clip:0:6"))
    assert fused == Problem(
        (2, 8, 9, 9), (8, 8, 3, 3), padding=1, residual=True, activation=Clip(0, 6), **AS_CONV
    )
    workload = load_workload([verbose(attributes=" attr-post-ops:eltwise_relu+eltwise_mish")])
    assert workload.layers[0].problem.activation.kind == "relu"
    assert "mish is left out" in workload.notes[0]


def test_log_of_a_real_training_step(torch, tmp_path):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    script = """
import torch
from torch.nn import Conv2d, ConvTranspose2d, Sequential
twice = Conv2d(8, 8, 3, padding=2, dilation=2, bias=False)
up = ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2)
Sequential(Conv2d(3, 8, 7, 2, 3), twice, twice, up)(torch.ones(2, 3, 32, 30)).sum().backward()
"""
    with (tmp_path / "log").open("w") as log:
        environment = os.environ | {"ONEDNN_VERBOSE": "1"}
        subprocess.run([sys.executable, "-c", script], stdout=log, env=environment, check=True)

    found = Counter()
    for layer in layers(str(tmp_path / "log")):
        found[layer.direction, layer.problem.w_shape, layer.problem.y_shape] += layer.count

    stem, twice, up, maps = (8, 3, 7, 7), (8, 8, 3, 3), (8, 2, 3, 3), (2, 8, 16, 15)
    assert found == {
        ("forward", stem, maps): 1,
        ("forward", twice, maps): 2,
        ("forward", up, (2, 4, 32, 30)): 1,
        ("dgrad", up, maps): 1,
        ("dgrad", twice, maps): 2,
        ("wgrad", up, maps): 1,
        ("wgrad", twice, maps): 2,
        ("wgrad", stem, maps): 1,
    }


# MIOpenDriver


def test_miopen_defaults():
    found = layers("MIOpenDriver conv -H 9")
    assert [layer.direction for layer in found] == ["forward", "dgrad", "wgrad"]
    assert found[0].problem == Problem((100, 3, 9, 32), (32, 3, 3, 3), packed=True)


def test_miopen_volume():
    command = (
        "MIOpenDriver conv -n 2 -c 4 -k 6 -g 2 -_ 3 -! 7 -H 8 -W 9 -@ 1 -y 2 -x 3 -# 1 -u 2 -v 3 "
        "\\\n -$ 0 -p 1 -q 2 -^ 1 -l 2 -j 1 -m trans -% 0 -Y 1 -X 2 -b 1 --in_layout NDHWC -F 1"
    )
    assert problem(command) == Problem(
        (2, 4, 7, 8, 9),
        (4, 3, 1, 2, 3),
        stride=(1, 2, 3),
        padding=(0, 1, 2),
        dilation=(1, 2, 1),
        output_padding=(0, 1, 2),
        groups=2,
        transposed=True,
        bias=True,
        **AS_CONV,
    )


def test_miopen_log():
    log = [
        f"{LOGGED.replace('LogCmd', 'LogCmdFind')} conv -n 1 -z same -u 2 -F 1",
        *[f"{LOGGED} conv -n 1 -z same -u 2 -F 1"] * 2,
        f"{LOGGED} bnorm -n 1 -c 3",
        f"{LOGGED} convfp8 -n 1",
        f"{LOGGED} conv --batchsize 1 --forw 6 | tee times",
    ]
    workload = load_workload(["\n".join(log)])
    counts = [(layer.direction, layer.count) for layer in workload.layers]
    assert counts == [("forward", 2), ("dgrad", 1), ("wgrad", 1)]
    assert workload.layers[0].problem.y_shape == (1, 32, 16, 32)
    assert re.search("line 5: .* no fp8;", workload.notes[0])


# Errors


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        *(
            ("ic1iw4oc1kw1", bad, cause)
            for bad, cause in [
                ("ic3ih8kh3", "lacks oc"),
                ("ic3oc3ih8kh3iw8", "lacks kw"),
                ("ic3oc3id8kd3ih8kh3", "lacks iw, kw"),
                ("ic3oc3ih8kh3zz2", "cannot read 'zz2'"),
                ("ic3oc3ih8kh3sh0", "sh is 0"),
                (f"ic3oc3ih8oh8kh{'9' * 400}", "kh has more than 18 digits"),
                ("ic3oc3ih2kh5", "leaves no output"),
                ("ic3oc3ih2oh1kh1ph-9", "leaves none of the input"),
                ("g2ic3oc4ih8kh3", "groups is 2, which must divide"),
                ("--dir=UP", "--dir is 'UP'"),
                ("--dir BWD_D", "after '='"),
                ("--mb=two", "--mb is 'two'"),
                ("--matmul", "--matmul is an option neither"),
                ("--dt=wide ic1iw4oc1kw1", "'wide' is not a data type"),
                ("--batch=missing", "not a file"),
            ]
        ),
        (verbose(), verbose()[:-20], "cut short"),
        (verbose(), verbose(pass_="sideways"), "'sideways'"),
        ("MIOpenDriver conv", "MIOpenDriver conv -n", "-n has no value"),
        ("MIOpenDriver conv", "MIOpenDriver conv -n -c 3", "-n has no value"),
        ("MIOpenDriver conv", "MIOpenDriver conv -H tall", "-H (--in_h) is 'tall'"),
        ("MIOpenDriver conv", "MIOpenDriver conv -F 8", "-F is 8"),
        ("MIOpenDriver conv", "MIOpenDriver conv --in_hh 3", "--in_hh is a flag neither"),
        ("MIOpenDriver conv", "MIOpenDriver conv -y 40", "does not fit"),
    ],
)
def test_error_names_line_and_cause(good, bad, cause):
    with pytest.raises(WorkloadError, match=f"^pasted text, line 3: .*{re.escape(cause)}"):
        layers(f"{good}\n\n{bad}\n{good}")


def test_nothing_but_a_missing_dtype():
    with pytest.raises(WorkloadError, match=r"line 1: .* no uint8 with s4; --dtype float32"):
        layers("--cfg=u8s4u8 ic1iw4oc1kw1")
