"""One algorithm a file. A line here registers it with the planner and the shared tests."""

from faltung.algorithms.base import Algorithm
from faltung.algorithms.depthwise import Depthwise
from faltung.algorithms.direct import Direct
from faltung.algorithms.fft import Fft
from faltung.algorithms.gemm import Gemm
from faltung.algorithms.pointwise import Pointwise
from faltung.algorithms.winograd import Winograd

# Raise it when kernels or knobs change so much that earlier measurements would mislead.
KERNEL_VERSION = 1

# Of two equal estimates, the earlier algorithm wins.
ALGORITHMS: tuple[Algorithm, ...] = (
    Pointwise(),
    Depthwise(),
    Direct(),
    Gemm(),
    Winograd(),
    Fft(),
)
