"""Asks the GPU what NVIDIA's documents leave open, or say only once.

A probe fails only where a kernel of this library relies on the answer.
"""

import ctypes
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import tilelang.language as T
import torch

from ...atoms import Atom, find_atom
from ...formats import E2M1
from ...macros import WarpMma, codes
from ...macros.bits import elements_of
from ...macros.passes import OWN_SYNCHRONISATION
from ...toolchain import get_arch
from .check import Check, Place

_MAX_BLOCKS_PER_SM, _SHARED_BYTES_PER_SM, _SHARED_BYTES_PER_BLOCK = 106, 81, 97
"""Values of CUdevice_attribute."""

_HAS_COMPLETED = """
template <class Barrier> __device__ __forceinline__ int bs_has_completed(Barrier& barrier) {
  return barrier.try_wait(0);
}"""
_ROWS, _BOX_CODES = 8, 128
_NAPS, _NAP_NANOSECONDS = 100, 100_000


def limits(place: Place) -> Iterator[Check]:
    if not place.emulated:
        yield Check("probe the SM's limits", _limits)


def unconfirmed(place: Place) -> Iterator[Check]:
    for name, probe in (
        ("padding bits of FP4 and FP6 codes", _padding_bits),
        ("bit 7 of a ue4m3 scale", _scale_sign),
        ("bytes that a padded TMA load counts", _padded_load),
    ):
        yield _probe(name, probe, place)


def conversion(place: Place) -> Iterator[Check]:
    yield _probe("conversion to e2m1", _conversion, place)


def _probe(name: str, probe: Any, place: Place) -> Check:
    return Check(f"probe {name}", partial(_of_the_model, probe) if place.emulated else probe)


def _of_the_model(probe: Any, place: Place) -> str:
    return f"not settled; the emulator assumes: {probe(replace(place, device=torch.device('cpu')))}"


def _limits(place: Place) -> str:
    driver, device, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()

    def ask(attribute: int) -> int:
        status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), place.device.index)
        if status := status or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device):
            raise RuntimeError(f"the driver answers attribute {attribute} with error {status}")
        return value.value

    per_block, assumed = ask(_SHARED_BYTES_PER_BLOCK), get_arch(place.arch).shared_bytes
    if per_block < assumed:
        raise AssertionError(
            f"a block gets {per_block:,} bytes of shared memory, and kernels assume {assumed:,}"
        )
    found = f"{ask(_MAX_BLOCKS_PER_SM)} blocks, {ask(_SHARED_BYTES_PER_SM):,} bytes of shared memory"
    driver.cuDriverGetVersion(ctypes.byref(value))
    major, minor = divmod(value.value // 10, 100)
    return f"{found}, {per_block:,} for a block; driver for CUDA {major}.{minor}"


def _padding_bits(place: Place) -> str:
    findings = []
    for format in ("mxfp4", "mxfp6_e2m3"):
        atom = find_atom(place.arch, format, "mxfp8")
        padding = 0xFF ^ (1 << atom.a.type.bits) - 1 << atom.a.type.shift
        effect = _effect(atom, place, code_bits=padding * 0x01010101, scale_bits=0)
        findings.append(f"in {atom.a.type.name}, {effect}")
    return "; ".join(findings)


def _scale_sign(place: Place) -> str:
    return _effect(find_atom(place.arch, "nvfp4", "nvfp4"), place, code_bits=0, scale_bits=0x80)


def _effect(atom: Atom, place: Place, code_bits: int, scale_bits: int) -> str:
    """Multiplies ones by ones, without and with these bits set in A's registers and scales."""
    one = torch.ones(1)
    a_code, b_code = (int(side.format.element.encode(one)) for side in (atom.a, atom.b))
    scale = int(atom.a.format.scale.encode(one))

    @T.prim_func
    def ones(Bits: T.Tensor((2, 2), "int32"), C: T.Tensor((2 * atom.m, atom.n), "float32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(2, threads=atom.lanes) as block:
            mma = WarpMma(atom)
            a, b, c = mma.alloc_a(), mma.alloc_b(), mma.alloc_accumulator()
            a.gather(lambda *_: a_code)
            b.gather(lambda *_: b_code)
            for register in T.unroll(atom.a.registers):
                a.registers[register] |= T.cast(Bits[block, 0], "uint32")
            a.gather_scales(lambda *_: Bits[block, 1])
            b.gather_scales(lambda *_: scale)
            mma(a, b, c)
            mma.store(c, C, block * atom.m)

    bits = torch.tensor([[0, scale], [code_bits, scale | scale_bits]]).to(place.device, torch.int32)
    out = torch.zeros(2 * atom.m, atom.n, device=place.device)
    place.target.build(ones)(bits, out)
    clean, marked = out.cpu().split(atom.m)
    if not (clean == atom.k).all():
        raise AssertionError(f"{atom.instruction} sums {atom.k} ones to {clean.unique().tolist()}")
    value = float(marked[0, 0]) / atom.k
    return "no effect" if value == 1 else f"a one reads as {'NaN' if math.isnan(value) else value}"


def _conversion(place: Place) -> str:
    @T.prim_func
    def convert(X: T.Tensor((8,), "float32"), Word: T.Tensor((1,), "int32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(1, threads=1):
            T.import_source(codes.SOURCE)
            Word[0] = T.cast(codes.encode_words(E2M1, elements_of(X), place.arch)[0], "int32")

    relied_on = {0.5: 0x1, -3.0: 0xD, 2.5: 0x4, 3.5: 0x6, 1e9: 0x7, -math.inf: 0xF, 0.25: 0x0}
    word = torch.zeros(1, dtype=torch.int32, device=place.device)
    place.target.build(convert)(torch.tensor([*relied_on, math.nan], device=place.device), word)
    *found, of_nan = (int(word) >> 4 * nibble & 0xF for nibble in range(8))
    if found != list(relied_on.values()):
        raise AssertionError(f"{list(relied_on)} become the codes {found}, not {list(relied_on.values())}")
    value = float(E2M1.decode(torch.tensor(of_nan, dtype=torch.uint8)))
    return (
        f"the first source goes to the high nibble, ties to even, overflow saturates, NaN becomes {value:+g}"
    )


def _padded_load(place: Place) -> str:
    data = torch.zeros(_ROWS, _BOX_CODES, dtype=torch.uint8, device=place.device)
    done = torch.zeros(1, dtype=torch.int32, device=place.device)
    place.target.build(padded_load_kernel())(data.view(torch.float4_e2m1fn_x2), done)
    return "those of the data alone" if done.item() else "not those of the data alone"


def padded_load_kernel() -> Any:
    """TileLang expects the data's bytes. The phase ends only if the load has brought exactly that many."""

    @T.prim_func
    def padded_load(
        X: T.Tensor((_ROWS, 2 * _BOX_CODES), "float4_e2m1fn"),  # type: ignore[valid-type]
        Done: T.Tensor((1,), "int32"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        with T.Kernel(1, threads=32):
            T.import_source(_HAS_COMPLETED)
            padded, full = T.alloc_shared((_ROWS, _BOX_CODES), T.float4_e2m1_unpacked), T.alloc_barrier([1])
            # Whole rows would go by a plain bulk copy, which pads nothing.
            T.tma_copy(X[0:_ROWS, 0:_BOX_CODES], padded, barrier=full[0], leader_scope_threads=32)
            # Arriving sooner could end the phase while a larger count passes through the expected one.
            for _ in T.serial(_NAPS):
                T.call_extern("handle", "__nanosleep", _NAP_NANOSECONDS)
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive(full[0])
                Done[0] = T.call_extern("int32", "bs_has_completed", full[0])

    return padded_load
