"""faltung in its process: imports, threads, fork, signals and instruction sets."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.harness import Case, assert_close, normal, run_python
from support.systems import forks, linux_only, posix_only
from threadpoolctl import ThreadpoolController

import faltung
from faltung.api.reference import reference_conv
from faltung.planner.cache import plan_cache
from faltung.system.features import MACHINE

PREAMBLE = """
        import os, signal, sys, threading
        import numpy as np

        def convolve(**keywords):
            import faltung

            x, w = np.ones((1, 32, 66, 66), "f"), np.ones((32, 32, 3, 3), "f")
            with faltung.options(threads=2, algorithm="direct"):
                assert (faltung.conv(x, w, **keywords) == 288).all()

        def convolve_tensors():
            import faltung.torch, torch

            x, w = np.ones((1, 32, 66, 66), "f"), np.ones((32, 32, 3, 3), "f")
            with faltung.options(algorithm="direct"):
                y = faltung.torch.conv2d(torch.from_numpy(x), torch.from_numpy(w))
            assert (y.numpy() == 288).all()

        def in_a_child(function):
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                function()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def count_threads():
            return len(os.listdir("/proc/self/task"))

        def nanoseconds_of_other_threads():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            files = [open(f"/proc/self/task/{thread}/schedstat") for thread in others]
            return sum(int(file.read().split()[0]) for file in files)
"""


def run(script, **environment):
    return run_python(PREAMBLE + script, OPENBLAS_NUM_THREADS="1", **environment)


def test_importing_and_calling_load_nothing_heavy():
    run("""
        convolve()
        heavy = {"torch", "onnx", "triton", "dask", "scipy", "typer", "rich", "click"}
        assert not heavy & sys.modules.keys()
    """)


def test_the_engine_loads_at_the_first_plan():
    run("""
        import faltung

        faltung.Conv(np.ones((1, 1, 3), "f")), faltung.Problem((1, 5), (1, 1, 3))
        faltung.cache_clear()
        assert faltung.cache_info().kernels_compiled == 0
        assert not {"llvmlite", "faltung.jit", "faltung.algorithms"} & sys.modules.keys()
    """)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(family, threads):
    case = family.but(x_shape=(3, family.x_shape[1], 40, 41), bias=True)
    with faltung.options(threads=threads):
        case.check()


def test_eight_threads_share_layers_graphs_and_four_plans(monkeypatch):
    monkeypatch.setattr(plan_cache, "limit", 4)
    w, graph = normal((32, 32, 3, 3), 1), faltung.Graph()
    layer = faltung.Conv(w, padding=1)
    compiled = graph.compile(graph.conv(graph.input("x", (1, 32, None, None)), w, padding=1))
    ways = [layer, layer, compiled, layer, lambda x: faltung.conv(x, w, padding=1)]
    images = [normal((1, 32, size, size), size) for size in (4, 9, 30, 45)]
    expected = [reference_conv(x, w, padding=1) for x in images]

    def work(turn):
        with faltung.options(algorithm=["direct", "winograd", None][turn % 3]):
            y = ways[turn % 5](images[turn % 4])
        if turn % 50 == 0:
            faltung.cache_clear()
        assert_close(y, expected[turn % 4])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(180)))


@linux_only
def test_passing_threads_leave_nothing_and_idle_workers_sleep():
    run("""
        import time

        def resident_after(threads):
            for _ in range(threads // 4):
                callers = [threading.Thread(target=convolve) for _ in range(4)]
                [caller.start() for caller in callers], [caller.join() for caller in callers]
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        settled = resident_after(100)
        assert resident_after(300) < settled + (8 << 20)
        time.sleep(0.2)
        assert count_threads() == 2
        before = nanoseconds_of_other_threads()
        time.sleep(0.3)
        assert nanoseconds_of_other_threads() - before < 1e6
    """)


@linux_only
def test_one_allowed_core():
    run("""
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        import faltung

        with faltung.options() as options:
            assert options.threads == 1
        for _ in range(20):
            convolve()  # its two threads take turns
    """)


@linux_only
def test_threadpoolctl_sees_and_limits_our_threads():
    run("""
        import time
        from threadpoolctl import threadpool_info, threadpool_limits
        import faltung

        def seen():
            return [i["num_threads"] for i in threadpool_info() if i["user_api"] == "faltung"]

        faltung.configure(threads=3, algorithm="direct")
        assert seen() == [3]
        x, w = np.ones((1, 32, 130, 130), "f"), np.ones((32, 32, 3, 3), "f")
        with faltung.options(threads=4):
            plan = faltung.plan(faltung.Problem(x.shape, w.shape))
        for limit in (1, 2):
            with threadpool_limits(limit, "faltung"):
                assert (plan(x, w) == 288).all() and seen() == [limit] == [count_threads()]
        assert (plan(x, w) == 288).all() and seen() == [3] and count_threads() == 4

        time.sleep(0.1)
        before = nanoseconds_of_other_threads()
        with threadpool_limits(1):
            assert all((plan(x, w) == 288).all() for _ in range(5))
        assert nanoseconds_of_other_threads() - before < 1e6
    """)


def test_our_own_workers_under_many_short_calls():
    run("""
        import time
        from concurrent.futures import ThreadPoolExecutor

        for pause in [0] * 200 + [0.0005, 0.005] * 20:  # workers spin, then sleep
            convolve()
            time.sleep(pause)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: convolve(), range(200)))
    """)


@forks
def test_fork():
    run("""
        convolve()
        in_a_child(lambda: (convolve(), convolve(activation="relu"), in_a_child(convolve)))
        convolve()
    """)


@forks
def test_fork_and_exit_during_another_threads_call():
    run("""
        def for_ever():
            while True:
                convolve()

        convolve()
        threading.Thread(target=for_ever, daemon=True).start()
        for _ in range(10):
            in_a_child(convolve)
    """)


def test_a_new_process_takes_a_layer_and_gives_the_same_deterministic_bits(tmp_path):
    x, layer = normal((3, 24, 20, 21)), faltung.Conv(normal((24, 24, 3, 3), 1), padding=1)
    with faltung.options(deterministic=True, threads=3):
        (tmp_path / "work").write_bytes(pickle.dumps((layer, x[1:2], layer(x)[1:2])))
    script = f"""
        import multiprocessing, pickle

        layer, x, expected = pickle.load(open({str(tmp_path / "work")!r}, "rb"))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert np.array_equal(pool.apply(layer, [x]), expected)
    """
    run(script, FALTUNG_DETERMINISTIC="1", FALTUNG_NUM_THREADS="1")


@forks
def test_fork_while_another_thread_compiles(tmp_path):
    script = """
        convolve()
        names = ["relu", "leaky_relu", "hardswish", "silu", "gelu"]
        compiler = threading.Thread(target=lambda: [convolve(activation=name) for name in names])
        compiler.start()
        for _ in range(3):
            in_a_child(lambda: convolve(bias=np.zeros(32, "f")))
        compiler.join()
    """
    run(script, FALTUNG_CACHE_DIR=str(tmp_path))


@forks
def test_fork_while_another_thread_loads_the_engine():
    run("""
        import time, faltung

        failures = []
        sys.unraisablehook = failures.append  # where the errors of fork handlers go
        loader = threading.Thread(target=convolve)
        loader.start()
        while "faltung.planner.planner" not in sys.modules:
            time.sleep(0.0001)
        in_a_child(convolve)
        loader.join()
        assert not failures, failures[0].exc_value
    """)


@linux_only
def test_pytorchs_work_runs_on_its_team_except_after_a_fork(torch):
    run("""
        import torch

        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        in_a_child(convolve_tensors)  # which is the first to import faltung
        before = count_threads()
        for _ in range(20):
            convolve_tensors()
            torch.ones(1 << 20).exp()
        import faltung

        with faltung.options(threads=2):
            faltung.conv(torch.ones(1, 32, 66, 66), torch.ones(32, 32, 3, 3))
            graph = faltung.Graph()
            y = graph.conv(graph.input("x", (1, 32, 66, 66)), torch.ones(32, 32, 3, 3))
            graph.compile(y)(torch.ones(1, 32, 66, 66))
        assert count_threads() == before and torch.get_num_threads() == 2
        in_a_child(convolve_tensors)
        settings = dict(num_workers=2, collate_fn=lambda _: (convolve(), convolve_tensors()))
        assert len(list(torch.utils.data.DataLoader(range(6), **settings))) == 6
    """)


@linux_only
def test_other_work_and_other_counts_leave_pytorchs_team_alone(torch):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        import torch, faltung.torch

        torch.set_num_threads(16)
        before = count_threads()
        faltung.configure(threads=2)
        convolve()
        convolve_tensors()
        assert count_threads() == before + 1
        together = threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: (together.wait(), convolve()), range(4)))
            assert count_threads() == before + 1 + 4
        in_a_child(lambda: torch.ones(1 << 22).sum())
    """)


@linux_only
def test_a_call_wakes_only_its_own_threads():
    run("""
        import time, faltung

        def switches():
            others = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            return {t: open(f"/proc/self/task/{t}/schedstat").read().split()[2] for t in others}

        with faltung.options(threads=6, algorithm="direct"):
            faltung.conv(np.ones((1, 32, 130, 130), "f"), np.ones((32, 32, 3, 3), "f"))
        time.sleep(0.2)
        before = switches()
        for _ in range(10):
            convolve()
        time.sleep(0.1)
        assert len(before) == 5 and len(switches().items() - before.items()) == 1
    """)


@linux_only
def test_openmps_binding_leaves_us_all_cores(torch):
    (openmp, *_) = ThreadpoolController().select(prefix="libgomp").lib_controllers
    script = f"""
        import ctypes, faltung

        cores = os.sched_getaffinity(0)
        ctypes.CDLL({openmp.filepath!r})  # as importing PyTorch does
        from faltung.system.cgroups import cpu_quotas

        place = os.sched_getaffinity(0)
        with faltung.options() as options:
            assert len(place) == 1 and options.threads == min([len(cores), *cpu_quotas()])
        before = set(os.listdir("/proc/self/task"))
        convolve()
        (worker,) = set(os.listdir("/proc/self/task")) - before
        assert (os.sched_getaffinity(int(worker)), os.sched_getaffinity(0)) == (cores, place)
    """
    run(script, OMP_PROC_BIND="true")


@pytest.mark.parametrize("we_are_first", [True, False])
def test_beside_numba_and_onnx_runtime(we_are_first):
    run(f"""
        if {we_are_first}:
            convolve()
        import numba
        from support.onnx_models import Builder, reference

        builder = Builder()
        session = reference(builder.model(builder.Neg(builder.input("x", [1]))))
        double = numba.njit(lambda n: 2 * n)
        assert double(2) == 4
        convolve(activation="relu")
        assert double(0.5) == 1 and session.run(None, dict(x=np.ones(1, "f")))[0] == -1
    """)


def test_pytorch_may_come_later_and_grant_fewer_threads(torch):
    script = """
        convolve()
        import torch

        torch.set_num_threads(2)
        convolve_tensors()
    """
    run(script, OMP_THREAD_LIMIT="1")


def test_denormals_are_restored_on_pytorchs_threads(torch):
    faltung.torch.conv2d(torch.ones(1, 32, 64, 64), torch.ones(32, 32, 3, 3))
    tiny = torch.ones(1 << 20, dtype=torch.int32).view(torch.float32)
    assert ((tiny * 2).view(torch.int32) == 2).all()


def test_every_worker_keeps_denormals():
    x, w = np.ones((1, 32, 200, 200), "float32"), np.full((32, 32, 1, 1), 2.0**-140, "float32")
    with faltung.options(threads=3):
        assert (faltung.conv(x, w) == np.float32(2.0**-135)).all()


def test_ctrl_c_ends_a_long_call_and_the_next_one_works():
    # The call would take hours. That the timer fires at all shows that the GIL is released.
    run(
        """
        import faltung

        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.broadcast_to(np.float32(1), (1, 512, 1200, 1200))
        w = np.broadcast_to(np.float32(1), (16, 512, 127, 127))
        faltung.conv(x[:, :, :128, :128], w)
        threading.Timer(1.5, signal.raise_signal, [signal.SIGINT]).start()
        try:
            faltung.conv(x, w)
        except KeyboardInterrupt:
            convolve()
        else:
            sys.exit("the call was not interrupted")
    """,
    )


def test_a_call_that_pauses_for_signals_resumes():
    case = Case((1, 256, 150, 150), (256, 256, 5, 5))
    x, w = np.ones(case.x_shape, "float32"), np.ones(case.w_shape, "float32")
    out = np.zeros(case.y_shape, "float32")
    with faltung.options(algorithm="direct"):
        faltung.conv(x, w, residual=out, out=out)  # a block done twice would show
    assert (out == 256 * 25).all()


@linux_only
def test_compiling_between_large_mappings():
    # A kernel's code and its constants must not depend on landing within 32 bits of each other.
    run("""
        import ctypes, mmap

        convolve()
        libc, size, page = ctypes.CDLL(None), ctypes.c_size_t, mmap.PAGESIZE
        libc.mmap.restype = size
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = libc.mmap(None, size(256 << 32), 0, private, -1, size(0))
        for _ in range(50_000):  # fills the gaps that were there before
            libc.mmap(None, size(page), 0, private, -1, size(0))
        for gap in range(1, 256):
            libc.munmap(size(start + (gap << 32)), size(page))
        convolve(activation="gelu")
        convolve(activation="hardswish")
    """)


def test_a_later_change_of_the_environment_is_no_choice_of_threads():
    script = """
        import os
        from faltung.problem.options import current_options, threads_were_chosen

        options = current_options()
        os.environ["OMP_NUM_THREADS"] = "1"  # as Dask's LocalCluster does
        assert not threads_were_chosen(options)
    """
    run_python(script)


@pytest.mark.skipif(MACHINE != "x86_64", reason="SSE is an x86 instruction set")
def test_plain_sse():
    script = """
        from faltung.jit.target import host_target
        from support.harness import FAMILIES

        assert host_target().isa == "sse"
        for case in FAMILIES.values():
            for layout in ("channels_last", "contiguous"):
                case = case.but(layout=layout, bias=True, residual="out", activation="silu")
                case.check(case.plans([layout == "channels_last"]))
    """
    run_python(script, FALTUNG_MAX_ISA="sse")


@posix_only
def test_a_late_worker_leaves_the_next_steps_workspace_alone():
    run_python("""
        import ctypes, signal
        import numpy as np
        import faltung

        random = np.random.default_rng(0)
        w = random.standard_normal((96, 32, 5, 5), np.float32)
        dy = random.standard_normal((1, 96, 13, 13), np.float32)
        faltung.configure(threads=2, algorithm="direct")
        gradient = lambda: faltung.conv_dgrad(dy, w, (1, 32, 40, 40), stride=3, padding=1)
        expected = gradient()
        # Only the worker takes the signal, and it sleeps wherever that finds it.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGALRM, libc.usleep)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, 1.3e-4, 1.3e-4)
        same = all(np.array_equal(gradient(), expected) for _ in range(2000))
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert same
    """)
