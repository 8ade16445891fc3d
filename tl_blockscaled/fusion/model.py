"""`fuse_model`, and its undoing."""

import warnings

import torch

from ..nn.linear import Linear
from ..nn.replacing import Model, check_model
from .calls import layers_with_one_input
from .gated import fuse_gated
from .joined import Part, join_for_calls, joinable, remove_sharing_hooks
from .norms import fuse_norm
from .one_token import fuse_one_token
from .overriding import restore_class


def fuse_model(model: Model) -> Model:
    """Makes a quantized model run in fewer kernels, in place, and returns it.

    Layers that take one input, such as q, k and v, become one product. So do gate and up, with their
    activation, and each RMS norm becomes one kernel. Under `torch.compile`, one token's attention reads its
    cache in place. What it does not recognise stays as it is.

    No weight is rounded or held twice. Modules keep their names, so `state_dict` and `save` give what they
    gave before.
    """
    check_model(model)
    modules = list(model.modules())
    if not any(isinstance(module, Linear) for module in modules):
        warnings.warn(
            f"this {type(model).__name__} has no quantized layer, so fuse_model left it as it is; quantize "
            "it first",
            stacklevel=2,
        )
        return model
    for module in modules:
        if _runs_its_class(module) and not (fuse_norm(module) or fuse_gated(module)):
            for names in layers_with_one_input(module):
                for layers in joinable([module._modules.get(name) for name in names]):
                    join_for_calls(module, layers)
            fuse_one_token(module)
    return model


def unfuse(model: torch.nn.Module) -> None:
    """Gives each module its own class back, and each layer its own weights."""
    for module in model.modules():
        restore_class(module)
        remove_sharing_hooks(module)
        if isinstance(module, Part):
            module._leave()


def _runs_its_class(module: torch.nn.Module) -> bool:
    """Says whether nobody has replaced its `forward`.

    accelerate wraps that, and keeps the one that it found.
    """
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is None or getattr(forward, "__func__", None) is type(module).forward
