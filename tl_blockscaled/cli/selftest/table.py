"""Which checks each architecture gets."""

from collections.abc import Callable, Iterable

from ...toolchain import ARCHS
from . import amd, atoms, kernels, probes, sm100, speed
from .check import Check, Place

_HOPPER, _SM120 = ("sm_90a",), ("sm_120a", "sm_121a")
_SM100 = ("sm_100a", "sm_103a", "sm_110a")
_AMPERE_AND_ADA = tuple(name for name, arch in ARCHS.items() if arch.predates_hopper)
_CDNA4, _RDNA4 = ("gfx950",), ("gfx1201",)

SUITES: tuple[tuple[tuple[str, ...], Callable[[Place], Iterable[Check]]], ...] = (
    (_HOPPER + _SM120 + _SM100 + _AMPERE_AND_ADA, probes.limits),
    (tuple(ARCHS), atoms.checks),
    (_SM100, sm100.atoms),
    (_SM120 + _SM100, probes.conversion),
    (_SM120, probes.unconfirmed),
    (tuple(ARCHS), kernels.quantizers),
    (_SM120, kernels.block_scaled),
    (_SM100, sm100.gemms),
    (_SM100, sm100.small_m),
    (_SM120 + _SM100, kernels.wide_activations),
    (_HOPPER, kernels.hopper),
    (_AMPERE_AND_ADA, kernels.ampere),
    (_CDNA4 + _RDNA4, amd.gemms),
    (_RDNA4, amd.chained),
    (_SM120 + _SM100, speed.block_scaled),
    (_HOPPER + _AMPERE_AND_ADA, speed.decoding),
)


def checks_for(place: Place) -> dict[str, Check]:
    return {check.name: check for archs, suite in SUITES if place.arch in archs for check in suite(place)}
