"""Times the cost model's best tiles on this GPU, and writes the winners into the package's tuned table."""

import argparse
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import tl_blockscaled as bs
from tl_blockscaled.cli._cases import SHAPES, Case, parse_shape, relative_error, values
from tl_blockscaled.ops import choice
from tl_blockscaled.ops.choice import DecodingTile, tuned
from tl_blockscaled.ops.choice.cost import may_crowd
from tl_blockscaled.ops.launch import Call, multiply
from tl_blockscaled.ops.operands import Activations, activation_kind
from tl_blockscaled.ops.plan import Problem, build
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.ops.target import target_of
from tl_blockscaled.ops.timing import Burst, burst_length, clones, race

CASES = (Case("nvfp4", "bf16"), Case("int4", "fp8"), Case("mxfp4", "fp8", fast_accumulation=True))
"""One for each pipeline in the table. Other formats share their entries."""

_HOPELESS = 1.3
"""A compiled tile is timed at every M where its estimate is within this factor of the best."""
_AS_FAST = 1.01

Times = dict[int, dict[DecodingTile, float]]


def repacked(case: Case, w: bs.QuantizedTensor) -> RepackedTensor:
    return RepackedTensor(w, activation_kind(case.activations), case.round_weights)


def call_of(case: Case, a: Activations, w: RepackedTensor) -> Call:
    return Call.of(target_of(w.device), a, w, None, torch.bfloat16, case.fast_accumulation)


def shortlist(problem: Problem, each: int) -> list[DecodingTile]:
    return list(
        dict.fromkeys(tile for m in choice.ANCHORS for tile in choice.ranked(problem.shape, m)[:each])
    )


def compile_tile(problem: Problem, tile: DecodingTile) -> None:
    build(problem, tile)


def time_tiles(case: Case, problem: Problem, tiles: list[DecodingTile]) -> Times:
    w = case.random_weights(problem.n, problem.k)
    weights, times = [repacked(case, clone) for clone in clones(w)], {}

    def run(a: Activations, tile: DecodingTile, index: int) -> torch.Tensor:
        return multiply(call_of(case, a, weights[0]), a, weights[index % len(weights)], None, tile)

    for m in choice.ANCHORS:
        a = case.random_activations(m, problem.k)
        # A burst of one kernel would not show what crowding costs.
        fair = [tile for tile in tiles if not may_crowd(problem.shape, tile, m)]
        estimates = {tile: choice.microseconds(problem.shape, tile, m) for tile in fair}
        hopeful = [tile for tile in fair if estimates[tile] <= _HOPELESS * min(estimates.values())]
        bursts = {tile: Burst(partial(run, a, tile), burst_length(m, w.codes.nbytes)) for tile in hopeful}
        times[m], operands = race(bursts, rounds=3), (values(a), values(w))
        for tile, burst in bursts.items():
            if not relative_error(burst.last, *operands) < case.max_error:
                sys.exit(f"{tile!r} gave a wrong result for {case}, {m}x{problem.n}x{problem.k}")
    return times


def winners(times: Times) -> dict[int, DecodingTile]:
    """The fastest at each M, unless one that is already needed is as fast."""
    chosen: dict[int, DecodingTile] = {}
    for m in sorted(times, reverse=True):
        close = [tile for tile, time in times[m].items() if time <= _AS_FAST * min(times[m].values())]
        chosen[m] = min(
            [tile for tile in close if tile in chosen.values()] or close, key=times[m].__getitem__
        )
    return dict(sorted(chosen.items()))


def regret(problem: Problem, times: Times) -> float:
    """The time of the cost model's choices over the best."""
    choices = {
        m: min(each, key=partial(choice.microseconds, problem.shape, m=m)) for m, each in times.items()
    }
    return geometric_mean(times[m][tile] / min(times[m].values()) for m, tile in choices.items())


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.tune", description=__doc__)
    parser.add_argument("--cases", nargs="+", type=Case.parse, default=CASES, metavar="WEIGHTS:ACTIVATIONS")
    parser.add_argument("--shapes", nargs="+", type=parse_shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--candidates", type=int, default=4, help="tiles to compile for each M")
    parser.add_argument("--json", type=Path, help="also write every time there, to refit the cost model")
    args = parser.parse_args()
    if not (torch.cuda.is_available() and target_of(torch.device("cuda")).has_wgmma):
        sys.exit("tuning needs a Hopper GPU, and a build of PyTorch that sees it")

    jobs = []
    for case, (n, k) in itertools.product(args.cases, args.shapes):
        problem = call_of(
            case, case.random_activations(1, k), repacked(case, case.random_weights(n, k))
        ).problem
        jobs.append((case, problem, shortlist(problem, args.candidates)))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for compiled in [
            pool.submit(compile_tile, problem, tile) for _, problem, tiles in jobs for tile in tiles
        ]:
            compiled.result()

    path, figures = Path(str(tuned.TABLE)), []
    table = json.loads(path.read_text(encoding="utf-8"))
    for case, problem, tiles in jobs:
        times, key = time_tiles(case, problem, tiles), tuned.key_of(problem.shape)
        table[key] = {str(m): tuned.name_of(tile) for m, tile in winners(times).items()}
        path.write_text(json.dumps(dict(sorted(table.items())), indent=1) + "\n", encoding="utf-8")
        print(f"{key}: the cost model alone would take {regret(problem, times):.3f} of the time", flush=True)
        figures += [
            {
                "case": str(case),
                "n": problem.n,
                "k": problem.k,
                "m": m,
                "tile": asdict(tile),
                "microseconds": time,
            }
            for m, each in times.items()
            for tile, time in each.items()
        ]
        if args.json:
            args.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
