"""Triton kernels. The letters are those of `problem/nest.py`, and `gpu/arguments.py` has the types.

Indices are tiles of one row or one column, or scalars, so that they broadcast against each other.
Threads lie along a tile's rows unless Triton can prove another direction contiguous, so a kernel
for `planar` images, whose pixels are neighbours in memory, works on transposed tiles.

Each kernel first assigns `sizes` to a name. That turns the constants in its nested tuples into
values, without which Triton 3.6 loses them at the first loop.
"""
