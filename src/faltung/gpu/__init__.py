"""Algorithms for GPUs: Triton kernels, and the vendor's library through PyTorch."""
