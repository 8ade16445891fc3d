"""Fits the rates of Hopper's cost model to the times that `maint.tune --json` wrote, and prints them."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from tl_blockscaled.backends.decoding.candidates import DecodingConfig
from tl_blockscaled.backends.decoding.configs import SmallMConfig, WgmmaConfig
from tl_blockscaled.backends.decoding.cost import CostModel, Rates
from tl_blockscaled.cli._cases import Case
from tl_blockscaled.runtime import typical_target

from .tune import backend_of

Races = dict[tuple[Case, int, int, int], dict[DecodingConfig, float]]
"""For each case, N, K and M, these are the microseconds of each tile."""

_TARGET = typical_target("sm_90a")
_STEPS, _NUDGE, _DAMPING = 12, 0.01, 0.1
_MOST_OVER_BEST, _SHARED_WEIGHT = 1.4, 0.4


def read_races(paths: list[Path]) -> Races:
    """Leaves out the tiles that are far behind, whose order does not matter."""
    races: Races = defaultdict(dict)
    for row in (row for path in paths for row in json.loads(path.read_bytes())):
        tile = (SmallMConfig if "warps" in row["tile"] else WgmmaConfig)(**row["tile"])
        races[Case.parse(row["case"]), row["n"], row["k"], row["m"]][tile] = row["microseconds"]
    return {
        key: {tile: time for tile, time in times.items() if time < _MOST_OVER_BEST * min(times.values())}
        for key, times in races.items()
    }


def log_ratios(races: Races, rates: Rates) -> list[dict[DecodingConfig, float]]:
    """Gives, for each race, the logarithm of each tile's estimate over its time."""
    found, models = [], {}
    for (case, n, k, m), times in races.items():
        if (case, n, k) not in models:
            spec = backend_of(case, n, k, _TARGET).spec
            assert spec.decoding is not None
            models[case, n, k] = CostModel(spec, spec.decoding, _TARGET.sm_count, rates)
        model = models[case, n, k]
        fair = {tile: time for tile, time in times.items() if not model.may_crowd(tile, m)}
        found.append({tile: math.log(model.microseconds(tile, m) / time) for tile, time in fair.items()})
    return found


def errors(races: Races, rates: Rates) -> np.ndarray:
    """An error that a whole race shares changes no choice, so it counts less. Every race weighs the same."""
    found = []
    for ratios in filter(None, log_ratios(races, rates)):
        each = np.array(list(ratios.values()))
        found += [*(each - each.mean()) / math.sqrt(len(each)), _SHARED_WEIGHT * each.mean()]
    return np.array(found)


def regrets(races: Races, rates: Rates) -> list[float]:
    """Gives, for each race, the time of the model's choice over the best."""
    found = []
    for times, ratios in zip(races.values(), log_ratios(races, rates), strict=True):
        choice = min(ratios or times, key=lambda tile: times[tile] * math.exp(ratios.get(tile, 0)))
        found.append(times[choice] / min(times[tile] for tile in ratios or times))
    return found


def fit(races: Races, rates: Rates) -> Rates:
    """Takes damped Gauss-Newton steps in the logarithms of the rates."""

    def errors_at(logs: np.ndarray) -> np.ndarray:
        return errors(races, Rates(*map(float, np.exp(logs))))

    logs = np.log(rates)
    for _ in range(_STEPS):
        present, nudges = errors_at(logs), _NUDGE * np.eye(len(logs))
        slopes = np.array([errors_at(logs + nudge) - present for nudge in nudges]) / _NUDGE
        logs -= np.linalg.solve(slopes @ slopes.T + _DAMPING * np.eye(len(logs)), slopes @ present)
    return Rates(*map(float, np.exp(logs)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.fit_costs", description=__doc__)
    parser.add_argument("times", nargs="+", type=Path)
    races = read_races(parser.parse_args().times)
    fitted = fit(races, Rates())
    for name, value in fitted._asdict().items():
        print(f"{name}: float = {float(f'{value:.3g}'):g}")
    for label, rates in (("present", Rates()), ("fitted", fitted)):
        each = regrets(races, rates)
        print(
            f"By the {label} rates, choices take {fmean(each):.3f} times the best, at most {max(each):.2f}."
        )


if __name__ == "__main__":
    main()
