"""Runs the CUDA or HIP that TileLang generates for one GPU on a CPU, or on an older GPU."""

from .errors import KernelFault, NoModel
from .kernel import EmulatedKernel, build
from .report import Report, SharedLoads

__all__ = ["EmulatedKernel", "KernelFault", "NoModel", "Report", "SharedLoads", "build"]
