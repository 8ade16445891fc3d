"""The one SM120 GEMM on every block-scaled atom. A seeded sample, or all with TL_BLOCKSCALED_TEST_ALL=1."""

import itertools
import random
import re
from dataclasses import replace

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles import operands, sm120
from tests.oracles.products import exact_in
from tests.switch import RUN_ALL
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.backends.sm120 import supports
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.kernels.epilogue import Epilogue
from tl_blockscaled.kernels.sm120 import GemmConfig, gemm
from tl_blockscaled.testing import SourceError, count_opcodes, lower, main_loop, parse_issues
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import compile_kernel

FP4 = [("mxf4nvf4", "nvfp4", "nvfp4"), ("mxf4", "mxfp4", "mxfp4")]
# Each format once on either side.
SHUFFLED = list(zip(operands.MX, random.Random(3).sample(operands.MX, 5), strict=True))
SAMPLE = FP4 + [("mxf8f6f4", a, w) for a, w in SHUFFLED]
ALL = [*FP4, ("mxf4nvf4", "mxfp4", "mxfp4"), *itertools.product(["mxf8f6f4"], operands.MX, operands.MX)]

# Both end inside a tile and inside a word of scales. TMA cannot load an odd number of 6-bit blocks.
EVEN_K, ODD_K = 567, 659
FULL_EPILOGUE = Epilogue("float16", "per_row", "per_row", "bfloat16")


def cases(sample, everything):
    return pytest.mark.parametrize(
        "case", everything if RUN_ALL else sample, ids=lambda case: "-".join(map(str, case))
    )


def with_ks(atoms):
    return [(*atom, k) for atom in atoms for k in (EVEN_K, ODD_K)]


def config_of(kind, a, w, k, n=136, **options):
    config = GemmConfig(n, k, a=FORMATS[a], w=FORMATS[w], **options)
    if config.chosen_tile.atom.kind == kind:
        return config
    return replace(config, tile=Tile(find_atom("sm_120a", a, w, kind=kind), warps=(4, 2)))


def operand(name, rows, k, seed):
    """Codes, scales in chunks with NaN in all their padding, and values."""
    codes, scales, values = operands.scaled(name, rows, k, seed)
    width = -(-scales.shape[1] // 4) * 4
    chunks = torch.full((-(-rows // 128) * 128 * width,), 0xFF, dtype=torch.uint8)
    chunks[sm120.chunk_offset(torch.arange(rows)[:, None], torch.arange(scales.shape[1]), width)] = scales
    return codes, chunks, values


def check_product(config, m, device="cpu"):
    *a, a_values = operand(config.a.name, m, config.k, seed=1)
    *w, w_values = operand(config.w.name, config.n, config.k, seed=2)
    out, kernel = torch.full((m, config.n), -1.0, device=device), emulate.build(gemm(config), "sm_120a")
    kernel(*(tensor.to(device) for tensor in (*a, *w)), None, None, None, out)
    assert torch.equal(out.cpu().double(), a_values @ w_values.T)
    return kernel.source


def test_it_supports_the_pairs_that_the_hardware_has():
    found = {(a, w) for a, w in itertools.product(FORMATS, repeat=2) if supports(FORMATS[a], FORMATS[w])}
    assert found == {(a, w) for _, a, w in ALL}


@cases([(*atom, k) for atom, k in zip(SAMPLE, itertools.cycle((EVEN_K, ODD_K)))], with_ks(ALL))
def test_the_product_is_exact_and_the_source_follows_the_contract(case):
    kind, a, w, k = case
    config = config_of(*case, epilogue=Epilogue("float32"))
    source, tile = check_product(config, m=130), config.chosen_tile
    issues = parse_issues(source)
    assert issues == tile.issues()
    sm120.check_issues(issues, tile.shape)
    assert f"kind::{kind}." in issues[0].instruction
    tma = k == EVEN_K or "mxfp6" not in a + w
    assert ("bs_copy_async<8>(" not in source) == config.uses_tma == tma
    assert "tl::tma_load" in source or not tma


@pytest.mark.parametrize(
    ("a", "w", "k", "tile"),
    [
        ("mxfp8", "mxfp6_e2m3", 5, {"shape": (16, 16, 128), "warps": (1, 1)}),
        ("mxfp6_e3m2", "mxfp4", 448, {"shape": (32, 64, 256), "warps": (2, 2), "order": "serpentine"}),
        ("mxfp8_e5m2", "mxfp8", 800, {"shape": (64, 32, 384), "warps": (1, 2)}),
    ],
    ids=str,
)
def test_other_tiles_are_exact(a, w, k, tile):
    tile = Tile(find_atom("sm_120a", a, w), **tile)
    source = check_product(GemmConfig(70, k, epilogue=Epilogue("float32"), tile=tile), m=65)
    assert parse_issues(source) == tile.issues()


@pytest.mark.gpu
@cases(
    [
        ("mxf4", "mxfp4", "mxfp4", EVEN_K),
        ("mxf8f6f4", "mxfp8", "mxfp8_e5m2", ODD_K),
        *with_ks([("mxf8f6f4", "mxfp4", "mxfp6_e3m2")]),
    ],
    with_ks(ALL),
)
def test_the_product_is_exact_on_the_gpu_with_the_instruction_in_software(case):
    check_product(config_of(*case, epilogue=Epilogue("float32")), m=130, device="cuda")


@cases(
    [
        ("mxf4", "mxfp4", "mxfp4", 4096, "sm_121a"),
        ("mxf8f6f4", "mxfp8", "mxfp8_e5m2", 4128, "sm_120a"),
        ("mxf8f6f4", "mxfp6_e2m3", "mxfp6_e3m2", 4128, "sm_120a"),
    ],
    [(*atom, 4096, "sm_120a") for atom in ALL] + [(*atom, 4128, "sm_121a") for atom in SAMPLE],
)
def test_it_compiles_to_the_real_instruction_and_fits(case):
    kind, a, w, k, arch = case
    kernel = compile_kernel(gemm(config_of(kind, a, w, k, n=1001, epilogue=FULL_EPILOGUE)), arch)
    types = ".".join("E{}M{}".format(*operands.FORMATS[name]) for name in (a, w))
    family, scale = (
        "QMMA.SF.16832" if kind == "mxf8f6f4" else "OMMA.SF.16864",
        "UE4M3.4X" if a == "nvfp4" else "E8",
    )
    loop = main_loop(kernel.sass)
    assert {name for name in count_opcodes(loop, modifiers=True) if "MMA" in name} == {
        f"{family}.F32.{types}.{scale}"
    }
    if "SYNCS.ARRIVE" in loop:
        # The compiler may put two turns in the loop. Each reads its stage only while it holds it.
        events = "".join(re.findall("TRYWAIT|LDS|SYNCS.ARRIVE", loop))
        assert re.fullmatch("(TRYWAIT(LDS)+SYNCS.ARRIVE)+", events)
    assert kernel.resources.spill_bytes == 0
    assert kernel.resources.shared_bytes <= 101_376


@pytest.fixture(scope="module")
def widening():
    tile = Tile(find_atom("sm_120a", "mxfp4", "mxfp6_e2m3"), (32, 32, 128))
    source = lower(gemm(GemmConfig(32, 256, tile=tile)), "sm_120a").source
    assert parse_issues(source) == tile.issues()
    return tile, source


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"(= bs_widen6\(.*)\]\)\), \(&", r"\1 ^ 4])), (&"),
        (r"(= bs_widen6\(.*, \(&.*)\]\)\)", r"\1 ^ 16]))"),
        (r"(bs_mma_\w+\(\(.*), 1, (\d, 1, \d\);)", r"\1, 0, \2"),
    ],
    ids=["first word", "second word", "byte id"],
)
def test_a_fault_in_a_widened_load_or_a_selector_fails_both_checks(widening, pattern, replacement):
    tile, source = widening
    issues = parse_issues(re.sub(pattern, replacement, source, count=1))
    assert issues != tile.issues()
    with pytest.raises(sm120.WrongOperand):
        sm120.check_issues(issues, tile.shape)


def test_the_contract_holds_the_types_and_the_place_of_a_code_in_its_byte(widening):
    tile, source = widening
    assert parse_issues(source.replace(".e2m1.e2m3.", ".e2m1.e3m2.")) != tile.issues()
    with pytest.raises(SourceError, match="takes A's e2m1 codes as 4 bits from bit 2 of a byte"):
        parse_issues(source.replace("<< (uint)2", "<< (uint)0"))


def test_a_config_refuses_formats_that_no_atom_or_not_its_tile_takes():
    with pytest.raises(ValueError, match=r"no atom multiplies nvfp4 by mxfp4.*nvfp4 goes with nvfp4"):
        GemmConfig(8, 64, w=FORMATS["mxfp4"])
    with pytest.raises(ValueError, match="does not take mxfp8 x mxfp4"):
        GemmConfig(8, 64, tile=Tile(find_atom("sm_120a", "mxfp4", "mxfp4")), a=FORMATS["mxfp8"])


def test_linear_gives_every_legal_pair_and_no_other_to_this_kernel():
    legal = {(a, w) for _, a, w in ALL}
    quantized = {name: bs.quantize(torch.ones(4, 128), name) for name in FORMATS}
    for a, w in itertools.product(FORMATS, repeat=2):
        told = bs.explain(quantized[a], quantized[w], arch="sm_120a")
        assert ("block-scaled" in told.kernel) == ((a, w) in legal), (a, w)
        assert not ((a, w) in legal and told.extra_steps)


@pytest.mark.parametrize(
    ("a_name", "w_name", "k"), [("mxfp4", "mxfp4", ODD_K), ("mxfp8", "mxfp6_e3m2", EVEN_K)]
)
def test_linear_is_exact_in_emulation(a_name, w_name, k):
    (a, a_values), (w, w_values) = exact_in(a_name, 5, k, seed=1), exact_in(w_name, 136, k, seed=2)
    out = bs.linear(a, w, out_dtype=torch.float32, emulate="sm_120a")
    assert torch.equal(out.double(), a_values @ w_values.T)
