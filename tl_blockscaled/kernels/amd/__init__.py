"""The GEMM of gfx950 and gfx1201."""

from .config import GemmConfig, column_major
from .gemm import gemm

__all__ = ["GemmConfig", "column_major", "gemm"]
