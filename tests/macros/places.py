"""Where an author's kernel runs. Tests give CPU tensors, and find the results in them."""

import pytest
import torch

from tl_blockscaled.testing import Place

SM120 = pytest.param("sm_120a", id="emulated sm120")
HOPPER = pytest.param("sm_90a", id="emulated hopper")
GPU = pytest.param(None, id="gpu", marks=pytest.mark.gpu)


def place_of(emulate):
    return Place(emulate) if emulate else Place.here()


def run(place, func, *args):
    moved = [each.to(place.device) if isinstance(each, torch.Tensor) else each for each in args]
    place.build(func)(*moved)
    for given, result in zip(args, moved, strict=True):
        if given is not result:
            given.copy_(result)
