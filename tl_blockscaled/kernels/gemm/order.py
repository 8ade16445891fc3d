"""Declares the parameter by which every GEMM gathers its rows."""

from typing import Any

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ...layouts import Index
from ...specs.gemm import GemmSpec


def activation_rows(spec: GemmSpec, m: Index) -> Index:
    """Counts the rows that are given, from which M may be gathered."""
    return T.dynamic("rows") if spec.gathers else m


def declare_order(spec: GemmSpec, m: Index) -> Any:
    """Appends the list of the rows to gather, if there is one."""
    return arg("Order", T.Tensor((m,), "int32")) if spec.gathers else None
