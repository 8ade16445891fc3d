"""The products under PyTorch's modes and transforms, against plain PyTorch on the dequantized weights."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close

import tl_blockscaled as bs
from tests.checkpoints.helpers import FIXTURES
from tests.formats.cases import NAMES, normal
from tl_blockscaled.backends import plan
from tl_blockscaled.ops import call

F32 = {"out_dtype": torch.float32}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
X, BIAS, RESIDUAL = normal(4, 64), normal(32, seed=3), normal(4, 32, seed=4)


def weights(seed=1):
    return bs.quantize(normal(32, 64, seed=seed), "nvfp4")


def products():
    """Each is ours, its twin, and the argument that both take."""
    w, experts, counts = weights(), bs.stack([weights(1), weights(2)]), torch.tensor([1, 3])
    down, ids = bs.quantize(normal(2, 64, 16, seed=5) / 512, "nvfp4"), torch.tensor([[1, -1]] * 4)

    def sums(x, w=w):
        return x @ bs.dequantize(w).T

    def rounded(x):
        return x + (bs.dequantize(bs.quantize(X, "mxfp8")) - X)

    return {
        "linear": (lambda x: bs.linear(x, w, **F32), sums, X),
        "bias": (lambda b: bs.linear(X, w, b, **F32), lambda b: sums(X) + b, BIAS),
        "residual": (lambda r: bs.linear(X, w, residual=r, **F32), lambda r: sums(X) + r, RESIDUAL),
        "epilogue": (lambda x: bs.linear(x, w, epilogue=F.gelu, **F32), lambda x: F.gelu(sums(x)), X),
        "gated": (
            lambda x: bs.gated_linear(x, w, **F32),
            lambda x: F.silu(sums(x)[:, 0::2]) * sums(x)[:, 1::2],
            X,
        ),
        "grouped": (
            lambda x: bs.grouped_linear(x, experts, counts, epilogue=torch.tanh, **F32),
            lambda x: torch.cat([sums(x[:1]), sums(x[1:], weights(2))]).tanh(),
            X,
        ),
        "moe": (
            lambda x: bs.moe(x, experts, down, ids, RESIDUAL[:, :2]),
            lambda x: (
                sums(bs.swiglu(*sums(x, weights(2)).view(4, 16, 2).unbind(2)), down[1]) * RESIDUAL[:, :1]
            ),
            X,
        ),
        "layer": (bs.Linear(w, None, "mxfp8"), lambda x: sums(rounded(x)), X),
    }


PRODUCTS = products()


def jvp(function, at):
    return torch.func.jvp(function, (at,), (normal(*at.shape, seed=9),))


def dual(function, at):
    with forward_ad.dual_level(), torch.no_grad():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(at, normal(*at.shape, seed=9)))))


def linearized(function, at):
    return torch.func.linearize(function, at)[1](normal(*at.shape, seed=9))


def grad(function, at):
    return torch.func.grad(lambda at: function(at).sum())(at)


def backward(function, at):
    at = at.clone().requires_grad_()
    return torch.autograd.grad(function(at).sum(), at)


@pytest.mark.parametrize("transform", [jvp, dual])
@pytest.mark.parametrize("name", PRODUCTS)
def test_forward_mode(name, transform):
    ours, twin, at = PRODUCTS[name]
    assert_close(transform(ours, at), transform(twin, at), **CLOSE)


@pytest.mark.parametrize("name", PRODUCTS)
def test_torch_func_grad(name):
    ours, twin, at = PRODUCTS[name]
    assert_close(grad(ours, at), grad(twin, at), **CLOSE)


def test_vmap_is_refused_by_name():
    with pytest.raises(RuntimeError, match="vmap cannot take"):
        torch.vmap(PRODUCTS["linear"][0])(X)


def test_torch_func_grad_of_a_gradient_through_experts():
    ours, twin, at = PRODUCTS["moe"]
    assert_close(grad(partial(grad, ours), at), grad(partial(grad, twin), at), **CLOSE)


@pytest.mark.parametrize("transform", [grad, jvp])
def test_torch_func_hands_no_kernel_a_tensor_without_memory(transform, monkeypatch):
    def kernel(*arguments):
        addresses.extend(each.data_ptr() for each in arguments if torch.is_tensor(each))

    def model(x):
        frozen, place = X.bfloat16(), {"emulate": "sm_120a"}
        cache.append(frozen[:, None], frozen[:, None], ids[:, 0], **place)
        results = (
            bs.moe(frozen, *stacks, ids, x[:, :1], activations="nvfp4", **place),
            bs.moe(frozen, *stacks, ids, frozen[:, :1], **place),
            bs.dequantize(bs.quantize_both(x, "nvfp4", **place)[0], **place),
            bs.linear(bs.quantize(x, "nvfp4", **place), stacks[0][0], **place).repeat(1, 2),
            bs.attention(frozen, frozen, frozen, **place),
            bs.decode_attention(frozen[:, None], cache, ids, ids[:, 0], **place)[:, 0],
        )
        return sum(results) * x

    addresses, ids, cache = [], torch.zeros(4, 1, dtype=torch.int64), bs.KVCache(1, 4, 1, 64, "nvfp4")
    stacks = bs.stack([weights()]), bs.quantize(normal(1, 64, 16), "nvfp4")
    monkeypatch.setattr(plan, "load_all", lambda recipes: [kernel for _ in recipes])
    monkeypatch.setattr(call, "_LAUNCHES", {})
    transform(model, X)
    assert addresses
    assert all(addresses)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_forward_mode_that_is_traced():
    ours, twin, at = PRODUCTS["epilogue"]
    assert_close(linearized(ours, at), jvp(twin, at)[1], **CLOSE)


@pytest.mark.parametrize("name", ["epilogue", "layer"])
def test_a_transform_inside_a_compiled_function(name):
    (ours, twin, at), tangent = PRODUCTS[name], normal(4, 64, seed=9)
    for function, transform in (
        (lambda at: torch.func.jvp(ours, (at,), (tangent,)), jvp),
        (lambda at: grad(ours, at), grad),
    ):
        torch.compiler.reset()
        assert_close(torch.compile(function, backend="aot_eager")(at), transform(twin, at), **CLOSE)


@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_pass_through_weights_from_inference_mode(name):
    with torch.inference_mode():
        ours, *_ = products()[name]
    _, twin, at = PRODUCTS[name]
    assert_close(backward(ours, at), backward(twin, at), **CLOSE)


KINKED = {
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "abs": torch.abs,
    "clamp from below": lambda y: y.clamp(min=0),
    "clamp from both sides": lambda y: y.clamp(-1, 1),
    "clamp by a tensor": lambda y: y.clamp(max=2 * y),
    "maximum": lambda y: torch.maximum(y, 2 * y),
}


@pytest.mark.parametrize("epilogue", KINKED.values(), ids=KINKED)
def test_the_gradient_at_a_kink_is_pytorchs(epilogue):
    """Rows of zeros, as padding gives, make the sums exactly the bias."""
    bias = torch.tensor([-1.0, 0.0, 1.0, 2.0]).repeat(8)
    fused = backward(lambda b: bs.linear(torch.zeros(1, 64), weights(), b, epilogue=epilogue, **F32), bias)
    assert_close(fused, backward(epilogue, bias), rtol=0, atol=0)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64, "meta"], ids=str)
def test_pytorchs_default_dtype_and_device_change_nothing(default):
    def results():
        tensors = [bs.quantize(X, name) for name in NAMES]
        for fixture in ("fp8_blocks", "autoround_gptq"):
            tensors += [w for w in bs.load(FIXTURES / fixture).values() if isinstance(w, bs.QuantizedTensor)]
        outputs = [(ours(at), backward(ours, at)) for ours, _, at in PRODUCTS.values()]
        return [*map(bs.dequantize, tensors), *outputs]

    with torch.device(default) if default == "meta" else default_dtype(default):
        got = results()
    assert_close(got, results(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "counts",
    [torch.tensor([[3, 9]])[:, 0], torch.tensor([[1, 9], [3, 9]])[:, 0], torch.tensor([2]).expand(2)],
    ids=["one of a column", "a column", "expanded"],
)
def test_a_kernel_takes_counts_of_any_strides(counts):
    x, each = X.bfloat16(), [weights(seed) for seed in range(len(counts))]
    parts = x.float().split([*counts.tolist(), len(x) - int(counts.sum())])
    wanted = [part @ bs.dequantize(w).T for part, w in zip(parts, each, strict=False)]
    got = bs.grouped_linear(x, bs.stack(each), counts, emulate="sm_120a", **F32)
    assert_close(got, torch.cat([*wanted, torch.zeros(len(parts[-1]), 32)]), **CLOSE)
