"""What the tensors of safetensors files amount to, checked against their configs."""

import re
from dataclasses import replace
from functools import partial

import torch

from ..formats import FORMATS, Format
from .claims import Claims
from .entry import INPUT_SCALE, Entry, layer_of
from .errors import fault
from .parts import Parts
from .readers import CODE_DTYPES, read_tensor_scale, recognize
from .schemes import COMPRESSED_TENSORS, GPTQ, MODELOPT, Scheme
from .stored import Stored

_UNSUPPORTED = {
    "pre_quant_scale": "a pre_quant_scale (AWQ, SmoothQuant) is not supported; export without smoothing",
    "svdquant_lora_a": "SVDQuant's low-rank branch is not supported; export without it",
    "weight_scale_inv": "FP8 in two-dimensional blocks is not supported; start from the unquantized model",
}
_PARTS = re.compile(r"(^|\.)(weight_(scale|scale_2|global_scale|zero_point|g_idx|shape)|qzeros|g_idx)$")
_INPUT_GLOBAL_SCALE = "input_global_scale"


def list_entries(
    stored: dict[str, Stored], metadata: dict[str, str], claims: list[Claims]
) -> dict[str, Entry]:
    for tensor in stored.values():
        if problem := _UNSUPPORTED.get(tensor.name.rpartition(".")[2].lstrip("_")):
            raise tensor.fault(problem)
    entries: dict[str, Entry] = {}
    taken: set[Stored] = set()

    def add(name: str, entry: Entry, source: Stored) -> None:
        if name in entries:
            raise source.fault(f"{name!r} is stored twice, in different forms")
        entries[name] = entry

    for codes in stored.values():
        if found := recognize(codes, stored):
            name, stem, reader = found
            schemes = [_scheme_of(each, codes, name) for each in claims]
            parts = Parts(stored, codes, stem, metadata)
            entry = reader(parts, schemes[0] if schemes else None)
            for each, scheme in zip(claims, schemes, strict=True):
                entry = _checked(entry, codes, each, scheme, schemes[0])
            add(name, entry, codes)
            taken.update(parts.taken)
    plain = [tensor for tensor in stored.values() if tensor not in taken]
    for tensor in plain:
        _check_plain(tensor, claims)
    for each in claims:
        _check_coverage(each, list(entries), plain)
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
    return replace(entry, flavors=tuple(flavors), activations=scheme.activations)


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
    """ "model.layers." for every tensor of those layers."""
    return re.split(r"\d", name)[0]


def _plain_entry(tensor: Stored, entries: dict[str, Entry], metadata: dict[str, str]) -> tuple[str, Entry]:
    layer, _, part = tensor.name.rpartition(".")
    weight = entries.get(f"{layer}.weight") or entries.get(layer)
    if part in (INPUT_SCALE, _INPUT_GLOBAL_SCALE) and weight and weight.flavors:
        read = partial(read_tensor_scale, tensor, part == _INPUT_GLOBAL_SCALE, metadata)
        return f"{layer}.{INPUT_SCALE}", Entry(tensor.file, (), torch.float32, tensor.nbytes, read)
    return tensor.name, Entry(tensor.file, tensor.shape, tensor.dtype, tensor.nbytes, tensor.read)


def _in_numeric_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
