"""Two gloo processes give what one gives. Each runs this file, and they meet through a file."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tl_blockscaled as bs
from tests.formats.cases import normal
from tests.nn.mixtures import experts_of, routes
from tests.nn.ranks import as_a_rank, exit_codes_of_two_ranks
from tl_blockscaled.nn import ParallelExperts

RECIPES = [("nvfp4", None), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("int4", "fp8"), ("fp8", "fp8")]
RECIPES += [("fp8_block", "fp8_block"), ("uint4", None), (bs.formats.get_format("uint4", "row"),) * 2]


def layer(n, k, weights, activations):
    order = normal(k).argsort() if weights == "uint4" else None
    w = bs.quantize(normal(n, k, seed=n), weights)
    return bs.Linear(w, normal(n).requires_grad_(), activations, input_order=order)


def output_and_gradient(model, k):
    # The larger values lie in one process's share, so scales chosen apart would differ.
    x = (normal(2, 3, k) * torch.linspace(1, 5, k)).requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y, x, normal(*y.shape))


def assert_same(parallel, whole, k):
    for ours, wanted in zip(output_and_gradient(parallel, k), output_and_gradient(whole, k), strict=True):
        assert (ours - wanted).abs().max() < 1e-5 * wanted.abs().max(), whole


def check_in_this_process():
    for recipe in RECIPES:
        up, down = layer(256, 512, *recipe), layer(33, 256, *recipe)
        column, row = bs.ColumnParallelLinear(up), bs.RowParallelLinear(up)
        assert (column.weight.shape, row.weight.shape) == ((128, 512), (256, 256))
        assert_same(column, up, 512)
        assert_same(row, up, 512)
        pair = torch.nn.Sequential(
            bs.ColumnParallelLinear(up, gather_output=False),
            torch.nn.ReLU(),
            bs.RowParallelLinear(down, split_input=False),
        )
        assert_same(pair, torch.nn.Sequential(up, torch.nn.ReLU(), down), 512)
    for recipe in (("mxfp4", None), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8", "fp8")):
        (rotated := layer(256, 512, *recipe)).input_rotation = 64
        assert_same(bs.ColumnParallelLinear(rotated), rotated, 512)
        assert_same(bs.RowParallelLinear(rotated), rotated, 512)
    with pytest.raises(ValueError, match="33 output features do not divide among 2"):
        bs.ColumnParallelLinear(down)
    with pytest.raises(ValueError, match=r"48 input features .* whole blocks of 16"):
        bs.RowParallelLinear(layer(8, 48, "nvfp4", None))
    with pytest.raises(ValueError, match="split_input=False"):
        row(normal(2, 256))


def mixed(experts, x, ids, weights):
    """The output, and the gradients of the tokens, the routing weights and the biases."""
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = experts(x, ids, weights)
    return y, *torch.autograd.grad(y, (x, weights, *experts.parameters()), x.detach().cos())


def check_experts_in_this_process():
    rank = dist.get_rank()
    for count, activations in ((4, None), (5, "nvfp4"), (3, "mxfp8"), (2, None)):
        whole = experts_of(count, "nvfp4", activations, count=count)
        own = slice(*(0, count // 2, count)[rank : rank + 2])
        x, ids, weights = routes(count, 9, count)
        ids[0], ids[1, 0] = -1, count
        for each in (ids, torch.zeros_like(ids)):
            y, to_x, to_weights, *to_biases = mixed(whole, x, each, weights)
            # Process 1 has none of the tokens in the last case.
            for same_tokens, cut in ((True, None), (False, 4), (False, 9)):
                rows = slice(None) if same_tokens else slice(*(0, cut, 9)[rank : rank + 2])
                share = ParallelExperts(whole, same_tokens=same_tokens)
                assert share.gate_up.shape[0] == len(range(count)[own])
                wanted = y[rows], to_x[rows], to_weights[rows], *(bias[own] for bias in to_biases)
                torch.testing.assert_close(
                    mixed(share, x[rows], each[rows], weights[rows]), wanted, rtol=1e-4, atol=1e-4
                )
    with pytest.raises(ValueError, match="1 experts are too few for 2"):
        ParallelExperts(experts_of(0, count=1))
    with pytest.raises(TypeError, match="save before splitting"):
        bs.save(torch.nn.Sequential(share), Path(sys.argv[1]).with_name("saved"))


def test_two_processes_give_the_one_process_result(tmp_path):
    assert exit_codes_of_two_ranks("tests.nn.test_parallel", tmp_path) == [0, 0]


def test_a_process_group_is_asked_for():
    with pytest.raises(RuntimeError, match="init_process_group"):
        bs.RowParallelLinear(layer(8, 64, "nvfp4", None))


if __name__ == "__main__":
    with as_a_rank():
        check_in_this_process()
        check_experts_in_this_process()
