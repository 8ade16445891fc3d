"""Checks what a `Quantizer` needs at run time, and puts it into the form that every back end takes."""

import torch
from torch.compiler import is_compiling

from ..formats import FloatScale, Quantizer
from ..formats.philox import signed_seed
from ..integers import ceil_div
from ..tensor import TensorScale
from .limits import check_rows


def run_time_inputs(
    quantizer: Quantizer,
    x: torch.Tensor,
    tensor_scale: TensorScale,
    seed: int | torch.Tensor | None,
    generator: torch.Generator | None,
    block_scales: torch.Tensor | float | None,
) -> tuple[torch.Tensor, tuple[torch.Tensor | None, torch.Tensor | None, int]]:
    """Gives `x` as it is to be stored, and then the seed, the given scales and `block_rows`."""
    seed = seed_for(quantizer.is_stochastic, seed, generator, x.device)
    quantizer.check_inputs(tensor_scale, seed, block_scales)
    if quantizer.transposed and x.ndim < 2:
        raise ValueError(f"a quantizer that transposes needs two axes, not the shape {tuple(x.shape)}")
    if quantizer.block_rows > 1 and isinstance(tensor_scale, torch.Tensor) and tensor_scale.numel() > 1:
        raise ValueError("rows that share scales share a tensor scale too; pass one value as tensor_scale")
    x = x.mT if quantizer.transposed else x
    if not is_compiling():
        # One given scale is about to be copied for every block.
        check_rows(x.shape)
    return x, (seed, _block_scales(quantizer, block_scales, x), quantizer.block_rows)


def seed_for(
    is_stochastic: bool,
    seed: int | torch.Tensor | None,
    generator: torch.Generator | None,
    device: torch.device,
) -> torch.Tensor | None:
    """Gives int64 [1] on `device`. A seed that is drawn there is new in each replay of a CUDA graph."""
    if seed is None and generator is None and not is_stochastic:
        return None
    if seed is not None and generator is not None:
        raise ValueError("a generator is there to draw the seed; pass seed or generator, not both")
    if seed is None:
        if generator is None:
            return torch.randint(2**62, (1,), device=device)
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        seed = torch.randint(2**62, (1,), device=generator.device, generator=generator)
    if isinstance(seed, int):
        return torch.full((1,), signed_seed(seed), dtype=torch.int64, device=device)
    if (
        not isinstance(seed, torch.Tensor)
        or seed.dtype not in (torch.int64, torch.int32)
        or seed.numel() != 1
    ):
        kind = f"{seed.dtype} {list(seed.shape)}" if isinstance(seed, torch.Tensor) else type(seed).__name__
        raise TypeError(f"seed must be an int, or a tensor of one int64 or int32, not {kind}")
    return _on(seed.reshape(1).long(), device)


def _block_scales(
    quantizer: Quantizer, scales: torch.Tensor | float | None, x: torch.Tensor
) -> torch.Tensor | None:
    """Gives a float32 matrix, with a row for each run of rows of `x` that share scales."""
    if scales is None:
        return None
    if isinstance(scales, int | float):
        scales = torch.tensor(float(scales), device="cpu")
    if not isinstance(scales, torch.Tensor) or not scales.is_floating_point():
        kind = scales.dtype if isinstance(scales, torch.Tensor) else type(scales).__name__
        raise TypeError(f"block_scales must be a number or floats, as `scale_values()` gives, not {kind}")
    bands = [ceil_div(rows, quantizer.block_rows) for rows in x.shape[-2:-1]]
    shape = (*x.shape[:-2], *bands, quantizer.format.blocks(x.shape[-1]))
    if scales.numel() != 1 and scales.shape != shape:
        raise ValueError(
            f"block_scales must hold one value or one per block, {shape}, not {tuple(scales.shape)}"
        )
    scales = scales.detach().float()
    is_unsigned = quantizer.format.has_zero_points or not isinstance(quantizer.format.scale, FloatScale)
    if is_unsigned and scales.is_cpu and not is_compiling() and (scales < 0).any():
        raise ValueError(
            f"{quantizer.format} scales have no sign, and block_scales holds {scales.nan_to_num().min()}"
        )
    whole = _on(scales.reshape(()) if scales.numel() == 1 else scales, x.device).expand(shape)
    return torch.atleast_2d(whole).flatten(0, -2).contiguous()


def _on(value: torch.Tensor, device: torch.device) -> torch.Tensor:
    if value.is_cpu and device.type == "cuda" and value.numel() == 1 and not is_compiling():
        # Unlike a copy from the host, a fill does not wait for the GPU.
        return torch.full(value.shape, value.item(), dtype=value.dtype, device=device)
    return value.to(device)
