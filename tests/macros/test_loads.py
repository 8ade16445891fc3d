"""Crosses the kinds of load with products, tiles and schedules. TL_BLOCKSCALED_TEST_ALL=1 draws many more."""

import random
from functools import partial
from typing import NamedTuple

import pytest
import tilelang.language as T
import torch

from tests.macros.places import run
from tests.macros.sources import LOADS, Source
from tests.switch import RUN_ALL
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile

PAIRS = [
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("mxfp6_e3m2", "mxfp8"),
    ("bf16", "nvfp4"),
    ("f16", "nvfp4"),
    ("bf16", "mxfp4"),
    ("bf16", "int4"),
    ("fp8", "int4"),
    ("fp8", "fp8"),
]
PLACES = ("sm_120a", "sm_90a", "prepared", "sm_120a", "prepared", "gfx950", "gfx1201")
SCHEDULES = (Schedule.per_tile(), Schedule.persistent(2), Schedule.stream_k(4), Schedule.cluster(2), None)
PERSISTENT_CLUSTERS = (Schedule.persistent(2, cluster=2),) * 3 + (Schedule.persistent(7, cluster=3),) * 2


class Case(NamedTuple):
    arch: str
    pair: tuple
    tile: Tile
    schedule: Schedule | None
    """With none, the kernel is written with `T.Pipelined`."""
    loads: tuple
    shape: tuple
    is_k_dynamic: bool
    is_plain: bool

    def __str__(self):
        traits = ["dynamic k"] * self.is_k_dynamic + ["plain"] * self.is_plain
        how = self.schedule.kind if self.schedule else "pipelined"
        return "-".join((self.arch, self.tile.atom.kind, *self.pair, how, *self.loads, *traits))


def draw(seed, places=PLACES, schedules=SCHEDULES):
    """Takes the places, loads and schedules in turn, and draws the rest."""
    rng, place, schedule = random.Random(seed), places[seed % len(places)], schedules[seed % len(schedules)]
    arch = "sm_90a" if place == "prepared" else place
    while True:
        pair = rng.choice(PAIRS)
        atom = find_atom(arch, *pair, prepared=place == "prepared" and schedule is not None)
        shape = rng.choice((16, 32, 64, 128)), rng.choice((64, 128)), rng.choice((64, 128, 256))
        try:
            tile = Tile(atom, shape, rng.choice(((2, 2), (4, 1), (1, 4), (4, 2))), rng.choice((2, 3)))
            if schedule and schedule.ranks > 1 and (arch.startswith("gfx") or atom.kind == "decoding"):
                if schedule.is_persistent:
                    continue
                schedule = Schedule.stream_k(3)
            is_roomy = tile.most_stages > tile.stages
        except ValueError:
            continue
        if is_roomy:
            break
    others = ("tile", "batch") if atom.kind == "prepared" else LOADS
    loads = LOADS[seed % len(LOADS)], rng.choice(others)
    shape = rng.choice((21, 128, 150)), rng.choice((80, 128, 144)), rng.choice((352, 384, 400, 512))
    return Case(arch, pair, tile, schedule, loads, shape, rng.random() < 0.3, rng.random() < 0.3)


def gemm(case, a, b):
    """It stores whole tiles, and so shows what the loads gave past the edges, unless its finish is plain."""
    (m, n, k), tile, mma, K = case.shape, case.tile, BlockMma(case.tile), T.dynamic("K")
    k = K if case.is_k_dynamic else k
    (a_codes, a_scales, a_numbers), (b_codes, b_scales, b_numbers) = a.types(mma.a, k), b.types(mma.b, k)
    grid = -(-m // tile.m), -(-n // tile.n)
    pipeline = case.schedule and Pipeline(mma, case.schedule, (m, n, k))
    output = Output(Epilogue("float32"), m, n) if pipeline and case.is_plain else None

    def load(first, second, stage, job, step):
        a.stage(stage.a, *first, job.block_m, step)
        b.stage(stage.b, *second, job.block_n, step)

    @T.macro
    def finish(Y, job, acc):
        T.copy(mma.read(acc), Y[job.token, job.channel])

    @T.prim_func
    def kernel(
        A: a_codes,
        SFA: a_scales,
        NA: a_numbers,
        B: b_codes,
        SFB: b_scales,
        NB: b_numbers,
        Y: T.Tensor((grid[0] * tile.m, grid[1] * tile.n), "float32"),
        length: K,
    ):
        loads = partial(load, (A, SFA, NA), (B, SFB, NB))
        if output is not None:
            pipeline.run(loads, None, output.declare())
        elif pipeline is not None:
            pipeline.run(loads, lambda stage, acc: mma(stage.a, stage.b, acc), partial(finish, Y))
        else:
            with T.Kernel(*grid, threads=tile.threads) as (bm, bn):
                x, w, acc = mma.a.alloc_shared(), mma.b.alloc_shared(), mma.alloc_accumulator()
                for step in T.Pipelined(T.ceildiv(k, tile.k), num_stages=2):
                    a.stage(x, A, SFA, NA, bm, step)
                    b.stage(w, B, SFB, NB, bn, step)
                    mma(x, w, acc)
                T.copy(acc, Y[bm * tile.m, bn * tile.n])

    y = torch.full((grid[0] * tile.m, grid[1] * tile.n), torch.nan)
    results = output.arguments(y := torch.full((m, n), torch.nan)) if output else []
    whole = torch.empty(grid[0] * tile.m, grid[1] * tile.n) if output else y
    rest = pipeline.arguments("cpu") if pipeline else []
    return kernel, [*a.arguments(mma.a), *b.arguments(mma.b), whole, case.shape[2], *results, *rest], y


def without_row_scales(source):
    """No tile applies the scale of a whole row. The largest element of each row is two."""
    if getattr(source.stored, "format", None) is None or not source.stored.format.per_row:
        return source.values
    return source.values / (source.values.abs().amax(1, keepdim=True) / 2).clamp(min=2.0**-9)


def check(case, place):
    m, n, k = case.shape
    a, b = (
        Source.draw(*each, k, seed)
        for seed, each in enumerate(zip(case.loads, case.pair, (m, n), strict=True))
    )
    kernel, arguments, y = gemm(case, a, b)
    run(place, kernel, *arguments)
    expected = torch.zeros(y.shape, dtype=torch.float64)
    expected[:m, :n] = without_row_scales(a) @ without_row_scales(b).T
    assert torch.equal(y.double(), expected), case


@pytest.mark.parametrize("seed", range(210 if RUN_ALL else 14), ids=lambda seed: f"{seed}-{draw(seed)}")
def test_any_load_gives_the_exact_product(seed):
    check(case := draw(seed), Place(case.arch))


def draw_clustered(seed, places=("prepared", "sm_90a", "sm_120a", *["prepared", "sm_90a"] * 2)):
    return draw(seed, places, PERSISTENT_CLUSTERS)


@pytest.mark.parametrize(
    "seed", range(42 if RUN_ALL else 3), ids=lambda seed: f"{seed}-{draw_clustered(seed)}"
)
def test_any_load_gives_the_exact_product_in_persistent_clusters(seed):
    check(case := draw_clustered(seed), Place(case.arch))


@pytest.mark.parametrize("schedule", [Schedule.cluster(3), Schedule.persistent(3, cluster=3)])
def test_a_cluster_may_have_more_blocks_than_a_tile_has_steps(schedule):
    pair = "bf16", "mxfp4"
    tile = Tile(find_atom("sm_90a", *pair, prepared=True), (16, 64, 256))
    check(Case("sm_90a", pair, tile, schedule, ("tile", "tile"), (21, 80, 512), False, True), Place("sm_90a"))


@pytest.mark.parametrize("pair", [("mxfp6_e3m2", "mxfp8"), ("mxfp4", "mxfp8")])
def test_hopper_decodes_a_deep_tile_of_two_stored_operands(pair):
    tile = Tile(find_atom("sm_90a", *pair), (128, 64, 256), (4, 1))
    case = Case("sm_90a", pair, tile, Schedule.per_tile(), ("tile", "tile"), (150, 80, 512), False, False)
    check(case, Place("sm_90a"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_any_load_gives_the_exact_product_in_persistent_clusters_on_a_gpu(seed):
    place = Place.here()
    if place.arch.startswith("gfx"):
        pytest.skip("AMD's GPUs have no clusters")
    check(draw_clustered(seed, (place.arch, *["prepared"] * 4 * (place.arch == "sm_90a"))), place)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(30))
def test_any_load_gives_the_exact_product_on_a_gpu(seed):
    place = Place.here()
    check(draw(seed, (place.arch,) * 3 + ("prepared" if place.arch == "sm_90a" else place.arch,) * 4), place)
