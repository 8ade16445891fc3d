"""Splits layers among the processes of a `torch.distributed` group, with the whole layer's results."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from ..formats import NVFP4, Format
from ..ops.layer_spec import LayerSpec
from ..ops.quantize import format_variant, quantize
from ..reference.fused import token_scales
from ..reference.quantize import tensor_scale_for
from ..tensor import QuantizedTensor
from .experts import Experts
from .linear import Linear
from .module import under_autocast
from .rotation import rotated


class ColumnParallelLinear(Linear):
    """This process's share of the output features of `layer`. Every process gives it the same input.

    Unless `gather_output`, it returns only that share, as `RowParallelLinear(split_input=False)` takes it.
    """

    def __init__(
        self, layer: Linear, group: "dist.ProcessGroup | None" = None, gather_output: bool = True
    ) -> None:
        _check_layer(layer)
        rows = _share(layer.out_features, 1, "output features", group)
        super().__init__(
            layer.weight[rows],
            _share_of_bias(layer.bias, rows),
            layer.activations,
            layer.input_scale,
            pre_quant_scale=layer.pre_quant_scale,
            input_order=layer.input_order,
            input_rotation=layer.input_rotation,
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
        unit = unit if layer.input_rotation is None else math.lcm(unit, len(layer.input_rotation))
        columns = _share(layer.in_features, unit, "input features", group)
        smoothing = None if layer.pre_quant_scale is None else layer.pre_quant_scale[columns]
        super().__init__(
            layer.weight[:, columns],
            layer.bias,
            layer.activations,
            layer.input_scale,
            pre_quant_scale=smoothing,
            input_rotation=layer.input_rotation,
        )
        self.group, self.split_input = group, split_input
        self.input_order = layer.input_order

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

    def _quantized(self, x: torch.Tensor, format: Format, hadamard_size: int) -> QuantizedTensor:
        """Scales that depend on a whole row or tensor come from every process's share."""
        x = x.detach()
        spans_shares = format.per_row or (format == NVFP4 and self.input_scale is None and x.numel() > 0)
        if hadamard_size and spans_shares:
            format, x = format_variant(format, x, None, None), rotated(x, hadamard_size)
            if format == NVFP4:
                scales = token_scales(x, format.max)
                dist.all_reduce(scales, dist.ReduceOp.MAX, self.group)
                return quantize(x, format, tensor_scale=scales)
        if format == NVFP4 and self.input_scale is None and x.numel():
            largest = x.abs().nan_to_num(0.0, 0.0).amax().float()
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
            return quantize(x, format, tensor_scale=tensor_scale_for(largest, format, format.rules[0]))
        if format.per_row:
            reach = torch.stack((x.amax(-1), -x.amin(-1)), -1)
            dist.all_reduce(reach, dist.ReduceOp.MAX, self.group)
            # With the whole row's extremes beside it, a share gets the whole row's scale.
            return quantize(torch.cat((x, reach[..., :1], -reach[..., 1:]), -1), format)[..., :-2]
        return super()._quantized(x, format, hadamard_size)


class ParallelExperts(Experts):
    """This process's share of `experts`: a run of them, and no more than one longer than any other share.

    It takes the ids of the whole layer. If `same_tokens`, every process gives it the same tokens and routes,
    and gets the whole output. Otherwise each gives its own, in any number, and they travel to their experts;
    that waits for the GPU. Every process must call it, and partial sums travel as float32.
    """

    def __init__(
        self, experts: Experts, group: "dist.ProcessGroup | None" = None, same_tokens: bool = True
    ) -> None:
        if not isinstance(experts, Experts) or isinstance(experts, ParallelExperts):
            raise TypeError(
                f"whole, quantized Experts are needed, not {type(experts).__name__}; use Experts.from_float"
            )
        _check_group()
        count, processes, rank = experts.num_experts, dist.get_world_size(group), dist.get_rank(group)
        if count < processes:
            raise ValueError(f"{count} experts are too few for {processes} processes; use a smaller group")
        starts = [each * count // processes for each in range(processes + 1)]
        own = slice(starts[rank], starts[rank + 1])
        super().__init__(
            experts.gate_up[own],
            experts.down[own],
            _share_of_bias(experts.gate_up_bias, own),
            _share_of_bias(experts.down_bias, own),
            gate=experts.gate,
            activations=experts.activations,
            input_scale=experts.input_scale,
            hidden_scale=experts.hidden_scale,
        )
        self.group, self.same_tokens = group, same_tokens
        self._starts, self._first, self._wide = starts, own.start, experts._wide

    @property
    def _whole_experts(self) -> int:
        return self._starts[-1]

    def _mix(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        if not self.same_tokens:
            return self._send_and_mix(x, ids, weights).to(x.dtype)
        x, weights = (_Broadcast.apply(each, self.group) for each in (x, weights))
        return _Sum.apply(self._mix_own(x, ids, weights), self.group).to(x.dtype)

    def _mix_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        is_own = (ids >= self._first) & (ids < self._first + self.num_experts)
        return super()._mix(x, torch.where(is_own, ids - self._first, -1), weights, torch.float32)

    def _send_and_mix(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """A token goes once to each process that has any of its experts."""
        goes = torch.stack([((ids >= first) & (ids < end)).any(1) for first, end in pairwise(self._starts)])
        rows, counts = goes.nonzero()[:, 1], goes.sum(1)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=self.group)
        sent, received = counts.tolist(), arriving.tolist()
        theirs = [_Trade.apply(each[rows], sent, received, self.group) for each in (x, ids, weights)]
        parts = _Trade.apply(self._mix_own(*theirs), received, sent, self.group)
        total = parts.new_zeros(x.shape)
        # No process has a token twice, so the sums have one order.
        for own_rows, part in zip(rows.split(sent), parts.split(sent), strict=True):
            total.index_add_(0, own_rows, part)
        return total


def _share_of_bias(bias: torch.Tensor | None, rows: slice) -> torch.Tensor | None:
    return None if bias is None else torch.nn.Parameter(bias.detach()[rows].clone(), bias.requires_grad)


def _check_layer(layer: Linear) -> None:
    if not isinstance(layer, Linear):
        raise TypeError(f"a quantized Linear is needed, not {type(layer).__name__}; use Linear.from_float")
    _check_group()


def _check_group() -> None:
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
    """Makes a collective that does `there` to a tensor, and `back` to its gradient."""

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
            ctx.group = group
            return there(x, group)

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
            return back(grad, ctx.group), None

    return Exchange


class _Trade(torch.autograd.Function):
    """Sends runs of rows to the processes in their order, and gives the runs that they sent here."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: Any
    ) -> torch.Tensor:
        ctx.way_back = received, sent, group
        theirs = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(theirs, rows.contiguous(), received, sent, group)
        return theirs

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Trade.apply(grad, *ctx.way_back), None, None, None


_Broadcast, _Sum = _exchange(_unchanged, _summed), _exchange(_summed, _unchanged)
_Split, _Gather = _exchange(_own, _gathered), _exchange(_gathered, _own)
