"""The manual: its figures agree with each other."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import faltung

ROOT = Path(__file__).parents[1]
chart = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "chart.py")))


def read(page):
    return (ROOT / page).read_text("utf-8")


def test_the_chart_shows_the_measured_figures():
    drawn = chart.draw(read("docs/performance.md"))
    assert read("docs/speed.svg") == drawn, "run python benchmarks/chart.py"


def test_the_readme_quotes_the_measured_figures():
    steps = chart.table(read("docs/performance.md"), "Training and eager PyTorch")
    rows = "ResNet-50, a step at batch 8", "U-Net 3-D, a step at batch 1"
    assert re.findall(r"\b\d+(?:\.\d+)?x\b", read("README.md")) == [steps[r]["Ratio"] for r in rows]


def test_the_readme_names_the_wheel_of_this_version():
    assert f"faltung-{faltung.__version__}-py3-none-any.whl" in read("README.md")
