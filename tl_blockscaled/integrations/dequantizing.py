"""`dequantize_model`: float layers in the place of quantized ones."""

from typing import Any, cast

import torch

from ..checkpoints.errors import require
from ..fusion import unfuse
from ..nn.experts import Experts
from ..nn.float_layers import linear_view
from ..nn.linear import Linear
from ..nn.module import QuantizedModule
from ..nn.parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from ..nn.replacing import Model, check_model, paths_by_id, take_over
from ..nn.wide_experts import BIASES
from .config import BlockScaledConfig

_ONLY_QUANTIZED = ("activations", "_is_laid_out", "_input_transform")
_OF_EXPERTS = ("gate", "_wide", "gate_up_bias", "down_bias")
"""Attributes that the float module does not take over, besides the weights and the inputs' tensors."""
_SPARSE_LLAMA4 = "tl_blockscaled.nn.llama4"
"""That module goes by its name here, since importing it imports transformers."""
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Replaces the quantized layers and experts of `model` with float ones, in place, and returns it.

    They hold the quantized values, with any rotation, `pre_quant_scale` and `input_order` folded in, and no
    longer quantize their inputs. By default the weights take the type of the model's other parameters. It
    also undoes `fuse_model` and `BlockScaledConfig`, so the result saves and trains as any model does.
    """
    check_model(model)
    if isinstance(model, QuantizedModule):
        raise TypeError("a lone layer cannot be replaced in place; use dequantize on its weights")
    if dtype not in (None, *_DTYPES):
        raise TypeError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
    names = [name for name, module in model.named_modules() if isinstance(module, QuantizedModule)]
    for name in names:
        _check_replaceable(name, model.get_submodule(name))
    own = [
        each for name, each in model.named_parameters() if each.is_floating_point() and "lora_" not in name
    ]
    # The largest, as a model may keep a few small ones in float32.
    usual = max(own, key=torch.numel).dtype if own else torch.get_default_dtype()
    trains = not own or any(each.requires_grad for each in own)
    unfuse(model)
    _untie_quantized_heads(model)
    paths = paths_by_id(model)
    for name in names:
        old: Any = model.get_submodule(name)
        wanted = dtype or next((bias.dtype for bias in old.parameters()), usual)
        with torch.inference_mode(False):
            if isinstance(old, Experts):
                new = _float_experts(old, wanted, trains)
            else:
                new = _float_layer(old, wanted, trains and not name.endswith(".base_layer"))
        for path in paths[id(old)]:
            model.set_submodule(path, new)
    for module in model.modules():
        if getattr(module, "quantization_method", None) == BlockScaledConfig.quant_method:
            _forget_config(module)
        if type(module).__module__ == _SPARSE_LLAMA4:
            module.__class__ = type(module).__bases__[0]
    return model


def _check_replaceable(name: str, layer: Any) -> None:
    if isinstance(layer, ColumnParallelLinear | RowParallelLinear | ParallelExperts):
        raise TypeError(f"{name!r} is one process's share of a layer; dequantize before splitting")
    if isinstance(layer, Experts) and layer._wide is None:
        raise TypeError(
            f"the experts {name!r} replaced no module of transformers', so there is none to put back"
        )
    if isinstance(layer, Linear) and type(layer).forward is not Linear.forward:
        raise TypeError(f"{name!r} is a {type(layer).__name__}, whose own forward would be lost")


def _float_layer(old: Any, dtype: torch.dtype, trains: bool) -> torch.nn.Module:
    new: Any = linear_view(old._matrix(dtype), _converted(old.bias, dtype), trains)
    # A quantized layer keeps the attributes of the Conv1D that it replaced.
    if "nf" in vars(old):
        weight, bias = torch.nn.Parameter(new.weight.detach().T.contiguous(), trains), new.bias
        with torch.device("meta"):
            new = require("transformers.pytorch_utils").Conv1D(old.out_features, old.in_features)
        new.weight, new.bias = weight, bias
    return _in_place_of(old, new)


def _float_experts(old: Any, dtype: torch.dtype, trains: bool) -> torch.nn.Module:
    wide = old._wide
    new = wide.emptied(dtype).module
    for name, stack in old._float_stacks(wide, dtype).items():
        setattr(new, name, torch.nn.Parameter(stack, trains))
    biases = (None if old.gate_up_bias is None else wide.in_own_order(old.gate_up_bias), old.down_bias)
    for name, bias in zip(BIASES, biases, strict=True):
        if bias is not None:
            setattr(new, name, torch.nn.Parameter(bias.detach().to(dtype), bias.requires_grad))
    return _in_place_of(old, new)


def _in_place_of(old: QuantizedModule, new: torch.nn.Module) -> torch.nn.Module:
    only_quantized = (
        *_ONLY_QUANTIZED,
        *old._WEIGHTS,
        *old._INPUTS,
        *(_OF_EXPERTS if isinstance(old, Experts) else ()),
    )
    dropped = [name for name in only_quantized if not hasattr(new, name)]
    take_over(new, old)
    for name in dropped:
        vars(new).pop(name, None)
        new._parameters.pop(name, None)
    return new


def _converted(bias: torch.nn.Parameter | None, dtype: torch.dtype) -> torch.nn.Parameter | None:
    if bias is None or bias.dtype == dtype:
        return bias
    return torch.nn.Parameter(bias.detach().to(dtype), bias.requires_grad)


def _untie_quantized_heads(model: torch.nn.Module) -> None:
    """A head that was quantized no longer equals its embedding, and transformers would tie the two again."""
    for module in model.modules():
        tied = getattr(module, "all_tied_weights_keys", {})
        modules = dict(module.named_modules(remove_duplicate=False)) if tied else {}
        for name in [name for name in tied if isinstance(modules.get(name.removesuffix(".weight")), Linear)]:
            del tied[name]
            # The setting governs every other tie too.
            if not tied:
                cast(Any, module).config.tie_word_embeddings = False


def _forget_config(model: Any) -> None:
    vars(model).pop("hf_quantizer", None)
    vars(model).pop("quantization_method", None)
    model.is_quantized = False
    for module in model.modules():
        for key in ("quantization_config", "_is_quantized"):
            getattr(getattr(module, "config", None), "__dict__", {}).pop(key, None)
