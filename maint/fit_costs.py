"""Fits the rates of Hopper's cost model to the times that `maint.tune --json` wrote, and prints them."""

import argparse
import json
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from tl_blockscaled.backends.decoding.candidates import DecodingConfig
from tl_blockscaled.backends.decoding.configs import SmallMConfig, WgmmaConfig
from tl_blockscaled.backends.decoding.cost import CostModel, Rates
from tl_blockscaled.cli._cases import Case
from tl_blockscaled.runtime import typical_target

from .tune import backend_of

Races = dict[tuple[Case, int, int, int], dict[DecodingConfig, float]]
"""For each case, N, K and M, these are the microseconds of each tile."""

_TARGET = typical_target("sm_90a")
_FIRST_STEP, _LAST_STEP = 1.3, 1.02
_MOST_OVER_BEST = 1.4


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


def misfit(races: Races, rates: Rates) -> float:
    """An error that a whole race shares changes no choice, so it counts less."""
    errors = []
    for ratios in filter(None, log_ratios(races, rates)):
        shared = fmean(ratios.values())
        errors.append(fmean((each - shared) ** 2 for each in ratios.values()) + 0.2 * shared**2)
    return fmean(errors)


def regrets(races: Races, rates: Rates) -> list[float]:
    """Gives, for each race, the time of the model's choice over the best."""
    found = []
    for times, ratios in zip(races.values(), log_ratios(races, rates), strict=True):
        choice = min(ratios or times, key=lambda tile: times[tile] * math.exp(ratios.get(tile, 0)))
        found.append(times[choice] / min(times[tile] for tile in ratios or times))
    return found


def fit(races: Races, rates: Rates) -> Rates:
    """Changes one rate at a time, by ever smaller factors."""
    least, step = misfit(races, rates), _FIRST_STEP
    while step > _LAST_STEP:
        before = least
        for name in rates._fields:
            for factor in (step, 1 / step):
                trial = rates._replace(**{name: getattr(rates, name) * factor})
                if (error := misfit(races, trial)) < least:
                    rates, least = trial, error
                    break
        step = step if least < 0.99 * before else math.sqrt(step)
    return rates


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
