"""`BlockScaledConfig`. It subclasses nothing of transformers', so that naming it imports nothing."""

import copy
import importlib
import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, ClassVar, Self

from ..formats import Format, GroupSize, Quantizer, get_format
from ..nn.choosing import Filter, as_patterns
from ..nn.module import activation_format
from ..nn.rotation import check_size
from .versions import check_version


@dataclass
class BlockScaledConfig:
    """A `quantization_config` for transformers' `from_pretrained`, which quantizes each weight as it is read.

    The arguments are those of `quantize_model`, and so is the result. A `filter` that is a function sees
    layers on the meta device. The model's `save_pretrained` then writes compressed-tensors, as `save` does.
    """

    weights: str | Format = "nvfp4"
    activations: str | Format | None = None
    rule: str | None = None
    _: KW_ONLY
    filter: Filter = None
    group_size: GroupSize = None
    block_rows: int = 1
    share_scales: bool = False
    rotation: int | None = None

    quant_method: ClassVar[str] = "tl_blockscaled"

    def __post_init__(self) -> None:
        self._quantizer()
        activation_format(self.activations)
        check_size(self.rotation)
        if self.filter is not None and (not callable(self.filter) or isinstance(self.filter, type)):
            self.filter = as_patterns(self.filter)
        _register()

    def to_dict(self) -> dict[str, Any]:
        """Gives its values for JSON, where a filter that is a function can only be named."""
        values = {field.name: copy.copy(getattr(self, field.name)) for field in fields(self)}
        if isinstance(self.weights, Format):
            size = self.weights.group_size if self.weights.has_variants else None
            values |= {"weights": self.weights.name, "group_size": self.group_size or size}
        if (tokens := activation_format(self.activations)) is None or not isinstance(self.activations, str):
            values["activations"] = tokens and tokens.name
        if callable(self.filter):
            values["filter"] = {"function": getattr(self.filter, "__qualname__", type(self.filter).__name__)}
        return {"quant_method": self.quant_method, **values}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Undoes `to_dict`."""
        if isinstance(values.get("filter"), dict):
            raise ValueError("this config's filter was a function, which JSON does not hold; give it again")
        return cls(**{key: value for key, value in values.items() if key != "quant_method"})

    def to_json_string(self, use_diff: bool = True) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # It may have been pickled for another process.
        vars(self).update(state)
        _register()

    def _quantizer(self) -> Quantizer:
        format = get_format(self.weights, self.group_size)
        return Quantizer(format, format.resolve_rule(self.rule), block_rows=self.block_rows)


def _register() -> None:
    check_version("transformers", "BlockScaledConfig")
    importlib.import_module(".quantizer", __package__).register(BlockScaledConfig)
