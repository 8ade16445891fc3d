"""The quantizers and the dequantizer."""
