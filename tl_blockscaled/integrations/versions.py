"""The releases of transformers, PEFT and vLLM whose hooks are the ones used here."""

import re

from ..checkpoints.errors import require

_SUPPORTED = {"transformers": ((5, 16), (6, 0)), "peft": ((0, 18), (1, 0)), "vllm": ((0, 35), (0, 36))}
"""The first release that serves, and the first that is not known to."""


def check_version(package: str, purpose: str) -> None:
    found = str(require(package).__version__)
    first, beyond = _SUPPORTED[package]
    if not first <= tuple(map(int, re.findall(r"\d+", found)[:2])) < beyond:
        wanted = "{}>={}.{},<{}.{}".format(package, *first, *beyond)
        raise ImportError(
            f"{purpose} needs {wanted}, and this is {found}: pip install '{wanted}'", name=package
        )
