import numpy as np
import pytest
import torch

from tests.oracles import nvfp4 as oracle
from tl_blockscaled import nvfp4

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def activations(rows, k):
    x = torch.randn(rows, k, generator=torch.Generator().manual_seed(rows))
    return (x * torch.logspace(-4, 3, rows)[:, None]).bfloat16()


def test_elements_are_encoded_packed_and_decoded():
    codes = nvfp4.encode_fp4_e2m1_values(torch.tensor([VALUES]))
    assert (codes.dtype, codes.tolist()) == (torch.uint8, [list(range(16))])
    packed = nvfp4.pack_fp4_e2m1_codes(codes | 0xA0)
    assert (packed.dtype, packed.numpy().tobytes().hex()) == (torch.int8, "1032547698badcfe")
    assert nvfp4.decode_packed_fp4_e2m1(packed).tolist() == [VALUES]
    assert nvfp4.decode_packed_fp4_e2m1(packed.view(torch.uint8)[:, ::4], 4).tolist() == [[0, 0.5, 0, -0.5]]


def test_scales_are_encoded_and_decoded():
    x = torch.tensor([0, 1e-9, 2**-9, 1, 1.01, 448, 1e6])
    assert nvfp4.encode_ue4m3_scale_bytes(x).tolist() == [0, 0, 1, 0x38, 0x38, 0x7E, 0x7E]
    assert nvfp4.encode_ue4m3_scale_bytes(x, rounding="ceil").tolist() == [0, 1, 1, 0x38, 0x39, 0x7E, 0x7E]
    decoded = nvfp4.decode_ue4m3_scale_bytes(torch.arange(128, dtype=torch.uint8))
    np.testing.assert_array_equal(decoded, [*oracle.E4M3_VALUES, np.nan])


def test_word_offsets_of_one_tile():
    assert nvfp4._BLOCKSCALED_CHUNK_WORDS == 4
    for row, word in np.ndindex(128, 4):
        assert nvfp4.blockscaled_chunk_kmajor_word_offset(row, word) == (word * 32 + row % 32, row // 32)
    for outside in ((-1, 0), (128, 0), (0, -1), (0, 4)):
        with pytest.raises(ValueError, match="one tile"):
            nvfp4.blockscaled_chunk_kmajor_word_offset(*outside)


@pytest.mark.parametrize(("rows", "cols"), [(128, 4), (130, 8), (1, 9), (5, 1), (0, 4), (3, 0)])
def test_words_are_swizzled_and_unswizzled(rows, cols):
    words = random_bytes(cols * rows * 4).view(torch.uint32).view(cols, rows).T
    swizzled = nvfp4.swizzle_blockscaled_chunk_kmajor_scale_words(words)
    assert (swizzled.dtype, swizzled.shape) == (torch.uint32, (-(-rows // 128) * 128, cols))
    scale_bytes = np.frombuffer(words.numpy().tobytes(), np.uint8).reshape(rows, 4 * cols)
    assert swizzled.numpy().tobytes() == oracle.chunked(scale_bytes).tobytes()
    back = nvfp4.unswizzle_blockscaled_chunk_kmajor_scale_words(swizzled).numpy()
    np.testing.assert_array_equal(back, np.pad(words.numpy(), ((0, -rows % 128), (0, 0))))


@pytest.mark.parametrize(
    "pack", [nvfp4.pack_blockscaled_chunk_kmajor_scale_bytes, nvfp4.pack_nvfp4_scale_bytes]
)
def test_scale_bytes_are_packed(pack):
    scale_bytes = random_bytes(200, 33)[:, 1:]
    words = pack(scale_bytes)
    assert (words.dtype, words.shape) == (torch.uint32, (256, 8))
    assert words.numpy().tobytes() == oracle.chunked(scale_bytes.numpy()).tobytes()
    with pytest.raises(TypeError, match=r"torch\.uint8"):
        pack(scale_bytes.int())
    with pytest.raises(ValueError, match="K/16 columns multiple of 16"):
        pack(scale_bytes[:, :12])


@pytest.mark.parametrize(("rows", "k"), [(128, 256), (130, 576)])
def test_the_quantizer_rounds_scales_up_and_has_no_tensor_scale(rows, k):
    x = activations(rows, k)
    codes, scales, _ = oracle.quantize(x.float().numpy(), "ceil", 1)
    packed, words, scale_bytes = nvfp4.quantize_bf16_to_nvfp4_blockscaled(x, return_scale_bytes=True)
    np.testing.assert_array_equal(packed.numpy(), codes.view(np.int8), strict=True)
    np.testing.assert_array_equal(scale_bytes.numpy(), scales, strict=True)
    expected_words = oracle.chunked(scales).view(np.uint32).reshape(-1, k // 64)
    np.testing.assert_array_equal(words.numpy(), expected_words, strict=True)
    assert len(nvfp4.quantize_bf16_to_nvfp4_blockscaled(x, scale_layout="blockscaled_chunk_kmajor")) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "quantize", [nvfp4.tilelang_quantize_bf16_to_nvfp4_blockscaled, nvfp4.quantize_bf16_to_nvfp4_blockscaled]
)
def test_a_gpu_gives_the_same_codes_and_words(quantize):
    x = activations(130, 512)
    (packed, words), expected = quantize(x.cuda()), nvfp4.quantize_bf16_to_nvfp4_blockscaled(x)
    for actual, wanted in zip((packed, words), expected, strict=True):
        np.testing.assert_array_equal(actual.cpu().numpy(), wanted.numpy(), strict=True)
    unswizzled = nvfp4.unswizzle_blockscaled_chunk_kmajor_scale_words(words)
    again = nvfp4.swizzle_blockscaled_chunk_kmajor_scale_words(unswizzled)
    np.testing.assert_array_equal(again.cpu().numpy(), expected[1].numpy())


BYTES, WORDS, X = random_bytes(4, 16), torch.zeros(4, 4, dtype=torch.uint32), torch.ones(4, 64)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (nvfp4.encode_fp4_e2m1_values, ([1.0],), TypeError, "torch.Tensor, not list"),
        (nvfp4.pack_fp4_e2m1_codes, (BYTES[:, :3],), ValueError, "whole bytes"),
        (nvfp4.decode_packed_fp4_e2m1, (X,), TypeError, "torch.int8"),
        (nvfp4.decode_packed_fp4_e2m1, (BYTES, 16), ValueError, "cols must be 32"),
        (nvfp4.encode_ue4m3_scale_bytes, (X, "floor"), ValueError, "'nearest' or 'ceil'"),
        (nvfp4.decode_ue4m3_scale_bytes, (X,), TypeError, "torch.uint8"),
        (nvfp4.swizzle_blockscaled_chunk_kmajor_scale_words, (BYTES,), TypeError, "torch.uint32"),
        (nvfp4.swizzle_blockscaled_chunk_kmajor_scale_words, (WORDS, 64), ValueError, "block_rows=128"),
        (nvfp4.unswizzle_blockscaled_chunk_kmajor_scale_words, (WORDS,), ValueError, "multiple of 128"),
        (nvfp4.pack_nvfp4_scale_bytes, (BYTES, "rowmajor"), ValueError, "scale_layout"),
        (nvfp4.quantize_bf16_to_nvfp4_blockscaled, (X, False, "rowmajor"), ValueError, "scale_layout"),
        (nvfp4.quantize_bf16_to_nvfp4_blockscaled, (X[0],), ValueError, "2D"),
        (nvfp4.quantize_bf16_to_nvfp4_blockscaled, (X[:, :48],), ValueError, "K multiple of 64"),
        (nvfp4.quantize_bf16_to_nvfp4_blockscaled, (X.int(),), TypeError, "torch.bfloat16"),
        (nvfp4.tilelang_quantize_bf16_to_nvfp4_blockscaled, (X,), ValueError, "CUDA tensor"),
    ],
)
def test_bad_arguments_are_named(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
