"""What the tensors of safetensors files amount to, checked against their configs."""

import re
import warnings
from dataclasses import replace
from functools import partial

import torch

from ..formats import FORMATS, NVFP4, UINT4, Format
from ..layouts import KMAJOR_CHUNK
from ..ops.operands import FLOAT_DTYPES
from .claims import Claims
from .comfyui import Markers
from .entry import PRE_QUANT_SCALE, Entry, input_order_of, input_scale_of, layer_of, pre_quant_scale_of
from .errors import fault, where
from .files import SHARD
from .parts import CODE_DTYPES, Parts, read_tensor_scale
from .readers import recognize
from .schemes import COMPRESSED_TENSORS, GPTQ, MODELOPT, Scheme
from .stored import Stored
from .unsupported import refuse_other_schemes

_PARTS = re.compile(
    r"(^|\.)(weight_(scale|scale_2|scale_inv|global_scale|zero_point|g_idx|shape)|qzeros|g_idx)$"
)
_INPUT_SCALE = re.compile(r"(.*?)[._](input_scale|input_global_scale|activation_scale|scale_input)")
_PRE_QUANT_SCALE = re.compile(rf"(.*?)[._](input_quantizer\._)?{PRE_QUANT_SCALE}")


def list_entries(
    stored: dict[str, Stored], metadata: dict[str, str], claims: list[Claims]
) -> dict[str, Entry]:
    refuse_other_schemes(stored.values())
    markers = Markers(stored, metadata)
    entries: dict[str, Entry] = {}
    taken: set[Stored] = set()

    def add(name: str, entry: Entry, source: Stored) -> None:
        if name in entries:
            raise source.fault(f"{name!r} is stored twice, in different forms")
        entries[name] = entry

    for codes in stored.values():
        if found := markers.recognize(codes) or recognize(codes, stored):
            name, stem, reader = found
            schemes = [_scheme_of(each, codes, name) for each in claims]
            parts = Parts(stored, codes, stem, metadata)
            entry = reader(parts, _joined(schemes, codes))
            for each, scheme in zip(claims, schemes, strict=True):
                entry = _checked(entry, codes, each, scheme, schemes[0])
            add(name, entry, codes)
            if entry.input_order:
                add(
                    input_order_of(name),
                    Entry(entry.file, entry.shape[-1:], torch.int64, 0, entry.input_order),
                    codes,
                )
            taken.update(parts.taken)
    plain = [tensor for tensor in stored.values() if tensor not in taken]
    for tensor in plain:
        _check_plain(tensor, claims)
    for each in claims:
        _check_coverage(each, list(entries), plain)
    if not claims:
        _warn_if_ambiguous(entries)
    for tensor in plain:
        add(*_plain_entry(tensor, entries, metadata), tensor)
    return dict(sorted(entries.items(), key=lambda item: _in_numeric_order(item[0])))


def _scheme_of(claims: Claims, codes: Stored, name: str) -> Scheme:
    scheme = claims.scheme_of(layer_of(name))
    if scheme is None:
        raise codes.fault(f"it is quantized, and {claims.file.name} says that it is not; mend the config")
    if scheme.weights not in FORMATS:
        raise codes.fault(f"{claims.file.name} says that it is {scheme}, which is not supported")
    return scheme


def _joined(schemes: list[Scheme], codes: Stored) -> Scheme | None:
    """Gives the first scheme, with whatever any of them says of how zero points are stored."""
    said = {scheme.zero_points: scheme.said_by for scheme in schemes if scheme.zero_points}
    if "as they are" in said and len(said) > 1 and schemes[0].weights == UINT4.name:
        raise codes.fault(f"{' and '.join(said.values())} differ on how its zero points are stored; mend one")
    return replace(schemes[0], zero_points=max(said, key=len, default=None)) if schemes else None


def _checked(entry: Entry, codes: Stored, claims: Claims, scheme: Scheme, first: Scheme) -> Entry:
    assert isinstance(entry.kind, Format)
    # AutoRound stores floats as compressed-tensors does.
    flavors = [
        f for f in entry.flavors if f == claims.flavor or (claims.flavor, f) == (GPTQ, COMPRESSED_TENSORS)
    ]
    sizes = {scheme.group_size, first.group_size} - {None}
    if not flavors or not scheme.describes(entry.kind) or len(sizes) > 1:
        raise codes.fault(
            f"it is {entry.flavors[0]} {Scheme(entry.kind.name, entry.kind.group_size)}, and "
            f"{claims.file.name} says {claims.flavor} {scheme}; mend the config"
        )
    return replace(entry, flavors=tuple(flavors), activations=scheme.activations_for(entry.kind))


def _check_plain(tensor: Stored, claims: list[Claims]) -> None:
    if _PARTS.search(tensor.name):
        raise tensor.fault("it is part of a quantized weight whose codes are missing, or have no use for it")
    is_claimed = any(each.scheme_of(layer_of(tensor.name)) for each in claims)
    if tensor.dtype in CODE_DTYPES and tensor.name.endswith((".weight", "_proj", "_scales")) and is_claimed:
        raise tensor.fault(f"it holds {tensor.dtype} codes or scales, and what goes with them is missing")


def _check_coverage(claims: Claims, quantized: list[str], plain: list[Stored]) -> None:
    """A config names classes of module, which a file does not record, so only projections are judged."""
    stacks = {_stack_of(name) for name in quantized}
    lists_exceptions = claims.flavor in (COMPRESSED_TENSORS, MODELOPT)
    for tensor in plain:
        is_head = tensor.name == "lm_head.weight"
        is_projection = tensor.name.endswith("_proj.weight") and _stack_of(tensor.name) in stacks
        is_judged = lists_exceptions and (is_head or is_projection) if quantized else len(tensor.shape) == 2
        if is_judged and "embed" not in tensor.name and (scheme := claims.scheme_of(layer_of(tensor.name))):
            raise tensor.fault(f"it is {tensor.dtype}, and {claims.file.name} says {scheme}; mend the config")
    if not quantized:
        raise fault(claims.file, "it describes quantized weights, and the checkpoint holds none; mend it")


def _stack_of(name: str) -> str:
    """Cuts a name before its first number, which gives "model.layers." for every tensor of those layers."""
    return re.split(r"\d", name)[0]


def _warn_if_ambiguous(entries: dict[str, Entry]) -> None:
    """Scales that need no padding have one shape, whether they are row-major or swizzled."""
    grids = {
        name: (entry.shape[0], NVFP4.blocks(entry.shape[1]))
        for name, entry in entries.items()
        if (entry.kind, entry.flavors, len(entry.shape)) == (NVFP4, (MODELOPT,), 2)
        and not SHARD.fullmatch(entry.file.name)
    }
    if grids and all(KMAJOR_CHUNK.padded_shape(grid) == grid for grid in grids.values()):
        name = next(iter(grids))
        warnings.warn(
            f"{where(entries[name].file, name)}: no config or marker says whose NVFP4 this is, so it is "
            "read as ModelOpt's. If it is ComfyUI's, without its comfy_quant markers, the values are wrong",
            stacklevel=1,
        )


def _plain_entry(tensor: Stored, entries: dict[str, Entry], metadata: dict[str, str]) -> tuple[str, Entry]:
    """Gives a tensor's name and its entry. The scales of a layer's input are renamed to our own names."""

    def weight_of(layer: str) -> Entry | None:
        weight = entries.get(f"{layer}.weight") or entries.get(layer)
        return weight if weight and weight.flavors else None

    name = tensor.name
    if (found := _INPUT_SCALE.fullmatch(name)) and (weight := weight_of(found[1])):
        name, experts = input_scale_of(found[1]), weight.shape[:-2]
        if not experts or tensor.shape != experts:
            read = partial(read_tensor_scale, tensor, found[2] == "input_global_scale", metadata)
            return name, Entry(tensor.file, (), torch.float32, tensor.nbytes, read)
    elif found := _PRE_QUANT_SCALE.fullmatch(name):
        if not (weight := weight_of(found[1])):
            raise tensor.fault(f"a {PRE_QUANT_SCALE} on a layer that is not quantized is not supported")
        tensor.expect_dtype(*FLOAT_DTYPES)
        tensor.expect(weight.shape[-1:], "to have a value for each input feature")
        name = pre_quant_scale_of(found[1])
    return name, Entry(tensor.file, tensor.shape, tensor.dtype, tensor.nbytes, tensor.read)


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
