"""The discrete Fourier transform as minimal filtering on the roots of unity, in real numbers.

With U, W and X the spectra of outputs, taps and inputs, a cyclic correlation is the trilinear form
Σ Re(U W conj(X)) / n. A conjugate pair of bins takes three real products, by Gauss's trick, so
these transforms fit the same kernels as Winograd's, and the products stay in the register tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import cos, sin, tau

from faltung.algorithms.transformed.toom_cook import Filtering
from faltung.kernels.transformed.circuits import Circuit, Wire, Wiring
from faltung.kernels.transformed.transforms import Matrix

LENGTHS = (12, 16, 24, 32, 48, 64)
_Bin = tuple[Wire, Wire]  # real and imaginary


@cache
def fourier_filtering(outputs: int, taps: int, stride: int) -> Filtering:
    """A stride splits the taps into phases, each with a transform of its own."""
    x, w, u = Wiring((outputs - 1) * stride + taps), Wiring(taps), Wiring(outputs)
    points: list[tuple[Wire, Wire, Wire]] = []
    for phase in range(min(stride, taps)):
        kernel = w.inputs[phase::stride]
        window = x.inputs[phase::stride][: outputs + len(kernel) - 1]
        n = next(length for length in LENGTHS if length >= len(window))
        spectra = _spectrum(x, window, n), _spectrum(w, kernel, n), _spectrum(u, u.inputs, n)
        for k, ((e, f), (c, d), (a, b)) in enumerate(zip(*spectra, strict=True)):
            if 2 * k % n == 0:
                points.append((e, w.mix((1 / n, c)), a))
                continue
            scale = 2 / n
            points += [
                (x.mix((1, e), (1, f)), w.mix((scale, c)), u.mix((1, a), (1, b))),
                (f, w.mix((scale, d), (-scale, c)), a),
                (e, w.mix((-scale, c), (-scale, d)), b),
            ]
    inputs, weights, adjoint = map(Wiring.circuit, (x, w, u), zip(*points, strict=True))
    return Filtering(_matrix(inputs), _matrix(weights), _matrix(adjoint.transposed))


def _matrix(circuit: Circuit) -> Matrix:
    return Matrix.of(circuit.rows(), circuit)


def _spectrum(wiring: Wiring, values: Sequence[Wire], n: int) -> list[_Bin]:
    """Bins 0 to n / 2 of real values that zeros extend to n, by decimation in time."""
    mix = wiring.mix
    if n % 2:
        turns = [[(tau * k * j / n, v) for j, v in enumerate(values)] for k in range(n // 2 + 1)]
        return [
            (mix(*((cos(a), v) for a, v in row)), mix(*((sin(a), v) for a, v in row)))
            for row in turns
        ]
    even, odd = (_spectrum(wiring, values[first::2], n // 2) for first in (0, 1))
    bins: dict[int, _Bin] = {}
    for k, ((a, b), (c, d)) in enumerate(zip(even, odd, strict=True)):
        p, q = cos(tau * k / n), sin(tau * k / n)
        c, d = mix((p, c), (-q, d)), mix((q, c), (p, d))
        bins[k] = mix((1, a), (1, c)), mix((1, b), (1, d))
        if n // 2 - k != k:
            bins[n // 2 - k] = mix((1, a), (-1, c)), mix((-1, b), (1, d))
    return [bins[k] for k in range(n // 2 + 1)]
