"""Reads transformers' wide (that is, unquantized) experts: their weights' order, gate and arguments."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..formula import Formula
from ..gates import clamped_swiglu, swiglu
from ..ops.arguments import Gate
from .float_layers import for_inference, linear_view
from .replacing import OF_THE_OLD_LAYER

STACKS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")

Routes = tuple[torch.Tensor, torch.Tensor]
"""Tokens [T, H] and their experts' ids [T, top k]."""

LLAMA4 = "transformers.models.llama4.modeling_llama4"
_LLAMA4_FORWARD = (LLAMA4, "Llama4TextExperts.forward")
_DISPATCH = "transformers.integrations.moe"
"""A class whose `forward` comes from there promises that its flags and `_apply_gate` say all that it does."""


@dataclass(frozen=True)
class WideExperts:
    module: Any
    is_transposed: bool
    """Whether its stacks are [experts, K, N]."""
    is_interleaved: bool
    """Whether gate and up alternate. Otherwise all of the gate comes first."""
    takes_copies: bool
    """Whether it takes Llama 4's one argument: a scaled copy of every token for every expert."""

    @staticmethod
    def of(module: Any) -> "WideExperts | None":
        """Describes a module of experts.

        Gives None for any module that `moe` is not known to stand in for.
        """
        if not all(type(module._parameters.get(name)) is torch.nn.Parameter for name in STACKS):
            return None
        if _origin_of_forward(module) == _LLAMA4_FORWARD:
            wide = WideExperts(module, is_transposed=True, is_interleaved=False, takes_copies=True)
        elif _origin_of_forward(module)[0] == _DISPATCH and hasattr(module, "is_concatenated"):
            wide = WideExperts(module, module.is_transposed, not module.is_concatenated, takes_copies=False)
        else:
            return None
        has_more = getattr(module, "has_post_expert_norm", False) or any(
            name not in (*STACKS, *BIASES) for name, _ in module.named_parameters()
        )
        return None if has_more or not wide._has_traceable_gate() else wide

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Gives the number of experts, the hidden size and the intermediate size."""
        experts, hidden, intermediate = self.stack(STACKS[1]).shape
        return experts, hidden, intermediate

    @property
    def dtype(self) -> torch.dtype:
        return getattr(self.module, STACKS[0]).dtype

    def stack(self, name: str) -> torch.Tensor:
        """Gives a view of that parameter as [experts, N, K]."""
        stack = getattr(self.module, name).detach()
        return stack.mT if self.is_transposed else stack

    def halves(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Splits one expert's rows, or its bias, into the gate's part and up's."""
        half = len(rows) // 2
        return (rows[::2], rows[1::2]) if self.is_interleaved else (rows[:half], rows[half:])

    def matrices(self, expert: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Gives one expert's gate, up and down projections, each [N, K]."""
        return *self.halves(self.stack(STACKS[0])[expert]), self.stack(STACKS[1])[expert]

    def first_layers(self) -> dict[str, torch.nn.Linear]:
        """Gives the first expert of each stack as a layer that shares its memory, for a filter to judge."""
        layers = {}
        for stack, bias in zip(STACKS, map(self.module._parameters.get, BIASES), strict=True):
            first = None if bias is None else torch.nn.Parameter(bias.detach()[0], bias.requires_grad)
            layers[stack] = linear_view(
                self.stack(stack)[0], first, getattr(self.module, stack).requires_grad
            )
        return layers

    def biases(self) -> tuple[torch.nn.Parameter | None, torch.nn.Parameter | None]:
        """Gives the biases as `moe` takes them, with the gate's and up's values alternating."""
        gate_up, down = (self.module._parameters.get(name) for name in BIASES)
        if gate_up is not None and not self.is_interleaved:
            alternating = gate_up.detach().unflatten(1, (2, -1)).mT.flatten(1)
            gate_up = torch.nn.Parameter(alternating, gate_up.requires_grad)
        return gate_up, down

    def in_own_order(self, gate_up_bias: torch.Tensor) -> torch.Tensor:
        """Undoes what `biases` does."""
        return gate_up_bias if self.is_interleaved else gate_up_bias.unflatten(1, (-1, 2)).mT.flatten(1)

    def as_parameters(
        self, gates: torch.Tensor, ups: torch.Tensor, downs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Lays out projections, each [experts, N, K], as the module holds them, and under its names."""
        gate_up = torch.stack((gates, ups), 2 if self.is_interleaved else 1).flatten(1, 2)
        stacks = zip(STACKS, (gate_up, downs), strict=True)
        return {name: each.mT.contiguous() if self.is_transposed else each for name, each in stacks}

    def hidden_layer(self, expert: int, tokens: torch.Tensor) -> torch.Tensor:
        """Computes in float32 what that expert's down projection takes for these tokens."""
        sums = tokens.float() @ self.stack(STACKS[0])[expert].float().T
        if (bias := self.module._parameters.get(BIASES[0])) is not None:
            sums += bias.detach()[expert]
        return self.own_gate(*(half.T for half in self.halves(sums.T)))

    def own_gate(self, gate: Any, up: Any) -> Any:
        if self.takes_copies:
            return self.module.act_fn(gate) * up
        return self.module._apply_gate(_Halves(gate, up, self.is_interleaved))

    def best_gate(self) -> Gate:
        """Gives a built-in gate if one equals the module's own, since models can share its kernels."""
        steps = torch.logspace(-2, 5, 57, dtype=torch.float32, device="cpu")
        grid = torch.cartesian_prod(*[torch.cat((-steps, steps))] * 2)
        own = self.own_gate(*grid.T.clone())
        known = (gate for gate in (swiglu, clamped_swiglu) if torch.allclose(gate(*grid.T), own, 1e-5, 1e-12))
        return next(known, self.own_gate)

    def emptied(self, dtype: torch.dtype | None = None) -> "WideExperts":
        """Copies it with empty parameters. The copy still knows its gate, and can be filled again."""
        return self._with_zeros(dict.fromkeys((*STACKS, *BIASES), (0,)), dtype or self.dtype, "cpu")

    def refilled(self, sizes: Sequence[int], device: torch.device) -> Any:
        """Gives a module like the one that was emptied, with zeros for its values."""
        experts, hidden, intermediate = sizes
        shapes: dict[str, tuple[int, ...]] = {}
        matrices = (2 * intermediate, hidden), (hidden, intermediate)
        for stack, bias, (n, k) in zip(STACKS, BIASES, matrices, strict=True):
            shapes |= {stack: (experts, k, n) if self.is_transposed else (experts, n, k), bias: (experts, n)}
        return self._with_zeros(shapes, self.dtype, device).module

    def _with_zeros(
        self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype, device: torch.device | str
    ) -> "WideExperts":
        module = copy.copy(self.module)
        for name in OF_THE_OLD_LAYER:
            vars(module).pop(name, None)
        with torch.inference_mode(False):
            module._parameters = {
                name: torch.nn.Parameter(
                    torch.zeros(shapes[name], dtype=dtype, device=device), old.requires_grad
                )
                for name, old in self.module.named_parameters()
            }
        return replace(self, module=module)

    def _has_traceable_gate(self) -> bool:
        try:
            with for_inference(self.module):
                Formula.trace(self.own_gate, 2)
        except Exception:  # It is the model's own code, and anyone's hooks, given symbols for tensors.
            return False
        return True


def routes_of_copies(copies: torch.Tensor, experts: int) -> Routes:
    """Routes Llama 4's input [experts x T, H].

    A copy that its router has scaled to zero goes to no expert.
    """
    if copies.ndim != 2 or len(copies) % experts:
        raise ValueError(
            f"without routes, the input is a copy of the tokens for each expert, [{experts} x tokens, "
            f"features], not {tuple(copies.shape)}"
        )
    owners = torch.arange(experts, device=copies.device)[:, None].expand(-1, len(copies) // experts)
    return copies, torch.where(copies.ne(0).any(1, keepdim=True), owners.reshape(-1, 1), -1)


def is_llama4_block(module: torch.nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == (LLAMA4, "Llama4TextMoe")


class _Halves:
    """Stands for gate and up in one tensor, until `_apply_gate` takes them apart."""

    def __init__(self, gate: Any, up: Any, is_interleaved: bool) -> None:
        self._halves, self._is_interleaved = (gate, up), is_interleaved

    def chunk(self, chunks: int, dim: int) -> tuple[Any, Any]:
        if self._is_interleaved or (chunks, dim) != (2, -1):
            raise TypeError("these are not the gate's and up's columns")
        return self._halves

    def __getitem__(self, index: tuple[Any, slice]) -> Any:
        _, columns = index
        if not self._is_interleaved or columns.step != 2 or columns.stop is not None:
            raise TypeError("these are not the gate's or up's columns")
        return self._halves[columns.start or 0]


def _origin_of_forward(module: torch.nn.Module) -> tuple[str | None, str | None]:
    """Gives the Python module and the name of `forward`. `functools.wraps` falsifies `__module__`."""
    forward: Any = vars(module).get("_old_forward", module.forward)
    if getattr(forward, "__self__", None) is not module or not hasattr(forward, "__globals__"):
        return None, None
    return forward.__globals__.get("__name__"), forward.__qualname__
