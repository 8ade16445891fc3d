"""Defines integer elements. Signed ones have an offset, as in GPTQ, AutoRound and compressed-tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch

from .minifloat import look_up


@dataclass(frozen=True, repr=False)
class Integer:
    """The value of a code is `code - zero_code`."""

    name: str
    bits: int
    signed: bool = True

    def __repr__(self) -> str:
        return f"{'I' if self.signed else 'U'}{self.bits}"

    @property
    def zero_code(self) -> int:
        return 1 << self.bits - 1 if self.signed else 0

    @property
    def max(self) -> float:
        """Gives the largest magnitude. Of signed values, only the most negative has it."""
        return float(self.zero_code if self.signed else (1 << self.bits) - 1)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """Lists what each code means, in code order."""
        return tuple(float(code - self.zero_code) for code in range(1 << self.bits))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Gives the float32 value of each uint8 code. A byte that is no code of this type is NaN."""
        return look_up(self.name, self.values, codes)

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        """Gives each value's uint8 code, to nearest with ties to even, and saturates. NaN becomes zero."""
        whole = (
            x.to(torch.promote_types(x.dtype, torch.float32))
            .nan_to_num(0.0)
            .clamp_(self.values[0], self.values[-1])
            .round_()
        )
        return whole.add_(self.zero_code).to(torch.uint8)


I4 = Integer("int4", bits=4)
U4 = Integer("uint4", bits=4, signed=False)
