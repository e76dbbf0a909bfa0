"""One algorithm a file. A line here registers it with the planner and the shared tests."""

from typing import Any

from faltung.gpu.depthwise import GpuDepthwise
from faltung.gpu.direct import GpuDirect, frugal
from faltung.gpu.vendor import Vendor

__all__ = ["ALGORITHMS", "frugal"]

# Of two equal estimates, the earlier algorithm wins.
ALGORITHMS: tuple[Any, ...] = (Vendor(), GpuDepthwise(), GpuDirect())
