"""Pieces of kernels, to be used inside a `T.prim_func`."""
