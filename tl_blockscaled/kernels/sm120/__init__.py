"""Kernels for SM120 and SM121, whose tensor cores apply block scales themselves."""

from .gemm import GemmConfig, gemm, supports
from .tile import PersistentTile

__all__ = [
    "GemmConfig",
    "PersistentTile",
    "gemm",
]
