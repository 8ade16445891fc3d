"""The tensors in which a checkpoint holds one quantized layer, and the weights that they amount to.

vLLM cuts each tensor among its ranks and joins q, k and v. So whatever a file packs along N, or shares among
rows, is spread to one value for each row as it arrives.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch

from ...checkpoints.claims import read_claims
from ...checkpoints.files import CONFIG
from ...checkpoints.schemes import AWQ_ALGORITHM, COMPRESSED_TENSORS, MODELOPT, Scheme
from ...checkpoints.settings import Settings
from ...formats import FORMATS, FP8, FP8_BLOCK, GROUP_SIZES, I4, NVFP4, UE8M0, Format, get_format, pack_codes
from ...integers import ceil_div
from ...nn.module import activation_format
from ...tensor import QuantizedTensor

_NIBBLES = 8
"""An int32 holds this many 4-bit codes."""


class Extent(Enum):
    """What a tensor has a value for, which says how it is cut."""

    BLOCK = auto()
    ROW = auto()
    MATRIX = auto()
    NOTHING = auto()
    """It is in the file, and nothing here needs it."""


@dataclass(frozen=True)
class Part:
    name: str
    extent: Extent
    dtype: torch.dtype = torch.float32
    columns: int = 1
    spread: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Gives the file's tensor a row for each of the weight's. Rows of padding may follow."""


@dataclass(frozen=True)
class Storage:
    flavor: str
    weights: Format
    activations: Format | None
    block: tuple[int, int] = (1, 1)
    """How many rows, and how many of the format's blocks, share a scale in the file."""
    has_one_scale: bool = False
    """FP8 may have one scale for the whole matrix."""
    has_bytes: bool = False
    """compressed-tensors may give each 4-bit integer a byte."""
    has_input_scale: bool = False

    @staticmethod
    def of_group(group: dict[str, Any], packing: str | None) -> "Storage":
        """Reads one of compressed-tensors' `config_groups`."""
        config = {"config_groups": {"": group | {"targets": ["Linear"]}}, "format": packing}
        weights, inputs = group["weights"], group.get("input_activations") or {"dynamic": True}
        if weights.get("actorder") in ("group", "dynamic", True):
            raise ValueError("weights in activation order are not served; load them with load_model")
        return _of_scheme(
            COMPRESSED_TENSORS,
            _scheme_in(config),
            has_one_scale=weights.get("strategy") == "tensor",
            has_bytes=(group.get("format") or packing) in ("int-quantized", "naive-quantized"),
            has_input_scale=inputs.get("dynamic") in (None, False, "local"),
        )

    @staticmethod
    def of_algorithm(settings: dict[str, Any]) -> "Storage":
        """Reads ModelOpt's `quant_algo`."""
        algorithm = str(settings.get("quant_algo")).upper()
        if algorithm in (AWQ_ALGORITHM, "FP8_PB_WO"):
            raise ValueError(f"ModelOpt's {algorithm} is not served; load it with load_model")
        scheme = _scheme_in({"quant_algo": algorithm, "group_size": settings.get("group_size")})
        tokens, weights = scheme.activations, scheme.weights
        is_fixed = algorithm == "FP8" or tokens == NVFP4.name or (tokens == FP8.name != weights)
        return _of_scheme(MODELOPT, scheme, has_one_scale=algorithm == "FP8", has_input_scale=is_fixed)

    def parts(self, k: int) -> list[Part]:
        """Lists the tensors of a rank that has `k` input features. The codes come first."""
        format, blocks = self.weights, self.weights.blocks(k)
        extent = Extent.ROW if format.per_row else Extent.BLOCK
        parts = [self._codes(k)]
        if self.has_one_scale:
            parts.append(Part("weight_scale", Extent.MATRIX))
        elif format.scale == UE8M0 or format.has_tensor_scale:
            dtype = torch.float8_e4m3fn if format.has_tensor_scale else torch.uint8
            parts.append(Part("weight_scale", extent, dtype, blocks))
        else:
            parts.append(Part("weight_scale", extent, torch.float32, blocks, self._spread_scales))
        if format.has_zero_points:
            parts.append(Part("weight_zero_point", extent, torch.uint8, blocks, self._spread_zero_points))
        if format.has_variants and not self.has_bytes:
            parts.append(Part("weight_shape", Extent.NOTHING))
        if format.has_tensor_scale:
            parts.append(Part(self._tensor_scale_name, Extent.MATRIX))
        if self.has_input_scale:
            # As in `load_model`, only NVFP4 has use for a fixed scale.
            parts.append(Part(self._input_scale_name, Extent.MATRIX if self._is_fixed else Extent.NOTHING))
        return parts

    def check_cut(self, layer: str, k: int, whole_k: int) -> None:
        """Checks that each rank gets whole blocks."""
        unit = self.weights.block_size * self.block[1] or (_NIBBLES if self.weights.has_variants else 1)
        if k % unit and k != whole_k:
            raise ValueError(
                f"{layer}: its {whole_k} input features do not divide among {whole_k // k} ranks in whole "
                f"{self.weights} blocks of {unit}; use another tensor-parallel size, or smaller groups"
            )

    def weight(self, rows: Mapping[str, torch.Tensor], k: int, dtype: torch.dtype) -> QuantizedTensor:
        """Each tensor in `rows` has one row, or one value, for each of the weight's rows."""
        format, codes = self.weights, rows[self._codes(k).name]
        if self.has_bytes and format.has_variants:
            codes = pack_codes((codes + I4.zero_code).view(torch.uint8), I4.bits)
        codes = codes.contiguous().view(torch.uint8)
        codes = torch.nn.functional.pad(codes, (0, format.code_bytes(k) - codes.shape[-1]))
        if format.has_variants and dtype != torch.float32:
            format = get_format(format, scale_dtype=dtype)
        scale = self._multiplier(rows[self._tensor_scale_name]) if format.has_tensor_scale else None
        shape, zero_points = (*codes.shape[:-1], k), rows.get("weight_zero_point")
        return QuantizedTensor.from_parts(
            codes, rows["weight_scale"], format, scale, shape, format.group_size, zero_points
        )

    def input_scale(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """Joined layers take the largest of theirs, which clips no input that another would not."""
        return self._multiplier(parts[self._input_scale_name]).amax() if self._is_fixed else None

    @property
    def _is_fixed(self) -> bool:
        return self.has_input_scale and self.activations == NVFP4

    @property
    def _tensor_scale_name(self) -> str:
        return "weight_scale_2" if self.flavor == MODELOPT else "weight_global_scale"

    @property
    def _input_scale_name(self) -> str:
        return "input_global_scale" if self.flavor != MODELOPT and self._is_fixed else "input_scale"

    def _multiplier(self, stored: torch.Tensor) -> torch.Tensor:
        if not (stored.isfinite() & (stored > 0)).all():
            raise ValueError("a tensor scale is missing from the checkpoint, or is not finite and positive")
        return stored if self.flavor == MODELOPT else stored.reciprocal()

    def _codes(self, k: int) -> Part:
        format = self.weights
        if format.element.bits == 8:
            return Part("weight", Extent.BLOCK, torch.float8_e4m3fn, k)
        if format.has_variants and self.has_bytes:
            return Part("weight", Extent.BLOCK, torch.int8, k)
        if format.has_variants:
            return Part("weight_packed", Extent.BLOCK, torch.int32, ceil_div(k, _NIBBLES))
        name = "weight" if self.flavor == MODELOPT else "weight_packed"
        return Part(name, Extent.BLOCK, torch.uint8, format.code_bytes(k))

    def _spread_scales(self, scales: torch.Tensor) -> torch.Tensor:
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        return _repeated(scales.reshape(len(scales), -1), *self.block)

    def _spread_zero_points(self, stored: torch.Tensor) -> torch.Tensor:
        if stored.dtype == torch.int8:
            return _repeated(stored + I4.zero_code, *self.block)
        shifts = torch.arange(0, 32, I4.bits, device=stored.device)[:, None]
        return _repeated((stored[:, None] >> shifts & 0xF).flatten(0, 1), *self.block)


def _repeated(values: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return values[:, None, :, None].expand(-1, rows, -1, columns).reshape(len(values) * rows, -1)


def _scheme_in(config: dict[str, Any]) -> Scheme:
    claims = read_claims([Settings(Path(CONFIG), config)], {})
    scheme = claims[0].scheme_of("any") if claims else None
    assert scheme is not None
    return scheme


def _of_scheme(flavor: str, scheme: Scheme, **traits: bool) -> Storage:
    for name in filter(None, (scheme.weights, scheme.activations)):
        if name not in FORMATS:
            raise ValueError(f"{name} is not served; these are: {', '.join(FORMATS)}")
    format, block = FORMATS[scheme.weights], (1, 1)
    if scheme.block:
        format, block = FP8_BLOCK, (scheme.block[0], _blocks_in(scheme.block[1], [FP8_BLOCK.block_size]))
    elif format.has_variants and isinstance(size := scheme.group_size, int):
        block = 1, _blocks_in(size, [each for each in GROUP_SIZES if isinstance(each, int)])
        format = get_format(format, size // block[1])
    elif format.has_variants:
        format = get_format(format, "row")
    return Storage(flavor, format, activation_format(scheme.activations), block, **traits)


def _blocks_in(width: int, sizes: list[int]) -> int:
    """A larger group is several of ours with one scale."""
    for size in sorted(sizes, reverse=True):
        if width % size == 0:
            return width // size
    raise ValueError(f"groups of {width} are not served; they must be a multiple of {min(sizes)}")
