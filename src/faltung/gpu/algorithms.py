"""One algorithm a file. A line here registers it with the planner and the shared tests."""

from typing import Any

from faltung.gpu.depthwise import GpuDepthwise
from faltung.gpu.direct import GpuDirect, frugal_steps
from faltung.gpu.vendor import Vendor

__all__ = ["ALGORITHMS", "frugal_steps"]

# Of two equal estimates, the earlier algorithm wins.
ALGORITHMS: tuple[Any, ...] = (Vendor(), GpuDepthwise(), GpuDirect())
