"""What vLLM 0.35 and transformers 5.27 are known to refuse or misread. `save` warns of each."""

import re
from collections.abc import Iterator

from ..formats import FP8, FP8_BLOCK, INT4, MXFP4, MXFP6_E2M3, MXFP8, NVFP4, UINT4
from ..nn.roles import Why, fused_groups, is_whole_group
from .architecture import conv1d_weights
from .entry import layer_of
from .expert_names import experts_holding
from .flavors import Pair, modelopt_algorithm
from .schemes import GPT_OSS, MODELOPT
from .written import Written

_VLLM, _TRANSFORMERS = "vLLM 0.35", "transformers 5.27"

_VLLM_ACTIVATIONS = {
    NVFP4.name: (None, NVFP4.name),
    MXFP4.name: (MXFP4.name, FP8.name, MXFP8.name),
    MXFP6_E2M3.name: (None, MXFP8.name),
    MXFP8.name: (MXFP8.name,),
    FP8.name: (None, FP8.name),
    INT4.name: (None, FP8.name, INT4.name),
    FP8_BLOCK.name: (None, FP8_BLOCK.name),
    UINT4.name: (None,),
}
"""The activations that vLLM takes with each format in compressed-tensors.

With any others it refuses the weights, except that for MX it goes by the weights alone.
"""
_NO_EXPERTS_IN_VLLM = ((MXFP6_E2M3.name, None), (MXFP6_E2M3.name, MXFP8.name), (FP8.name, None))
_EXPERT = re.compile(r"(^|\.)experts\.")
_LLAMA4_STACK = re.compile(r"\.experts\.gate_up_proj$")
_OF_PEFT = re.compile(r"^base_model\.model\.|\.base_layer\.")
_MTP = re.compile(r"(^|\.)mtp\.fc$")


class EngineWarning(UserWarning):
    pass


class UnsharedScales(EngineWarning):
    pass


def known_problems(written: Written) -> list[EngineWarning]:
    if written.flavor == GPT_OSS:
        return []
    problems = [*_of_formats(written), *_of_layers(written), *_of_transformers(written)]
    return [*_of_fused_layers(written), *map(EngineWarning, problems)]


def _of_fused_layers(written: Written) -> Iterator[EngineWarning]:
    pairs = {layer_of(name): pair for name, pair in written.pairs.items()}
    scales = {layer_of(name): scale for name, scale in written.tensor_scales.items()}
    groups = filter(is_whole_group, fused_groups([*pairs, *map(layer_of, written.plain_matrices)]))
    if mixed := [group for group in groups if len(set(map(pairs.get, group))) > 1]:
        yield EngineWarning(
            f"{', '.join(mixed[0])} are not all quantized, or not in the same way "
            f"(such groups: {len(mixed)}). An engine that fuses them, as {_VLLM} does, refuses that"
        )
    if unshared := [group for group in fused_groups(scales) if len(set(map(scales.get, group))) > 1]:
        yield UnsharedScales(
            f"{', '.join(unshared[0])} have different tensor scales (such groups: {len(unshared)}). They are "
            f"saved exactly, but an engine that fuses them, as {_VLLM} does, keeps one scale and gives wrong "
            "results. Quantize them with one tensor_scale, as quantize_model(share_scales=True) does."
        )


def _of_formats(written: Written) -> Iterator[str]:
    examples = {(pair, bool(_EXPERT.search(name))): name for name, pair in reversed(written.pairs.items())}
    said = {}
    for (pair, is_expert), name in examples.items():
        if problem := _of_pair(written, pair, is_expert):
            said[problem] = name
    yield from (f"{_VLLM} {problem}, as {name!r} has" for problem, name in said.items())
    blocked = (name for name, pair in written.pairs.items() if pair[0] == FP8_BLOCK)
    if by_rows := [name for name in blocked if name not in written.in_squares]:
        yield (
            f"{_VLLM} expects block FP8 in squares of 128, and {by_rows[0]!r} has scales for each row; "
            "quantize with block_rows=128"
        )
    if written.smoothed:
        yield f"{_VLLM} refuses NVFP4_AWQ, whose layers have a pre_quant_scale"


def _of_pair(written: Written, pair: Pair, is_expert: bool) -> str | None:
    weights, activations = pair[0].name, pair[1].name if pair[1] else None
    words = f"{weights} weights with {activations or 'unquantized'} activations"
    if written.flavor == MODELOPT:
        return f"refuses ModelOpt's {modelopt_algorithm(pair)}, {words}" if weights == MXFP4.name else None
    if activations not in _VLLM_ACTIVATIONS[weights]:
        if weights not in (MXFP4.name, MXFP8.name):
            return f"refuses {words}"
        # It costs only accuracy, so it is worth a word only for a model that might be served.
        return (
            f"may quantize activations to {weights} all the same for {words}" if written.model_type else None
        )
    if is_expert and (weights, activations) in _NO_EXPERTS_IN_VLLM:
        return f"refuses experts that have {words}"
    if (weights, activations) == (INT4.name, FP8.name):
        return (
            f"takes {words} only on Hopper"
            if pair[0].block_size == INT4.block_size
            else f"refuses {words} unless they are in groups of 128"
        )
    return None


def _of_layers(written: Written) -> Iterator[str]:
    if written.model_type and (wrapped := [name for name in written.shapes if _OF_PEFT.search(name)]):
        yield (
            f"{_TRANSFORMERS}, {_VLLM} and load_model cannot place PEFT's names, such as {wrapped[0]!r}; "
            "save the adapters with PEFT's save_pretrained, and the model after its unload()"
        )
    if routers := [name for name, why in written.roles.items() if why is Why.ROUTER]:
        yield f"{_VLLM} holds most routers unquantized, and then cannot load one such as {routers[0]!r}"
    unread = [name for name, why in written.roles.items() if why is Why.TOWER or _MTP.search(name)]
    if unread and written.flavor == MODELOPT:
        yield f"{_VLLM} holds ModelOpt's vision towers and mtp.fc unquantized, and cannot load {unread[0]!r}"
    shapes = {name: written.shapes[name] for name in written.pairs}
    stacks = [
        name for name, shape in shapes.items() if len(shape) != 2 and not written.is_turned_stack(name, shape)
    ]
    if stacks and written.model_type:
        yield f"{written.flavor} is for matrices, so neither {_VLLM} nor {_TRANSFORMERS} reads {stacks[0]!r}"
    if written.model_type == "gpt_oss" and (experts := _unplaced_experts(written)):
        yield (
            f"{_VLLM} is not known to read gpt-oss's experts one by one, as in {experts[0]!r}; for gpt-oss's "
            "own form, quantize only '*.experts.*', to mxfp4, and keep the default flavor"
        )
    if conv1d := sorted(conv1d_weights(written.pairs, written.architecture, written.model_type)):
        yield (
            f"{_TRANSFORMERS} cannot load quantized Conv1D layers such as {conv1d[0]!r}, and {_VLLM} "
            "transposes those of 8 bits; use load_model"
        )


def _of_transformers(written: Written) -> Iterator[str]:
    if written.flavor == MODELOPT:
        is_silent = all(weights.element.bits == 8 for weights, _ in written.pairs.values())
        outcome = (
            "loads them without their scales, and gives wrong logits"
            if is_silent
            else "fails on their shapes"
        )
        yield f"{_TRANSFORMERS} does not know ModelOpt's checkpoints: it {outcome}; use load_model"
        return
    converted = [name for name in written.pairs if _is_converted(name, written)]
    joined = [name for name in converted if _EXPERT.search(name)]
    # These formats store a tensor scale, a shape or blocks of rows, none of which splits with the rows.
    whole = (NVFP4.name, INT4.name, UINT4.name)
    unsplittable = (
        name for name in converted if written.pairs[name][0].name in whole or name in written.in_squares
    )
    if split := [layer_of(name) for name in unsplittable if not _EXPERT.search(name)]:
        yield (
            f"{_TRANSFORMERS} splits layers such as {split[0]!r} as it loads them, which fails or gives "
            "wrong weights for nvfp4, int4, uint4 and fp8_block; use load_model, or quantize to mxfp4 or fp8"
        )
    for format, instead in ((MXFP8, FP8), (FP8_BLOCK, FP8), (UINT4, INT4)):
        # It spreads FP8's scales by broadcasting, which serves a weight of one block.
        least = FP8_BLOCK.block_size if format == FP8_BLOCK else 0
        large = (name for name in joined if max(written.shapes[name]) > least)
        if experts := [layer_of(name) for name in large if written.pairs[name][0].name == format.name]:
            yield (
                f"{_TRANSFORMERS} cannot join {format} experts such as {experts[0]!r}; use load_model, or "
                f"{instead}"
            )
    if experts := [layer_of(name) for name in joined if name in written.tensor_scales]:
        yield (
            f"{_TRANSFORMERS} drops the tensor scales of NVFP4 experts such as {experts[0]!r}, and gives "
            "wrong logits; load them with load_model, or quantize to mxfp4 or int4"
        )
    if rotated := written.rotations.weights:
        yield (
            f"{_TRANSFORMERS} does not read the transform_config, so it leaves the inputs of layers such as "
            f"{layer_of(rotated[0])!r} unrotated, and gives wrong logits; use load_model, or give the "
            "config's steps at the location 'input' to compressed-tensors' apply_transform_config"
        )
    if written.reordered:
        yield (
            f"{_TRANSFORMERS} refuses weights in activation order, such as {min(written.reordered)!r}, with "
            "compressed-tensors 0.21; use load_model"
        )
    runs = {
        name: tokens.block_size
        for name, (_, tokens) in written.pairs.items()
        if tokens and not tokens.per_row
    }
    if ragged := [layer_of(name) for name, run in runs.items() if written.shapes[name][-1] % run]:
        yield (
            f"{_TRANSFORMERS} cannot quantize the activations of {ragged[0]!r}, whose K is no whole number "
            "of their blocks; use load_model, or save with activations=None"
        )
    packed = [name for name, (weights, _) in written.pairs.items() if weights.element.bits < 8]
    # Conv1D layers have a warning of their own.
    packed = sorted(set(packed) - conv1d_weights(packed, written.architecture, written.model_type))
    if packed and written.architecture and written.architecture.needs_weight_to_load(packed):
        yield (
            f"{_TRANSFORMERS} cannot load this {written.model_type}, as it initializes the `weight` of "
            "layers whose codes are packed; use load_model"
        )
    is_llama4 = written.model_type.startswith("llama4")
    if not is_llama4 and (experts := _unplaced_experts(written)):
        yield (
            f"{_TRANSFORMERS} looks for this model's experts only in stacks, and puts random weights in the "
            f"place of those such as {experts[0]!r}; use load_model, or leave the experts unquantized"
        )
    if is_llama4 and any(map(_LLAMA4_STACK.search, written.shapes)):
        yield (
            f"{_TRANSFORMERS} looks for a quantized Llama 4's experts one by one, and puts random weights in "
            "the place of these stacked ones; use load_model"
        )


def _is_converted(name: str, written: Written) -> bool:
    """As it loads them, transformers stacks most models' experts, and splits some models' q, k and v."""
    place = written.architecture and written.architecture.destination_of(name)
    if written.architecture and not place and experts_holding(name, written.architecture):
        return False
    return place.is_converted if place else bool(_EXPERT.search(name))


def _unplaced_experts(written: Written) -> list[str]:
    """Names the quantized experts that transformers has no rule for joining into stacks."""
    if (architecture := written.architecture) is None:
        return []
    unplaced = (name for name in written.pairs if not architecture.destination_of(name))
    return [layer_of(name) for name in unplaced if experts_holding(name, architecture)]
