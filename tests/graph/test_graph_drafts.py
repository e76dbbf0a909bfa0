"""A first call on drafts of the kernels, and the final code that follows it."""

import pytest
from support.harness import run_python
from support.systems import forks

from faltung.jit.target import host_target

pytestmark = pytest.mark.skipif(not host_target().x86, reason="only x86-64 has drafts")

# Each layer needs the same few kernels, and the last one meets infinities and NaNs.
NETWORK = """
import os
import numpy as np, faltung
from faltung.jit import native

rng, graph = np.random.default_rng(0), faltung.Graph()
y = graph.input("x", (1, 16, None, 12))
for _ in range(10):
    y = graph.conv(y, rng.standard_normal((16, 16, 1, 1), "f") / 4, activation="silu")
x = rng.standard_normal((1, 16, 12, 12), "f")
x[0, 0, 0, :2] = np.inf, np.nan
with faltung.options(threads=2):
    compiled = graph.compile(y)

def emitted():
    return {draft for _, _, draft in native._emissions}

def agree(first, second):
    return np.array_equal(first, second, equal_nan=True) and np.isfinite(first[0, :, 1:]).all()
"""


def run(script, folder, **environment):
    return run_python(NETWORK + script, FALTUNG_CACHE_DIR=str(folder), **environment)


def test_one_call_leaves_final_code_for_the_next_process(tmp_path):
    first = run(
        "print(compiled(x)[..., 1:, :].tobytes().hex()); assert True in emitted()", tmp_path
    )
    again = "print(compiled(x)[..., 1:, :].tobytes().hex()); assert not emitted()"
    assert run(again, tmp_path) == first


@forks
def test_later_calls_and_forked_children_agree_with_the_draft(tmp_path):
    script = """
draft = compiled(x)
assert True in emitted()
if not os.fork():
    os._exit(not agree(draft, compiled(x)))
assert agree(draft, compiled(x)) and agree(draft[:, :, :9], compiled(x[:, :, :9]))
assert os.wait()[1] == 0
"""
    run(script, tmp_path)


def test_drafts_can_be_turned_off(tmp_path):
    run("compiled(x); assert emitted() == {False}", tmp_path, FALTUNG_DRAFTS="0")
