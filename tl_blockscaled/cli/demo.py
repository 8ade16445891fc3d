"""Quantize weights to NVFP4, multiply them on the CPU, and check the SM120 kernel. Needs no GPU."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch

from ..checkpoints import open_checkpoint
from ..checkpoints.entry import Value
from ..formats import NVFP4
from ..ops.linear import linear
from ..ops.operands import FLOAT_DTYPES
from ..ops.quantize import dequantize, quantize
from ..reference.chunks import row_chunks
from ..testing import count_opcodes, lower, parse_issues
from ..toolchain import compile_kernel

_ARCH = "sm_120a"
_TOKENS = 64
_TOLERANCE = 1e-4
_RANDOM_SHAPES = ((576, 576), (1536, 576), (576, 1536))


@dataclass
class _Error:
    """A relative error, in the Euclidean norm of everything that was added."""

    noise: float = 0.0
    signal: float = 0.0

    def add(self, actual: torch.Tensor, expected: torch.Tensor) -> None:
        self.noise += float((actual - expected).square().sum())
        self.signal += float(expected.square().sum())

    @property
    def relative(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.signal else self.noise

    @property
    def decibels(self) -> float:
        return -20 * math.log10(self.relative) if self.relative else math.inf


@dataclass
class _Tally:
    """The matrices of one shape."""

    count: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    weights: _Error = field(default_factory=_Error)
    product: _Error = field(default_factory=_Error)
    arithmetic: _Error = field(default_factory=_Error)

    def add(self, weights: torch.Tensor, tokens: torch.Tensor) -> None:
        w, a = quantize(weights, NVFP4), quantize(tokens, NVFP4)
        product = linear(a, w, out_dtype=torch.float32)
        w_values, a_values = dequantize(w), dequantize(a, torch.float64)
        self.count += 1
        self.bytes_before += weights.nbytes
        self.bytes_after += w.nbytes
        for rows in row_chunks(*weights.shape):
            original, rounded = weights[rows].double(), w_values[rows].double()
            self.weights.add(rounded, original)
            self.product.add(product[:, rows], tokens.double() @ original.T)
            self.arithmetic.add(product[:, rows], a_values @ rounded.T)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights",
        nargs="?",
        help="a safetensors file, a folder of them, or a model on Hugging Face such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct (default: random weights, and no download)",
    )


def run(arguments: argparse.Namespace) -> None:
    generator = torch.Generator().manual_seed(0)
    matrices: Iterable[torch.Tensor]
    if arguments.weights is None:
        source = "random weights"
        matrices = [(0.02 * torch.randn(shape, generator=generator)).bfloat16() for shape in _RANDOM_SHAPES]
    else:
        source, matrices = arguments.weights, _matrices(open_checkpoint(arguments.weights).values())
    print(f"NVFP4 x NVFP4 on the CPU: {source}, times {_TOKENS} random tokens", flush=True)
    tallies: dict[torch.Size, _Tally] = defaultdict(_Tally)
    for matrix in matrices:
        tallies[matrix.shape].add(matrix, torch.randn(_TOKENS, matrix.shape[1], generator=generator))
    if not tallies:
        raise ValueError(f"{source!r} holds no finite bfloat16, float16 or float32 matrix to quantize")
    _print_errors(tallies)
    if not all(tally.arithmetic.relative <= _TOLERANCE for tally in tallies.values()):
        raise RuntimeError(f"a product is further than {_TOLERANCE} from float64 on the same operands")
    _check_kernel(*max(tallies, key=lambda shape: (tallies[shape].count, shape[1])))


def _matrices(tensors: Iterable[Value]) -> Iterator[torch.Tensor]:
    left_out = 0
    for tensor in tensors:
        is_matrix = tensor.ndim == 2 and 0 not in tensor.shape
        if (
            is_matrix
            and isinstance(tensor, torch.Tensor)
            and tensor.dtype in FLOAT_DTYPES
            and tensor.isfinite().all()
        ):
            yield tensor
        else:
            left_out += 1
    if left_out:
        print(f"Tensors left out, as they are not finite bfloat16, float16 or float32 matrices: {left_out}")


def _print_errors(tallies: dict[torch.Size, _Tally]) -> None:
    line = "{:>14}  {:>8}  {:>11}  {:>11}  {:>13}  {:>16}".format
    print("\n" + line("N x K", "matrices", "smaller by", "weight SQNR", "product error", "arithmetic error"))
    for (n, k), tally in tallies.items():
        errors = f"{tally.product.relative:.1%}", f"{tally.arithmetic.relative:.1e}"
        ratio = tally.bytes_before / tally.bytes_after
        print(line(f"{n} x {k}", tally.count, f"{ratio:.2f}x", f"{tally.weights.decibels:.2f} dB", *errors))
    print("\nErrors are relative norms against float64: on the original operands (product),")
    print("and on the dequantized ones (arithmetic).", flush=True)


def _check_kernel(n: int, k: int) -> None:
    from ..kernels.sm120 import GemmConfig, gemm

    config = GemmConfig(n, NVFP4.blocks(k) * NVFP4.block_size)
    func, tile = gemm(config), config.chosen_tile
    print(f"\nThe {_ARCH} GEMM for N = {n}, K = {k} and any M, in tiles of {tile.m}x{tile.n}x{tile.k}")
    issues = parse_issues(lower(func, _ARCH))
    if issues != tile.issues():
        raise RuntimeError("the generated CUDA does not follow the selector contract")
    print(f"  lowered:  all {len(issues)} MMAs of its main loop follow the selector contract", flush=True)
    kernel = compile_kernel(func, _ARCH)
    opcodes, used = count_opcodes(kernel.sass, modifiers=True), kernel.resources
    if not (mmas := sum(count for opcode, count in opcodes.items() if opcode.startswith("OMMA.SF"))):
        raise RuntimeError("the compiled kernel holds no OMMA.SF instruction")
    print(
        f"  compiled: {mmas} OMMA.SF in the SASS, {used.registers} registers, "
        f"{used.spill_bytes} bytes spilled, {used.shared_bytes:,} bytes of shared memory"
    )
    print("This demo does not run that kernel.")
