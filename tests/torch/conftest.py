import math

import pytest


@pytest.fixture(autouse=True)
def every_layer_gains(monkeypatch):
    """Layers as small as those of tests would be left to PyTorch."""
    monkeypatch.setattr("faltung.torch._rival.MARGIN", math.inf)
