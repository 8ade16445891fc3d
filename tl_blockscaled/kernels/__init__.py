"""Holds whole programs. Each turns a config into a `T.prim_func`, and none asks for the current device."""

from ..toolchain.tools import import_tilelang

import_tilelang()
