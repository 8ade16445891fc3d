"""Holds the wgmma GEMM, which reads weights that are repacked into strips."""
