import ml_dtypes
import numpy as np
import pytest
import torch

from tests.oracles import nvfp4 as oracle
from tl_blockscaled.formats import E2M1, NVFP4, UE4M3, get_format, pack_codes, unpack_codes

EVERY_HALF = torch.arange(-(2**15), 2**15).short()


def inputs():
    """Every bfloat16 and float16, and the float32 on either side of each bfloat16: all ties and near ties."""
    coarse = EVERY_HALF.view(torch.bfloat16)
    beside = [coarse.float().nextafter(torch.tensor(towards)) for towards in (-torch.inf, torch.inf)]
    return [x[~x.isnan()] for x in (coarse, EVERY_HALF.view(torch.float16), *beside)]


@pytest.mark.parametrize(
    ("codec", "dtype", "count"), [(E2M1, ml_dtypes.float4_e2m1fn, 16), (UE4M3, ml_dtypes.float8_e4m3fn, 128)]
)
def test_every_code(codec, dtype, count):
    codes = torch.arange(count, dtype=torch.uint8)
    expected, decoded = codes.numpy().view(dtype).astype(np.float32), codec.decode(codes)
    np.testing.assert_array_equal(decoded.numpy(), expected, strict=True)
    assert decoded[:16].signbit().tolist() == np.signbit(expected[:16]).tolist()
    assert torch.equal(codec.encode(decoded), codes)


def test_elements_round_to_even_and_saturate():
    for x in inputs():
        np.testing.assert_array_equal(E2M1.encode(x).numpy(), oracle.e2m1(x.float().numpy()), strict=True)


@pytest.mark.parametrize(("rounding", "encode"), [("nearest", oracle.e4m3), ("ceil", oracle.e4m3_ceil)])
def test_scales_round_and_saturate(rounding, encode):
    for x in inputs():
        positive, negative = x[~x.signbit()], x[x.signbit()]
        np.testing.assert_array_equal(UE4M3.encode(positive, rounding), encode(positive.float().numpy()))
        assert not UE4M3.encode(negative, rounding).any()


def test_nan_is_the_nan_scale_and_the_zero_element():
    nans = torch.tensor([torch.nan, -torch.nan])
    assert (UE4M3.encode(nans).tolist(), E2M1.encode(nans).tolist()) == ([0x7F, 0x7F], [0, 0])


def test_encoding_leaves_its_input_alone():
    x = torch.tensor([-7.0, 0.3, 1000.0])
    for codec in (E2M1, UE4M3):
        codec.encode(x)
    assert torch.equal(x, torch.tensor([-7.0, 0.3, 1000.0]))


def test_the_even_code_is_in_the_low_nibble():
    codes = torch.arange(16, dtype=torch.uint8)
    assert pack_codes(codes, 4).numpy().tobytes().hex() == "1032547698badcfe"
    assert torch.equal(unpack_codes(pack_codes(codes, 4), 4), codes)


def test_formats_are_found_by_name():
    assert get_format("nvfp4") is get_format("NVFP4") is get_format(NVFP4) is NVFP4
    with pytest.raises(ValueError, match=r"'nvfp5'.*nvfp4"):
        get_format("nvfp5")
    with pytest.raises(TypeError, match="a name such as"):
        get_format(torch.float16)
