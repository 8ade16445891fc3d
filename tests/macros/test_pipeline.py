import ast
import itertools
import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import tilelang.language as T
import torch
from tvm.tirx.script.builder import arg

import tl_blockscaled as bs
from tests.macros.places import GPU, HOPPER, SM120, place_of, run
from tests.macros.sources import exact
from tests.oracles.quantizer import quantized_values
from tl_blockscaled import emulate, macros
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.formats import FORMATS, Quantizer
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, QuantizedMatrix, Schedule
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.tiling import Tile
from tl_blockscaled.toolchain import ARCHS, compile_kernel

M, N, K = 70, 160, 512


def default_mma(arch, a="mxfp4", rows=32):
    return BlockMma(Tile.default(find_atom(arch, a, "mxfp4", prepared=True), rows))


def load_both(A, SFA, B, SFB, stage, job, step):
    stage.a.load(A, SFA, job.block_m, step, batch=job.batch)
    stage.b.load(B, SFB, job.block_n, step)


def kernel_of(mma, body, rows=M, channels=N, swapped=False):
    """`body(load)` appends any further parameters, and runs a pipeline."""
    a, b = (mma.b, mma.a) if swapped else (mma.a, mma.b)

    @T.prim_func
    def kernel(
        A: a.codes(rows, K), SFA: a.scales(rows, K), B: b.codes(channels, K), SFB: b.scales(channels, K)
    ):
        body(partial(load_both, A, SFA, B, SFB))

    return kernel


def operands(mma, rows=(M,), channels=(N,), a="mxfp4"):
    (x, x_values), (w, w_values) = exact(a, rows, K, 1), exact("mxfp4", channels, K, 2)
    return [*mma.a.arguments(x), *mma.b.arguments(w)], x_values, w_values


@pytest.mark.parametrize("emulate", [HOPPER, GPU])
def test_a_stage_holds_gate_and_up_and_a_cluster_adds_both(emulate):
    place = place_of(emulate)
    mma = default_mma(place.arch)
    tile, out = mma.tile, QuantizedMatrix(Quantizer("mxfp8", transposed=True), (M, N), place.arch)
    schedule = Schedule.persistent(4, cluster=2) if place.arch == "sm_90a" else Schedule.persistent(2)
    stage = {"x": mma.a, "gate": mma.b, "up": mma.b}
    pipeline = Pipeline(mma, schedule, (M, N, K), operands=stage, accumulators=2)

    @T.macro
    def load(X, SFX, W, SFW, stage, job, step):
        stage.x.load(X, SFX, job.block_m, step)
        stage.gate.load(W, SFW, job.block_n, step, batch=0)
        stage.up.load(W, SFW, job.block_n, step, batch=1)

    @T.macro
    def multiply(stage, gate, up):
        mma(stage.x, stage.gate, gate)
        mma(stage.x, stage.up, up)

    @T.macro
    def finish(Y, SFY, job, gate, up):
        g, u = mma.read(gate), mma.read(up)
        for i, j in T.Parallel(tile.m, tile.n):
            g[i, j] = T.max(g[i, j], 0) - u[i, j]
        out.quantize(g, Y, SFY, job.token, job.channel)

    @T.prim_func
    def kernel(
        X: mma.a.codes(M, K),
        SFX: mma.a.scales(M, K),
        W: mma.b.codes((2, N), K),
        SFW: mma.b.scales((2, N), K),
        Y: out.codes(),
        SFY: out.scales(),
    ):
        pipeline.run(partial(load, X, SFX, W, SFW), multiply, partial(finish, Y, SFY))

    (arguments, x, w), y = operands(mma, channels=(2, N)), out.empty("cpu")
    run(place, kernel, *arguments, y.codes, y.scales)
    expected = quantized_values(((x @ w[0].T).relu() - x @ w[1].T).float(), out.quantizer)
    np.testing.assert_array_equal(bs.dequantize(y), expected)


@cache
def clustered_kernel():
    """Two clusters of three blocks, and one block left over, take the tiles of any M."""
    mma, m = (
        BlockMma(Tile(find_atom("sm_90a", "bf16", "mxfp4", prepared=True), (16, 64, 128))),
        T.dynamic("M"),
    )
    pipeline, output = Pipeline(mma, Schedule.persistent(7, 3), (m, N, K)), Output(Epilogue("float32"), m, N)
    func = kernel_of(mma, lambda load: pipeline.run(load, None, output.declare()), m)
    return mma, output, emulate.build(func, "sm_90a")


def check_clustered(m, seed, edit=None):
    mma, output, kernel = clustered_kernel()
    (arguments, x, w), y = operands(mma, (m,), a="bf16"), torch.full((m, N), torch.nan)
    (kernel.edited(edit) if edit else kernel).run(*arguments, *output.arguments(y), seed=seed)
    assert torch.equal(y.double(), x @ w.T)


@pytest.mark.parametrize("m", [1, 40, 100])
def test_persistent_clusters_take_the_tiles_of_any_m_in_turn(m):
    check_clustered(m, seed=m)


@pytest.mark.parametrize("barrier", ["stored", "taken"])
def test_the_emulator_sees_that_a_cluster_needs_each_of_its_waits(barrier):
    wait = rf".*try_wait_in_cluster\(\(&\({barrier}.*"
    with pytest.raises(emulate.KernelFault, match="race"):
        check_clustered(100, 0, lambda source: re.sub(wait, "break;", source))


@pytest.mark.parametrize("emulate", [HOPPER, "gfx950", GPU])
def test_jobs_may_stop_early_and_steps_may_skip_their_product(emulate):
    """The first tile of tokens takes no step at all, and every job skips step 1."""
    place = place_of(emulate)
    mma = BlockMma(Tile(find_atom(place.arch, "bf16", "mxfp4", prepared=True), (32, 128, 128)))
    pipeline = Pipeline(mma, Schedule.persistent(1), (M, N, K), steps=lambda job: 3 * job.block_m)
    output = Output(Epilogue("float32"), M, N)

    @T.macro
    def multiply(stage, acc):
        if stage.step != 1:
            mma(stage.a, stage.b, acc)

    (arguments, x, w), y = operands(mma, a="bf16"), output.empty("cpu")
    kernel = kernel_of(mma, lambda load: pipeline.run(load, multiply, output.declare()))
    run(place, kernel, *arguments, *output.arguments(y))
    step = torch.arange(K) // 128
    assert torch.equal(y.double(), (x * ((step != 1) & (step < torch.arange(M)[:, None] // 32 * 3))) @ w.T)


@pytest.mark.parametrize("emulate", [SM120, HOPPER, GPU])
def test_a_finish_may_reduce_and_use_shared_memory_in_a_batch_with_stream_k(emulate):
    place = place_of(emulate)
    mma = default_mma(place.arch)
    tile, pipeline = mma.tile, Pipeline(mma, Schedule.stream_k(4), (M, 128, K), batch=2)
    quantizer = Quantizer("mxfp4", rounding="stochastic")
    output = Output(Epilogue(a_scale="per_row", residual="float32", out_format=quantizer), 2 * M, 128)

    @T.macro
    def finish(out, job, acc):
        sums, shared = mma.read(acc), T.alloc_shared((tile.m, tile.n), "float32")
        largest = T.alloc_fragment(tile.m, "float32")
        out.apply_scales_and_bias(sums, job)
        T.reduce_max(sums, largest)
        T.copy(sums, shared)
        for i, j in T.Parallel(tile.m, tile.n):
            sums[i, j] = shared[i, tile.n - 1 - j] - largest[i]
        out.store(sums, job, seed=5)

    def body(load):
        pipeline.run(load, None, partial(finish, output.declare()))

    (arguments, x, w), y = operands(mma, (2, M), (128,)), output.empty("cpu")
    scales, residual = 2.0 ** torch.randint(-2, 3, (2 * M,)), torch.randint(-9, 9, (2 * M, 128)).float()
    rest = *output.arguments(y, scales, residual=residual), *pipeline.arguments("cpu")
    run(place, kernel_of(mma, body, (2, M), 128), *arguments, *rest)
    sums = x.flatten(0, 1) @ w.T * scales[:, None]
    expected = (sums.flip(1) - sums.amax(1, keepdim=True) + residual).float()
    np.testing.assert_array_equal(bs.dequantize(y), quantized_values(expected, quantizer, seed=5))


def test_swapped_sums_are_read_with_a_row_for_each_token_of_an_expert():
    mma = BlockMma(Tile(find_atom("sm_120a", "mxfp4", "mxfp4"), (64, 16, 256), (4, 1)))
    pipeline = Pipeline(mma, Schedule.persistent(3), (M, N, K), experts=3, swapped=True)
    output, counts = Output(Epilogue("float32"), M, N, experts=3), torch.tensor([21, 0, 40])

    @T.macro
    def finish(out, job, acc):
        sums = mma.read(acc)
        for i, j in T.Parallel(16, 64):
            sums[i, j] += 100 * job.expert + job.row(i)
        out.store(sums, job)

    def body(load):
        pipeline.run(load, None, partial(finish, output.declare()))

    (arguments, x, w), y = operands(mma, channels=(3, N)), torch.full((M, N), torch.nan)
    kernel = kernel_of(mma, body, channels=(3, N), swapped=True)
    run(place_of("sm_120a"), kernel, *arguments, *output.arguments(y), *pipeline.arguments("cpu", counts))
    expected = torch.cat([x[:21] @ w[0].T, x[21:61] @ w[2].T + 200]) + torch.arange(61)[:, None]
    assert torch.equal(y.double(), torch.cat([expected, torch.zeros(M - 61, N)]))


@pytest.mark.parametrize("schedule", [Schedule.persistent(2), Schedule.persistent(4, cluster=2)])
def test_prepared_experts_may_share_strips_and_a_finish_may_scatter(schedule):
    mma, n, counts = default_mma("sm_90a", "bf16"), 72, torch.tensor([30, 0, 40])
    tile, pipeline = mma.tile, Pipeline(mma, schedule, (M, n, K), experts=3)

    @T.macro
    def finish(Y, job, acc):
        sums = mma.read(acc)
        for i, j in T.Parallel(tile.m, tile.n):
            if job.has_row(i) and job.has_column(j):
                T.atomic_add(Y[job.row(i) % 7, job.column + j], sums[i, j])

    def body(load):
        pipeline.run(load, None, partial(finish, arg("Y", T.Tensor((7, n), "float32"))))

    (arguments, x, w), y = operands(mma, channels=(3, n), a="bf16"), torch.zeros(7, n)
    run(
        place_of("sm_90a"),
        kernel_of(mma, body, channels=(3, n)),
        *arguments,
        y,
        *pipeline.arguments("cpu", counts),
    )
    assert torch.equal(y.double(), torch.cat([x[:30] @ w[0].T, x[30:] @ w[2].T]).view(10, 7, n).sum(0))


def test_a_quantized_matrix_takes_the_shape_of_a_buffer():
    matrix = QuantizedMatrix("mxfp4", T.Tensor((M, N), "float32").shape, "sm_120a")
    assert [int(size) for size in matrix.codes().shape] == [M, N // 2]


def test_prepared_weights_are_not_copied_again():
    operand = BlockMma(Tile.default(find_atom("sm_90a", "bf16", "nvfp4", prepared=True))).b
    w = exact("nvfp4", (48,), 128, 0)[0]
    prepared = RepackedTensor(w, torch.bfloat16)
    assert operand.arguments(prepared)[0] is prepared.strips
    assert torch.equal(operand.arguments(w)[0].view(torch.int32), prepared.strips.view(torch.int32))


def test_the_resources_count_the_registers_that_consumers_are_given():
    mma, output = (
        BlockMma(Tile.default(find_atom("sm_90a", "bf16", "mxfp4", prepared=True))),
        Output(Epilogue(), M, N),
    )
    pipeline = Pipeline(mma, Schedule.persistent(2), (M, N, K))
    kernel = compile_kernel(kernel_of(mma, lambda load: pipeline.run(load, None, output.declare())), "sm_90a")
    assert "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xe8" in kernel.sass
    assert kernel.resources.registers == 0xE8


@pytest.mark.parametrize(
    ("arch", "m", "schedule"),
    [
        ("sm_90a", 4096, Schedule.persistent(132)),
        ("sm_90a", 16, Schedule.persistent(132, cluster=2)),
        ("sm_90a", 128, Schedule.stream_k(132)),
        ("sm_120a", 16, Schedule.stream_k(132)),
    ],
)
def test_the_default_schedule_cuts_k_only_for_few_tiles(arch, m, schedule):
    assert Schedule.default(default_mma(arch, rows=m).tile, (m, 4096, 4096), 132) == schedule


@pytest.mark.parametrize("arch", ARCHS)
def test_every_product_has_a_default_tile_that_covers_the_rows_or_is_full(arch):
    names = list(FORMATS)
    for a, b, prepared, m in itertools.product(("bf16", "f16", *names), names, (False, True), (1, 40, 999)):
        assert Tile.default(find_atom(arch, a, b, prepared=prepared), m).m == {1: 16, 40: 64, 999: 128}[m]


def private_macros_in(*patterns):
    """Gives the modules and names that those files of `kernels` import, beyond the public macros."""
    paths = [path for each in patterns for path in (Path(bs.__file__).parent / "kernels").glob(each)]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and "macros" in (node.module or "")]
    found = {(node.module, alias.name) for node in imports for alias in node.names}
    assert ("macros", "Pipeline") in found
    return found - {("macros", name) for name in macros.__all__}


def test_the_block_gemm_and_its_adapters_import_only_public_macros():
    assert private_macros_in("gemm/block.py", "sm120.py", "amd.py", "epilogue.py") == set()


def test_attention_adds_only_plain_tilelang_to_the_public_macros():
    """These helpers know no format and no instruction, so an author could write each in a few lines."""
    private = private_macros_in("attention/prefill*.py", "attention/decode*.py", "attention/merge.py")
    beyond = {name for module, name in private if module not in ("macros.bits", "macros.passes")}
    assert beyond == {"wait_for_inputs"}


MMA, PREPARED = default_mma("sm_120a"), default_mma("sm_90a")
OTHER = BlockMma(replace(MMA.tile, shape=(32, 64, 128)))


def traced(load=None, multiply=None, finish=None, start=None, mma=MMA, output=None, schedule=None, **options):
    """`load` also gets the usual one, and `finish` the output."""
    pipeline = Pipeline(mma, schedule or Schedule.persistent(2), (M, N, K), **options)

    def body(usual):
        out = (output or Output(Epilogue(), M, N)).declare()
        pipeline.run(
            partial(load, usual) if load else usual, multiply, partial(finish, out) if finish else out, start
        )

    return kernel_of(mma, body)


def only_a(usual, stage, job, step):
    stage.a.load(*usual.args[:2], job.block_m, step)


def gathers_weights(usual, stage, job, step):
    stage.b.load_rows(*usual.args[2:], lambda i: i, step)


def product(stage, acc):
    MMA(stage.a, stage.b, acc)


def quantizes_whole_tiles(out, job, acc):
    QuantizedMatrix("mxfp8", (M, N), "sm_120a").quantize(acc, out.out, out.out, job.token, job.column)


SIX_BITS = BlockMma(Tile(find_atom("sm_120a", "mxfp6_e3m2", "mxfp6_e2m3"), (128, 32, 128)))
MISUSES = {
    "declared as if not swapped": (lambda: traced(mma=SIX_BITS, swapped=True), "the tokens by mma.b"),
    "multiplied as if not swapped": (
        lambda: traced(multiply=product, swapped=True),
        r"takes mma\(stage.b, stage.a, acc\)",
    ),
    "whole tiles of experts": (
        lambda: traced(finish=quantizes_whole_tiles, experts=2),
        "overwrite other experts' rows",
    ),
    "quantized unread": (lambda: traced(finish=quantizes_whole_tiles), r"mma.read\(acc\) gives"),
    "a batch of matrices": (lambda: QuantizedMatrix("mxfp8", (2, M, N), "sm_120a"), "shape must be"),
    "floats as weights": (lambda: find_atom("sm_120a", "nvfp4", "bf16"), "there is bf16 by nvfp4"),
    "never loaded": (lambda: traced(only_a, product), "operand b is multiplied before its `load`"),
    "never loaded, by default": (lambda: traced(only_a), "operand b is multiplied before its `load`"),
    "never loaded, on AMD": (lambda: traced(only_a, mma=default_mma("gfx950")), "b is multiplied before"),
    "read in load": (lambda: traced(lambda _, stage, *rest: product(stage, None)), "read before its load"),
    "loaded in multiply": (
        lambda: traced(multiply=lambda stage, _: stage.a.quantize(None)),
        "load it in the `load` macro",
    ),
    "swapped operands": (
        lambda: traced(multiply=lambda stage, acc: MMA(stage.b, stage.a, acc)),
        "operand a must come from .* this is operand b of a 32x128x256 tile",
    ),
    "another tile's operands": (
        lambda: traced(multiply=lambda stage, acc: OTHER(stage.a, stage.b, acc)),
        "operand a must come from",
    ),
    "another's parameters": (
        lambda: traced(lambda usual, stage, *_: stage.a.load(usual.args[0], usual.args[2], 0, 0)),
        r"declare B as mma.a.scales",
    ),
    "no such operand": (lambda: traced(multiply=lambda stage, _: stage.w), "no operand 'w'; it has a, b"),
    "read too early": (lambda: traced(multiply=lambda _, acc: MMA.read(acc)), "only in `finish`"),
    "not read": (lambda: traced(finish=lambda out, job, acc: out.store(acc, job)), r"mma.read\(acc\) gives"),
    "scales forgotten": (
        lambda: traced(
            finish=lambda out, job, acc: out.store(MMA.read(acc), job),
            output=Output(Epilogue(bias="float32"), M, N),
        ),
        "call apply_scales_and_bias",
    ),
    "another N": (lambda: traced(output=Output(Epilogue(), M, 2 * N)), "n=320 .* Pipeline 160"),
    "another M": (lambda: traced(output=Output(Epilogue(), M + 1, N)), "71 rows, and the Pipeline gives 70"),
    "too large": (
        lambda: traced(multiply=product, operands={"a": MMA.a} | dict.fromkeys("bcdefg", MMA.b)),
        "needs 1 x 109,568 bytes .* use a smaller tile",
    ),
    "other threads": (
        lambda: traced(operands={"a": BlockMma(Tile(MMA.tile.atom)).a}),
        "'a' is for 128 threads .* for 256",
    ),
    "state in a cut": (
        lambda: traced(start=print, schedule=Schedule.stream_k(2)),
        "not what `start` returns",
    ),
    "cluster on AMD": (
        lambda: traced(mma=default_mma("gfx950"), schedule=Schedule.cluster(2)),
        "no cluster schedule",
    ),
    "persistent clusters on AMD": (
        lambda: traced(mma=default_mma("gfx950"), schedule=Schedule.persistent(4, cluster=2)),
        "no cluster schedule",
    ),
    "a cluster too large": (lambda: Schedule.persistent(132, cluster=9), "at most 8 blocks"),
    "too few blocks for a cluster": (lambda: Schedule.persistent(1, cluster=2), "schedule's 1, not 2"),
    "gathered strips": (
        lambda: traced(gathers_weights, mma=PREPARED),
        "prepared weights are loaded in whole",
    ),
    "a buffer for rows": (
        lambda: traced(lambda usual, stage, *_: stage.a.load_rows(*usual.args[:2], usual.args[0], 0)),
        "row_of must be a function",
    ),
    "no batch axes": (
        lambda: traced(batch=(2, 3), output=Output(Epilogue(), 6 * M, N)),
        "batch has 2 indices",
    ),
    "K from nowhere": (
        lambda: kernel_of(
            MMA, lambda load: Pipeline(MMA, Schedule(), (M, N, T.dynamic("K"))).run(load, None, print)
        ),
        "no parameter gives the dynamic K",
    ),
    "no blocks": (lambda: Schedule.persistent(0), "blocks must be a positive int"),
    "another format": (
        lambda: MMA.a.arguments(bs.quantize(torch.ones(4, 32), "mxfp8")),
        "takes MXFP4, not MXFP8",
    ),
    "no bias": (
        lambda: Output(Epilogue(bias="float32"), M, N).arguments(torch.empty(M, N)),
        "bias='float32', so give one",
    ),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse_is_refused_with_its_cause_before_anything_is_compiled(name):
    misuse, message = MISUSES[name]
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        misuse()
