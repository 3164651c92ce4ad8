"""The CUDA target: kernels become CUDA C++ with no headers, are compiled by NVRTC, and launched through the driver."""

from ingot.targets.cuda.target import Card, CudaTarget

__all__ = ["Card", "CudaTarget"]
