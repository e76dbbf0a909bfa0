"""The tolerance of each output, and keeping a long sum within it."""

from __future__ import annotations

from math import isqrt

# An addition may lose 6e-8 of a float32 total, and on constant data each loses alike. So a total
# takes at most so many running sums, and a longer one is added up in rounds.
MOST_ADDITIONS = 1024
OUTPUT_TOLERANCES = {4: 1e-4, 8: 1e-10}  # by item size, of each output's conv(|x|, |w|)


def round_length(additions: int) -> int | None:
    """The additions in a round, or None if one round takes all."""
    return isqrt(additions) if additions > MOST_ADDITIONS else None
