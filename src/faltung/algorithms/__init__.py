"""One algorithm a file. A line here registers it with the planner and the shared tests."""

from faltung.algorithms.base import Algorithm
from faltung.algorithms.depthwise.depthwise import Depthwise
from faltung.algorithms.direct.direct import Direct
from faltung.algorithms.direct.gemm import Gemm
from faltung.algorithms.direct.pointwise import Pointwise
from faltung.algorithms.transformed.fft import Fft
from faltung.algorithms.transformed.winograd import Winograd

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
