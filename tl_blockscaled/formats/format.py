"""Block-scaled formats: value = element x block scale x tensor scale."""

from dataclasses import dataclass

from .minifloat import E2M1, UE4M3, Minifloat

MIN_TENSOR_SCALE = 2.0**-120
"""The least tensor scale to quantize with. Below it, 1 / (tensor scale x block scale) overflows float32."""


@dataclass(frozen=True, repr=False)
class Format:
    """What the bits of a quantized tensor mean. A format knows no layout and no GPU."""

    name: str
    element: Minifloat
    scale: Minifloat
    block_size: int
    """Consecutive elements of a row that share one scale."""
    rules: tuple[str, ...]
    """The ways to choose a block's scale. The first is the default."""

    def __repr__(self) -> str:
        return self.name.upper()

    def __str__(self) -> str:
        return self.name

    @property
    def max(self) -> float:
        """The largest magnitude at a tensor scale of one."""
        return self.element.max * self.scale.max

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.element.bits // 8

    def blocks(self, k: int) -> int:
        """Scales in a row of `k` elements. The last block is padded with zeros."""
        return (k + self.block_size - 1) // self.block_size

    def code_bytes(self, k: int) -> int:
        """Bytes of codes in a row of `k` elements."""
        return self.blocks(k) * self.block_bytes

    def resolve_rule(self, rule: str | None) -> str:
        if rule is None:
            return self.rules[0]
        if rule not in self.rules:
            raise ValueError(f"{self} has no scale rule {rule!r}; choose from {', '.join(self.rules)}")
        return rule


NVFP4 = Format("nvfp4", element=E2M1, scale=UE4M3, block_size=16, rules=("nearest", "ceil"))

FORMATS = {format.name: format for format in (NVFP4,)}


def get_format(format: str | Format) -> Format:
    """The format of that name, or the format itself."""
    if isinstance(format, Format):
        return format
    if not isinstance(format, str):
        raise TypeError(f"a format is a name such as 'nvfp4' or a Format, not {format!r}")
    if format.lower() not in FORMATS:
        raise ValueError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return FORMATS[format.lower()]
