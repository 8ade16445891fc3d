"""Times the cost model's best tiles on this GPU, and writes the winners into the package's tuned table."""

import argparse
import itertools
import json
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import torch

import tl_blockscaled as bs
from tl_blockscaled.backends import tuning
from tl_blockscaled.backends.backend import Backend, Config
from tl_blockscaled.backends.choose import choose, shortlist
from tl_blockscaled.backends.decoding.backend import ANCHORS
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.cli._cases import SHAPES, Case, parse_shape, relative_error, values
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.ops.operands import Activations, activation_kind
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.ops.timing import Burst, burst_length, clones, race
from tl_blockscaled.runtime import Target, load_all, target_of

CASES = (Case("nvfp4", "bf16"), Case("int4", "fp8"), Case("mxfp4", "fp8", fast_accumulation=True))
"""One for each pipeline in the table. Other formats share their entries."""

_HOPELESS = 1.3
"""A compiled tile is timed at every M where its estimate is within this factor of the best."""
_AS_FAST = 1.01

Times = dict[int, dict[Config, float]]


def repacked(case: Case, w: bs.QuantizedTensor) -> RepackedTensor:
    return RepackedTensor(w, activation_kind(case.activations), case.round_weights)


def arguments(case: Case, a: Activations, w: bs.QuantizedTensor) -> GemmArguments:
    return GemmArguments(a, w, None, torch.bfloat16, fast_accumulation=case.fast_accumulation)


@cache
def backend_of(case: Case, n: int, k: int, target: Target) -> Backend:
    """Gives the backend of prepared weights of any size, from a small sample on the CPU."""
    a, w = case.random_activations(1, 128, "cpu"), repacked(case, case.random_weights(128, 128, "cpu"))
    return backend_for(replace(arguments(case, a, w).spec(), n=n, k=k), target)


def time_tiles(case: Case, backend: Backend, tiles: list[Config]) -> Times:
    w = case.random_weights(backend.spec.n, backend.spec.k)
    weights, times = [repacked(case, clone) for clone in clones(w)], {}

    def run(a: Activations, tile: Config, index: int) -> torch.Tensor:
        return run_gemm(arguments(case, a, weights[index % len(weights)]), Pin(backend.target, tile))

    for m in ANCHORS:
        a = case.random_activations(m, backend.spec.k)
        fair = [tile for tile in tiles if backend.is_fair_to_time(tile, m)]
        estimates = {tile: backend.cost(tile, m) for tile in fair}
        hopeful = [tile for tile in fair if estimates[tile] <= _HOPELESS * min(estimates.values())]
        bursts = {tile: Burst(partial(run, a, tile), burst_length(m, w.codes.nbytes)) for tile in hopeful}
        times[m], operands = race(bursts, rounds=3), (values(a), values(w))
        for tile, burst in bursts.items():
            if not relative_error(burst.last, *operands) < case.max_error:
                sys.exit(f"{tile!r} gave a wrong result for {case}, {m}x{backend.spec.n}x{backend.spec.k}")
    return times


def winners(times: Times) -> dict[int, Config]:
    """The fastest at each M, unless one that is already needed is as fast."""
    chosen: dict[int, Config] = {}
    for m in sorted(times, reverse=True):
        close = [tile for tile, time in times[m].items() if time <= _AS_FAST * min(times[m].values())]
        chosen[m] = min(
            [tile for tile in close if tile in chosen.values()] or close, key=times[m].__getitem__
        )
    return dict(sorted(chosen.items()))


def regret(backend: Backend, times: Times) -> float:
    """The time of the cost model's choices over the best."""
    choices = {m: min(each, key=partial(backend.cost, m=m)) for m, each in times.items()}
    return geometric_mean(times[m][tile] / min(times[m].values()) for m, tile in choices.items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.tune", description=__doc__)
    parser.add_argument("--cases", nargs="+", type=Case.parse, default=CASES, metavar="WEIGHTS:ACTIVATIONS")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--candidates", type=int, default=4, help="tiles to compile for each M")
    parser.add_argument("--json", type=Path, help="also write every time there, for maint.fit_costs")
    args = parser.parse_args()
    if not (torch.cuda.is_available() and target_of(torch.device("cuda")).has_wgmma):
        sys.exit("tuning needs a Hopper GPU, and a build of PyTorch that sees it")

    jobs = []
    for case, (n, k) in itertools.product(args.cases, args.shapes):
        backend = backend_of(case, n, k, target_of(torch.device("cuda")))
        tiles = dict.fromkeys(
            tile for m in ANCHORS for tile in (choose(backend, m), *shortlist(backend, m, args.candidates))
        )
        jobs.append((case, backend, list(tiles)))
    load_all(backend.recipe(tile) for _, backend, tiles in jobs for tile in tiles)

    figures = []
    for case, backend, tiles in jobs:
        times, name = time_tiles(case, backend, tiles), f"{case}, {backend.spec.n}x{backend.spec.k}"
        for m, tile in winners(times).items():
            tuning.remember(backend, m, tile, {}, tuning.SHIPPED)
        print(f"{name}: the cost model alone would take {regret(backend, times):.3f} of the time", flush=True)
        figures += [
            {
                "case": str(case),
                "n": backend.spec.n,
                "k": backend.spec.k,
                "m": m,
                "tile": vars(tile),
                "microseconds": time,
            }
            for m, each in times.items()
            for tile, time in each.items()
        ]
        if args.json:
            args.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
