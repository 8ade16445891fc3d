"""Two gloo processes train under DDP and FSDP2. Each runs this file, and they meet through a file."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import tl_blockscaled as bs
from tests.nn.ranks import as_a_rank, exit_codes_of_two_ranks

RECIPES = {"nvfp4": {}, "mxfp8": {}, "qat": {"weights": "mxfp4", "activations": "mxfp8"}}


def model_of(recipe):
    """No share of these weights is whole blocks."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(40, 51), torch.nn.GELU(), torch.nn.Linear(51, 24))
    return bs.convert_for_training(model, recipe, **RECIPES[recipe])


def gradients(call, model, x):
    torch.manual_seed(1)
    model.zero_grad()
    call(x).float().square().sum().backward()
    return [getattr(each.grad, "full_tensor", each.grad.clone)() for each in model.parameters()]


def of_both_ranks(own):
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    return both


def check_means(actual, own):
    for found, each in zip(actual, own, strict=True):
        first, second = of_both_ranks(each.float())
        torch.testing.assert_close(found, (first + second) / 2)


def sharded(model, **options):
    mesh = dist.init_device_mesh("cpu", (2,))
    for each in model[0], model[2], model:
        fully_shard(each, mesh=mesh, **options)
    return model


def check_recipe(recipe):
    x = torch.randn(17 + 6 * dist.get_rank(), 40, generator=torch.Generator().manual_seed(dist.get_rank()))
    plain = model_of(recipe)
    own = gradients(plain, plain, x)

    replica = torch.nn.parallel.DistributedDataParallel(model_of(recipe))
    for _ in range(2):
        check_means(gradients(replica, replica, x), own)

    shards = sharded(model_of(recipe))
    check_means(gradients(shards, shards, x), own)
    check_means(gradients(lambda x: checkpoint(shards, x, use_reentrant=False), shards, x), own)
    torch.optim.SGD(shards.parameters(), 0.01).step()
    plain.load_state_dict({key: value.full_tensor() for key, value in shards.state_dict().items()})
    assert torch.equal(shards(x), bs.convert_for_inference(plain)(x))

    narrow, policy = model_of(recipe).bfloat16(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shards = sharded(model_of(recipe), mp_policy=policy)
    check_means(gradients(shards, shards, x), gradients(narrow, narrow, x.bfloat16()))
    with pytest.raises(ValueError, match="sharded"):
        bs.convert_for_inference(shards)


def check_that_ranks_round_differently():
    model = model_of("nvfp4")
    first, second = of_both_ranks(gradients(model, model, torch.randn(17, 40))[0])
    assert 0.05 < (first - second).norm() / first.norm() < 0.5


def test_ddp_and_fsdp_give_the_mean_of_the_ranks_own_gradients(tmp_path):
    assert exit_codes_of_two_ranks("tests.training.test_distributed", tmp_path) == [0, 0]


if __name__ == "__main__":
    with as_a_rank():
        for name in RECIPES:
            check_recipe(name)
        check_that_ranks_round_differently()
