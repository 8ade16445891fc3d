"""Holds the GEMMs. Each factory takes a `GemmSpec`, a `Config`, a `Target` and M, if that is compiled in."""
