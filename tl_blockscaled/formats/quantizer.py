"""One value says how floats become a format's codes and scales, on the host and in a kernel."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeVar

from .format import Format, get_format

ElementRounding = Literal["nearest", "stochastic"]

GIVEN = "given"
"""Under this rule the block scales come from the caller."""

BLOCK_ROWS = (1, 16, 32, 64, 128)

ROTATION_SIGNS = tuple(1 if sign == "+" else -1 for sign in "+++-+------+-+--")
"""Each run of 16 tokens takes these ahead of a Hadamard matrix, which alone would pile up their mean."""

_Size = TypeVar("_Size")


@dataclass(frozen=True, init=False)
class Quantizer:
    """Says how to quantize. `quantize` and every quantizing macro take it, and give the same bytes.

    `rule` is one of `Format.rules`, or "given" for block scales that the caller passes. With
    `rounding="stochastic"` the caller passes a seed, and the default rule is "ceil", which clips nothing and
    so leaves no bias. `block_rows` rows share each scale. `transposed` quantizes the input's transpose, so
    that blocks run down its columns.
    """

    format: Format
    rule: str
    _: KW_ONLY
    rounding: ElementRounding
    block_rows: int
    transposed: bool

    def __init__(
        self,
        format: str | Format,
        rule: str | None = None,
        *,
        rounding: ElementRounding = "nearest",
        block_rows: int = 1,
        transposed: bool = False,
    ) -> None:
        format = get_format(format)
        if rounding not in ("nearest", "stochastic"):
            raise ValueError(f"rounding must be 'nearest' or 'stochastic', not {rounding!r}")
        if rounding == "stochastic" and rule in (None, "ceil"):
            rule = "ceil"
        elif rule != GIVEN:
            rule = format.resolve_rule(rule)
        if not isinstance(block_rows, int) or block_rows not in BLOCK_ROWS:
            raise ValueError(f"block_rows is one of {BLOCK_ROWS}, not {block_rows!r}")
        if rule == "search" and (block_rows > 1 or rounding != "nearest"):
            raise ValueError(
                "the rule 'search' weighs the errors of one row's block, rounded to nearest; choose another "
                "rule for block_rows or stochastic rounding"
            )
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "rule", rule)
        object.__setattr__(self, "rounding", rounding)
        object.__setattr__(self, "block_rows", block_rows)
        object.__setattr__(self, "transposed", bool(transposed))

    @staticmethod
    def of(format: "str | Format | Quantizer", rule: "str | Quantizer | None" = None) -> "Quantizer":
        """Gives the quantizer that a format and a rule mean. Either may be a quantizer already."""
        if isinstance(format, Quantizer):
            if rule not in (None, format.rule, format):
                raise ValueError(f"a Quantizer has its own rule, {format.rule!r}; leave out {rule!r}")
            return format
        if not isinstance(rule, Quantizer):
            return Quantizer(format, rule)
        if rule.format.for_kernels != (wanted := get_format(format)).for_kernels:
            raise ValueError(f"this takes a Quantizer of {wanted!r}, not one of {rule.format!r}")
        return rule

    @property
    def is_stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def is_plain(self) -> bool:
        """Tells whether a format and one of its rules say it all."""
        return self.rule != GIVEN and self.block_rows == 1 and not (self.is_stochastic or self.transposed)

    def oriented(self, down: _Size, across: _Size) -> tuple[_Size, _Size]:
        """Turns a shape or a place in the input into that in the result, or back."""
        return (across, down) if self.transposed else (down, across)

    def check_inputs(self, tensor_scale: object, seed: object, block_scales: object) -> None:
        """Refuses a run-time input that is missing, or that would go unused."""
        self.format.check_tensor_scale(tensor_scale)
        if self.is_stochastic and seed is None:
            raise ValueError("stochastic rounding needs a seed; pass an integer as seed=")
        if seed is not None and not self.is_stochastic:
            raise ValueError(
                "a seed or a generator is for rounding='stochastic'; ask for that, or leave it out"
            )
        if self.rule == GIVEN and block_scales is None:
            raise ValueError(f"the rule {GIVEN!r} needs the scales; pass them as block_scales=")
        if block_scales is not None and self.rule != GIVEN:
            raise ValueError(
                f"the rule {self.rule!r} computes its scales; block_scales is for the rule {GIVEN!r}"
            )
