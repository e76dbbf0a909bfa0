"""Giving back the pages of a library."""

import sys

import pytest
from support.harness import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_library_is_smaller_and_still_works():
    run_python("""
        import llvmlite.binding as llvm
        from faltung.system.memory import release_pages_of

        def kibibytes():
            return int(open("/proc/self/status").read().split("RssFile:")[1].split()[0])

        before, name = kibibytes(), llvm.get_host_cpu_name()
        release_pages_of("/libllvmlite.so")
        assert kibibytes() < before - 100
        assert llvm.get_host_cpu_name() == name and llvm.parse_assembly("declare void @f()")
    """)
