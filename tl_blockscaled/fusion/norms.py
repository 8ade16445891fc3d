"""Finds RMS norms that are written in several steps, by what they compute, and makes each one kernel."""

import copy
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from .overriding import Override, override

_EPSILONS = ("variance_epsilon", "eps", "epsilon")
_TOLERANCE = 1e-5


class _Norm(NamedTuple):
    epsilon: str
    """The name of the attribute that holds epsilon."""
    adds_one: bool
    """Whether it multiplies by `1 + weight`, as Gemma's norms do."""

    def apply(self, module: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        epsilon = getattr(module, self.epsilon)
        if not self.adds_one:
            return torch.rms_norm(x, weight.shape, weight, epsilon)
        # In 16 bits, `1 + weight` would lose the weight's low bits.
        normed = torch.rms_norm(x, weight.shape, None, epsilon)
        return torch.addcmul(normed, normed, weight)


class _NormForward(Override):
    _fusion: _Norm
    weight: torch.Tensor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the steps itself, and with their neighbours.
        if not is_compiling() and len(args) == 1 and not kwargs:
            x, weight = args[0], self.weight
            is_usual = x.dtype == weight.dtype and x.shape[-1:] == weight.shape
            if is_usual and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
                return self._fusion.apply(self, x, weight)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def fuse_norm(module: torch.nn.Module) -> bool:
    """Fuses the module if it is an RMS norm, and says whether it was."""
    if isinstance(module, Override | torch.nn.RMSNorm | torch.nn.LayerNorm) or not _looks_like_norm(module):
        return False
    names = [name for name in _EPSILONS if isinstance(vars(module).get(name), float)]
    for norm in (_Norm(name, adds_one) for name in names for adds_one in (False, True)):
        if _computes(module, norm):
            override(module, _NormForward, norm)
            return True
    return False


def _looks_like_norm(module: torch.nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return (
        type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
        and weight is not None
        and weight.ndim == 1
        and len(list(module.parameters())) == 1
        and not (module._modules or module._buffers)
    )


def _computes(module: Any, norm: _Norm) -> bool:
    """Compares the module with `norm` on the CPU, on inputs from far below epsilon's root to far above it."""
    generator, width = torch.Generator().manual_seed(0), len(module.weight)
    weight, *rows = torch.randn(9, width, generator=generator, dtype=torch.float32, device="cpu")
    x = torch.stack([(row + 0.5) * 10.0 ** (power - 5) for power, row in enumerate(rows)]).view(2, 4, width)

    def result(dtype: torch.dtype, is_training: bool) -> torch.Tensor:
        trial = copy.copy(module)
        vars(trial).update(
            training=is_training, _parameters=module._parameters | {"weight": weight.to(dtype)}
        )
        return type(module).forward(trial, x.to(dtype, copy=True))

    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            wanted = norm.apply(module, x, weight)
            found = torch.stack([result(torch.float32, is_training) for is_training in (False, True)])
            is_close = (found - wanted).norm(dim=-1) <= _TOLERANCE * wanted.norm(dim=-1)
            return bool(is_close.all()) and result(torch.bfloat16, False).dtype == torch.bfloat16
    except Exception:  # It takes other inputs than an RMS norm does.
        return False
