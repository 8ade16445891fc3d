"""Layers cut across the processes of a `torch.distributed` group, which give the whole layer's results."""

from typing import Any

import torch
import torch.distributed as dist

from ..formats import NVFP4, Format
from ..ops.layer_spec import LayerSpec
from ..ops.quantize import quantize
from ..reference.quantize import tensor_scale_for
from ..tensor import QuantizedTensor
from .linear import Linear, under_autocast


class ColumnParallelLinear(Linear):
    """This process's share of the output features of `layer`. Every process gives it the same input.

    Unless `gather_output`, it returns only that share, as `RowParallelLinear(split_input=False)` takes it.
    """

    def __init__(
        self, layer: Linear, group: "dist.ProcessGroup | None" = None, gather_output: bool = True
    ) -> None:
        _check_layer(layer)
        rows = _share(layer.out_features, 1, "output features", group)
        bias = layer.bias
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach()[rows].clone(), bias.requires_grad)
        super().__init__(
            layer.weight[rows],
            bias,
            layer.activations,
            layer.input_scale,
            pre_quant_scale=layer.pre_quant_scale,
            input_order=layer.input_order,
        )
        self.group, self.gather_output = group, gather_output

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = super().forward(_Broadcast.apply(input, self.group))
        return _Gather.apply(y, self.group) if self.gather_output else y


class RowParallelLinear(Linear):
    """This process's share of the input features of `layer`. Every process gets the whole output.

    It takes the whole input if `split_input`, and otherwise its own share. Partial sums travel as float32.
    """

    def __init__(
        self, layer: Linear, group: "dist.ProcessGroup | None" = None, split_input: bool = True
    ) -> None:
        _check_layer(layer)
        unit = max(format.padded(1) for format in (layer.weight.format, layer.activations) if format)
        columns = _share(layer.in_features, unit, "input features", group)
        smoothing = None if layer.pre_quant_scale is None else layer.pre_quant_scale[columns]
        super().__init__(
            layer.weight[:, columns],
            layer.bias,
            layer.activations,
            layer.input_scale,
            pre_quant_scale=smoothing,
        )
        self.group, self.split_input = group, split_input
        self.input_order = self._checked_input_order(layer.input_order)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = under_autocast(input)
        if self.split_input:
            if x.shape[-1] != (whole := self._whole_features):
                raise ValueError(
                    f"the input has {x.shape[-1]} features and the layer {whole}; "
                    "if it is this process's share, make the layer with split_input=False"
                )
            x = _Split.apply(x, self.group)
        y = _Sum.apply(self._multiply(x, None, torch.float32), self.group)
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _spec(self, dtype: torch.dtype) -> LayerSpec:
        return super()._spec(dtype)._replace(bias=None, out_dtype=torch.float32, has_input_scale=True)

    @property
    def _whole_features(self) -> int:
        return self.in_features * dist.get_world_size(self.group)

    def _in_order(self, x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        """The order is the whole layer's, as a share of sorted columns takes inputs from every process."""
        return _Split.apply(super()._in_order(_Gather.apply(x, self.group), order), self.group)

    def _quantized(self, x: torch.Tensor, format: Format) -> QuantizedTensor:
        """Scales that depend on a whole row or tensor come from every process's share."""
        x = x.detach()
        if format == NVFP4 and self.input_scale is None and x.numel():
            largest = x.abs().nan_to_num(0.0, 0.0).amax().float()
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
            return quantize(x, format, tensor_scale=tensor_scale_for(largest, format, format.rules[0]))
        if format.per_row:
            reach = torch.stack((x.amax(-1), -x.amin(-1)), -1)
            dist.all_reduce(reach, dist.ReduceOp.MAX, self.group)
            # With the whole row's extremes beside it, a share gets the whole row's scale.
            return quantize(torch.cat((x, reach[..., :1], -reach[..., 1:]), -1), format)[..., :-2]
        return super()._quantized(x, format)


def _check_layer(layer: Linear) -> None:
    if not isinstance(layer, Linear):
        raise TypeError(f"a quantized Linear is needed, not {type(layer).__name__}; use Linear.from_float")
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")


def _share(count: int, unit: int, what: str, group: "dist.ProcessGroup | None") -> slice:
    processes, rank = dist.get_world_size(group), dist.get_rank(group)
    if processes > 1 and count % (processes * unit):
        blocks = f" in whole blocks of {unit}" if unit > 1 else ""
        raise ValueError(
            f"{count} {what} do not divide among {processes} processes{blocks}; use another number of them"
        )
    return slice(rank * count // processes, (rank + 1) * count // processes)


def _summed(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gathered(x: torch.Tensor, group: Any) -> torch.Tensor:
    x = x.contiguous()
    shares = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shares, x, group)
    return torch.cat(shares, -1)


def _own(x: torch.Tensor, group: Any) -> torch.Tensor:
    width = x.shape[-1] // dist.get_world_size(group)
    return x.narrow(-1, dist.get_rank(group) * width, width).contiguous()


def _unchanged(x: torch.Tensor, group: Any) -> torch.Tensor:
    return x.view_as(x)


def _exchange(there: Any, back: Any) -> type[torch.autograd.Function]:
    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
            ctx.group = group
            return there(x, group)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
            return back(grad, ctx.group), None

    return Exchange


_Broadcast, _Sum = _exchange(_unchanged, _summed), _exchange(_summed, _unchanged)
_Split, _Gather = _exchange(_own, _gathered), _exchange(_gathered, _own)
