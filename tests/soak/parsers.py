"""Damaged workloads and tuning exports. Each must be read, or refused with a reason."""

import json
import random
import re
from functools import cache
from pathlib import Path

from support.harness import FAMILIES

import faltung
from faltung.api.call import planner_for
from faltung.api.log import spell
from faltung.bench import notations
from faltung.bench.notations.reading import Reading, WorkloadError, decode
from faltung.planner.database import tuning_database
from faltung.planner.records import from_export, to_export
from faltung.planner.tuning import remember
from faltung.problem.options import current_options
from faltung.problem.text import plain

WORKLOADS = {
    "csv": "Layers\nname,count,batch,in_channels,out_channels,size,kernel,stride,padding,dilation,"
    "groups,transposed,output_padding,direction,dtype,layout,bias,activation\n"
    'stem,1,2,3,"1,024",22x24,7,2,3:2x1,1,1,0,0,all,float32,contiguous,1,leaky_relu:0.2\n'
    "up,2,1,8,4,5,2,2,same,1,2,yes,0,wgrad,f64,channels_last,0,none\n",
    "benchdnn": "--conv --dir=FWD_B,BWD_W --dt=f32 --mb=0,4 --stag=axb --match=.*a\n"
    '--attr-post-ops=sum+clip:0:6 g2mb2ic8oc8_ih9oh5kh3sh2dh0ph1_iw9kw3n"a*3"\n'
    "--reset --deconv --cfg=f32f32f32 --dir=BWD_D ic4oc6id3ih4iw5kd1kh2kw3sw2pw-1\n",
    "onednn": "onednn_verbose,v1,primitive,exec,cpu,convolution,jit:avx2,forward_inference,"
    "src:f32:a:blocked:acdb::f0 wei:f32:a:blocked:Acdb8a::f0 bia:f32:a:blocked:a::f0 "
    "dst:f32:a:blocked:acdb::f0,attr-post-ops:sum+eltwise_relu:0.1,alg:convolution_direct,"
    "mb2_ic8oc8_ih9oh9kh3sh1dh0ph1_iw9ow9kw3sw1dw0pw1,0.5\n",
    "miopen": "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -c 4 -k 6 \\\n"
    "-g 2 -H 8 -W 9 -y 2 -x 3 -u 2 -v 1 -p 1 -q 0 -l 1 -j 2 -m trans -F 6 -I NHWC -t 1\n",
    "log": "faltung_verbose call x_shape=2x4x9x8 w_shape=6x2x3x2 stride=2x1 padding=1:0x2 groups=2 "
    "padding_mode=reflect dtype=float64 bias=1 residual=1 activation=clip:0.0:6.0 "
    'x_strides=288x1x32x4 residual_strides=0x1x0x0 ms=0.1 plan="direct"\n',
}
_NUMBERS = [0, 1, 2, 3, 7, -1, 255, 2**15, 2**31, 2**40, 2**63, 10**30, "9" * 5000, 1.5, "1e9"]
_SCRAPS = [*",;\t\n\r\"'x:=+*-#\\( ", "", "nan", "inf", "\0", "\x1b[2J", "\u202e", "\xb2", "\u0663"]
_VALUES = [None, True, "", "x" * 2000, "\x1b", [], {}, [[1]], 1e999, -0.5, [0] * 4, [2**62] * 4]
_VALUES += [number for number in _NUMBERS if isinstance(number, int)]


def check_workload(notation: str, draw: random.Random, say):
    text = WORKLOADS[notation]
    for _ in range(draw.randint(1, 3)):
        text = _damaged(text, draw)
    data = text.encode(draw.choice(["utf-8"] * 8 + ["utf-16", "cp1252"]), errors="replace")
    data = data[: draw.randint(0, len(data))] if draw.random() < 0.05 else data
    say(data)
    # No file lies here for a damaged --batch to name.
    reading = Reading(notation, Path(tuning_database.path.parent, "absent"))
    try:
        notations.read(decode(data, notation), reading)
    except WorkloadError as error:
        message = str(error)
    else:
        _check_layers(reading, draw)
        return [f"{notation} read"]
    assert message.startswith(notation), "the error does not say where"
    assert message == plain(message), "the error is not plain text"
    return [f"{notation} refused"]


def _check_layers(reading, draw):
    assert all(text == plain(text) for text in [*reading.notes, *(x.name for x in reading.layers)])
    if not reading.layers:
        return
    problem, again = draw.choice(reading.layers).problem, Reading("log", dtype=None)
    notations.read(f"faltung_verbose call {spell(problem)} ms=1", again)
    assert [layer.problem for layer in again.layers] == [problem], "its log line reads differently"
    if draw.random() < 0.1:
        try:
            faltung.plan(problem)
        except ValueError as error:
            if "too large" not in str(error):
                raise


def check_tuning(draw: random.Random, say):
    """What is imported may steer a plan, and never a result."""
    case, export = draw.choice(_exports())
    document = json.loads(export)
    (entry,) = document["entries"]
    for _ in range(draw.randint(1, 2)):
        fields = draw.choice([document, entry, *[entry.get("decision")] * 3])
        if isinstance(fields, dict):
            _damage_field(fields, draw)
    text = json.dumps(document)
    text = _damaged(text, draw) if draw.random() < 0.3 else text
    say(case, text)
    try:
        tuning_database.import_json(text)
    except ValueError:
        assert not tuning_database.records(), "a refused export left records"
        return ["tuning refused"]
    try:
        assert from_export(to_export(tuning_database.records())) == from_export(text)
        faltung.cache_clear()
        with faltung.options(threads=2):
            plan = faltung.plan(case.problem())
        case.check([plan])
    finally:
        tuning_database.clear()
        faltung.cache_clear()
    return ["tuning used" if plan.origin == "remembered" else "tuning ignored"]


@cache
def _exports():
    """Cases, each with an export that this machine would follow."""
    exports = []
    with faltung.options(threads=2):
        for case in FAMILIES.values():
            (part,) = planner_for(case.problem(), current_options()).parts
            for choice in {choice.algorithm: choice for choice in reversed(part.ranked)}.values():
                remember(part, choice)
                exports.append((case, to_export(tuning_database.records())))
                tuning_database.clear()
    return exports


def _damage_field(fields, draw):
    name = draw.choice(["extra", *fields, *["configuration"] * 3])
    value, chance = fields.pop(name, None), draw.random()
    if isinstance(value, str) and chance < 0.7:
        fields[name] = _damaged(value, draw)
    elif chance < 0.95:
        fields[name] = draw.choice(_VALUES)


def _damaged(text, draw):
    """With one number, word or mark replaced, dropped, doubled or moved."""
    tokens = re.findall(r"\d+|[a-zA-Z_]+|.", text, re.DOTALL) or [""]
    numbers = [place for place, token in enumerate(tokens) if token.isdigit()]
    place = draw.randrange(len(tokens))
    if numbers and draw.random() < 0.5:
        tokens[draw.choice(numbers)] = str(draw.choice(_NUMBERS))
    else:
        scrap = draw.choice([draw.choice(_SCRAPS), draw.choice(tokens)])
        tokens[place] = draw.choice([scrap, scrap + tokens[place], tokens[place] * 2])
    return "".join(tokens)
