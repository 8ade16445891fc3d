"""A pipeline with experts finds its tiles from any counts, and may gather its rows."""

import random
from functools import cache, partial

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.oracles.products import exact_in, exact_operand
from tl_blockscaled import emulate
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule
from tl_blockscaled.tiling import Tile

TOKENS, M, N, K, EXPERTS = 19, 150, 24, 256, 67
UNTOUCHED = 77.0


@cache
def gathering_gemm(arch):
    mma = BlockMma(
        Tile.default(find_atom(arch, "nvfp4", "mxfp4" if arch == "sm_90a" else "nvfp4", prepared=True), 32)
    )
    pipeline = Pipeline(mma, Schedule.persistent(3), (M, N, K), experts=EXPERTS)
    epilogue = Epilogue("float32", a_scale="per_row", gate=lambda gate, up: gate - 2 * up)
    output = Output(epilogue, M, N, experts=EXPERTS, clears_rest=False)

    @T.macro
    def load(X, SFX, W, SFW, Order, stage, job, step):
        stage.a.load_rows(X, SFX, lambda i: Order[job.row(i)], step)
        stage.b.load(W, SFW, job.block_n, step)

    @T.prim_func
    def kernel(
        X: mma.a.codes(TOKENS, K),
        SFX: mma.a.scales(TOKENS, K),
        W: mma.b.codes((EXPERTS, N), K),
        SFW: mma.b.scales((EXPERTS, N), K),
        Order: T.Tensor((M,), "int32"),
    ):
        pipeline.run(partial(load, X, SFX, W, SFW, Order), None, output.declare(Order))

    return emulate.build(kernel, arch), mma, output, pipeline


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
@pytest.mark.parametrize("seed", range(4))
def test_any_counts_of_gathered_rows_with_their_own_scales(arch, seed):
    (kernel, mma, output, pipeline), rng = gathering_gemm(arch), random.Random(seed)
    x, x_values = exact_operand(TOKENS, K, seed, 2.0 ** (torch.arange(TOKENS) % 5))
    flat, w_values = exact_in(mma.tile.atom.b.format, EXPERTS * N, K, seed)
    parts = (each.unflatten(0, (EXPERTS, N)) for each in (flat.codes, flat.scale_bytes()))
    w, order = bs.QuantizedTensor.from_parts(*parts, flat.format), torch.randint(-1, TOKENS + 1, (M,))

    counts = [0] * EXPERTS
    for expert in rng.sample(range(EXPERTS - 1), 5):
        counts[expert] = rng.choice([1, 2, 9, 35, -3, -(2**40)])
    counts[-2:] = [(0, 4), (2**31 - 1, 2**31 - 1), (2**32, 1), (0, 0)][seed]
    y = torch.full((M, N // 2), UNTOUCHED)
    operands = *mma.a.arguments(x), *mma.b.arguments(w), order.int(), *output.arguments(y, x)
    kernel(*operands, *pipeline.arguments("cpu", torch.tensor(counts)))

    owners = [expert for expert, count in enumerate(counts) for _ in range(min(count, M))][:M]
    rows = torch.cat([x_values, torch.zeros(1, K)])[order[: len(owners)]]
    sums = torch.einsum("mk,mnk->mn", rows, w_values.view(EXPERTS, N, K)[owners])
    assert torch.equal(y[: len(owners)].double(), sums[:, 0::2] - 2 * sums[:, 1::2])
    assert (y[len(owners) :] == UNTOUCHED).all()


def test_the_count_of_a_lone_expert_may_be_a_column_of_a_table():
    mma = BlockMma(Tile.default(find_atom("sm_120a", "nvfp4", "nvfp4")))
    pipeline = Pipeline(mma, Schedule.per_tile(), (M, N, K), experts=1)
    (words,) = pipeline.arguments("cpu", torch.tensor([[7, 9]])[:, 0])
    assert words.tolist() == [7, 0]


def test_an_order_must_be_a_parameter_of_integers():
    output = Output(Epilogue(), M, N)
    with pytest.raises(TypeError, match="one integer for each row"):

        @T.prim_func
        def kernel(Order: T.Tensor((M,), "float32")):
            output.declare(Order)
