"""`autotune` times tiles on the GPU at hand, and remembers the fastest."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..backends import tuning
from ..backends.backend import Config
from ..backends.choose import choose, shortlist
from ..backends.gemm import backend_for, kernel_rows
from ..runtime import load_all, target_of
from ..tensor import QuantizedTensor
from .arguments import GemmArguments
from .call import Pin, forget_launches, run_gemm
from .operands import Activations
from .timing import Burst, HostBurst, burst_length, clones, race

Multiply = Callable[[Config, QuantizedTensor], torch.Tensor]

_MOST_TILES = 9
_MOST_ERROR = 2**-6
"""Tiles add in different orders, which may move a bfloat16 output by one step."""


def autotune(
    a: Activations,
    w: QuantizedTensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    emulate: str | None = None,
) -> dict[str, float]:
    """Times the likeliest tiles for these operands. Gives their microseconds, the best first.

    From then on `linear` and its fused forms take the winner, in every process, for this N, K and kind of GPU
    and for any M that is close. Give `w` as `linear` will get it, prepared or not. Winners are kept in the
    file that TL_BLOCKSCALED_TUNING names, which is by default ~/.cache/tl_blockscaled/tuning.json.

    With `emulate` it times the emulation, and only `linear(..., emulate=...)` takes that winner.
    """
    given = GemmArguments(a, w, bias, out_dtype, emulate=emulate)
    given.check()
    if w.device.type == "cpu" and emulate is None:
        raise ValueError("autotune times kernels on their GPU; move the tensors there with .cuda()")
    target, spec = target_of(w.device, emulate), given.spec()
    if given.is_empty:
        raise ValueError(f"there is nothing to time in {tuple(a.shape)} x {tuple(w.shape)}; give some rows")
    tuning.read(tuning.tuning_file())  # One that cannot be added to is refused before the work.
    backend = backend_for(spec, target)
    m = kernel_rows(spec, backend, given.m)
    # Today's choice runs too, so that tuning cannot make a call slower.
    configs = {str(each): each for each in (choose(backend, m), *shortlist(backend, m, _MOST_TILES))}
    load_all(map(backend.recipe, configs.values()))

    def multiply(config: Config, weights: QuantizedTensor) -> torch.Tensor:
        return run_gemm(given._replace(w=weights), Pin(target, config))

    _check_agreement([*configs.values()], multiply, w)
    times = _time(configs, multiply, w, m, target.emulated)
    ranked = sorted(times, key=times.__getitem__)
    gpu = "cpu" if w.device.type == "cpu" else torch.cuda.get_device_name(w.device)
    tuning.remember(backend, m, configs[ranked[0]], {"gpu": gpu, "microseconds": round(times[ranked[0]], 2)})
    forget_launches()
    return {name: times[name] for name in ranked}


def _check_agreement(configs: Sequence[Config], multiply: Multiply, w: QuantizedTensor) -> None:
    expected = multiply(configs[0], w).float()
    slack = _MOST_ERROR * float(expected.nan_to_num(0, 0, 0).abs().max())
    for config in configs[1:]:
        if not torch.allclose(multiply(config, w).float(), expected, rtol=0, atol=slack, equal_nan=True):
            raise RuntimeError(
                f"the tiles {config} and {configs[0]} give different products, so nothing was "
                "remembered; please report this with the output of `tl-blockscaled selftest`"
            )


def _time(
    configs: dict[str, Config], multiply: Multiply, w: QuantizedTensor, m: int, emulated: bool
) -> dict[str, float]:
    copies = [w] if w.device.type == "cpu" else clones(w)

    def call(config: Config, index: int) -> torch.Tensor:
        return multiply(config, copies[index % len(copies)])

    if w.device.type == "cpu":
        return race({name: HostBurst(partial(call, config)) for name, config in configs.items()}, rounds=1)
    length = 1 if emulated else burst_length(m, w.nbytes)
    with torch.cuda.device(w.device):
        return race({name: Burst(partial(call, config), length) for name, config in configs.items()})
