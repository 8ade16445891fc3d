"""Every codec against ml_dtypes, on every code and every bfloat16."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.oracles.rules import unpacked
from tl_blockscaled import formats

TWINS = {
    formats.E2M1: ml_dtypes.float4_e2m1fn,
    formats.E2M3: ml_dtypes.float6_e2m3fn,
    formats.E3M2: ml_dtypes.float6_e3m2fn,
    formats.E4M3: ml_dtypes.float8_e4m3fn,
    formats.E5M2: ml_dtypes.float8_e5m2,
    formats.UE4M3: ml_dtypes.float8_e4m3fn,
    formats.UE8M0: ml_dtypes.float8_e8m0fnu,
}
EVERY_BFLOAT16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
NUMBERS = EVERY_BFLOAT16[~EVERY_BFLOAT16.isnan()]


@pytest.mark.parametrize("kind", TWINS, ids=repr)
def test_every_code_decodes_as_in_ml_dtypes(kind):
    codes = torch.arange(2**kind.bits).byte()
    expected, actual = codes.numpy().view(TWINS[kind]).astype(np.float32), kind.decode(codes).numpy()
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("kind", TWINS, ids=repr)
def test_every_bfloat16_and_its_float32_neighbours_encode_as_in_ml_dtypes(kind):
    x = torch.cat([NUMBERS, NUMBERS.nextafter(2 * NUMBERS), NUMBERS.nextafter(NUMBERS / 2)])
    if kind.name.startswith("u"):
        x = x[x > 0]
    largest = float(ml_dtypes.finfo(TWINS[kind]).max)
    expected = x.clamp(-largest, largest).numpy().astype(TWINS[kind]).view(np.uint8)
    np.testing.assert_array_equal(kind.encode(x).numpy(), expected)


@pytest.mark.parametrize("kind", [kind for kind in TWINS if kind.nan_code], ids=repr)
def test_nan_encodes_as_in_ml_dtypes(kind):
    nan = torch.tensor([torch.nan])
    assert kind.encode(nan).item() == nan.numpy().astype(TWINS[kind]).view(np.uint8).item()


def test_ue8m0_rounds_up_when_asked():
    x = torch.tensor([0, 2.0**-127, 2.0**-127 * 1.25, 1, 1.001, 2, 3e38])
    assert formats.UE8M0.encode(x, "ceil").tolist() == [0, 0, 1, 127, 128, 128, 254]


def test_int4_is_ml_dtypes_int4_plus_eight():
    expected = np.rint(NUMBERS.numpy()).clip(-8, 7).astype(ml_dtypes.int4).astype(int)
    codes = formats.I4.encode(NUMBERS)
    np.testing.assert_array_equal(codes.numpy(), expected + 8)
    np.testing.assert_array_equal(formats.I4.decode(codes).numpy(), expected)


def test_float16_scales_round_as_in_numpy_and_saturate():
    expected = NUMBERS.numpy().clip(-65504, 65504).astype(np.float16)
    np.testing.assert_array_equal(formats.FLOAT16.encode(NUMBERS).numpy(), expected)


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_a_row_of_codes_is_one_little_endian_number(bits):
    codes = torch.randint(2**bits, (3, 40), generator=torch.Generator().manual_seed(bits)).byte()
    packed = formats.pack_codes(codes, bits)
    np.testing.assert_array_equal([unpacked(row, bits) for row in packed], codes.numpy())
    assert torch.equal(formats.unpack_codes(packed, bits), codes)
