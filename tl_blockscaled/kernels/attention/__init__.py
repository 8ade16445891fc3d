"""Holds the kernels of attention: those of prefill, and those that fill and read a KV cache."""
