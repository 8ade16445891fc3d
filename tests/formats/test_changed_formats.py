"""A format that `dataclasses.replace` has changed gives the CPU's values in a kernel, or is refused."""

import pickle
from dataclasses import replace

import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import assert_same_bytes
from tl_blockscaled.atoms import find_atom, find_atoms
from tl_blockscaled.formats import E2M1, E4M3, E5M2, I4, UE8M0
from tl_blockscaled.interop import to_scaled_mm

X = torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
TOKENS = torch.eye(128)[::9]
"""Each sum is one weight, so it is exact."""

TAKEN = {
    "longer blocks": replace(bs.NVFP4, name="nvfp4_by_32", block_size=32),
    "another element under the same name": replace(bs.NVFP4, element=E4M3),
    "another scale under the same name": replace(bs.NVFP4, scale=UE8M0, rules=("floor",)),
    "blocks with a float scale": replace(bs.FP8, block_size=64),
}
REFUSED = {
    "its element type is new": replace(bs.MXFP4, element=replace(E2M1, exponent_bits=1, mantissa_bits=2)),
    "its scale type is new": replace(bs.NVFP4, scale=E5M2),
    "its block is no multiple of 16": replace(bs.MXFP4, block_size=4),
    "integers need a float scale": replace(bs.NVFP4, element=I4),
    "a whole row needs a float scale": replace(bs.MXFP8, block_size=0),
}


@pytest.mark.parametrize("format", TAKEN.values(), ids=TAKEN)
def test_kernels_give_the_cpus_values(format):
    w = bs.quantize(X, format)
    assert_same_bytes(bs.quantize(X, format, emulate="sm_90a"), w)
    out = bs.linear(TOKENS.bfloat16(), w, out_dtype=torch.float32, emulate="sm_90a")
    torch.testing.assert_close(out, TOKENS @ bs.dequantize(w).T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("format", [bs.UINT4, bs.MXFP4], ids=str)
def test_blocks_may_end_inside_a_threads_piece(format):
    w = bs.quantize(X * 2.0 ** (torch.arange(128) // 48), replace(format, block_size=48))
    out = bs.linear(TOKENS.bfloat16(), w, out_dtype=torch.float32, emulate="sm_120a")
    assert torch.equal(out, TOKENS @ bs.dequantize(w).T)


def test_sm120s_block_scaled_instruction_is_not_taken_for_its_name():
    a, w = (bs.quantize(x, TAKEN["another scale under the same name"]) for x in (TOKENS, X))
    out = bs.linear(a, w, out_dtype=torch.float32, emulate="sm_120a")
    assert torch.equal(out, TOKENS @ bs.dequantize(w).T)


@pytest.mark.parametrize(("reason", "format"), REFUSED.items(), ids=REFUSED)
def test_what_a_kernel_would_get_wrong_is_refused_with_the_reason(reason, format):
    w = bs.quantize(X, format)
    for call in (
        lambda: bs.quantize(X, format, emulate="sm_90a"),
        lambda: bs.dequantize(w, emulate="sm_90a"),
        lambda: bs.linear(X.bfloat16(), w, emulate="sm_120a"),
        lambda: bs.linear(X.bfloat16(), bs.quantize(X, "nvfp4"), out_format=format, emulate="sm_90a"),
    ):
        with pytest.raises(ValueError, match=reason):
            call()


@pytest.mark.parametrize("format", TAKEN.values(), ids=TAKEN)
def test_its_name_never_stands_for_it(format, tmp_path):
    w = bs.quantize(X, format)
    assert torch.equal(bs.dequantize(pickle.loads(pickle.dumps(w))), bs.dequantize(w))
    layer = bs.Linear(w.cpu())
    torch.testing.assert_close(layer(TOKENS), TOKENS @ bs.dequantize(w).T)
    assert torch.equal(torch.compile(bs.dequantize, backend="eager")(w), bs.dequantize(w))
    for call in (
        lambda: find_atoms("sm_120a", format, format),
        layer.state_dict,
        lambda: bs.save({"layer.weight": w}, tmp_path / "saved"),
        lambda: to_scaled_mm(w),
    ):
        with pytest.raises(ValueError, match="only a built-in format"):
            call()
    for atom in (find_atom("sm_120a", format, format), find_atom("gfx950", "bf16", format)):
        assert (atom.b.decoded, atom.b.scaling) == (format, None)
    with pytest.raises(ValueError, match="use built-in formats"):
        bs.linear(X.bfloat16(), w, emulate="gfx950")


def test_a_new_name_for_the_same_bits_gets_the_same_instruction():
    mine = replace(bs.NVFP4, name="mine")
    assert find_atom("sm_120a", mine, mine) == find_atom("sm_120a", "nvfp4", "nvfp4")
    assert "block-scaled" in bs.explain(bs.quantize(X, mine), bs.quantize(X, mine), arch="sm_120a").kernel
