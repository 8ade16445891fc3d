import operator

import pytest
import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tl_blockscaled.formula import Formula
from tl_blockscaled.reference.finish import finish

FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * x / 3 + 1 / (x.square() + 1) - x**3 + abs(-x),
    "comparisons": lambda x: (x > 0) * 1.0 + (x <= 1) * 2.0 + (x == 0) * 4.0 + (x != 2) * 8.0 + (x < 3) * x,
    "where": lambda x: torch.where(x >= 1, 2.0, x) + x.where(x < 0, 5.0),
    "clamps": lambda x: torch.clamp(x, min=-1) + x.clip(-2, 3) + torch.maximum(x, -x) + x.minimum(2 * x),
    "transcendental": lambda x: x.tanh() + torch.erf(x) + (x.exp() + 1).log() + (x * x + 1).rsqrt(),
    "relu": torch.relu,
    "leaky": torch.nn.LeakyReLU(0.2),
    "silu": torch.nn.SiLU(),
    "gelu": F.gelu,
    "gelu_tanh": torch.nn.GELU("tanh"),
    "identity": lambda x: x,
    "a sum of masks": lambda x: ((x > 0) + (x > 1) * (x < 3)) * x + ((x > 0).float() + (x > 1)),
}
VALUES = torch.cat([torch.arange(-40, 41) / 4, torch.tensor([torch.nan])])


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_traced_function_gives_pytorchs_values(function):
    torch.testing.assert_close(
        finish(VALUES, Formula.trace(function, 1), None), function(VALUES), equal_nan=True
    )


IN_PLACE = {
    "function": torch.relu_,
    "module": torch.nn.ReLU(inplace=True),
    "silu": torch.nn.SiLU(inplace=True),
    "leaky": lambda x: F.leaky_relu(x, 0.2, True),
    "methods": lambda x: x.mul_(2).clamp_(-1, 3).tanh_(),
    "operators": lambda x: operator.ipow(operator.isub(x, 1), 2),
    "of an alias": lambda x: x.float().neg_(),
    "of a copy": lambda x: (x**1).neg_(),
}


@pytest.mark.parametrize("step", IN_PLACE.values(), ids=IN_PLACE)
def test_a_step_in_place_changes_what_it_changes_in_pytorch(step):
    def function(x):
        before = x * 3
        step(x)
        return before + x

    got = finish(VALUES, Formula.trace(function, 1), None)
    torch.testing.assert_close(got, function(VALUES.clone()), equal_nan=True)


def test_gpt_oss_clamps_its_gate_from_above_only():
    gate, up = torch.tensor([9.0, -9.0, 1.0]), torch.tensor([-9.0, 9.0, 0.0])
    expected = torch.tensor(
        [-6 * 7 / (1 + 2.718282 ** (-1.702 * 7)), 8 * -9 / (1 + 2.718282 ** (1.702 * 9)), 0.845796]
    )
    both = torch.stack([gate, up], -1).flatten()
    torch.testing.assert_close(finish(both, Formula.trace(bs.clamped_swiglu, 2), None), expected)


def test_equal_functions_share_a_formula_and_captured_numbers_count():
    first, second, third = (Formula.trace(lambda x, by=by: x * by, 1) for by in (2, 2.0, 3))
    assert first == second != third


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, "use torch.where"),
        (lambda x: x + torch.ones(3), "pass tensors as bias or residual"),
        (lambda x: torch.ones(3) * x, "pass tensors as bias or residual"),
        (lambda x: x.softmax(-1), "softmax cannot run in a kernel; build the function from abs"),
        (lambda x: x**0.3, "whole powers"),
        (lambda x: "1; system()", "not on a str"),
        (lambda x: torch.tanh(x, out=x), "tanh cannot run in a kernel with the keyword 'out'"),
        (lambda x: x.add_(x, alpha=2), "keyword 'alpha'"),
        (lambda x: operator.setitem(x, x < 0, 0), "cannot assign"),
        (lambda x: setattr(x, "data", 2 * x), "cannot assign"),
        ("relu", "expected a function"),
    ],
)
def test_what_cannot_run_in_a_kernel_is_refused_by_name(function, message):
    with pytest.raises(TypeError, match=message):
        Formula.trace(function, 1)


def test_an_unknown_form_of_gelu_is_refused():
    with pytest.raises(ValueError, match="not 'Tanh'"):
        Formula.trace(torch.nn.GELU("Tanh"), 1)
