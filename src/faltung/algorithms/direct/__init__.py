"""Summing each output as its formula says: the direct, pointwise and gemm algorithms."""
