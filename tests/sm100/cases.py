"""What SM100's tests share. They run a sample, or all of their cases with TL_BLOCKSCALED_TEST_ALL=1."""

import itertools

import pytest

import tl_blockscaled as bs
from tests.oracles.operands import MX
from tests.switch import RUN_ALL
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.runtime import Target

ARCH, ARCHS = "sm_100a", ("sm_100a", "sm_103a", "sm_110a")
PAIRS = [("nvfp4", "nvfp4"), *itertools.product(MX, repeat=2)]
SIDES = ("8x128", "16x128", "32x128", "64x128", "128x128", "128x256")
CONFIGS = [f"{sides}-{kind}" for kind in ("persistent", "stream_k") for sides in SIDES]
FEW_SMS = Target(ARCH, 3, emulated=True)
"""Its blocks take several tiles each, and leave some over for stream-K to cut."""


def sampled(names, sample, every):
    """A test with no sample exists only in a full run."""
    cases = list(dict.fromkeys([*sample, *every])) if RUN_ALL else sample
    return pytest.mark.parametrize(names, cases, ids=str) if cases else lambda test: None


def config_named(name, spec, target):
    found = (each for m in (8, 16, 32, 4096) for each in backend_for(spec, target).candidates(m))
    return {f"{each.tile.m}x{each.tile.n}-{each.schedule.kind}": each for each in found}[name]


def with_nan_padding(q):
    """The padding of scales may hold anything."""
    nan = 0x7F if q.format == bs.NVFP4 else 0xFF
    scales = q.layout.pack(q.scale_bytes().flatten(0, -2) ^ nan) ^ nan
    return bs.QuantizedTensor(q.codes, scales, q.format, q.shape, q.tensor_scale)
