"""The class that talks to a card, against a mock of PyTorch's part in that."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from support.gpu_targets import H100, MI300X

from faltung.gpu.cuda import Gpu

CARDS = {
    H100: {"major": 9, "minor": 0, "shared_memory_per_block_optin": 227 << 10},
    MI300X: {"gcnArchName": "gfx942:sramecc+:xnack-", "shared_memory_per_block": 64 << 10},
}


def mocked(monkeypatch, target):
    common = {"warp_size": target.warp_size, "multi_processor_count": target.processors}
    card = SimpleNamespace(name=target.name, **common, **CARDS[target])
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(torch.version, "hip", "7.0" if target.backend == "hip" else None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(triton.knobs, "runtime", SimpleNamespace(interpret=False))
    return Gpu("cuda:0")


@pytest.mark.parametrize("target", CARDS, ids=lambda target: target.backend)
def test_a_card_is_described_without_tritons_driver(monkeypatch, target):
    monkeypatch.setattr(triton.runtime, "driver", None)  # it would need a C compiler
    assert replace(mocked(monkeypatch, target).target, software="") == target


@pytest.mark.parametrize(("late", "milliseconds"), [([False], 8), ([True, False], 4)])
def test_a_time_that_may_include_the_hosts_is_taken_again(monkeypatch, late, milliseconds):
    gpu, run, sleep = mocked(monkeypatch, H100), Mock(), Mock()
    event = Mock(query=Mock(side_effect=late), elapsed_time=lambda end: 8 / sleep.call_count)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(torch.cuda, "_sleep", sleep)
    assert gpu.seconds(run) == milliseconds / 1e3 / (run.call_count / len(late))


@pytest.mark.gpu
def test_pytorch_and_triton_agree_on_the_card(gpu):
    driver, target = triton.runtime.driver.active, gpu.target
    machine = driver.get_current_target()
    assert (target.backend, target.architecture) == (machine.backend, machine.arch)
    assert target.warp_size == machine.warp_size
    assert target.shared_bytes == driver.utils.get_device_properties(0)["max_shared_mem"]
