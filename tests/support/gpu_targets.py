"""The cards that the kernels are planned and compiled for without having one."""

from faltung.gpu.target import GpuTarget

H100 = GpuTarget("cuda:0", "NVIDIA H100", "cuda", 90, 32, 132, 227 << 10)
MI300X = GpuTarget("cuda:0", "AMD Instinct MI300X", "hip", "gfx942", 64, 304, 64 << 10)
