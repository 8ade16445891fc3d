"""Knows other tools' schemes by their tensors' names, so that a file with no config is refused by name."""

import re
from collections.abc import Iterable

from .stored import Stored

_TELLTALES = {
    "bitsandbytes": r"weight\.quant_state\.bitsandbytes__\w+|weight\.absmax|SCB",
    "SVDQuant": r"_?svdquant_lora_a|wscales",
    "HQQ": r"W_q",
    "EXL2": r"q_invperm",
    "EXL3": r"trellis",
    "Quanto": r"weight\._data(\._data)?",
    "torchao's flattened tensors": r"_weight_qdata",
}
_ENDINGS = {scheme: re.compile(rf"\.({ending})$") for scheme, ending in _TELLTALES.items()}


def refuse_other_schemes(tensors: Iterable[Stored]) -> None:
    for tensor in tensors:
        for scheme in (scheme for scheme, ending in _ENDINGS.items() if ending.search(tensor.name)):
            raise tensor.fault(
                f"it belongs to {scheme}, which is not supported; start from the unquantized model"
            )
