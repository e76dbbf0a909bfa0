"""macOS and Windows from any machine: what their code must look like, and what a Mac would say."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import stored
from support.family_cases import LAYERS, plan_for
from support.harness import FAMILIES, normal
from support.quantized_harness import REQUANTIZED, QuantizedCase

import faltung
from faltung.jit import compiler, self_check
from faltung.jit.host import Host
from faltung.jit.llvm import Emission, assembly_of
from faltung.jit.steps import native_runner
from faltung.jit.target import building_for, detected_target, named_target
from faltung.runtime.elf import relocatable
from faltung.system import macos

APPLE, WINDOWS_ON_ARM = "arm64-apple-darwin", "aarch64-pc-windows-msvc"
TRIPLES = [APPLE, "x86_64-apple-darwin", "x86_64-pc-windows-msvc", WINDOWS_ON_ARM]
STANDARD = {"memcpy", "memmove", "memset", "sin", "cos", "sinf", "cosf"}
THREADS = {
    "darwin": "clock_gettime sched_yield pthread_mutex_lock pthread_mutex_unlock pthread_cond_wait "
    "pthread_cond_signal",
    "windows": "QueryPerformanceCounter QueryPerformanceFrequency SwitchToThread "
    "AcquireSRWLockExclusive ReleaseSRWLockExclusive SleepConditionVariableSRW "
    "WakeConditionVariable",
}
M1_PRO = {
    "hw.optional.arm64": 1,
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
    "hw.nperflevels": 2,
    "hw.perflevel0.name": b"Performance\0",
    "hw.perflevel0.physicalcpu": 8,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel1.name": b"Efficiency\0",
    "hw.perflevel1.physicalcpu": 2,
} | {f"hw.optional.arm.FEAT_{name}": 1 for name in ("DotProd", "FP16", "LSE", "RDM")}
M4 = M1_PRO | {f"hw.optional.arm.FEAT_{name}": 1 for name in ("BF16", "I8MM", "SME")}
INTEL = {"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10, "hw.l3cachesize": 8 << 20}


def on_a_mac(monkeypatch, values, cpu="generic"):
    def sysctl(name):
        value = values.get(name, b"")
        return value.to_bytes(4, "little") if isinstance(value, int) else value

    monkeypatch.setattr(macos, "_sysctl", sysctl)
    with monkeypatch.context() as patch:
        patch.setattr("faltung.jit.target.described_host", lambda: Host("", APPLE, cpu, {}))
        patch.setattr("faltung.jit.target.cache_sizes", macos.cache_sizes)
        return detected_target.__wrapped__()


@pytest.fixture
def listed(monkeypatch):
    """The assembly and the imports of each function that is generated for another triple."""
    functions, generate, own = {}, compiler._generate, detected_target().triple

    def listing(generator, signature, target):
        source, callees = generate(generator, signature, target)
        if target.triple == own:
            return source, callees
        if source not in functions:
            with compiler.no_fork:
                imports = relocatable(Emission(source, target).code).imports
                functions[source] = assembly_of(source, target), set(imports)
        return "define i64 @routine() { ret i64 0 }", []  # whose imports any system has

    monkeypatch.setattr(compiler, "_generate", listing)
    monkeypatch.setattr(compiler, "_functions", {})
    monkeypatch.setattr(compiler, "_by_key", {})
    monkeypatch.setattr(compiler, "routine_key", lambda *_: None)
    return functions.values()


def assert_conventional(listed, target):
    assert listed
    offered = STANDARD | set(THREADS[target.system].split()) | {"__chkstk"}
    for assembly, imports in listed:
        assert {name for name in imports if not name.startswith("callee")} <= offered
        if not target.x86:
            assert not re.search(r"\b([xw]18|[zp]\d+)\b", assembly)
            assert not re.search(r"\bbl[r\s]", assembly) or re.search(
                r"(mov|add)\sx29, sp", assembly
            )


@pytest.mark.parametrize("triple", TRIPLES)
def test_the_runner_keeps_each_systems_conventions(listed, triple):
    target = named_target("sse" if triple.startswith("x86") else "neon", f"{triple}0.0")
    native_runner.__wrapped__(target)
    assert_conventional(listed, target)
    imports = set().union(*(imports for _, imports in listed))
    assert set(THREADS[target.system].split()) <= imports
    is_probed = "__chkstk" in imports or any("xzr, [sp]" in assembly for assembly, _ in listed)
    assert is_probed == (target.system == "windows")


@pytest.mark.cross
@pytest.mark.parametrize("machine", ["M1", "M4", "Windows"])
def test_every_family_compiles_for_arm(listed, monkeypatch, capfd, machine):
    values, cpu = {"M1": (M1_PRO, "apple-m1"), "M4": (M4, "apple-m4")}.get(machine, ({}, "generic"))
    target = on_a_mac(monkeypatch, values, cpu)
    target = replace(target, triple=WINDOWS_ON_ARM if machine == "Windows" else f"{APPLE}0.0")
    plans = [plan_for(name, case, target=target) for name, case in LAYERS.items()]
    for case in FAMILIES.values():
        kinds = case, case.going("wgrad"), case.but(dtype="bfloat16"), case.but(dtype="float16")
        for each in (*kinds, QuantizedCase.of(case, numbers=REQUANTIZED)):
            plans += [
                plan(planner.estimate()) for planner, plan in each.planners(False, target=target)
            ]
    for plan in plans:
        assert plan._call.executable.program
    graph, outputs = stored.network()
    x = graph.input("rows", (2, 40, 24))
    scores = graph.softmax(graph.matmul(x, graph.transpose(x, (0, 2, 1))), -1)
    outputs += [graph.activation(graph.matmul(scores, x), "gelu"), graph.sin(x) + graph.cos(x)]
    with building_for(target):
        graph.compile(outputs)._instance_for([stored.X, normal((2, 40, 24))])
    assert_conventional(listed, target)
    used = set(re.findall(r"\b(sdot|smmla|bfmmla)\b", "".join(assembly for assembly, _ in listed)))
    assert used - {"sdot"} == ({"smmla", "bfmmla"} if machine == "M4" else set())
    assert machine != "M1" or "sdot" in used
    assert "not a recognized" not in capfd.readouterr().err


def test_a_mac_is_described_by_its_fast_cores(monkeypatch):
    target = on_a_mac(monkeypatch, M1_PRO)
    assert (target.l1_bytes, target.l2_bytes, target.l3_bytes) == (128 << 10, 3 << 20, 12 << 20)
    assert (target.system, target.dots, macos.fast_cores()) == ("darwin", ("int8",), 8)
    newer = on_a_mac(monkeypatch, M4)
    assert {"int8 squares", "bfloat16"} <= set(newer.dots)
    assert {"-sme", "-sve"} <= set(newer.features.split(","))
    on_a_mac(monkeypatch, INTEL)
    assert (macos.cache_sizes(), macos.fast_cores()) == (dict(enumerate(INTEL.values(), 1)), None)


def test_layers_are_right_with_the_large_caches_of_apple_silicon():
    target = replace(detected_target(), l1_bytes=128 << 10, l2_bytes=3 << 20)
    case = FAMILIES["dense"].but(x_shape=(1, 160, 30, 30), w_shape=(40, 160, 3, 3))
    planners = case.planners(True, ["direct", "winograd"], target)
    case.check([plan(planner.estimate()) for planner, plan in planners])


def test_the_self_check_passes_here():
    assert self_check.surprises(detected_target()) == []


def test_a_surprise_is_an_error_that_names_it(monkeypatch):
    host, surprises = detected_target(), self_check.surprises
    monkeypatch.setattr(self_check, "_NUMBER", 0)
    monkeypatch.setattr(self_check, "detected_target", lambda: replace(host, triple=APPLE))
    monkeypatch.setattr(self_check, "surprises", lambda _: surprises(host))
    self_check.checked_target.cache_clear()
    with pytest.raises(RuntimeError, match="fails a self-check of constants and calls"):
        faltung.conv(np.ones((1, 1, 77), "f"), np.ones((1, 1, 5), "f"), dilation=11)
