"""`v_perm_b32` in the emulator, and the int4 lookup that is made of it."""

from functools import cache

import ml_dtypes
import numpy as np
import tilelang.language as T
import torch

from tl_blockscaled import emulate
from tl_blockscaled.macros.lookup import int4_to_e4m3_amd
from tl_blockscaled.toolchain import compile_kernel

WORDS = 1 << 16
NEGATIVE, POSITIVE = (0xCACCCED0, 0xB8C0C4C8), (0x44403800, 0x4E4C4A48)


def permute(s0, s1, selectors):
    return T.call_pure_extern("uint32", "__builtin_amdgcn_perm", s0, s1, selectors)


def two_permutes(codes):
    """Silences the wrong half of the table with selectors 8 to 11, as if they gave zero."""
    halves = []
    for table, selectors in ((NEGATIVE, codes), (POSITIVE, codes ^ T.uint32(0x08080808))):
        below_12 = selectors & ~(selectors >> 1 & T.uint32(0x04040404))
        halves.append(permute(T.uint32(table[1]), T.uint32(table[0]), below_12))
    return halves[0] | halves[1]


@T.prim_func
def permutes(X: T.Tensor((4, WORDS), "uint32"), Out: T.Tensor((3, WORDS), "uint32")):
    with T.Kernel(WORDS // 128, threads=128) as block:
        index = block * 128 + T.get_thread_binding()
        Out[0, index] = permute(X[0, index], X[1, index], X[2, index])
        Out[1, index] = int4_to_e4m3_amd(X[3, index])
        Out[2, index] = two_permutes(X[3, index])


@cache
def run():
    """The bytes of the inputs and outputs. Every selector meets many pools in each place."""
    inputs = np.random.default_rng(0).integers(256, size=(4, WORDS, 4), dtype=np.uint8)
    inputs[2] = (np.arange(WORDS)[:, None] + np.arange(4) * 67) % 256
    inputs[3] = np.arange(WORDS)[:, None] >> np.arange(0, 16, 4) & 15
    out = torch.empty((3, WORDS), dtype=torch.uint32)
    emulate.build(permutes, "gfx1201")(torch.from_numpy(inputs.view(np.uint32)[..., 0]), out)
    return inputs, out.numpy()[..., None].view(np.uint8)


def e4m3_of(codes):
    return (codes.astype(np.float32) - 8).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def test_every_selector_gives_what_the_isa_says():
    (s0, s1, selectors, _), (found, *_) = run()
    pool = np.concatenate([s1, s0], axis=1)
    signs = np.where(pool[:, [1, 3, 5, 7]] >= 128, 255, 0)
    by_selector = np.concatenate([pool, signs, np.zeros((WORDS, 1)), np.full((WORDS, 243), 255)], axis=1)
    assert (found == np.take_along_axis(by_selector, selectors.astype(int), axis=1)).all()


def test_the_lookup_is_right_for_every_four_codes():
    (*_, codes), (_, found, _) = run()
    assert (found == e4m3_of(codes)).all()


def test_two_permutes_turn_the_upper_codes_into_nan():
    (*_, codes), (*_, found) = run()
    assert (found[codes >= 8] == 0xFF).all()
    assert (found != e4m3_of(codes)).any(axis=1).sum() == WORDS - 8**4


def test_the_lookup_compiles_to_three_permutes():
    assert compile_kernel(permutes, "gfx1201").assembly.count("v_perm_b32") == 1 + 3 + 2
