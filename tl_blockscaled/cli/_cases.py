"""What is multiplied: the shapes, and the kinds of weights and activations."""

import argparse
from dataclasses import dataclass

import torch

from ..ops.quantize import dequantize, quantize
from ..tensor import QuantizedTensor
from ..tiling.decoding import SHARED_ROWS

SHAPES = ((8192, 8192), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
TOKENS = (1, 16, 64, 256, 1024, 4096)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Case:
    weights: str
    activations: str
    fast_accumulation: bool = False

    @staticmethod
    def parse(text: str) -> "Case":
        match text.split(":"):
            case [weights, activations]:
                return Case(weights, activations)
            case [weights, activations, "fast"]:
                return Case(weights, activations, fast_accumulation=True)
        raise argparse.ArgumentTypeError(f"write a case as nvfp4:bf16 or mxfp4:fp8:fast, not {text!r}")

    def __str__(self) -> str:
        return f"{self.weights}:{self.activations}" + ":fast" * self.fast_accumulation

    @property
    def round_weights(self) -> bool:
        return (self.weights, self.activations) == ("nvfp4", "fp8")

    @property
    def max_error(self) -> float:
        """The largest error to allow. A bfloat16 output gives 1.7e-3, or 2.4e-3 with weights in bfloat16 too.

        Weights that are rounded to e4m3 give 1.4e-2.
        """
        return 2e-2 if self.round_weights else 6e-3

    def random_weights(self, n: int, k: int, device: str = "cuda") -> QuantizedTensor:
        torch.manual_seed(0)
        rows = SHARED_ROWS if self.weights == "fp8_block" else 1
        return quantize((torch.randn(n, k, device=device) * 0.02).bfloat16(), self.weights, block_rows=rows)

    def random_activations(self, m: int, k: int, device: str = "cuda") -> torch.Tensor | QuantizedTensor:
        x = torch.randn(m, k, device=device, dtype=_DTYPES.get(self.activations, torch.bfloat16))
        return x if self.activations in _DTYPES else quantize(x, self.activations)


def parse_shape(text: str) -> tuple[int, int]:
    n, _, k = (each.strip() for each in text.lower().replace(",", "x").partition("x"))
    if not (n.isdecimal() and k.isdecimal() and int(n) and int(k)):
        raise argparse.ArgumentTypeError(f"write a shape as 4096x14336 or 4096,14336, not {text!r}")
    return int(n), int(k)


def values(x: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    return x.float() if isinstance(x, torch.Tensor) else dequantize(x)


def relative_error(result: torch.Tensor, a: torch.Tensor, w: torch.Tensor) -> float:
    """Compares `result` with `a @ w.T` in float64, on at most about 256 rows."""
    sample = slice(None, None, max(1, len(a) // 256))
    expected = a[sample].double() @ w.double().T
    return float((result[sample] - expected).norm() / expected.norm())
