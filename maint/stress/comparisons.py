"""Compares what a call gives with what it should."""

from collections.abc import Sequence

import torch

import tl_blockscaled as bs

Result = torch.Tensor | bs.QuantizedTensor
Results = Result | Sequence[Result]


def listed(results: Results) -> list[Result]:
    return list(results) if isinstance(results, Sequence) else [results]


def have_same_bits(first: Results, second: Results) -> torch.Tensor:
    """Gives one bool on their device, without waiting for it."""
    pairs = zip(_stored_bytes(first), _stored_bytes(second), strict=True)
    return torch.stack([(ours == theirs).all() for ours, theirs in pairs]).all()


def exactly(actual: Result, expected: Result) -> None:
    assert have_same_bits(actual, expected), "the bytes differ from the CPU's"


def within(share: float, actual: Result, expected: Result) -> None:
    """Each float may be off by this share of the largest. Bytes, such as a cache's, must be the same."""
    if expected.dtype == torch.uint8:
        exactly(actual, expected)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=share * float(expected.abs().max()))


def in_norm(share: float, actual: Result, expected: Result) -> None:
    """This is for ops that quantize a sum. Another order of summing moves a few values across a tie."""
    ours, theirs = (
        each.float() if isinstance(each, torch.Tensor) else bs.dequantize(each) for each in (actual, expected)
    )
    error, size = (ours - theirs).norm(), theirs.norm()
    assert error <= share * size, f"the values differ from the CPU's by {error / size:.2g} of their norm"


def _stored_bytes(results: Results) -> list[torch.Tensor]:
    parts = []
    for each in listed(results):
        parts += [each] if isinstance(each, torch.Tensor) else [each.codes, each.scales, each.tensor_scale]
    return [part.contiguous().view(-1).view(torch.uint8) for part in parts if part is not None]
