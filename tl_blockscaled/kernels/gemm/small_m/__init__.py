"""Holds the mma.sync GEMM for a few tokens. It runs on every supported NVIDIA GPU."""
