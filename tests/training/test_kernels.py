import os

import pytest
import torch

import tl_blockscaled as bs
from maint.bench import training_quantizers
from tl_blockscaled.backends import plan
from tl_blockscaled.kernels.quantize.both import quantize_both_kernel
from tl_blockscaled.ops import training_products
from tl_blockscaled.ops.call import forget_launches
from tl_blockscaled.ops.prepare import lay_out_quickly
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.ops.training_ahead import StepSpec
from tl_blockscaled.runtime import target_of
from tl_blockscaled.specs.quantize import BothSpec
from tl_blockscaled.specs.training import padded_tokens
from tl_blockscaled.toolchain import compile_kernel

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))


def step(layer, x, grad):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, (x, layer.weight), grad)


@pytest.fixture
def products(monkeypatch):
    """Records the operands and the result of each product."""
    found, run_gemm = [], training_products.run_gemm

    def recording(given):
        found.append((given.a, given.w, run_gemm(given)))
        return found[-1][-1]

    monkeypatch.setattr(training_products, "run_gemm", recording)
    return found


def unscaled(q):
    return bs.dequantize(bs.QuantizedTensor(q.codes, q.scales, q.format, q.shape).cpu(), torch.float64)


EMULATED = [("sm_120a", "nvfp4", 128, 128, 77)]
MORE = [("sm_120a", "mxfp8", 100, 72, 17), ("sm_120a", "nvfp4", 45, 150, 131)]


@pytest.mark.parametrize(("arch", "recipe", "k", "n", "tokens"), EMULATED + MORE * EVERYTHING)
def test_the_three_products_are_exact(arch, recipe, k, n, tokens, products):
    """Eighths leave few enough bits for float32 to hold every sum, in any order."""
    wide = torch.nn.Linear(k, n, bias=False)
    x, grad, wide.weight.data = (
        (8 * torch.randn(shape)).round() / 8 for shape in ((tokens, k), (tokens, n), (n, k))
    )
    emulated = step(bs.TrainingLinear.from_float(wide, recipe, emulate=arch), x, grad)
    assert len(products) == 3
    for (a, w, _), actual in zip(products, emulated, strict=True):
        sums = unscaled(a) @ unscaled(w).T
        assert torch.equal(sums.float().double(), sums)
        assert torch.equal(
            actual, sums.float() * w.tensor_scale * a.tensor_scale if recipe == "nvfp4" else sums.float()
        )
    assert all(map(torch.equal, emulated, step(bs.TrainingLinear.from_float(wide, recipe), x, grad)))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a", "gfx950"])
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize(("k", "n", "tokens"), [(512, 2048, 1024), (45, 72, 131)])
def test_the_kernels_that_are_started_ahead_are_those_of_a_step(arch, recipe, k, n, tokens, monkeypatch):
    loaded = set()
    monkeypatch.setattr(
        plan, "load_all", lambda recipes: [loaded.add(each) or (lambda *_: None) for each in recipes]
    )
    layer, x = (
        bs.TrainingLinear(k, n, recipe=recipe, emulate=arch),
        torch.ones(tokens, k, dtype=torch.bfloat16),
    )
    forget_launches()
    try:
        step(layer, x, x.new_ones(tokens, n))
        with torch.no_grad():
            layer(x)
    finally:
        forget_launches()
    spec = StepSpec.of(layer._recipe, layer.weight, layer.bias)
    assert set(spec.recipes(target_of(x.device, arch), tokens, x.dtype)) == loaded


def test_few_counts_of_tokens_have_kernels_and_none_wastes_much():
    counts = {tokens: padded_tokens(tokens) for tokens in range(512, 65_537)}
    assert all(tokens <= padded <= 1.25 * tokens for tokens, padded in counts.items())
    assert len(set(counts.values())) == 29


def test_the_benchmark_runs_on_a_cpu(capsys):
    training_quantizers.run((256, 272), "cpu", None)
    assert capsys.readouterr().out.count("nvfp4") == 8


@pytest.mark.gpu
def test_a_gpu_step_is_the_product_of_its_operands_and_replays_differ(products):
    """These are the kernels of `maint.train_lm`."""
    layer = bs.TrainingLinear(512, 512, bias=False, device="cuda")
    x, grad = torch.randn(2, 8192, 512, device="cuda", dtype=torch.bfloat16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        first = [each.detach() for each in step(layer, x, grad)]
        for a, w, actual in products:
            exact = bs.dequantize(a.cpu()) @ bs.dequantize(w.cpu()).T
            assert (actual.cpu() - exact).norm() < 0.004 * exact.norm()
        assert all(map(torch.equal, first, step(layer, x, grad)))
        x.requires_grad_()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            gradients = torch.autograd.grad(layer(x), (x, layer.weight), grad)
        replays = []
        for _ in range(2):
            graph.replay()
            replays.append([each.float().cpu() for each in gradients])
    for one, other, eager in zip(*replays, first[1:], strict=True):
        assert 0.1 < (one - other).norm() / eager.float().norm().cpu() < 0.4


COMPILED = [("sm_90a", torch.bfloat16)]
MORE_COMPILED = [
    ("sm_120a", torch.bfloat16),
    ("sm_86", torch.float32),
    ("gfx950", torch.bfloat16),
    ("gfx1201", torch.float32),
]


@pytest.mark.parametrize(("arch", "dtype"), COMPILED + MORE_COMPILED * EVERYTHING)
def test_the_quantizer_of_gradients_compiles_without_spills(arch, dtype):
    how = bs.Quantizer("nvfp4", rounding="stochastic")
    kernel = compile_kernel(quantize_both_kernel(BothSpec(how, how, True, dtype), arch), arch)
    assert kernel.resources.spill_bytes == 0


LAYOUTS = [("nvfp4", bs.NVFP4), ("mxfp4", torch.bfloat16), ("int4", bs.FP8)]
MORE_LAYOUTS = [(name, torch.bfloat16) for name in ("int4", "uint4", "fp8", "fp8_block")]
MORE_LAYOUTS += [(bs.formats.get_format("uint4", "row", torch.float16), bs.INT4)]


@pytest.mark.parametrize(("weights", "kind"), LAYOUTS + MORE_LAYOUTS * EVERYTHING, ids=str)
def test_qat_lays_weights_out_as_a_layer_on_hopper_does(weights, kind):
    w = bs.quantize(torch.randn(80, 200), weights)
    (parts, form), expected = (
        lay_out_quickly(w, kind, "sm_90a")._flatten(),
        RepackedTensor(w, kind)._flatten(),
    )
    assert form == expected[1]
    assert all(map(torch.equal, parts, expected[0]))
