"""Epilogues, gated products and experts, against PyTorch in float64."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tests.formats.cases import assert_same_bytes
from tests.ops import backends
from tests.oracles import rules
from tests.oracles.products import exact_activations, exact_in
from tests.test_formula import FUNCTIONS
from tl_blockscaled.ops.repacked import RepackedTensor

K = 320


@dataclass(frozen=True)
class Kernel:
    """A place and a pair of operands that lead to one family of kernels, at this M."""

    device: str
    emulate: str | None
    activations: object
    weights: str
    m: int

    def tokens(self, m=None):
        make = exact_in if isinstance(self.activations, str) else exact_activations
        return make(self.activations, m or self.m, K, seed=1)

    def __call__(self, op, a, w, *args, **options):
        def moved(x):
            return x.to(self.device) if isinstance(x, torch.Tensor | bs.QuantizedTensor) else x

        w = moved(w)
        if (self.emulate == "sm_90a" or self.device == "cuda") and w.format.element.bits == 4:
            w = RepackedTensor(w, bs.FP8 if self.activations == "fp8" else torch.bfloat16)
        options = {name: moved(value) for name, value in options.items()}
        return op(moved(a), w, *map(moved, args), emulate=self.emulate, **options).cpu()


CPU = Kernel("cpu", None, torch.bfloat16, "nvfp4", 37)
EMULATED = {
    "sm120": Kernel("cpu", "sm_120a", "nvfp4", "nvfp4", 150),
    "small_m": Kernel("cpu", "sm_120a", torch.bfloat16, "mxfp4", 13),
    "wgmma": Kernel("cpu", "sm_90a", torch.bfloat16, "mxfp4", 700),
}
NATIVE = {
    "few": Kernel("cuda", None, torch.bfloat16, "nvfp4", 13),
    "many": Kernel("cuda", None, "nvfp4", "nvfp4", 700),
    "fp8": Kernel("cuda", None, "fp8", "int4", 150),
    "mxfp8": Kernel("cuda", None, torch.bfloat16, "mxfp8", 150),
}
on_every_kernel = pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(CPU, id="cpu"),
        *(pytest.param(kernel, id=name) for name, kernel in EMULATED.items()),
        *(pytest.param(kernel, id=name, marks=pytest.mark.gpu) for name, kernel in NATIVE.items()),
    ],
)


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    empty = torch.empty

    def poisoned(*args, **kwargs):
        out = empty(*args, **kwargs)
        return out.fill_(0x7F) if out.dtype == torch.uint8 or out.is_floating_point() else out

    monkeypatch.setattr(torch, "empty", poisoned)


def integers(*shape):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(2)).bfloat16()


def experts_of(format, count, n):
    parts, values = zip(*(exact_in(format, n, K, seed=seed) for seed in range(count)), strict=True)
    return bs.stack(parts), torch.stack(values)


def grouped(a, w, counts, bias):
    expert = torch.repeat_interleave(torch.tensor(counts))
    sums = torch.stack([a[row] @ w[e].T + bias[e] for row, e in enumerate(expert)] or [w[0, :, 0] * 0])
    return F.pad(sums[: len(expert)], (0, 0, 0, len(a) - len(expert)))


@on_every_kernel
def test_bias_then_function_then_residual_then_one_rounding(kernel):
    (a, a_values), (w, w_values) = kernel.tokens(), exact_in(kernel.weights, 203, K, seed=0)
    bias, residual = integers(203), integers(kernel.m, 203)
    out = kernel(bs.linear, a, w, bias, epilogue=lambda x: x.relu() * 0.75, residual=residual)
    assert torch.equal(out, ((a_values @ w_values.T + bias).relu() * 0.75 + residual).bfloat16())


@on_every_kernel
def test_a_gated_product_requantized(kernel):
    (a, a_values), (gate, g), (up, u) = (
        kernel.tokens(),
        *(exact_in(kernel.weights, 100, K, seed) for seed in (3, 4)),
    )
    options = {
        "gate": lambda gate, up: gate.clamp(-16, 16) * up,
        "out_format": "nvfp4",
        "out_tensor_scale": 4.0,
    }
    expected = (a_values @ g.T).clamp(-16, 16) * (a_values @ u.T)
    out = kernel(bs.gated_linear, a, bs.interleave(gate, up), **options)
    # Zeros may differ in sign.
    assert torch.equal(
        bs.dequantize(out), bs.dequantize(wanted := bs.quantize(expected.float(), "nvfp4", None, 4.0))
    )
    assert torch.equal(out.scales, wanted.scales)


@on_every_kernel
def test_experts_with_any_counts(kernel):
    (a, a_values), (w, w_values), bias = (
        kernel.tokens(300),
        experts_of(kernel.weights, 5, 72),
        integers(5, 72),
    )
    for counts in ([3, 0, 0, 5, 0], [0] * 5, [0, 300, 0, 0, 0], [17, 1, 140, 65, 77]):
        out = kernel(bs.grouped_linear, a, w, torch.tensor(counts), bias, torch.float32)
        assert torch.equal(out.double(), grouped(a_values, w_values, counts, bias)), counts


@pytest.mark.parametrize(
    "kernel", [CPU, EMULATED["wgmma"], pytest.param(NATIVE["many"], marks=pytest.mark.gpu)]
)
def test_gpt_oss_experts(kernel):
    (a, a_values), (w, w_values), bias = kernel.tokens(40), experts_of("mxfp4", 3, 128), integers(3, 128)
    counts, options = [9, 0, 25], {"gate": bs.clamped_swiglu, "out_format": "mxfp6_e2m3"}
    sums = grouped(a_values, w_values, counts, bias)
    gate, up = sums[:, 0::2].clamp(max=7), sums[:, 1::2].clamp(-7, 7)
    expected = bs.quantize(((up + 1) * gate * torch.sigmoid(1.702 * gate)).float(), "mxfp6_e2m3")
    out = kernel(bs.grouped_linear, a, w, torch.tensor(counts, dtype=torch.int32), bias, **options)
    assert torch.equal(out.scales, expected.scales)
    assert (rules.values_of(out) != rules.values_of(expected)).mean() < 0.002


@pytest.mark.parametrize("kernel", [EMULATED["small_m"], pytest.param(NATIVE["few"], marks=pytest.mark.gpu)])
def test_every_primitive_in_a_kernel(kernel):
    def everything(x):
        return sum(function(x / 64) for function in FUNCTIONS.values())

    (a, a_values), (w, w_values) = kernel.tokens(), exact_in(kernel.weights, 64, K, seed=0)
    a[0, 0] = a_values[0, 0] = torch.nan
    out = kernel(bs.linear, a, w, None, torch.float32, epilogue=everything)
    torch.testing.assert_close(
        out.double(), everything(a_values @ w_values.T), rtol=1e-5, atol=1e-4, equal_nan=True
    )


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "int4"])
def test_outputs_that_take_a_second_pass_say_so(format):
    (a, a_values), (w, w_values) = CPU.tokens(), exact_in("nvfp4", 130, K, seed=0)
    assert_same_bytes(
        bs.linear(a, w, out_format=format), bs.quantize((a_values @ w_values.T).float(), format)
    )
    assert "second pass" in bs.explain(a, w, arch="sm_90a", out_format=format)


@pytest.mark.parametrize("kernel", [CPU, EMULATED["small_m"]])
def test_float32_activations_for_experts(kernel):
    w, w_values = experts_of("mxfp4", 5, 72)
    a, bias = torch.eye(8, K) * (1 + 2.0**-20), torch.zeros(5, 72)
    out = kernel(bs.grouped_linear, a, w, torch.tensor([3, 0, 0, 4, 0]), bias, torch.float32)
    assert torch.equal(out.double(), grouped(a.double(), w_values, [3, 0, 0, 4, 0], bias))


@pytest.mark.parametrize(
    "kernel",
    [
        CPU,
        *(Kernel("cpu", arch, "nvfp4", "nvfp4", 2) for arch in backends.EVERY_VENDOR),
        pytest.param(NATIVE["many"], marks=pytest.mark.gpu),
    ],
)
def test_experts_are_not_padded_as_one(kernel):
    a, *experts = (
        bs.quantize(torch.full((rows, 64), value), "nvfp4", tensor_scale=1.0)
        for rows, value in ((2, 6.0), (144, 6.0), (144, 12.0))
    )
    w = bs.stack(experts)
    assert kernel(bs.grouped_linear, a, w, [1, 1]).tolist() == [[2304] * 144, [4608] * 144]
    assert kernel(bs.grouped_linear, a, w, [0, 2]).tolist() == [[4608] * 144] * 2
    assert kernel(bs.grouped_linear, a, w, [0, 0]).tolist() == [[0] * 144] * 2


def test_experts_may_come_from_a_generator():
    parts, values = zip(*(exact_in("mxfp4", 8, K, seed) for seed in range(3)), strict=True)
    assert torch.equal(bs.dequantize(bs.stack(part for part in parts), torch.float64), torch.stack(values))


def test_gradients_pass_through_functions_and_experts():
    w, w_values = experts_of("nvfp4", 3, 8)
    a, bias = (torch.randn(shape, requires_grad=True) for shape in ((6, K), (3, 8)))
    residual = torch.ones(6, 8, requires_grad=True)
    ours = bs.grouped_linear(a / 64, w, [2, 0, 3], bias, torch.float32, gate=bs.swiglu).sum()
    ours += bs.linear(a / 64, w[1], bias[1], torch.float32, epilogue=F.gelu, residual=residual).sum()
    sums = grouped(a.double() / 64, w_values, [2, 0, 3], bias)
    theirs = (F.silu(sums[:, 0::2]) * sums[:, 1::2]).sum()
    theirs += (F.gelu(a.double() / 64 @ w_values[1].T + bias[1]) + residual).sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, (a, bias, residual)) for loss in (ours, theirs)))


def test_a_fused_mlp_compiles_whole():
    (w, _), (down, _) = experts_of("nvfp4", 3, 64), exact_in("nvfp4", K, 32, seed=5)

    def mlp(x, counts):
        hidden = bs.grouped_linear(x, w, counts, gate=bs.swiglu, out_format="nvfp4", out_tensor_scale=64.0)
        return bs.linear(hidden, down, epilogue=lambda y: y.tanh() * 2, residual=x)

    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (9, 20):
        x, counts = integers(m, K), torch.tensor([2, 3, m - 5])
        assert torch.equal(compiled(x, counts), mlp(x, counts))


@pytest.mark.gpu
def test_a_graph_replays_with_new_counts_and_cuts_bad_ones():
    (a, a_values), (w, w_values), bias = CPU.tokens(300), experts_of("nvfp4", 5, 72), integers(5, 72)
    operands = a.cuda(), bs.prepare(w.cuda()), torch.zeros(5, dtype=torch.int64, device="cuda"), bias.cuda()
    bs.grouped_linear(*operands, torch.float32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = bs.grouped_linear(*operands, torch.float32)
    for given, meant in (
        ([100, 0, 9, 1, 190],) * 2,
        ([7, -3, 2**40, 5, 5], [7, 0, 293, 0, 0]),
        ([0, 0, 0, 1, 0],) * 2,
    ):
        operands[2].copy_(torch.tensor(given))
        graph.replay()
        assert torch.equal(out.cpu().double(), grouped(a_values, w_values, meant, bias))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a, w: bs.grouped_linear(a, w[0], [4]), ValueError, r"must be \[experts, N, K\]"),
        (lambda a, w: bs.grouped_linear(a, w, [4]), ValueError, r"counts must be of shape \(2,\)"),
        (lambda a, w: bs.grouped_linear(a, w, [4, 1]), ValueError, "more than the 4 rows"),
        (lambda a, w: bs.grouped_linear(a, w, None), TypeError, "counts must be a tensor or a list of ints"),
        (lambda a, w: bs.grouped_linear(a, w, iter([1, 1])), TypeError, "list of ints.*list_iterator"),
        (lambda a, w: bs.grouped_linear(a, w, [-1, 1]), ValueError, "not be negative"),
        (lambda a, w: bs.grouped_linear(a, w, [1.0, 1.0]), TypeError, "counts must be torch.int32"),
        (lambda a, w: bs.grouped_linear(a, w, [1, 1], torch.ones(7)), ValueError, r"weight row, \(2, 7\)"),
        (lambda a, w: bs.grouped_linear(a[None], w, [1, 0]), ValueError, r"activations of \[M, K\]"),
        (lambda a, w: bs.gated_linear(a, w[0]), ValueError, "N must be even, not 7"),
        (lambda a, w: bs.linear(a, w[0], residual=a), ValueError, r"residual must be of shape \(4, 7\)"),
        (lambda a, w: bs.linear(a, w[0], out_tensor_scale=1.0), ValueError, "give out_format"),
        (
            lambda a, w: bs.linear(a, w[0], out_format="nvfp4", out_tensor_scale=0.0),
            ValueError,
            "tensor_scale must",
        ),
        (lambda a, w: bs.stack([w[0], w[1][:3]]), ValueError, "one shape"),
        (lambda a, w: bs.stack([]), ValueError, "one or more"),
        (lambda a, w: bs.stack(iter(())), ValueError, "one or more"),
        (lambda a, w: bs.stack(None), ValueError, "one or more"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, K), experts_of("nvfp4", 2, 7)[0])
