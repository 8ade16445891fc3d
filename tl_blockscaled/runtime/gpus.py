"""Names GPUs for a machine that has none. Kernels have the count of SMs compiled in, so cards differ."""

import re

from ..toolchain import ARCHS
from .target import Target, typical_target

GPUS = {
    name: Target(arch, sm_count)
    for arch, counts in {
        "sm_90a": {"h100": 132, "h100-pcie": 114, "h100-nvl": 132, "h200": 132, "gh200": 132, "h20": 78},
        "sm_120a": {"rtx-5090": 170, "rtx-5080": 84, "rtx-5070-ti": 70, "rtx-5070": 48, "rtx-pro-6000": 188},
        "sm_121a": {"gb10": 48},
        "sm_100a": {"b200": 148, "gb200": 152},
        "sm_103a": {"b300": 148, "gb300": 152},
        "sm_110a": {"thor": 20},
        "sm_80": {"a100": 108, "a30": 56},
        "sm_86": {"rtx-3090": 82, "rtx-3080": 68, "rtx-3060": 28, "rtx-a6000": 84, "a40": 84, "a10": 72},
        "sm_87": {"agx-orin": 16},
        "sm_89": {"rtx-4090": 128, "rtx-4080": 76, "rtx-4070": 46, "l40s": 142, "l40": 142, "l4": 58},
        "gfx950": {"mi355x": 256, "mi350x": 256},
        # PyTorch counts pairs of compute units on these.
        "gfx1201": {"rx-9070-xt": 32, "r9700": 32},
    }.items()
    for name, sm_count in counts.items()
}


def target_named(name: str) -> Target:
    """Takes a card such as "h100", or an architecture, with a count of SMs unless it is the typical one."""
    arch, colon, count = name.lower().partition(":")
    if arch in ARCHS and not colon:
        return typical_target(arch)
    if arch in ARCHS and count.isdecimal() and int(count) > 0:
        return Target(arch, int(count))
    for known, target in GPUS.items():
        if _letters(known) == _letters(name):
            return target
    raise ValueError(
        f"unknown GPU {name!r}; choose from {', '.join(GPUS)}, or give one of {', '.join(ARCHS)} and the "
        "count of SMs, as in sm_120a:170"
    )


def _letters(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|radeon|instinct|sxm5?|[ _-]", "", name.lower())
