"""Describes what a public GEMM config asks for after the sums."""

from ..macros import Epilogue

__all__ = ["Epilogue"]
