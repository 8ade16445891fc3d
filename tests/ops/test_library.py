"""The registered ops, and the public functions under torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import tl_blockscaled as bs
from tests.formats.cases import NAMES, assert_same_bytes, normal
from tl_blockscaled.formats import get_format
from tl_blockscaled.formula import Formula
from tl_blockscaled.ops.autograd import EXPERT_GRADIENTS, EXPERT_SUMS, FUSED, LINEAR
from tl_blockscaled.ops.fused_quantize import FUSED_QUANTIZE
from tl_blockscaled.ops.quantize import DEQUANTIZE, QUANTIZE
from tl_blockscaled.ops.repacked import RepackedTensor

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
N, K = 48, 256


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def weights(device="cpu"):
    """In strips on the CPU too, so that they are tested without a GPU."""
    w = bs.quantize(normal(N, K, seed=1), "nvfp4").to(device)
    return RepackedTensor(w, torch.bfloat16)


def tokens(m, device="cpu"):
    return normal(m, K, seed=m).bfloat16().to(device)


def calls(device):
    x, w, bias = tokens(6, device), weights(device), normal(N).to(device).requires_grad_()
    yield QUANTIZE, (x.clone().requires_grad_(), bs.NVFP4, "nearest", None, None, None)
    yield QUANTIZE, (x.view(2, 3, K), bs.NVFP4, "nearest", torch.ones(6, device=device), None, None)
    yield QUANTIZE, (x[:0], bs.NVFP4, "nearest", torch.ones(1, device=device), None, None)
    yield QUANTIZE, (x, bs.NVFP4, "nearest", None, 0.5, None)
    yield DEQUANTIZE, (w, torch.bfloat16, None)
    yield LINEAR, (x.clone().requires_grad_(), w, bias, torch.bfloat16, False, None)
    yield LINEAR, (bs.quantize(x.view(2, 3, K), "nvfp4"), w, None, torch.bfloat16, False, None)
    if device == "cpu":
        for format in (*map(get_format, NAMES[1:]), get_format("int4", "row", torch.float16)):
            yield QUANTIZE, (x.T[:, :5], format, format.rules[0], None, None, None)
            yield DEQUANTIZE, (bs.quantize(x[:, :77], format), torch.float32, None)


@pytest.mark.parametrize("device", DEVICES)
def test_opcheck_passes(device):
    for op, arguments in calls(device):
        torch.library.opcheck(op.overload, tuple(op.flattened(*arguments)))


def test_opcheck_passes_for_the_fused_ops():
    x, w, bias = tokens(6).requires_grad_(), weights(), normal(N).requires_grad_()
    experts, counts = bs.stack([w, w]), torch.tensor([1, 4])
    grad = normal(6, N).requires_grad_()
    gate, output = ",".join(Formula.trace(bs.swiglu, 2).steps), (torch.bfloat16, None, None, None)
    for op, arguments in [
        (FUSED, (x, w, bias, None, 2, gate, None, *output, False, None)),
        (EXPERT_SUMS, (x, experts, bias.expand(2, N), counts, False, None)),
        (EXPERT_GRADIENTS, (grad, experts, counts)),
        (FUSED_QUANTIZE, ("rms_norm", x, x, normal(K), 1e-6, 0, bs.NVFP4, "nearest", None, None, None)),
    ]:
        torch.library.opcheck(op.overload, tuple(op.flattened(*arguments)))


def test_second_derivatives_pass_through_experts():
    experts = bs.stack([bs.quantize(normal(N, K, seed=seed), "mxfp4") for seed in (1, 2)])
    x, bias, of_row = normal(5, K).requires_grad_(), normal(2, N).requires_grad_(), [0, 0, 1, 1, 1]
    ours = bs.grouped_linear(x, experts, [2, 3], bias, torch.float32)
    plain = torch.einsum("mk,mnk->mn", x, bs.dequantize(experts)[of_row]) + bias[of_row]
    results = []
    for y in (ours, plain):
        first = torch.autograd.grad(y.square().sum(), (x, bias), create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), (x, bias)))
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() < 1e-5 * wanted.norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3", "uint4", "fp8"])
def test_experts_and_their_tokens_may_start_anywhere_in_a_band_of_scales(format):
    experts, counts = bs.quantize(normal(4, 100, 80, seed=1), format), torch.tensor([130, 0, 3, 140])
    a, values = bs.quantize(normal(273, 80), format), bs.dequantize(experts).repeat_interleave(counts, 0)
    x, grad = bs.dequantize(a).requires_grad_(), normal(273, 100, seed=2)
    ours, plain = bs.grouped_linear(x, experts, counts, None, torch.float32), (values @ x[..., None])[..., 0]
    close = {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(bs.grouped_linear(a, experts, counts, None, torch.float32), plain, **close)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (ours, plain)), **close)


def test_an_eager_call_stays_off_the_dispatcher():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            namespaces.add(func.namespace)
            return func(*args, **kwargs or {})

    namespaces, x, w = set(), tokens(3).requires_grad_(), weights()
    with Names():
        bs.linear(x, w), bs.linear(bs.quantize(x, "nvfp4"), w), bs.dequantize(w)
    assert namespaces == {"aten"}


@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_m(device):
    def block(x, w):
        a = bs.quantize(x * 2, "nvfp4")
        return bs.linear(a, w) + bs.linear(x, w), bs.dequantize(a, torch.bfloat16), a

    # On a CPU, Inductor's first use spends half a minute in a C++ compiler.
    backend, w = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor"), weights(device)
    compiled = torch.compile(block, backend=backend, fullgraph=True, dynamic=True)
    for m in (6, 7, 130, 300) if device == "cpu" else (6, 7):
        *ours, a = compiled(tokens(m, device), w)
        *eager, eager_a = block(tokens(m, device), w)
        torch.testing.assert_close(ours, eager, rtol=0, atol=0)
        assert_same_bytes(a, eager_a)
    assert backend.frame_count == 1


@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3", "fp8", "int4", "uint4"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_every_kind_of_format_goes_in_and_comes_out(format, dynamic):
    options = {"nvfp4": {"tensor_scale": 0.25}, "int4": {"group_size": 32}}.get(format, {})

    def requantize(a, w):
        return bs.quantize(bs.linear(a, w, out_dtype=torch.float16), format, **options)

    backend, w = CompileCounterWithBackend("aot_eager"), bs.quantize(normal(N, K), format)
    compiled = torch.compile(requantize, backend=backend, fullgraph=True, dynamic=dynamic)
    for m in (3, 5, 9, 200, 300, 400):
        a = bs.quantize(tokens(m), format)
        assert_same_bytes(compiled(a, w), requantize(a, w))
    # The first M, then any M; and the scales of more than 128 rows take more than one chunk.
    assert backend.frame_count <= 3


@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_a_compiled_layer_has_the_same_gradients(activations):
    layer, results = bs.Linear(weights(), normal(N).requires_grad_(), activations), []
    for run in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        x = normal(5, K).requires_grad_()
        y = run(x)
        results.append((y, *torch.autograd.grad(y, (x, layer.bias), normal(5, N))))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_compiled_call_gives_a_kernel_its_strips():
    x, w = tokens(2), weights()
    compiled = torch.compile(bs.linear, backend="eager", fullgraph=True)
    wanted = x.double() @ bs.dequantize(w, torch.float64).T
    torch.testing.assert_close(compiled(x, w, emulate="sm_90a"), wanted.bfloat16())


def test_slicing_and_joining_compile():
    def rearranged(q):
        return bs.dequantize(bs.cat([q[8:, 64:], q[:8, 64:]]))

    q = bs.quantize(normal(N, K), "nvfp4")
    assert torch.equal(torch.compile(rearranged, backend="eager", fullgraph=True)(q), rearranged(q))


def test_a_model_exports():
    model = bs.quantize_model(torch.nn.Sequential(torch.nn.Linear(K, N)), activations="mxfp8")
    program = torch.export.export(model, (normal(5, K),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert torch.equal(program.module()(normal(9, K)), model(normal(9, K)))


def test_bad_operands_are_named_while_compiling():
    with pytest.raises(Exception, match="K differs"):
        torch.compile(bs.linear, backend="eager", fullgraph=True)(normal(3, 64), weights())


def test_meta_tensors_give_shapes():
    w = bs.quantize(torch.empty(N, K, device="meta"), "nvfp4")
    assert (w.codes.shape, w.scales.shape) == ((N, K // 2), (128 * K // 16,))
    assert bs.linear(torch.empty(2, 3, K, device="meta"), w).shape == (2, 3, N)
    assert bs.dequantize(w).shape == (N, K)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_a_compiled_layer_replays_as_a_cuda_graph(activations):
    from torch._dynamo.utils import counters

    layer = bs.Linear(weights("cuda"), activations=activations)
    compiled, skips = (
        torch.compile(layer, mode="reduce-overhead", fullgraph=True),
        counters["inductor"].copy(),
    )
    for factor in (1, 2, 4, 8):
        x = tokens(6, "cuda") * factor
        with torch.no_grad():
            assert torch.equal(
                compiled(x), bs.linear(bs.quantize(x, activations) if activations else x, layer.weight)
            )
    assert counters["inductor"]["cudagraph_skips"] == skips["cudagraph_skips"]
