"""`linear` on the pairs that SM120's block-scaled instruction does not take."""

import itertools
import json

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.formats.cases import assert_as_the_oracle_says
from tests.oracles import rules
from tests.oracles.products import exact_activations, exact_in
from tl_blockscaled.backends.gemm import backend_for
from tl_blockscaled.formats import FORMATS, get_format
from tl_blockscaled.ops.arguments import GemmArguments, formula_of
from tl_blockscaled.ops.call import Pin, run_gemm
from tl_blockscaled.runtime import Target
from tl_blockscaled.testing import count_opcodes, main_loop

BF16, F16 = torch.bfloat16, torch.float16
ROWS = get_format("uint4", "row")
INTEGERS = [get_format(*each) for each in itertools.product(("int4", "uint4"), (32, 64, "row"), (BF16, F16))]


def tokens(kind, m, k):
    return (exact_activations if isinstance(kind, torch.dtype) else exact_in)(kind, m, k, seed=1)


def on_tile(given, width, schedule="persistent", arch="sm_120a"):
    """Runs the tile of that many tokens. Four SMs give each block several tiles, and leave some to cut."""
    target = Target(arch, 4, emulated=True)
    (config,) = (
        each
        for each in backend_for(given.spec(), target).candidates(given.m)
        if hasattr(each, "tile") and (each.tile.m, each.schedule.kind) == (width, schedule)
    )
    return run_gemm(given, Pin(target, config))


@pytest.mark.parametrize("arch", ["sm_120a", "sm_121a"])
def test_no_weights_are_expanded_and_many_tokens_take_a_wide_tile(arch):
    for format in (*FORMATS.values(), *INTEGERS):
        w = bs.quantize(torch.ones(1024, 128), format)
        for dtype, m in itertools.product((BF16, F16), (1, 4096)):
            said = bs.explain(torch.ones(m, 128, dtype=dtype), w, arch=arch)
            assert not any("weights" in step for step in said.extra_steps), said
            assert m == 1 or ("decoding tiles" in said.kernel and int(said.tile.split("x")[0]) >= 64), said


def test_formats_that_e4m3_holds_go_to_the_fp8_cores_with_no_extra_step():
    operands = [bs.quantize(torch.ones(4, 128), each) for each in ("fp8", "fp8_block", "int4", "uint4", ROWS)]
    for a, w in itertools.product(operands, repeat=2):
        said = bs.explain(a, w, arch="sm_120a")
        assert (said.kernel.split()[0], said.extra_steps) == ("e4m3", ())


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(BF16, "nvfp4"), (F16, "nvfp4"), (BF16, "mxfp6_e2m3"), (BF16, "mxfp6_e3m2"), (BF16, "mxfp8_e5m2")],
    ids=str,
)
def test_every_code_is_decoded_exactly_at_every_place_of_a_piece(dtype, name):
    """Each token picks out one weight. NVFP4's rows have every scale."""
    bits, row = get_format(name).element.bits, np.arange(256)[:, None]
    codes = ((row + np.arange(32)) % 2**bits).astype(np.uint8)
    packed = np.packbits((codes[..., None] >> np.arange(bits) & 1).reshape(256, -1), -1, bitorder="little")
    scales = np.hstack([row // 2, 127 - row // 2]) if name == "nvfp4" else 30 + row % 190
    w = bs.QuantizedTensor.from_parts(torch.from_numpy(packed), torch.from_numpy(scales).byte(), name)
    out = on_tile(GemmArguments(torch.eye(32, dtype=dtype), w, None, torch.float32), 16)
    expected = torch.eye(32).double() @ torch.from_numpy(rules.values_of(w)).T
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "weights", "k", "width", "schedule"),
    [
        (F16, get_format("uint4", 32, F16), 203, 128, "stream_k"),
        ("nvfp4", "fp8_block", 410, 64, "persistent"),
        ("fp8_block", "fp8_block", 410, 128, "stream_k"),
        (ROWS, ROWS, 203, 32, "persistent"),
        (ROWS, get_format("uint4", "row", F16), 200, 16, "stream_k"),
    ],
    ids=str,
)
def test_ragged_products_are_exact(kind, weights, k, width, schedule):
    (a, a_values), (w, w_values) = tokens(kind, 2 * width + 5, k), exact_in(weights, 141, k, seed=0)
    out = on_tile(GemmArguments(a, w, None, torch.float32), width, schedule)
    assert torch.equal(out.double(), a_values @ w_values.T)


def test_amd_reads_the_zero_points_of_rows_in_place():
    (a, a_values), (w, w_values) = tokens(ROWS, 3, 203), exact_in(ROWS, 40, 203, seed=0)
    assert bs.explain(a, w, arch="gfx950").extra_steps == ()
    assert torch.equal(bs.linear(a, w, None, torch.float32, emulate="gfx950").double(), a_values @ w_values.T)


def test_gated_experts_with_a_residual_and_a_quantized_output_on_the_widest_tile():
    parts = [exact_in("uint4", 192, 300, seed) for seed in range(3)]
    (a, a_values), counts = tokens("fp8_block", 150, 300), torch.tensor([140, 0, 10])
    w, residual = bs.stack([q for q, _ in parts]), torch.randint(-8, 9, (150, 96)).bfloat16()
    fusion = formula_of(None, torch.maximum), residual, bs.MXFP8
    out = on_tile(GemmArguments(a, w, None, BF16, counts, *fusion), 128, "stream_k")
    sums = torch.cat([a_values[:140] @ parts[0][1].T, a_values[140:] @ parts[2][1].T])
    assert_as_the_oracle_says(out, sums.unflatten(1, (-1, 2)).amax(2) + residual, bs.Quantizer("mxfp8"))


def test_the_main_loop_spills_nothing_and_loads_four_matrices_at_a_time():
    gemm = bs.compile_gemm(n=4096, k=4096, a="fp8_block", w="uint4", arch="sm_120a")
    counts = count_opcodes(main_loop(gemm.sass))
    assert gemm.resources.spill_bytes == 0
    # A warp multiplies 32 x 64 x 128 bytes, and one LDSM brings 512.
    assert (gemm.tile.shape, counts["QMMA"], counts["LDSM"]) == ((128, 128, 128), 64, 24)


def test_old_winners_of_the_small_m_and_the_dense_gemm_are_still_read(tmp_path, monkeypatch):
    small = "8 tokens x 48 channels, K shared among 16 warps"
    key = {"arch": "sm_120a", "sms": 170, "emulated": False, "a": "bfloat16", "n": 272, "k": 128, "m": 200}
    entries = [
        key | {"w": "nvfp4", "pipeline": "16-bit, unpromoted, unprepared", "tile": f"{small}, 1 per SM"},
        key | {"w": "mxfp8", "tile": "128 tokens x 128 channels"},
    ]
    (path := tmp_path / "tuning.json").write_text(json.dumps({"version": 1, "entries": entries}))
    monkeypatch.setenv("TL_BLOCKSCALED_TUNING", str(path))
    a, w = torch.ones(200, 128, dtype=BF16), torch.ones(272, 128)
    assert bs.explain(a, bs.quantize(w, "nvfp4"), arch="sm_120a").tile == small
    assert "decoding tiles" in bs.explain(a, bs.quantize(w, "mxfp8"), arch="sm_120a").kernel
