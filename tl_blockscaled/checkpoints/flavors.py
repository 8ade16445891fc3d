"""Quantized tensors, as compressed-tensors and ModelOpt write them."""

import torch

from ..formats import FORMATS, FP8_BLOCK, I4, FloatScale, Format, pack_codes, unpack_codes
from ..formats.format import checked_name
from ..nn.input_transform import checked_order
from ..nn.state import INPUT_ORDER
from ..tensor import QuantizedTensor
from .entry import INPUT_SCALE, layer_of
from .schemes import (
    COMPRESSED_TENSORS,
    GPT_OSS,
    MODELOPT,
    MODELOPT_ALGORITHMS,
    PACKINGS,
)

FLAVORS = (COMPRESSED_TENSORS, MODELOPT)

Pair = tuple[Format, Format | None]
"""The formats of a layer's weights and activations."""

_WORD_BITS = 32
SQUARE_ROWS = 128
"""Engines expect this many rows of fp8_block to share a scale."""


def check_flavor(flavor: str) -> str:
    if (name := str(flavor).lower().replace("_", "-")) not in FLAVORS:
        raise ValueError(f"unknown flavor {flavor!r}; choose from {', '.join(FLAVORS)}")
    return name


def check_pair(flavor: str, pair: Pair) -> None:
    if flavor == MODELOPT:
        modelopt_algorithm(pair)
    for format in pair:
        if format is not None and checked_name(format) not in PACKINGS:
            raise ValueError(f"{flavor} has no name for {format}; choose from {', '.join(PACKINGS)}")


def check_holds_rotations(flavor: str) -> None:
    if flavor != COMPRESSED_TENSORS:
        raise ValueError(f"{flavor} cannot say that a layer's input is rotated; use {COMPRESSED_TENSORS}")


def needs_input_scale(flavor: str, activations: Format | None, weights: Format) -> bool:
    if activations is None:
        return False
    return activations.has_tensor_scale or (
        flavor == MODELOPT and activations.per_row and not weights.per_row
    )


def fills_blocks(format: Format, k: int) -> bool:
    """Says whether a file can hold rows of `k` elements.

    Other tools take K from the codes' shape, or refuse a block that is part padding.
    """
    if format == FP8_BLOCK:
        return True
    return k == format.padded(k) and (not format.has_variants or k * I4.bits % _WORD_BITS == 0)


def block_rows_of(w: QuantizedTensor) -> int:
    """Counts the rows that share each scale in a file."""
    if w.format != FP8_BLOCK or w.ndim < 2:
        return 1
    bits = w.scale_bytes().view(torch.int32)
    firsts = torch.arange(w.shape[-2], device=w.device) // SQUARE_ROWS * SQUARE_ROWS
    return SQUARE_ROWS if torch.equal(bits, bits[..., firsts, :]) else 1


def weight_parts(
    flavor: str, name: str, w: QuantizedTensor, metadata: dict[str, str]
) -> dict[str, torch.Tensor]:
    format, codes, scales = w.format, w.codes.cpu().contiguous(), w._portable_scales().cpu()
    if 0 in w.shape or not fills_blocks(format, w.shape[-1]):
        other_groups = "quantize it with a group_size that divides its K, or " if format.has_variants else ""
        raise ValueError(
            f"its shape {list(w.shape)} does not fill whole {format} blocks, and {flavor} cannot say so; "
            f"{other_groups}leave it unquantized, as `filter` does for a model's layers"
        )
    if flavor == GPT_OSS:
        return {f"{name}_blocks": codes.unflatten(-1, (-1, format.block_bytes)), f"{name}_scales": scales}
    if format == FP8_BLOCK:
        if w.ndim < 2:
            raise ValueError(f"{flavor} has blocks only for a matrix, not for the shape {list(w.shape)}")
        codes, scales = (
            codes[..., : w.shape[-1]].contiguous(),
            scales[..., :: block_rows_of(w), :].contiguous(),
        )
        metadata[f"{name}_scale"] = format.name
    if format.element.bits == 8:
        # vLLM's loader for ModelOpt asserts that a row's scale has no axis of its own.
        scales = scales[..., 0] if format.per_row and flavor == MODELOPT else scales
        return {name: codes.view(torch.float8_e4m3fn), f"{name}_scale": scales}
    parts = {f"{name}_packed" if flavor == COMPRESSED_TENSORS else name: codes, f"{name}_scale": scales}
    if isinstance(format.scale, FloatScale):
        words = codes.clone().view(torch.int32)
        parts |= {f"{name}_packed": words, f"{name}_shape": torch.tensor(w.shape, device="cpu")}
    if (zero_points := w.zero_points()) is not None:
        if w.ndim < 2:
            raise ValueError(f"{flavor} packs zero points along N, which the shape {list(w.shape)} lacks")
        along_n = torch.nn.functional.pad(zero_points.cpu().mT, (0, -w.shape[-2] % (_WORD_BITS // I4.bits)))
        parts[f"{name}_zero_point"] = (
            pack_codes(along_n, I4.bits).contiguous().view(torch.int32).mT.contiguous()
        )
    if format.has_tensor_scale:
        parts[f"{name}_scale"] = scales.view(torch.float8_e4m3fn)
        suffix = "_global_scale" if flavor == COMPRESSED_TENSORS else "_scale_2"
        parts |= _tensor_scale(flavor, name + suffix, one_tensor_scale(w), metadata)
    return parts


def in_activation_order(name: str, w: QuantizedTensor, order: torch.Tensor) -> dict[str, torch.Tensor]:
    """Gives the codes with each column back in its place, and the group that each belongs to."""
    if not w.format.has_variants:
        raise ValueError(f"it has an {INPUT_ORDER}, which a file holds only for int4 and uint4")
    places = checked_order(order, w.shape[-1]).cpu().argsort()
    codes = pack_codes(unpack_codes(w.codes.cpu(), I4.bits)[..., places], I4.bits)
    groups = places // (w.format.block_size or len(places))
    return {f"{name}_packed": codes.contiguous().view(torch.int32), f"{name}_g_idx": groups.int()}


def input_scale_parts(
    flavor: str, name: str, scale: torch.Tensor, metadata: dict[str, str]
) -> dict[str, torch.Tensor]:
    suffix = "input_global_scale" if flavor == COMPRESSED_TENSORS else INPUT_SCALE
    return _tensor_scale(flavor, f"{layer_of(name)}.{suffix}", float(scale), metadata)


def as_modelopt_experts(name: str, parts: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turns and renames the parts of a stack as ModelOpt does, for a model that holds [experts, K, N]."""

    def renamed(key: str) -> str:
        suffix = key.removeprefix(name)
        return f"{name}_weight{suffix}" if suffix.startswith("_") else name + suffix.replace(".", "_")

    return {renamed(key): part.mT if part.ndim == 3 else part for key, part in parts.items()}


def one_tensor_scale(w: QuantizedTensor) -> float:
    values = [1.0] if w.tensor_scale is None else w.tensor_scale.unique().tolist()
    if len(values) > 1:
        raise ValueError(
            "its rows have different tensor scales, and a file holds one; save the parts that were joined"
        )
    return values[0]


def _tensor_scale(flavor: str, key: str, value: float, metadata: dict[str, str]) -> dict[str, torch.Tensor]:
    scale = torch.tensor(value, dtype=torch.float32, device="cpu")
    stored = scale if flavor == MODELOPT else scale.reciprocal().view(1)
    if not (stored.isfinite() and stored > 0):
        raise ValueError(f"{flavor} cannot hold the tensor scale {value}")
    if flavor == COMPRESSED_TENSORS and stored.reciprocal() != scale:
        metadata[key] = float(scale).hex()
    return {key: stored}


def modelopt_algorithm(pair: Pair) -> str:
    for algorithm, (weights, activations) in MODELOPT_ALGORITHMS.items():
        if pair == (FORMATS[weights], activations and FORMATS[activations]):
            return algorithm
    raise ValueError(
        f"modelopt has no name for {pair[0]} weights with {pair[1] or 'unquantized'} activations; "
        "use the flavor compressed-tensors"
    )
