"""Holds the quantizers and the dequantizer."""
