"""Holds what the macros emit for AMD's GPUs, and the chained engine that only gfx1201 has."""
