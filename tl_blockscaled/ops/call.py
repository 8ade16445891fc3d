"""Holds the one launch cache. Checks and plans cost the host more than a launch, so a signature pays once."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from .. import reference
from ..backends.backend import Config
from ..backends.gemm import plan_gemm
from ..backends.plan import Launch, Plan
from ..backends.tensors import checked_tensor_scale
from ..reference.experts import expert_sums
from ..reference.finish import finish
from ..runtime import Target, start, target_of
from ..specs.operands import check_extents
from ..tensor import QuantizedTensor
from .ahead import start_other_layers
from .arguments import GemmArguments, GemmFields, check_counts
from .library import empty_parts, tensor_or_number

_MOST_LAUNCHES = 1 << 14
_LAUNCHES: dict[Hashable, Launch] = {}


class Pin(NamedTuple):
    """Overrules the chooser. `m` is compiled into the kernel, if it is given."""

    target: Target
    config: Config | None = None
    m: int | None = None


def run_gemm(fields: GemmFields, pin: Pin | None = None) -> Any:
    """Multiplies without gradients."""
    a, w, bias, out_dtype, counts, formula, residual, out_format, scale, fast_accumulation, emulate = fields
    try:
        key = (
            signature(a),
            w._known_signature or keep_signature(w),
            bias is None or signature(bias),
            counts is None or signature(counts),
            residual is None or signature(residual),
            scale is None or signature(scale),
            out_dtype,
            formula,
            out_format,
            fast_accumulation,
            emulate,
            pin,
        )
        launch = _LAUNCHES.get(key)
    except (AttributeError, TypeError, RuntimeError):
        # The checks say what is wrong with such an argument.
        GemmArguments(*fields).check()
        raise
    if launch is None:
        (given := GemmArguments(*fields)).check()
    if counts is not None and counts.is_cpu:
        check_counts(counts, a.shape[0])
    if launch is None:
        if w.device.type == "meta":
            return _on_meta(given)
        if w.device.type == "cpu" and emulate is None and pin is None:
            return _with_pytorch(given)
        target, config, static_m = pin or Pin(target_of(w.device, emulate))
        if given.is_empty:
            return _with_pytorch(given)
        plan = plan_gemm(target, given.spec(), a.shape[:-1], config, static_m)
        if not target.emulated and start(plan.recipes):
            start_other_layers(w, a.dtype if isinstance(a, torch.Tensor) else out_dtype, target, given.m)
        launch = remember(key, plan, w.device)
    return launch(a, w, bias, counts, residual, scale)


def runs_kernels(device: torch.device, emulate: str | None) -> bool:
    """Tells whether kernels serve this device, or else PyTorch. It refuses one that neither serves."""
    if device.type == "cpu" and emulate is None:
        return False
    target_of(device, emulate)
    return True


def find_launch(
    planner: Callable[..., Plan], device: torch.device, emulate: str | None, *spec: Hashable
) -> Launch:
    """Binds `planner(target, *spec)` for any op but a GEMM."""
    key = planner, device, emulate, spec
    return _LAUNCHES.get(key) or remember(key, planner(target_of(device, emulate), *spec), device)


def known_launch(key: Hashable) -> Launch | None:
    return _LAUNCHES.get(key)


def forget_launches() -> None:
    """Every call will choose its kernels anew."""
    _LAUNCHES.clear()


def remember(key: Hashable, plan: Plan, device: torch.device) -> Launch:
    if len(_LAUNCHES) >= _MOST_LAUNCHES:
        forget_launches()
    launch = _LAUNCHES[key] = plan.bind(device)
    return launch


def signature(x: Any) -> object:
    """Gives all that the checks and the plan ask of an argument, in a form that is quick to hash."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.shape, x.device, x.layout
    return x._signature() if isinstance(x, QuantizedTensor) else type(x)


def keep_signature(w: QuantizedTensor) -> object:
    """Weights are passed again and again, so they keep theirs."""
    w._known_signature = w._signature()
    return w._known_signature


def _on_meta(given: GemmArguments) -> Any:
    out = torch.empty(given.out_shape, dtype=given.out_dtype, device="meta")
    if (format := given.out_format) is None:
        return out
    codes, scales, *used = empty_parts(out, format, tensor_or_number(given.out_tensor_scale)[0])
    return QuantizedTensor(codes, scales, format, out.shape, *used)


def _with_pytorch(given: GemmArguments) -> Any:
    a, w, bias, out_dtype, counts, formula, residual, format, scale, *_ = given
    if isinstance(a, torch.Tensor) and torch._C._functorch.is_batchedtensor(a):
        raise RuntimeError("torch.vmap cannot take tl_blockscaled's products; give them the whole batch")
    check_extents(M=given.m, N=w.rows, K=w.shape[-1])
    if counts is None and given.ends_with_bias:
        return reference.linear(a, w, bias, out_dtype)
    sums = reference.linear(a, w, bias, torch.float32) if counts is None else expert_sums(a, w, bias, counts)
    values = finish(sums, formula, residual if residual is None else residual.detach(), counts)
    if format is None:
        return values.to(out_dtype)
    return reference.quantize(
        values, format, format.rules[0], checked_tensor_scale(scale, values.shape, w.device)
    )
