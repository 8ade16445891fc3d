"""Chooses configs from the user's tuning file first, then the shipped table, and then by the least cost."""

import math
from functools import cache

from . import tuning
from .backend import Backend, Config

_MOST_CONFIGS = 12
_WORTH_A_KERNEL = 1.1


def choose(backend: Backend, m: int) -> Config:
    if measured := tuning.remembered(backend).get(tuning.size_class(m)) or tuning.shipped(backend).get(m):
        return measured
    picked = _picked(backend)
    suited = [config for config in backend.candidates(m) if config in picked]
    return min(suited, key=lambda config: backend.cost(config, m))


def reason_for_choice(backend: Backend, m: int) -> str:
    if tuning.size_class(m) in tuning.remembered(backend):
        return "autotune measured this tile fastest"
    if (count := len(configs_for_all_m(backend))) == 1:
        return "it is the only tile for this N and K"
    how = "measured" if m in tuning.shipped(backend) else "estimated"
    return f"of the {count} tiles for this N and K, it is {how} fastest at M = {m}"


def configs_for_all_m(backend: Backend) -> tuple[Config, ...]:
    """Lists all that `choose` can give. They are few, so that they can be compiled ahead."""
    return tuple(dict.fromkeys((*_picked(backend), *tuning.remembered(backend).values())))


def shortlist(backend: Backend, m: int, count: int) -> list[Config]:
    """Lists the configs that are worth timing, with the least cost first."""
    fair = [config for config in backend.candidates(m) if backend.is_fair_to_time(config, m)]
    return sorted(fair, key=lambda config: backend.cost(config, m))[:count]


@cache
def _picked(backend: Backend) -> dict[Config, None]:
    """Picks the few configs that serve every M: the shipped ones, and the best at each of the anchors."""
    shipped = tuning.shipped(backend)
    picked = dict.fromkeys(shipped.values())
    for m in (m for m in backend.anchors if m not in shipped):
        costs = {config: backend.cost(config, m) for config in backend.candidates(m)}
        best = min(costs, key=costs.__getitem__)
        if all(costs.get(config, math.inf) > backend.nearly_as_fast * costs[best] for config in picked):
            picked[best] = None
    if backend.between_anchors:
        _fill_gaps(backend, picked)
    return picked


def _fill_gaps(backend: Backend, picked: dict[Config, None]) -> None:
    """Adds the config that would gain most between the anchors, for as long as that is worth compiling it."""
    between = backend.between_anchors
    costs = {
        each: [backend.cost(each, m) for m in between] for each in (*picked, *backend.candidates(between[0]))
    }
    while len(picked) < _MOST_CONFIGS:
        least = [min(column) for column in zip(*(costs[config] for config in picked), strict=True)]
        gains = {
            config: math.prod(max(1, old / new) for old, new in zip(least, own, strict=True))
            for config, own in costs.items()
        }
        best = max(gains, key=gains.__getitem__)
        if gains[best] <= _WORTH_A_KERNEL:
            return
        picked[best] = None
