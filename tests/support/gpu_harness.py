"""The shared cases on a GPU, or on Triton's interpreter in the place of one."""

import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import cache, partial

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import faltung
from faltung.api.dispatch import call_of
from faltung.gpu import devices, trials
from faltung.gpu.algorithms import ALGORITHMS
from faltung.gpu.cuda import Gpu
from faltung.gpu.launch import ALIGNMENT
from faltung.planner.planner import Planner
from faltung.problem.dtypes import numpy_dtype
from support.gpu_targets import H100
from support.harness import CONTRACT, HALF_ULP, POISON, Case, guarded_bytes

GPU_ALGORITHMS = [algorithm.name for algorithm in ALGORITHMS]
OURS = [name for name in GPU_ALGORITHMS if name != "vendor"]
TF32_ERROR = 2**-9  # each of two operands loses up to 2**-10


class InterpretedGpu:
    """What `faltung.gpu.cuda.Gpu` is to a card. The vendor's library is then PyTorch's for CPUs.

    A run takes the time that a test's `clock` gives it, from the launches that it makes.
    """

    real = False
    device = torch.device("cpu")
    target = replace(H100, name="interpreter", processors=4)

    def __init__(self):
        self.launched, self.releases = [], 0
        self.clock = lambda launches: 1e-3 * (1 + len(launches))
        self.computes = True  # without, only the planning is tested

    def selected(self):
        return nullcontext()

    def launcher(self, launch, aligned):
        types = launch.variant(aligned).types

        def run(addresses):
            assert not (aligned and any(address % ALIGNMENT for address in addresses if address))
            self.launched.append(launch)
            if self.computes:
                arguments = _typed((*addresses, launch.sizes), types)
                with np.errstate(all="ignore"):
                    launch.kernel[(launch.tasks,)](*arguments, launch.form)

        return run

    def compile(self, launches):
        pass

    def seconds(self, run):
        first = len(self.launched)
        run()
        return self.clock(self.launched[first:])

    def wait(self):
        pass

    def release(self):
        self.releases += 1


def _typed(value, kind):
    """With the widths that compiled code has: a number that does not fit its own raises."""
    if isinstance(value, tuple):
        entries = list(map(_typed, value, kind))
        return value._make(entries) if hasattr(value, "_make") else tuple(entries)
    if value is None or kind == "fp32":
        return value
    name = "i32" if kind == "constexpr" else kind
    data = np.array([value], {"i32": np.int32, "i64": np.int64}.get(name, np.uint64))
    dtype = tl.str_to_ty(name, None)
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


@cache
def _prepare_the_interpreter():
    """It patches the language anew at every call of a function, which takes most of its time."""
    patch_tensor = interpreter._patch_lang_tensor

    def with_an_index_that_numpy_accepts(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_an_index_that_numpy_accepts
    for function in (_typed, tl.cdiv.fn):  # between them, they see both of its modules
        interpreter._patch_lang(function)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def install(monkeypatch, real):
    """Kernels are trusted untried, so that a fault in one shows in the test of it."""
    for name, value in {"_try": lambda *_: None, "_faults": {}, "_reported": set()}.items():
        monkeypatch.setattr(trials, name, value)
    if real:
        gpu = devices.gpu("cuda:0")
        gpu.real = True
        return gpu
    _prepare_the_interpreter()
    gpu = InterpretedGpu()
    monkeypatch.setattr(devices, "gpu", partial(_only, gpu))
    monkeypatch.setattr(devices, "machines", devices.machines.__wrapped__)
    monkeypatch.setattr(devices, "device_of", lambda tensor: "cuda:0" if tensor.is_cpu else None)
    return gpu


def _only(gpu, name):
    """The real class refuses the others."""
    return gpu if name == "cuda:0" else Gpu(name)


def device():
    return devices.gpu("cuda:0").device


def upload(array):
    """A dense tensor with the values and the memory order of an array."""
    values = torch.from_numpy(np.asarray(array).astype(np.float32))
    return values.to(device(), getattr(torch, array.dtype.name))


def download(tensor):
    return tensor.detach().cpu().double().numpy()


@dataclass(frozen=True)
class GpuCase(Case):
    """Its `check` runs on poisoned memory, which under the interpreter touches protected pages."""

    @classmethod
    def of(cls, case, **changes):
        return cls(**{f.name: getattr(case, f.name) for f in fields(case)} | changes)

    def tensors(self):
        return {name: upload(array) for name, array in self.values.items()}

    def problem(self, packed=False):
        return replace(super().problem(packed), device="cuda")

    def planners(self, packed, algorithms=GPU_ALGORITHMS, target=None):
        problem, planners = self.problem(packed and self.direction != "wgrad"), []
        target = target or devices.gpu("cuda:0").target
        for name in algorithms:
            with faltung.options(algorithm=name) as options, suppress(faltung.UnsupportedError):
                planner = Planner(problem.nest(), options, problem.packed, target)
                planners.append((planner, partial(_as_plan, problem, options)))
        return planners

    def a_few_plans(self, packed=False, target=None):
        """The cost model's choice for each algorithm."""
        return [plan(planner.estimate()) for planner, plan in self.planners(packed)]

    def plan_like(self, algorithm, pattern="", packed=False, target=None):
        """The most promising whose configuration and description match."""
        ((planner, plan),) = self.planners(packed, [algorithm], target)
        (offers,) = planner.parts
        choices = (c for choices in (offers.likely, lambda: offers.ranked) for c in choices())
        named = ((f"{c.configuration}; {c.schedule.description}", c) for c in choices)
        return plan(planner._executable([next(c for name, c in named if re.search(pattern, name))]))

    def one_plan_of_each_form(self, packed=False):
        """For each family, way of reading the weights and way of summing, a seeded draw."""
        forms, random = {}, np.random.default_rng([*self.x_shape, *self.w_shape])
        for planner, plan in self.planners(packed):
            for executable in planner.candidates():
                shared = "shares" in executable.description
                form = re.sub(r"\d+", "", executable.configuration), shared
                forms.setdefault(form, []).append(partial(plan, executable))
        return [plans[random.integers(len(plans))]() for plans in forms.values()]

    def run(self, plan, edge="end"):
        placed = self.place(edge)
        memory = {id(item): torch.from_numpy(item.memory).to(device()) for item in placed.values()}
        arrays = {name: _view(memory[id(item)], item.array) for name, item in placed.items()}
        if plan.problem.packed:
            arrays["w"] = plan.pack(arrays["w"])
        inputs = [arrays.pop(name) for name in plan.problem.inputs]
        workspace = torch.from_numpy(guarded_bytes(plan.workspace_bytes, edge)).to(device())
        assert plan(*inputs, **arrays, workspace=workspace) is arrays["out"]
        for item in placed.values():
            item.memory[...] = memory[id(item)].cpu().numpy()
        assert placed["out"].gaps_are_untouched(), f"{plan} wrote between the elements of out"
        for name, values in self.values.items():
            if placed[name] is not placed["out"]:
                assert placed[name].array.tobytes() == values.tobytes()
        return placed["out"].array

    def check(self, plans=None):
        plans = self.a_few_plans() if plans is None else plans
        assert plans, f"nothing serves {self}"
        edges = list(POISON)
        for index, plan in enumerate(plans):
            self.assert_right(self.run(plan, edges[(index + len(self.layout)) % 2]), plan)

    def assert_right(self, result, plan=None):
        result = download(result) if isinstance(result, torch.Tensor) else result.astype(float)
        expected = self.expected()
        assert result.shape == expected.shape
        relative = HALF_ULP.get(self.dtype) or 3 * CONTRACT[self.dtype]
        if plan is not None and plan.math == "tf32":
            relative = TF32_ERROR
        elif self.dtype in HALF_ULP and self._rounds_again(plan):
            relative *= 2
        allowed = relative * max(np.linalg.norm(expected), expected.size**0.5)
        assert np.linalg.norm(result - expected) <= allowed, f"{plan} on {self}"

    def _rounds_again(self, plan):
        """After each step of the library's epilogue, or as the padding's gradient is added."""
        mode = self.geometry.get("padding_mode", "zeros")
        ours = plan is not None and plan.algorithm in OURS
        return not ours or (self.direction == "dgrad" and mode != "zeros")


def _as_plan(problem, options, executable):
    return faltung.Plan(call_of(problem, options, executable))


def _view(memory, array):
    assert array.dtype == numpy_dtype(array.dtype.name)
    strides = [stride // array.itemsize for stride in array.strides]
    return memory.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides)
