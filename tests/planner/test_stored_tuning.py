"""The tuning that release 0.1.0 wrote is still read, and still decides.

Never write the two files again: they stand for what users have on disk. For each layer below they
hold one decision for each family that served it, under a number of threads of its own.
"""

import json
import shutil
from pathlib import Path

import pytest

import faltung
from faltung.jit.target import named_target
from faltung.planner.database import tuning_database
from faltung.planner.planner import Planner
from faltung.planner.tuning import _key
from faltung.problem.options import Options

DATA = Path(__file__).parents[1] / "data"
TARGET = named_target("avx2", "x86_64-unknown-linux-gnu")
LAST = {"memory_format": "channels_last"}
DENSE = (2, 32, 28, 28), (32, 32, 3, 3), LAST | {"padding": 1}
DEPTHWISE = (2, 32, 28, 28), (32, 1, 7, 7), LAST | {"padding": 3, "groups": 32}
LAYERS = [
    (*DENSE, {}),
    (*DENSE, {"direction": "dgrad", "memory_format": "contiguous"}),
    (*DENSE, {"direction": "wgrad"}),
    (*DENSE, {"dtype": "uint8", "packed": True}),
    (*DEPTHWISE, {}),
    (*DEPTHWISE, {"direction": "wgrad"}),
    ((2, 64, 14, 14), (32, 64, 1, 1), LAST, {"packed": True}),
    ((2, 3, 64, 64), (16, 3, 7, 7), {"padding": 3}, {"stride": 2}),
    ((2, 16, 6, 6), (16, 16, 7, 7), LAST, {"padding": 3}),
    ((1, 1, 4000), (1, 1, 255), {}, {"dtype": "float64"}),
    ((2, 32, 14, 14), (32, 4, 3, 3), LAST, {"groups": 8}),
    ((2, 32, 14, 14), (1, 32, 3, 3), LAST, {}),
    ((2, 3, 19, 23), (10, 3, 4, 4), {"stride": 5}, {"algorithm": "gemm"}),
]


def planners():
    for x_shape, w_shape, keywords, more in LAYERS:
        given = keywords | more
        forced = given.pop("algorithm", None)
        problem = faltung.Problem(x_shape, w_shape, **given)
        for threads in range(1, 9):
            options = Options(threads=threads, algorithm=forced)
            yield Planner(problem.nest(), options, problem.packed, TARGET)


@pytest.mark.parametrize("form", ["database", "export"])
def test_each_decision_is_recalled(form):
    export = (DATA / "tuning-v1.json").read_text()
    if form == "database":
        shutil.copy(DATA / "tuning-v1.sqlite", tuning_database.path)
    else:
        tuning_database.import_json(export)
    recalled = []
    for planner in planners():
        for record in tuning_database.lookup(_key(planner.parts[0])):
            choice = planner.choose().choices[0]
            assert choice.origin == "remembered", record
            assert (choice.algorithm, choice.configuration) == record.decision[:2]
            recalled.append(record.decision._asdict())
    stored = [entry["decision"] for entry in json.loads(export)["entries"]]
    assert recalled == stored
    assert len({decision["algorithm"] for decision in stored}) == 6
