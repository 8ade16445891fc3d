"""A whole mixture of experts, against a loop over tokens in float64."""

from dataclasses import dataclass
from functools import cache

import pytest
import torch
import torch.nn.functional as F

import tl_blockscaled as bs
from tests.ops import backends
from tests.ops.test_products import poisoned_outputs  # noqa: F401
from tests.oracles.products import exact_in
from tl_blockscaled.formats import get_format
from tl_blockscaled.ops.repacked import RepackedTensor

EXPERTS, TOP, WIDTH = 5, 3, 200


def steps(gate, up):
    """Every format holds its three values exactly, and a NaN gets through."""
    return torch.where(gate > 0, 6.0, -3.0) * (up > 0) + 0 * gate


@dataclass(frozen=True)
class Layer:
    emulate: str | None = None
    weights: str = "mxfp4"
    activations: str | None = None
    tokens: int = 23
    device: str = "cpu"
    hidden: int = 72
    experts: int = EXPERTS
    dtype: torch.dtype = torch.bfloat16
    scale: float | None = None
    is_prepared: bool = True

    def __call__(self, x, ids, weights, **options):
        (gate_up, down), _, biases = parameters(self)
        tensors = [each.to(self.device) for each in (x, gate_up, down, ids, weights, *biases)]
        if self.is_prepared and (self.emulate == "sm_90a" or (self.device, self.emulate) == ("cuda", None)):
            kind = get_format(self.activations) if self.activations else self.dtype
            tensors[1:3] = (RepackedTensor(each, kind) for each in tensors[1:3])
        scales = {"input_scale": self.scale, "hidden_scale": self.scale}
        options = {"gate": steps, "out_dtype": torch.float32, **scales, **options}
        return bs.moe(*tensors, activations=self.activations, emulate=self.emulate, **options).cpu()

    def expected(self, x, ids, weights, gate=steps):
        _, (gate_up, down), (first, second) = parameters(self)
        rows = []
        for token, own in enumerate(ids.tolist()):
            rows.append(torch.zeros(WIDTH, dtype=torch.float64))
            for slot, e in enumerate(own):
                if 0 <= e < self.experts:
                    sums = gate_up[e] @ x[token].double() + first[e]
                    hidden = gate(sums[0::2], sums[1::2]).double()
                    rows[-1] = rows[-1] + weights[token, slot] * (down[e] @ hidden + second[e])
        return torch.stack(rows)

    def inputs(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        x = torch.tensor([0, 1.5, -1.5, 3, -3, 6, -6])[
            torch.randint(7, (self.tokens, WIDTH), generator=generator)
        ]
        x[:, ::16] = 6
        ids = torch.randint(self.experts, (self.tokens, TOP), generator=generator)
        return x.to(self.dtype), ids, 2.0 ** torch.randint(-2, 2, ids.shape, generator=generator)

    def check(self, x, ids, weights):
        actual, expected = self(x, ids, weights).double(), self.expected(x, ids, weights)
        # Only a scale that is found for each token is no power of two.
        is_exact = self.activations in (None, "mxfp4", "mxfp8") or self.scale
        tolerance = 0 if is_exact else 1e-5 * expected.nan_to_num().abs().max()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


@cache
def parameters(layer):
    """Gives the stacks, their values and the biases. NVFP4 experts each have a tensor scale of their own."""
    stacks, values, biases = [], [], []
    for n, k in ((2 * layer.hidden, WIDTH), (WIDTH, layer.hidden)):
        flat, own = exact_in(layer.weights, layer.experts * n, k, seed=n)
        scale = (
            (2.0 ** (torch.arange(layer.experts) % 3)[:, None]).expand(-1, n)
            if layer.weights == "nvfp4"
            else None
        )
        parts = (each.unflatten(0, (-1, n)) for each in (flat.codes, flat.scale_bytes()))
        stacks.append(bs.QuantizedTensor.from_parts(*parts, layer.weights, scale, (layer.experts, n, k)))
        values.append(own.view(-1, n, k) * (1 if scale is None else scale[..., None]))
        # The fraction keeps every sum away from the steps of the gate.
        biases.append(
            torch.randint(-8, 9, (layer.experts, n), generator=torch.Generator().manual_seed(k)) + 1 / 32
        )
    return stacks, values, biases


LAYERS = {
    "cpu": Layer(),
    "cpu-nvfp4": Layer(None, "nvfp4", "nvfp4"),
    "sm120-w4a4": Layer("sm_120a", "nvfp4", "nvfp4"),
    "sm120-w4a4-fixed-scales": Layer("sm_120a", "nvfp4", "nvfp4", 150, hidden=64, scale=1.0),
    "sm120-w4a16-few": Layer("sm_120a", tokens=3, experts=70),
    "sm120-w4a16": Layer("sm_120a", tokens=150),
    "hopper": Layer("sm_90a", "nvfp4", tokens=150),
    **{arch: Layer(arch, activations="mxfp4", hidden=96) for arch in backends.EVERY_VENDOR[1:]},
}
ON_GPU = {
    "one": Layer(device="cuda", tokens=1),
    "few": Layer(device="cuda", weights="nvfp4", experts=70),
    "many": Layer(device="cuda", tokens=700),
    "unprepared": Layer(device="cuda", is_prepared=False),
    "float16": Layer(device="cuda", weights="int4", dtype=torch.float16, tokens=150),
    "float32": Layer(device="cuda", dtype=torch.float32),
    "w4a4": Layer(device="cuda", weights="nvfp4", activations="nvfp4", tokens=150),
    "mxfp8": Layer(device="cuda", activations="mxfp8", tokens=150, hidden=64),
    "fp8": Layer(device="cuda", weights="int4", activations="fp8", tokens=150),
    "block-fp8": Layer(device="cuda", weights="fp8_block", activations="fp8_block", tokens=150),
}
on_every_layer = pytest.mark.parametrize(
    "layer",
    [
        *(pytest.param(layer, id=name) for name, layer in LAYERS.items()),
        *(pytest.param(layer, id=f"gpu-{name}", marks=pytest.mark.gpu) for name, layer in ON_GPU.items()),
    ],
)
on_every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_every_layer
def test_any_routes(layer):
    x, ids, weights = layer.inputs()
    layer.check(x, ids, weights)
    # Most experts are idle, and each token names the last one three times.
    layer.check(x, torch.full_like(ids, layer.experts - 1), weights)

    strangers = torch.tensor([-1, -1, -7, layer.experts, 2**31, 2**32 + 1, -(2**32) + 1])
    is_padding = torch.rand(ids.shape) < 0.4
    is_padding[-1] = True
    padded = torch.where(is_padding, strangers[torch.randint(7, ids.shape)], ids)
    x[-1] = torch.nan
    layer.check(x, padded, weights.masked_fill(is_padding, torch.nan))
    assert not layer(x, torch.full_like(ids, -1), weights).any()

    out = layer(x, ids, weights)
    assert out[-1].isnan().all()
    assert out[:-1].isfinite().all()


@pytest.mark.parametrize(
    "layer", [LAYERS["cpu"], Layer("sm_90a"), pytest.param(ON_GPU["many"], marks=pytest.mark.gpu)]
)
def test_gpt_oss_gate_in_bfloat16_with_int32_ids(layer):
    x, ids, _ = layer.inputs()
    x, weights = x / 64, torch.rand(ids.shape).bfloat16()

    def gate(gate, up):
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate / (1 + (-1.702 * gate).exp())

    expected = layer.expected(x, ids, weights, gate)
    out = layer(x, ids.int(), weights, gate=bs.clamped_swiglu, out_dtype=None)
    assert out.dtype == torch.bfloat16
    assert (out - expected).norm() < 4e-3 * expected.norm()
    assert torch.equal(out, layer(x, ids.int(), weights, gate=bs.clamped_swiglu, out_dtype=None))


def test_float32_tokens_and_strided_routes_on_a_kernel():
    layer = Layer("sm_120a", tokens=3, dtype=torch.float32)
    x, ids, weights = layer.inputs()
    layer.check(*(each.T.contiguous().T for each in (x, ids, weights)))
    # One expert gets more rows than there are tokens.
    layer.check(x, torch.ones_like(ids), weights)


@on_every_device
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_no_tokens_and_no_choices(device, activations):
    layer = Layer(device=device, activations=activations)
    x, ids, weights = layer.inputs()
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, WIDTH)
    assert torch.equal(layer(x, ids[:, :0], weights[:, :0]), torch.zeros(x.shape))


@on_every_device
@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients(device, is_compiled):
    layer = Layer(tokens=7)
    (stacks, _, biases), (x, ids, weights) = parameters(layer), layer.inputs()
    x, ids[0], ids[1, 1] = x.float() / 64, -1, EXPERTS
    grad, leaves = torch.randn(x.shape), [x.requires_grad_(), weights.requires_grad_()]
    expected = layer.expected(x, ids, weights, lambda gate, up: F.silu(gate) * up)

    moe = torch.compile(bs.moe, fullgraph=True, backend="aot_eager") if is_compiled else bs.moe
    out = moe(*(each.to(device) for each in (x, *stacks, ids, weights, *biases))).cpu()
    torch.testing.assert_close(out.double(), expected, rtol=1e-4, atol=1e-2)
    for ours, theirs in zip(
        *(torch.autograd.grad(each, leaves, grad) for each in (out, expected)), strict=True
    ):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@on_every_device
@pytest.mark.parametrize(
    "options", [{}, {"activations": "nvfp4", "input_scale": 1.0, "hidden_scale": torch.ones(())}]
)
def test_it_compiles_whole_for_any_number_of_tokens(device, options):
    stacks, _, biases = parameters(Layer())
    stacks, biases = ([each.to(device) for each in group] for group in (stacks, biases))

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def block(x, ids, weights):
        return 2 * bs.moe(x, *stacks, ids, weights, *biases, gate=steps, out_dtype=torch.float32, **options)

    for layer in (Layer(tokens=9), Layer(tokens=20)):
        inputs = layer.inputs()
        assert torch.equal(
            block(*(each.to(device) for each in inputs)).cpu().double(), 2 * layer.expected(*inputs)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 400])
def test_a_graph_of_two_layers_replays_with_other_routes(tokens):
    layer = Layer(tokens=tokens, experts=70)
    stacks, _, biases = parameters(layer)
    stacks, biases = (
        [RepackedTensor(each.cuda(), torch.bfloat16) for each in stacks],
        [each.cuda() for each in biases],
    )
    held = [[each.cuda() for each in layer.inputs()] for _ in range(2)]

    def both():
        return [
            bs.moe(x, *stacks, *routes, *biases, gate=steps, out_dtype=torch.float32) for x, *routes in held
        ]

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = both()
    for seed in range(1, 20, 2):
        given = [layer.inputs(seed + each) for each in range(2)]
        for old, new in zip(held, given, strict=True):
            torch._foreach_copy_(old, new)
        graph.replay()
        for out, inputs in zip(outputs, given, strict=True):
            assert torch.equal(out.cpu().double(), layer.expected(*inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"x": a["x"][None]}, ValueError, r"x must be \[tokens, 200\]"),
        (lambda a: {"x": a["x"].double()}, TypeError, "not torch.float64"),
        (lambda a: {"x": bs.quantize(a["x"], "nvfp4")}, TypeError, "`activations` says"),
        (lambda a: {"gate_up": a["gate_up"][0]}, ValueError, "join them with stack"),
        (lambda a: {"gate_up": a["gate_up"][:, 1:]}, ValueError, "cannot be 143"),
        (lambda a: {"down": a["down"][1:]}, ValueError, r"down must be \(5, 200, 72\)"),
        (lambda a: {"down": bs.dequantize(a["down"])}, TypeError, "must be a QuantizedTensor"),
        (lambda a: {"expert_ids": a["expert_ids"][:, 0]}, ValueError, r"expert_ids must be \[23, top k\]"),
        (lambda a: {"expert_ids": a["expert_ids"].tolist()}, TypeError, "expert_ids must be a torch.Tensor"),
        (lambda a: {"expert_ids": a["expert_weights"]}, TypeError, "expert_ids must be torch.int32"),
        (lambda a: {"expert_ids": a["expert_ids"].to("meta")}, ValueError, "expert_ids is on meta"),
        (lambda a: {"expert_weights": a["expert_ids"]}, TypeError, "expert_weights must be torch.bfloat16"),
        (lambda a: {"expert_weights": a["expert_weights"][:, :2]}, ValueError, r"of shape \(23, 3\)"),
        (lambda a: {"down_bias": torch.ones(WIDTH)}, ValueError, r"weight row, \(5, 200\)"),
        (lambda a: {"gate": None}, TypeError, "gate must be a function"),
        (lambda a: {"input_scale": 1.0}, ValueError, "needs activations='nvfp4'"),
        (lambda a: {"activations": "nvfp4", "hidden_scale": torch.ones(5)}, ValueError, "one value for all"),
        (lambda a: {"activations": "nvfp4", "hidden_scale": 0.0}, ValueError, "tensor_scale must be finite"),
    ],
)
def test_bad_arguments_are_refused_by_name(change, error, message):
    (x, ids, weights), (gate_up, down) = Layer().inputs(), parameters(Layer())[0]
    arguments = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": weights}
    with pytest.raises(error, match=message):
        bs.moe(**arguments | change(arguments))
