"""What TileLang's HIP back end lacks or gets wrong, mended in the TIR just before it is printed."""

import math
import struct
from typing import Any

import torch

from .targets import get_arch

_MOVES = """#ifndef BS_MOVES
#define BS_MOVES
#include <hip/hip_runtime.h>
template <class Vector>
__device__ __forceinline__ Vector bs_load_vector(const void* from, bool wanted = true) {
  Vector value = {};
  if (wanted) value = *(const Vector*)from;
  return value;
}
template <class Vector>
__device__ __forceinline__ void bs_store_vector(void* to, Vector value, bool wanted = true) {
  if (wanted) *(Vector*)to = value;
}
#endif
"""

_ROUNDED = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    **{name: name for name in ("fmaf", "fdiv", "frcp", "fsqrt")},
}
_FAST = {"fast_rcp": "__frcp_rn", "__exp": "__expf", "__log": "__logf", "__log2": "__log2f"}
_MENDED = ["tirx.Call", "tirx.Broadcast", "ir.FloatImm"]
_VECTORS = {"32": "unsigned", "64": "uint2", "128": "uint4"}


def hip_target(arch: str) -> Any:
    from tilelang import tvm

    attributes = {"mcpu": arch, "mtriple": "amdgcn-amd-amdhsa-hcc", "thread_warp_size": get_arch(arch).lanes}
    return tvm.target.Target({"kind": "hip", **attributes})


def mended(device_mod: Any) -> Any:
    """So that constants, and the intrinsics that only the CUDA back end prints, mean the same here."""
    from tilelang import tvm

    def mend(kernel: Any) -> Any:
        body = tvm.tirx.stmt_functor.ir_transform(kernel.body, None, _replacement, _MENDED)
        return kernel.with_body(tvm.tirx.AttrStmt(0, "pragma_import_c", tvm.tirx.StringImm(_MOVES), body))

    functions = {name: mend(kernel) for name, kernel in device_mod.functions.items()}
    return tvm.IRModule(functions, attrs=device_mod.attrs)


def _replacement(node: Any) -> Any:
    from tvm import tirx

    if isinstance(node, tirx.FloatImm):
        return _exact_constant(node)
    if isinstance(node, tirx.Broadcast):
        is_bytes = node.dtype.bits == 8 and "bool" not in node.dtype
        return _repeated_byte(node) if is_bytes and node.dtype.lanes >= 4 else None
    name = node.op.name.removeprefix("tl.")
    if name.startswith("pdl_"):
        # A launch here starts after the one before it has ended.
        return tirx.const(0)
    if name[:5] == "ieee_" and name[5:] in _ROUNDED and node.dtype == "float32":
        *operands, rounding = node.args
        return tirx.call_pure_extern(node.dtype, f"__{_ROUNDED[name[5:]]}_{rounding.value}", *operands)
    if name in _FAST and node.dtype == "float32":
        return tirx.call_pure_extern(node.dtype, _FAST[name], *node.args)
    if name[:3] in ("ldg", "lds") and name[3:] in _VECTORS:
        # A call that gives a vector would be printed once for each of its lanes.
        whole = tirx.call_extern(f"uint{name[3:]}", f"bs_load_vector<{_VECTORS[name[3:]]}>", *node.args)
        return tirx.reinterpret(node.dtype, whole)
    if name[:3] in ("stg", "sts") and name[3:] in _VECTORS:
        return tirx.call_extern("handle", "bs_store_vector", *node.args)
    return None


def _repeated_byte(bytes: Any) -> Any:
    """As words, since TileLang can print a vector of bytes only for some types and constants."""
    from tvm import tirx

    word = tirx.reinterpret("uint8", bytes.value).astype("uint32") * 0x01010101
    words = bytes.dtype.lanes // 4
    return tirx.reinterpret(bytes.dtype, tirx.Broadcast(word, words) if words > 1 else word)


def _exact_constant(constant: Any) -> Any:
    """TileLang prints seven digits of a float, and a float32 may need nine. Integers it prints whole."""
    from tvm import tirx

    if constant.dtype == "float8_e5m2":
        # It prints none of these at all.
        byte = torch.tensor(constant.value, device="cpu").to(torch.float8_e5m2).view(torch.uint8)
        return tirx.Call(constant.dtype, "tirx.reinterpret", [tirx.const(int(byte), "uint8")])
    code = {"float32": "<f", "float64": "<d"}.get(str(constant.dtype))
    if code is None or not math.isfinite(constant.value):
        return None
    exact = struct.pack(code, constant.value)
    if struct.pack(code, float(f"{constant.value:e}")) == exact:
        return None
    bits = tirx.const(int.from_bytes(exact, "little", signed=True), f"int{constant.dtype.bits}")
    return tirx.Call(constant.dtype, "tirx.reinterpret", [bits])
