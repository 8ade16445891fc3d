"""Holds a quantized tensor as its codes, its block scales and a tensor scale."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch.utils import _pytree

from .formats import GROUP_SIZES, FloatScale, Format, GroupSize, ScaleAndZero, get_format
from .formats.format import format_key, format_of_key
from .formats.parts import as_codes, as_scales, check_shapes, with_fitting_group, zero_padding
from .formats.slicing import columns_of, split_index
from .layouts import KMAJOR_CHUNK, Digit, Layout
from .toolchain.targets import VECTOR_BYTES

TensorScale = torch.Tensor | float | None

_SCALE_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ROW_MAJOR = Layout("row_major", axes=("row", "col"), digits=(Digit("row"), Digit("col")))


def aligned(x: torch.Tensor) -> torch.Tensor:
    """Gives `x` itself if vector loads can read it, and otherwise a contiguous copy."""
    if x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def scale_layout(format: Format) -> Layout:
    """Scale bytes lie as the tensor cores read them. No instruction takes float scales."""
    return _ROW_MAJOR if isinstance(format.scale, FloatScale) else KMAJOR_CHUNK


class QuantizedTensor:
    """Holds a [..., K] tensor that is quantized along K. A value is element x block scale x tensor scale.

    In uint4, an element is its code less its block's zero point.

    Make one with `quantize` or `from_parts`. The constructor takes storage as kernels hold it, and checks
    nothing. All axes before K count together as `rows`. It is a pytree, whose leaves are its storage.
    """

    dtype = torch.float32
    """The values are defined in this type. Code that casts to `layer.weight.dtype` loses nothing."""

    _known_signature: tuple[Hashable, ...] | None = None
    """Weights keep their `_signature` here, since they are called many times."""

    def __init__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        format: Format,
        shape: Sequence[int],
        tensor_scale: torch.Tensor | None = None,
    ) -> None:
        self._codes = codes
        self._scales = scales
        self._format = format
        self._shape = torch.Size(shape)
        self._tensor_scale = tensor_scale

    def _refuse_data(self, *_: object) -> NoReturn:
        """Without this, `layer.weight.data = new` would be accepted and change nothing."""
        raise AttributeError(
            "a QuantizedTensor has no data to read or assign; change the weights, or merge an adapter, "
            "before quantizing them"
        )

    data = property(_refuse_data, _refuse_data)

    @staticmethod
    def from_parts(
        codes: torch.Tensor,
        scales: torch.Tensor,
        format: str | Format,
        tensor_scale: TensorScale = None,
        shape: Sequence[int] | None = None,
        group_size: GroupSize = None,
        zero_points: torch.Tensor | None = None,
    ) -> "QuantizedTensor":
        """Makes a tensor from packed codes [..., K * bits / 8] and row-major scales [..., K / block].

        Scales are bytes for NVFP4 and MX, and otherwise floats. `shape` is needed only where K does not fill
        its last block. Integers take their scale type from `scales`, and their group size too unless that is
        given. uint4 needs `zero_points` from 0 to 15 beside its scales, or else the words of `scale_bytes`.
        """
        format = get_format(format, group_size)
        format.check_tensor_scale(tensor_scale)
        codes = as_codes(codes, format)
        if shape is None:
            shape = (*codes.shape[:-1], codes.shape[-1] * 8 // format.element.bits)
        if isinstance(scales, torch.Tensor) and codes.device != scales.device:
            raise ValueError(f"codes are on {codes.device} and scales on {scales.device}; move them together")
        format, scales = as_scales(scales, format, shape, zero_points)
        if format.has_variants and format.group_size == GROUP_SIZES[0] and group_size is None:
            format = with_fitting_group(format, codes, scales, shape)
        check_shapes(codes, scales, format, shape)
        *leading, k = shape
        return QuantizedTensor(
            zero_padding(codes, scales, format, k).contiguous(),
            scale_layout(format).pack(scales.reshape(math.prod(leading), format.blocks(k))),
            format,
            shape,
            as_tensor_scale(tensor_scale, shape, codes.device),
        )

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def rows(self) -> int:
        return math.prod(self._shape[:-1])

    @property
    def format(self) -> Format:
        return self._format

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def codes(self) -> torch.Tensor:
        """Gives uint8 [..., K * bits / 8], the first element in the low bits, padded to whole blocks."""
        return self._codes

    @property
    def scales(self) -> torch.Tensor:
        """Gives them flat, in `layout`: as bytes, as floats, or for uint4 as words with zero points."""
        return self._scales

    @property
    def layout(self) -> Layout:
        return scale_layout(self._format)

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        """Gives the float32 that multiplies the whole tensor, or one for each row, if there is any."""
        return self._tensor_scale

    @property
    def nbytes(self) -> int:
        """Counts the memory that this tensor holds."""
        return sum(part.nbytes for part in self._flatten()[0])

    def scale_bytes(self) -> torch.Tensor:
        """Gives `scales` as row-major [..., K / block], which `from_parts` takes."""
        blocks = self.format.blocks(self.shape[-1])
        return self.layout.unpack(self.scales, (self.rows, blocks)).view(*self.shape[:-1], blocks)

    def scale_values(self) -> torch.Tensor:
        """Gives the numbers that multiply each block's elements, as float32 [..., K / block]."""
        return self.format.scale.decode(self.scale_bytes())

    def zero_points(self) -> torch.Tensor | None:
        """For uint4, gives the number that is taken from each block's codes, as uint8 [..., K / block]."""
        kind = self.format.scale
        return kind.zero_points(self.scale_bytes()) if isinstance(kind, ScaleAndZero) else None

    def _portable_scales(self) -> torch.Tensor:
        """Gives the scales as files hold them, apart from any zero points."""
        kind = self.format.scale
        return (
            self.scale_values().to(kind.precision) if isinstance(kind, ScaleAndZero) else self.scale_bytes()
        )

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Copies some rows, indexed as a tensor's are, or a range of whole blocks along K."""
        rows, columns = split_index(index, self.ndim)
        k, code_range, scale_range = columns_of(self.format, self.shape[-1], columns)
        codes = self.codes[..., code_range][(*rows, slice(None))].clone(memory_format=torch.contiguous_format)
        scales = self.scale_bytes()[..., scale_range][(*rows, slice(None))]
        leading, tensor_scale = codes.shape[:-1], self.tensor_scale
        if tensor_scale is not None:
            tensor_scale = tensor_scale[rows if tensor_scale.ndim else ()]
            tensor_scale = tensor_scale.clone(memory_format=torch.contiguous_format)
        scales = self.layout.pack(scales.reshape(math.prod(leading), self.format.blocks(k)))
        return QuantizedTensor(codes, scales, self.format, (*leading, k), tensor_scale)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "QuantizedTensor":
        """Gives the same bytes on `device`."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"`to` moves a quantized tensor between devices; use dequantize(q, {device})")
        portable = QuantizedTensor(self.codes, self.scales, self.format, self.shape, self.tensor_scale)
        return portable._with_parts(lambda part: part.to(device, non_blocking=non_blocking))

    def cpu(self) -> "QuantizedTensor":
        return self.to("cpu")

    def cuda(self, device: torch.device | str | int | None = None) -> "QuantizedTensor":
        return self.to("cuda" if device is None else device)

    def _with_parts(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedTensor":
        """Gives the same tensor on changed storage. Unlike a pytree, it keeps a format that has no name."""
        scale = None if self._tensor_scale is None else change(self._tensor_scale)
        return QuantizedTensor(change(self._codes), change(self._scales), self._format, self._shape, scale)

    def _signature(self) -> tuple[Hashable, ...]:
        scale = self._tensor_scale
        return self._format, self._shape, self._codes.device, None if scale is None else scale.ndim

    def _flatten(self) -> tuple[list[torch.Tensor], str]:
        """Gives the storage, and the rest as text. That leaves out the leading axes, which may vary."""
        parts = [self._codes, self._scales, *([] if self._tensor_scale is None else [self._tensor_scale])]
        return parts, f"{format_key(self._format)} {operator.index(self._shape[-1])}"

    @staticmethod
    def _unflatten(parts: Iterable[Any], form: str) -> "QuantizedTensor":
        (codes, scales, *tensor_scale), (key, k) = parts, form.split()
        # A pytree may be rebuilt around leaves that are no tensors.
        leading = codes.shape[:-1] if isinstance(codes, torch.Tensor) else ()
        return QuantizedTensor(codes, scales, format_of_key(key), (*leading, int(k)), *tensor_scale)

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        # Having this also turns off the fast paths of torch.nn that would read a layer's weights directly.
        raise TypeError(
            f"{getattr(function, '__name__', function)} cannot take a QuantizedTensor; "
            "multiply it with tl_blockscaled.linear, or dequantize it first"
        )

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        # What gets saved is the row-major form, whichever layout or repack this tensor is in.
        format = self.format.name if self.format.is_built_in else self.format
        parts = (self.codes, self._portable_scales(), format, self.tensor_scale, tuple(self.shape))
        zero_points = [self.zero_points()] if self.format.has_zero_points else []
        return QuantizedTensor.from_parts, (*parts, self.format.group_size, *zero_points)

    def __repr__(self) -> str:
        format = f"{self.format}{self.format.variant}"
        return f"{type(self).__name__}({format}, shape={tuple(self.shape)}, device='{self.device}')"


def register_pytree(kind: type[QuantizedTensor]) -> None:
    def flatten_with_keys(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], str]:
        parts, form = q._flatten()
        names = {id(value): name for name, value in vars(q).items()}
        return [(_pytree.GetAttrKey(names[id(part)]), part) for part in parts], form

    _pytree.register_pytree_node(
        kind,
        kind._flatten,
        kind._unflatten,
        serialized_type_name=f"tl_blockscaled.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


register_pytree(QuantizedTensor)


def cat(parts: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins tensors along their first axis, losslessly: each row keeps the tensor scale of its part."""
    parts = list(parts)
    if not parts:
        raise ValueError("cat needs at least one tensor")
    first = parts[0]
    for part in parts:
        if not isinstance(part, QuantizedTensor):
            raise TypeError(f"cat joins quantized tensors, not {type(part).__name__}; quantize it first")
        if part.ndim < 2:
            raise ValueError(f"cat joins rows, and {part} has no axis before K")
        if (part.format, part.shape[1:], part.device) != (first.format, first.shape[1:], first.device):
            raise ValueError(
                f"cannot join {part} to {first}: "
                "they must share a format, a device and all axes but the first"
            )
    tensor_scale = None
    if any(part.tensor_scale is not None for part in parts):
        one = torch.ones((), dtype=torch.float32, device=first.device)
        per_part = [one if part.tensor_scale is None else part.tensor_scale for part in parts]
        tensor_scale = torch.cat([s.expand(part.shape[:-1]) for s, part in zip(per_part, parts, strict=True)])
    codes = torch.cat([part.codes for part in parts])
    scales = first.layout.pack(torch.cat([part.scale_bytes() for part in parts]).flatten(0, -2))
    return QuantizedTensor(codes, scales, first.format, (codes.shape[0], *first.shape[1:]), tensor_scale)


def as_tensor_scale(
    value: TensorScale, shape: Sequence[int], device: torch.device, least: float = 0.0
) -> torch.Tensor | None:
    """Gives `value` as float32 on `device`, of shape [] or `shape[:-1]`.

    A value on the host must be finite, positive and no less than `least`. One on a GPU is not read, since
    that would wait for the GPU.
    """
    if value is None:
        return None
    if isinstance(value, int | float | Real):
        scale = torch.tensor(float(value), dtype=torch.float32, device="cpu")
    elif isinstance(value, torch.Tensor) and value.dtype in _SCALE_DTYPES:
        scale = value.detach().float()
    else:
        kind = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(
            f"tensor_scale must be a number or a tensor of floats, such as torch.float32, not {kind}"
        )
    rows = tuple(shape[:-1])
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.shape in (rows, (*rows, 1), (math.prod(rows),)):
        scale = scale.reshape(rows).contiguous()
    else:
        raise ValueError(f"tensor_scale must hold one value or one per row, {rows}, not {tuple(scale.shape)}")
    if scale.device.type != "cpu":
        if scale.device != device:
            raise ValueError(f"tensor_scale is on {scale.device} and its tensor on {device}; move it there")
        return scale
    bad = scale[~(scale.isfinite() & (scale > 0) & (scale >= least))]
    if bad.numel():
        bound = f"at least {least:.3g}" if least else "positive"
        raise ValueError(f"tensor_scale must be finite and {bound} in float32, not {bad[0].item()}")
    if scale.ndim == 0:
        # Unlike a copy from the host, a fill does not wait for the GPU and can be captured in a graph.
        return torch.full((), scale.item(), dtype=torch.float32, device=device)
    return scale.to(device, copy=True)
