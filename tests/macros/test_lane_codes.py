import ml_dtypes
import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.macros.places import GPU, SM120, place_of, run
from tl_blockscaled.macros import LaneCodes

TYPES = {
    "nvfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, 16, range(128)),
    "mxfp4": (ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, 32, [*range(30, 220), 255]),
    "mxfp8": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, 32, [*range(30, 220), 255]),
    "mxfp8_e5m2": (ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu, 32, [*range(30, 220), 255]),
}
LANES = 256


def decoder(format, length, size, blocks, made):
    def body(Codes, Scales, Along, Across):
        lane, rows = T.get_thread_binding(), [LaneCodes(format, length) for _ in range(2)]
        for n, row in enumerate(rows):
            row.load(Codes[n, lane, 0], lambda block, n=n: Scales[n, lane, block])
        along, across = rows[0].pairs(), rows[0].pairs_with(rows[1])
        for row in rows:
            row.clear()
        for out, pairs in ((Along, along), (Across, across)):
            for i, pair in enumerate(pairs):
                T.buffer_store(out, T.reinterpret(pair, "int32"), [lane, i])
        made.append(rows[0])

    @T.prim_func
    def main(
        Codes: T.Tensor((2, LANES, size), "uint8"),
        Scales: T.Tensor((2, LANES, blocks), "uint8"),
        Along: T.Tensor((LANES, length // 2), "int32"),
        Across: T.Tensor((LANES, length), "int32"),
    ):
        with T.Kernel(1, threads=LANES):
            body(Codes, Scales, Along, Across)

    return main


@pytest.mark.parametrize("emulate", [SM120, GPU])
@pytest.mark.parametrize(
    ("format", "length"), [("nvfp4", 32), ("mxfp4", 8), ("mxfp8", 16), ("mxfp8_e5m2", 8)]
)
def test_both_pairings_give_the_exact_values(format, length, emulate):
    element, scale, block, scale_bytes = TYPES[format]
    is_packed, blocks, draw, made = "fp4" in format, max(length // block, 1), np.random.default_rng(0), []
    codes = draw.integers(256, size=(2, LANES, length // (1 + is_packed)), dtype=np.uint8)
    scales = draw.choice(scale_bytes, (2, LANES, blocks)).astype(np.uint8)
    scales[0, 0, -1] = scales[1, 1, 0] = scale_bytes[-1]
    unpacked = np.stack((codes & 15, codes >> 4), -1).reshape(2, LANES, -1) if is_packed else codes
    with np.errstate(invalid="ignore"):
        expected = unpacked.view(element).astype(float) * scales.view(scale).astype(float).repeat(
            length // blocks, -1
        )

    along, across = (torch.zeros(LANES, n, dtype=torch.int32) for n in (length // 2, length))
    kernel = decoder(format, length, codes.shape[-1], blocks, made)
    run(place_of(emulate), kernel, torch.from_numpy(codes), torch.from_numpy(scales), along, across)
    along, across = (each.view(made[0].dtype).double().numpy() * made[0].unit for each in (along, across))
    np.testing.assert_array_equal(along, expected[0][:, list(made[0].order)])
    np.testing.assert_array_equal(across.reshape(LANES, length, 2), expected.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("format", "length", "words"), [("int4", 32, "decodes nvfp4"), ("mxfp8", 32, "one of")]
)
def test_what_a_lane_cannot_load_is_refused(format, length, words):
    with pytest.raises(ValueError, match=words):
        LaneCodes(format, length)
