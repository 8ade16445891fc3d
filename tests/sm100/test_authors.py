"""Authors' kernels run on SM100 from the source that serves every other GPU."""

import random
import runpy
from dataclasses import replace
from functools import partial

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.macros import test_loads as loads
from tests.macros.places import run
from tests.macros.sources import LOADS, exact
from tests.macros.test_pipeline import K, M, N, default_mma, kernel_of, operands
from tests.sm100.cases import ARCH, PAIRS, sampled, with_nan_padding
from tests.test_docs import samples_of
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule
from tl_blockscaled.testing import Place, lower, parse_issues
from tl_blockscaled.tiling import Tile

PLACE = Place(ARCH)


@sampled(
    ("page", "count"), [("docs/tutorial.md", 2)], [("docs/tutorial.md", None), ("docs/pipeline.md", None)]
)
def test_the_manuals_kernels_run_as_they_are_written(page, count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Place, "here", lambda: PLACE)
    names = {}
    for sample in [each for each in samples_of(page) if not each.needs_gpu][:count]:
        (file := tmp_path / f"{sample.line}.py").write_text(sample.code, encoding="utf-8")
        names = runpy.run_path(str(file), names, run_name="__main__")
        assert capsys.readouterr().out == (sample.output or "")
    assert ARCH in names["tile"].atom.archs


def draw(seed):
    """Takes the loads and schedules in turn, and draws the rest."""
    rng, schedules = random.Random(seed), (*loads.SCHEDULES, None, Schedule.persistent(4, cluster=2))
    while True:
        pair = rng.choice([*PAIRS, *[("nvfp4",) * 2, ("mxfp4",) * 2] * 9])
        sides = (128, rng.choice((8, 16, 32, 64, 128, 256)))[:: rng.choice((1, -1))]
        try:
            shape, warps = (*sides, rng.choice((64, 128, 192, 256, 512))), rng.choice(((2, 2), (4, 2)))
            tile = Tile(find_atom(ARCH, *pair), shape, warps, rng.choice((2, 3)))
        except ValueError:
            continue
        schedule = schedules[seed % len(schedules)]
        if tile.stages_beside(4 * tile.m * tile.n + 8192) >= 2:
            break
    kinds = LOADS[seed // len(schedules) % len(LOADS)], rng.choice((*LOADS, *["tile"] * 4))
    shape = rng.choice((21, 128, 150)), rng.choice((80, 128, 144)), rng.choice((352, 384, 400, 512))
    return loads.Case(ARCH, pair, tile, schedule, kinds, shape, rng.random() < 0.3, rng.random() < 0.3)


@sampled("seed", [10], range(70))
def test_any_load_gives_the_exact_product(seed):
    loads.check(draw(seed), PLACE)


def stays_in_tensor_memory(kernel):
    return "bs_add_register" not in lower(kernel, ARCH).source


@sampled("rows", [16], [128])
def test_two_accumulators_stay_in_tensor_memory_and_a_job_may_have_no_steps(rows):
    mma = default_mma(ARCH, rows=rows)
    stage, output = {"x": mma.a, "gate": mma.b, "up": mma.b}, Output(Epilogue("float32"), M, N)
    options = {"operands": stage, "accumulators": 2, "steps": lambda job: 2 * job.block_n}
    pipeline = Pipeline(mma, Schedule.persistent(1), (M, N, K), **options)

    @T.macro
    def load(X, SFX, W, SFW, stage, job, step):
        stage.x.load(X, SFX, job.block_m, step)
        stage.gate.load(W, SFW, job.block_n, step, batch=0)
        stage.up.load(W, SFW, job.block_n, step, batch=1)

    @T.macro
    def multiply(stage, gate, up):
        mma(stage.x, stage.gate, gate)
        mma(stage.x, stage.up, up)
        mma(stage.x, stage.gate, up)

    @T.macro
    def finish(out, job, gate, up):
        g, u = mma.read(gate), mma.read(up)
        for i, j in T.Parallel(*g.shape):
            g[i, j] = T.max(g[i, j], 0) - u[i, j]
        out.store(g, job)

    @T.prim_func
    def kernel(
        X: mma.a.codes(M, K), SFX: mma.a.scales(M, K), W: mma.b.codes((2, N), K), SFW: mma.b.scales((2, N), K)
    ):
        pipeline.run(partial(load, X, SFX, W, SFW), multiply, partial(finish, output.declare()))

    (arguments, x, w), y = operands(mma, channels=(2, N)), torch.full((M, N), torch.nan)
    run(PLACE, kernel, *arguments, *output.arguments(y))
    assert torch.equal(y.double(), ((x @ w[0].T).relu() - x @ (w[0] + w[1]).T) * (torch.arange(N) >= 128))
    assert stays_in_tensor_memory(kernel)


def test_a_step_that_branches_adds_its_products_in_registers():
    mma, output = default_mma(ARCH), Output(Epilogue("float32"), M, N)
    pipeline = Pipeline(mma, Schedule.persistent(1), (M, N, K))

    @T.macro
    def multiply(stage, acc):
        if stage.step != 1:
            mma(stage.a, stage.b, acc)

    (arguments, x, w), y = operands(mma), output.empty("cpu")
    kernel = kernel_of(mma, lambda load: pipeline.run(load, multiply, output.declare()))
    run(PLACE, kernel, *arguments, *output.arguments(y))
    assert torch.equal(y.double(), (x * (torch.arange(K) < mma.tile.k)) @ w.T)
    assert parse_issues(lower(kernel, ARCH)) == mma.tile.issues()


@sampled("rows", [], (32, 128))
def test_a_finish_may_have_a_product_of_its_own(rows):
    mma = BlockMma(Tile(find_atom(ARCH, "mxfp4", "mxfp4"), (rows, 128, 256)))
    pipeline, output = Pipeline(mma, Schedule.persistent(2), (M, N, K)), Output(Epilogue("float32"), M, N)

    @T.macro
    def finish(A, SFA, B, SFB, out, job, acc):
        a, b, again, sums = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator(), mma.read(acc)
        a.load(A, SFA, job.block_m, 0)
        b.load(B, SFB, job.block_n, 0)
        mma(a, b, again)
        for i, j in T.Parallel(*sums.shape):
            sums[i, j] -= again[i, j]
        out.store(sums, job)

    (arguments, x, w), y = operands(mma), output.empty("cpu")
    kernel = kernel_of(
        mma, lambda load: pipeline.run(load, None, partial(finish, *load.args, output.declare()))
    )
    run(PLACE, kernel, *arguments, *output.arguments(y))
    assert torch.equal(y.double(), x[:, 256:] @ w[:, 256:].T)


@sampled("format", [], ("nvfp4", "mxfp4", "mxfp6_e2m3"))
def test_a_staged_operand_serves_again_and_gives_back_its_values(format):
    """Its rows start inside a chunk of scales, and its K ends inside one."""
    atom, k = find_atom(ARCH, format, "nvfp4" if format == "nvfp4" else "mxfp8"), 96
    mma = BlockMma(Tile(atom, (16, 128, 128)))

    @T.prim_func
    def kernel(
        A: mma.a.codes(64, k),
        SFA: mma.a.scales(64, k),
        B: mma.b.codes(128, k),
        SFB: mma.b.scales(128, k),
        C: T.Tensor((16, 128), "float32"),
        Values: T.Tensor((16, 128), "float32"),
    ):
        with T.Kernel(1, threads=mma.tile.threads):
            a, b, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
            values = T.alloc_fragment((16, 128), "float32")
            a.load(A, SFA, 3, 0)
            b.load(B, SFB, 0, 0)
            mma(a, b, acc)
            mma(a, b, acc)
            a.dequantize(values)
            T.copy(acc, C)
            T.copy(values, Values)

    (a, x), (b, w) = exact(format, (64,), k, 1), exact(atom.b.name, (128,), k, 2)
    (a, b), c, values = map(with_nan_padding, (a, b)), torch.empty(16, 128), torch.empty(16, 128)
    run(PLACE, kernel, a.codes, a.scales, b.codes, b.scales, c, values)
    assert torch.equal(c.double(), 2 * x[48:] @ w.T)
    assert torch.equal(values.double(), torch.nn.functional.pad(x[48:], (0, 128 - k)))


@pytest.mark.parametrize(("shape", "blocks"), [((128, 128, 64), 1), ((64, 128, 64), 2)])
def test_an_sm_holds_no_more_blocks_of_clusters_than_its_tensor_memory_serves(shape, blocks):
    """A block that waited for columns could keep two clusters waiting for each other."""
    mma = BlockMma(replace(Tile(find_atom(ARCH, bs.NVFP4, bs.NVFP4), shape), stages=1))
    pipeline, output = Pipeline(mma, Schedule.cluster(2), (M, N, K)), Output(Epilogue(), M, N)
    lowered = lower(kernel_of(mma, lambda load: pipeline.run(load, None, output.declare())), ARCH)
    assert f", {512 // blocks});" in next(line for line in lowered.source.splitlines() if "alloc((" in line)
    assert 228 * 1024 // (lowered.shared_bytes + 1024) <= blocks
