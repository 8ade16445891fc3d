"""The wgmma GEMM and the repack that feeds it."""
