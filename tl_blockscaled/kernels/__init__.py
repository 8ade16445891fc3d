"""Whole programs: a config goes in and a `T.prim_func` comes out. None asks for the current device."""
