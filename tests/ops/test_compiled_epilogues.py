"""Under torch.compile, each call applies the function that it was given, with the numbers that it has now."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tl_blockscaled as bs
from tests.formats.cases import normal

X, W = normal(4, 64), bs.quantize(normal(32, 64, seed=1), "nvfp4")
SUMS = X @ bs.dequantize(W).T
F32 = {"out_dtype": torch.float32}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def project(x, epilogue):
    return bs.linear(x, W, epilogue=epilogue, **F32)


class Capped(torch.nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.cap = cap

    def forward(self, x):
        return project(x, lambda y: self.squash(y))

    def squash(self, y):
        return self.cap * torch.tanh(y / self.cap)


MAKERS = {
    "a closure": lambda c: lambda y: y * c,
    "a default": lambda c: lambda y, c=c: y + c,
    "an exponent": lambda c: lambda y: y ** int(c),
    "a partial": lambda c: partial(torch.clamp, min=c),
    "a module": torch.nn.LeakyReLU,
    "a method": lambda c: Capped(c).squash,
    "a function": {2.0: torch.relu, 3.0: F.gelu}.get,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_functions_that_differ_only_in(make):
    run = compiled(project)
    for epilogue in map(make, (2.0, 3.0)):
        assert_close(run(X, epilogue), epilogue(SUMS), **CLOSE)


@pytest.mark.parametrize("function", [F.sigmoid, F.tanh, F.leaky_relu_, torch.relu_])
def test_functions_that_dynamo_would_not_dispatch(function):
    assert_close(compiled(project)(X, lambda y: function(y) * 2), function(SUMS.clone()) * 2, **CLOSE)


def test_gates_from_two_closures():
    def shifted(by):
        return lambda gate, up: gate * up + by

    run = compiled(lambda x, gate: bs.gated_linear(x, W, gate=gate, **F32))
    for gate in map(shifted, (2.0, 3.0)):
        assert_close(run(X, gate), gate(SUMS[:, 0::2], SUMS[:, 1::2]), **CLOSE)


def test_a_captured_value_that_changes():
    settings = {}
    run = compiled(lambda x: project(x, lambda y: y * settings["factor"]))
    for settings["factor"] in (2.0, 3.0):
        assert_close(run(X), SUMS * settings["factor"], **CLOSE)


def test_an_attribute_of_the_compiled_module_that_changes():
    run = compiled(module := Capped(1.0))
    for module.cap in (5.0, 2.0):
        assert_close(run(X), module.squash(SUMS), **CLOSE)


def test_functions_that_break_the_graph():
    def epilogue(y):
        torch.relu_(y)
        return F.tanh(y)

    assert_close(compiled(project, fullgraph=False)(X, epilogue), SUMS.relu().tanh(), **CLOSE)
