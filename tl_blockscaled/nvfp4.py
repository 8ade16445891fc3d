"""Offers NVFP4 as plain tensors of bytes and words, under the names that TileLang's NVFP4 example uses.

Code written for that example moves over by changing its import. Ties round to even here, a negative value
that rounds to zero keeps its sign, and a block that holds NaN or Inf gets the NaN scale.
"""

import operator

import torch

from . import reference
from .formats import E2M1, NVFP4, UE4M3, pack_codes, unpack_codes
from .formats.minifloat import Rounding
from .layouts import KMAJOR_CHUNK
from .ops.quantize import quantize
from .tensor import QuantizedTensor

__all__ = [
    "blockscaled_chunk_kmajor_word_offset",
    "decode_packed_fp4_e2m1",
    "decode_ue4m3_scale_bytes",
    "encode_fp4_e2m1_values",
    "encode_ue4m3_scale_bytes",
    "pack_blockscaled_chunk_kmajor_scale_bytes",
    "pack_fp4_e2m1_codes",
    "pack_nvfp4_scale_bytes",
    "quantize_bf16_to_nvfp4_blockscaled",
    "swizzle_blockscaled_chunk_kmajor_scale_words",
    "tilelang_quantize_bf16_to_nvfp4_blockscaled",
    "unswizzle_blockscaled_chunk_kmajor_scale_words",
]

_LAYOUT = "blockscaled_chunk_kmajor"
_ROWS, _WORD_BYTES = KMAJOR_CHUNK.tile
_BLOCKSCALED_CHUNK_WORDS = 4
_TILE_SCALES = _BLOCKSCALED_CHUNK_WORDS * _WORD_BYTES
_WORD_K = _WORD_BYTES * NVFP4.block_size


def encode_fp4_e2m1_values(x: torch.Tensor) -> torch.Tensor:
    """Gives the uint8 e2m1 code of each value."""
    return E2M1.encode(_tensor(x, "x"))


def pack_fp4_e2m1_codes(codes: torch.Tensor) -> torch.Tensor:
    """Packs the low nibbles of uint8 [rows, K] into int8 [rows, K/2], with the even element lowest."""
    return pack_codes(_matrix(codes, "codes", torch.uint8) & 0xF, E2M1.bits).view(torch.int8)


def decode_packed_fp4_e2m1(packed: torch.Tensor, cols: int | None = None) -> torch.Tensor:
    """Decodes int8 or uint8 [rows, K/2] to float32 [rows, K]. `cols`, if given, must be K."""
    packed = _matrix(packed, "packed", torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
    codes = unpack_codes(packed.view(torch.uint8), E2M1.bits)
    if cols not in (None, codes.shape[1]):
        raise ValueError(f"cols must be {codes.shape[1]}, two for each byte of a row, not {cols}")
    return E2M1.decode(codes)


def encode_ue4m3_scale_bytes(x: torch.Tensor, rounding: Rounding = "nearest") -> torch.Tensor:
    """Gives the uint8 ue4m3 code of each value, rounded to "nearest" or up with "ceil"."""
    return UE4M3.encode(_tensor(x, "x"), rounding)


def decode_ue4m3_scale_bytes(scale_bytes: torch.Tensor) -> torch.Tensor:
    """Gives the float32 value of each uint8 code. Bytes from 0x7F up are NaN."""
    return UE4M3.decode(_tensor(scale_bytes, "scale_bytes", torch.uint8))


def blockscaled_chunk_kmajor_word_offset(
    row: int, k64_word: int, block_rows: int = _ROWS, block_words: int = _BLOCKSCALED_CHUNK_WORDS
) -> tuple[int, int]:
    """Gives the row and column at which a word of one 128x4 tile lies after swizzling."""
    _check_layout(block_rows, block_words)
    for name, value, extent in (("row", row, block_rows), ("k64_word", k64_word, block_words)):
        if not 0 <= operator.index(value) < extent:
            raise ValueError(f"{name} must be in [0, {extent}), which is one tile, not {value}")
    byte = KMAJOR_CHUNK.offset((int(row), int(k64_word) * _WORD_BYTES), (_ROWS, _TILE_SCALES))
    return divmod(byte // _WORD_BYTES, block_words)


def swizzle_blockscaled_chunk_kmajor_scale_words(
    words: torch.Tensor, block_rows: int = _ROWS, block_words: int = _BLOCKSCALED_CHUNK_WORDS
) -> torch.Tensor:
    """Turns row-major uint32 [rows, K/64] into K-major chunks, with rows zero-padded to a multiple of 128."""
    _check_layout(block_rows, block_words)
    scale_bytes = _bytes_of(_matrix(words, "words", torch.uint32))
    return _as_words(KMAJOR_CHUNK.pack(scale_bytes), scale_bytes.shape)


def unswizzle_blockscaled_chunk_kmajor_scale_words(
    words: torch.Tensor, block_rows: int = _ROWS, block_words: int = _BLOCKSCALED_CHUNK_WORDS
) -> torch.Tensor:
    """Turns K-major chunks back into row-major uint32 [rows, K/64]. The padding rows stay."""
    _check_layout(block_rows, block_words)
    storage = _bytes_of(_matrix(words, "words", torch.uint32))
    if len(words) % _ROWS:
        raise ValueError(
            f"swizzled words have rows multiple of {_ROWS}, not {len(words)}; pass them with their padding"
        )
    return _as_words(KMAJOR_CHUNK.unpack(storage, storage.shape), storage.shape)


def pack_blockscaled_chunk_kmajor_scale_bytes(
    scale_bytes: torch.Tensor, block_rows: int = _ROWS, block_words: int = _BLOCKSCALED_CHUNK_WORDS
) -> torch.Tensor:
    """Packs row-major uint8 [rows, K/16] into swizzled uint32 [rows padded to 128, K/64]."""
    _check_layout(block_rows, block_words)
    if _matrix(scale_bytes, "scale_bytes", torch.uint8).shape[1] % _TILE_SCALES:
        raise ValueError(
            f"scale_bytes must have K/16 columns multiple of {_TILE_SCALES}, not {scale_bytes.shape[1]}; "
            "pad them with zeros, or use QuantizedTensor.from_parts, which takes any K"
        )
    return _as_words(KMAJOR_CHUNK.pack(scale_bytes), scale_bytes.shape)


def pack_nvfp4_scale_bytes(
    scale_bytes: torch.Tensor,
    scale_layout: str = _LAYOUT,
    *,
    block_rows: int = _ROWS,
    block_words: int = _BLOCKSCALED_CHUNK_WORDS,
) -> torch.Tensor:
    """Calls `pack_blockscaled_chunk_kmajor_scale_bytes`, with the layout given by name."""
    _check_layout(block_rows, block_words, scale_layout)
    return pack_blockscaled_chunk_kmajor_scale_bytes(scale_bytes)


def quantize_bf16_to_nvfp4_blockscaled(
    x: torch.Tensor,
    return_scale_bytes: bool = False,
    scale_layout: str = _LAYOUT,
    *,
    block_rows: int = _ROWS,
    block_words: int = _BLOCKSCALED_CHUNK_WORDS,
) -> tuple[torch.Tensor, ...]:
    """Quantizes [rows, K] to int8 [rows, K/2], swizzled scale words and, if asked, uint8 [rows, K/16].

    It is plain PyTorch on any device, with the rule "ceil" and no tensor scale. K is a multiple of 64.
    """
    _check_layout(block_rows, block_words, scale_layout)
    _check_input(x)
    q = reference.quantize(x, NVFP4, "ceil", x.new_ones((), dtype=torch.float32))
    return (*_parts(q), q.scale_bytes()) if return_scale_bytes else _parts(q)


def tilelang_quantize_bf16_to_nvfp4_blockscaled(
    x: torch.Tensor, *, scale_layout: str = _LAYOUT
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the same codes and words as `quantize_bf16_to_nvfp4_blockscaled`, from the GPU kernel."""
    _check_layout(scale_layout=scale_layout)
    _check_input(x)
    if not x.is_cuda:
        raise ValueError(
            f"the kernel takes a CUDA tensor, not one on '{x.device}'; move it with .cuda(), "
            "or use quantize_bf16_to_nvfp4_blockscaled"
        )
    return _parts(quantize(x, NVFP4, rule="ceil", tensor_scale=1.0))


def _parts(q: QuantizedTensor) -> tuple[torch.Tensor, torch.Tensor]:
    return q.codes.view(torch.int8), _as_words(q.scales, (q.rows, NVFP4.blocks(q.shape[1])))


def _bytes_of(words: torch.Tensor) -> torch.Tensor:
    return words[..., None].view(torch.uint8).flatten(1)


def _as_words(storage: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    rows, cols = KMAJOR_CHUNK.padded_shape(shape)
    return storage.view(-1).view(torch.uint32).view(rows, cols // _WORD_BYTES)


def _tensor(value: torch.Tensor, name: str, *dtypes: torch.dtype) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if dtypes and value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {value.dtype}")
    return value.detach()


def _matrix(value: torch.Tensor, name: str, *dtypes: torch.dtype) -> torch.Tensor:
    value = _tensor(value, name, *dtypes)
    if value.ndim != 2:
        raise ValueError(f"{name} must be a 2D tensor, not of shape {tuple(value.shape)}; reshape it")
    return value


def _check_input(x: torch.Tensor) -> None:
    if _matrix(x, "x", torch.bfloat16, torch.float16, torch.float32).shape[1] % _WORD_K:
        raise ValueError(
            f"scale words need K multiple of {_WORD_K}, not {x.shape[1]}; "
            "pad it with zeros, or use tl_blockscaled.quantize, which takes any K"
        )


def _check_layout(
    block_rows: int = _ROWS, block_words: int = _BLOCKSCALED_CHUNK_WORDS, scale_layout: str = _LAYOUT
) -> None:
    if scale_layout != _LAYOUT:
        raise ValueError(f"the only scale_layout is {_LAYOUT!r}, not {scale_layout!r}")
    if (block_rows, block_words) != (_ROWS, _BLOCKSCALED_CHUNK_WORDS):
        raise ValueError(
            f"a tile has block_rows={_ROWS} and block_words={_BLOCKSCALED_CHUNK_WORDS}, "
            f"not {block_rows} and {block_words}"
        )
