"""vLLM's routed experts, run by `Experts`. vLLM routes, runs shared experts and sums across ranks."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from ...gates import swiglu
from ...nn.experts import Experts
from ...nn.state import HIDDEN_SCALE, INPUT_SCALE, STACK_NAMES
from ...ops.arguments import Gate
from ...ops.layer_spec import moe_recipes
from ...runtime import Recipe, Target, load_all, target_of
from ...tensor import QuantizedTensor
from .holding import Holding, blank, ignore, release
from .storage import Extent, Part, Storage

_GATE_UP, _DOWN = "w13_", "w2_"
_SCALE_KINDS = {Extent.BLOCK: "group", Extent.ROW: "channel", Extent.MATRIX: "tensor"}
"""vLLM's loader cuts a scale by these words."""
_STEP_LIMIT = 7.0


# vLLM's loader changes its ways for a class with "ModelOpt" or "compressed" in its name.
class BlockScaledMoEMethod(Holding, FusedMoEMethodBase):
    def __init__(self, storage: Storage, name: str, config: Any) -> None:
        super().__init__(config)
        self._begin(storage, name)
        self.held: Any = None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width, whole_width = intermediate_size_per_partition, self.moe.intermediate_size
        self._gate, self._dtype = _gate_of(layer, self._name), params_dtype
        self._shapes = {_GATE_UP: (2 * width, hidden_size), _DOWN: (hidden_size, width)}
        self.storage.check_cut(self._name, width, whole_width)

        def register(name: str, data: torch.Tensor, loader: Callable[..., Any], kind: str | None) -> None:
            parameter: Any = torch.nn.Parameter(data, requires_grad=False)
            parameter.weight_loader, parameter.quant_method = loader, kind
            layer.register_parameter(name, parameter)

        for stack, (n, k) in self._shapes.items():
            rows, matrices = (whole_width, (2,)) if stack == _GATE_UP else (hidden_size, ())
            for part in self.storage.parts(k):
                shape = matrices if part.extent is Extent.MATRIX else (n, part.columns)
                loader = _loader_of(part, attributes["weight_loader"], rows)
                register(
                    stack + part.name,
                    blank(part, (num_experts, *shape)),
                    loader,
                    _SCALE_KINDS.get(part.extent),
                )
            if self.moe.has_bias:
                bias = torch.zeros(num_experts, n, dtype=params_dtype)
                register(f"{stack}bias", bias, attributes["weight_loader"], None)

    def process_weights_after_loading(self, layer: Any) -> None:
        with self._processing():
            (gate_up, input_scale), (down, hidden_scale) = (self._stack(layer, name) for name in self._shapes)
            scales = {INPUT_SCALE: input_scale, HIDDEN_SCALE: hidden_scale}
            biases = (_alternating(layer.w13_bias), layer.w2_bias.clone()) if self.moe.has_bias else ()
            if self.held is None:
                options: dict[str, Any] = {
                    "gate": self._gate,
                    "activations": self.storage.activations,
                    **scales,
                }
                self.held = Experts(gate_up, down, *biases, **options)
                if down.device.type == "cuda":
                    load_all(self._recipes(layer, target_of(down.device)))
            else:
                self.held._overwrite(dict(zip(STACK_NAMES, (gate_up, down), strict=True)), scales)
                for old, new in zip(self.held.parameters(), biases, strict=True):
                    old.copy_(new)
            for (name, (_, k)), held in zip(
                self._shapes.items(), (self.held.gate_up, self.held.down), strict=True
            ):
                release(layer, self.storage.parts(k), held, name)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Gives none, since such a config is only for vLLM's own kernels."""

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if layer.expert_map is not None:
            # -1 marks a padding row, and the map gives it for an expert of another rank.
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        if not layer.apply_router_weight_on_input:
            return self.held(x, topk_ids, topk_weights)
        rows, ids = (x[:, None] * topk_weights[..., None]).to(x.dtype), topk_ids[..., None]
        return self.held(rows, ids, torch.ones_like(ids, dtype=x.dtype)).sum(1)

    def _recipes(self, layer: Any, target: Target) -> Iterator[Recipe]:
        """Lists the kernels for every batch size, so that no request waits for one. vLLM's ids are int32."""
        routes = (1, self._dtype) if layer.apply_router_weight_on_input else (layer.top_k, torch.float32)
        return moe_recipes(target, self.held._spec(self._dtype, *routes)._replace(id_type=torch.int32))

    def _stack(self, layer: Any, name: str) -> tuple[QuantizedTensor, torch.Tensor | None]:
        """Gives its weights, and the tensor scale of its input."""
        n, k = self._shapes[name]
        loaded = self._loaded(layer, self.storage.parts(k), name)

        def by_row(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim < 3:
                tensor = tensor.view(len(tensor), -1)
                tensor = tensor.repeat_interleave(n // tensor.shape[1], 1)
            return _alternating(tensor) if name == _GATE_UP else tensor

        weight = self.storage.weight({key: by_row(each) for key, each in loaded.items()}, k, self._dtype)
        return weight, self.storage.input_scale(loaded)


def _alternating(stack: torch.Tensor) -> torch.Tensor:
    """vLLM puts all of the gate's rows before up's."""
    return stack.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _loader_of(part: Part, loader: Callable[..., Any], rows: int) -> Callable[..., Any]:
    if part.extent is Extent.NOTHING:
        return ignore
    if part.spread is None and part.name != "input_scale":
        return loader

    @wraps(loader)
    def load(
        param: torch.Tensor, loaded_weight: torch.Tensor, weight_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if part.spread:
            loaded_weight = part.spread(loaded_weight)[:rows]
        # By that name, the loader would keep one scale for both gate and up.
        name = weight_name.replace("input_scale", "input_global_scale")
        return loader(param, loaded_weight, name, *args, **kwargs)

    return load


def _gate_of(layer: Any, name: str) -> Gate:
    activation, limit = layer.activation.value, layer.swiglu_limit
    if activation == "silu" and limit is None:
        return swiglu
    if activation == "silu":
        return partial(_clamped, limit, 1.0, 0.0)
    if activation == "swigluoai_uninterleave" and limit is not None:
        slope, offset = layer.swiglu_alpha, layer.swiglu_beta
        return partial(_clamped, limit, 1.0 if slope is None else slope, offset or 0.0)
    if activation == "swiglustep":
        return partial(_clamped_after, _STEP_LIMIT if limit is None else limit)
    if activation in ("gelu", "gelu_tanh"):
        return partial(_geglu, "tanh" if activation == "gelu_tanh" else "none")
    raise ValueError(
        f"{name}: experts with the activation {activation!r} are not served; leave them unquantized"
    )


def _clamped(limit: float, slope: float, offset: float, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + offset) * gate * torch.sigmoid(slope * gate)


def _clamped_after(limit: float, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def _geglu(approximate: str, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.gelu(gate, approximate=approximate) * up
