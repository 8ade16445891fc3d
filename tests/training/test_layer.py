import copy
import os
import pickle
import warnings

import pytest
import torch
import transformers
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tl_blockscaled as bs
from tl_blockscaled.formats import FORMATS

EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
RECIPES = {"nvfp4": {}, "mxfp8": {}, "qat": {"weights": "nvfp4", "activations": "nvfp4"}}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def layer_of(recipe, k=40, n=24, **options):
    return bs.TrainingLinear.from_float(torch.nn.Linear(k, n), recipe, **RECIPES[recipe], **options)


def mlp(recipe=None):
    layers = (
        torch.nn.Linear(40, 50),
        torch.nn.GELU(),
        torch.nn.Dropout(0.3),
        torch.nn.Linear(50, 24, bias=False),
    )
    model = torch.nn.Sequential(*layers)
    return bs.convert_for_training(model, recipe, **RECIPES[recipe]) if recipe else model


def step(call, module, x, seed=1):
    """The output and all gradients, for a gradient of the output that every seed shares."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    torch.manual_seed(seed)
    y = call(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(7)).to(y))
    return [y.detach(), x.grad, *(each.grad for each in module.parameters())]


def assert_equal(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def values(x, *format, **options):
    return bs.dequantize(bs.quantize(x, *format, **options), torch.float64)


@every_recipe
@pytest.mark.parametrize("shape", [(1, 40), (40,), (17, 40), (3, 43, 40)])
def test_a_step_is_near_the_wide_one(recipe, shape):
    wide = torch.nn.Linear(40, 24)
    layer, x = bs.TrainingLinear.from_float(wide, recipe, **RECIPES[recipe]), torch.randn(shape)
    assert layer.weight is wide.weight
    for ours, exact in zip(step(layer, layer, x), step(wide, wide, x), strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() <= (0.07 if recipe == "mxfp8" else 0.3) * exact.norm()


def test_mxfp8_quantizes_each_product_along_its_own_k():
    layer, x, grad = layer_of("mxfp8"), torch.randn(37, 40, requires_grad=True), torch.randn(37, 24)
    (y := layer(x)).backward(grad)
    w = layer.weight
    for actual, a, b in (y - layer.bias, x, w), (x.grad, grad, w.T), (w.grad, grad.T, x.T):
        torch.testing.assert_close(actual, (values(a, "mxfp8") @ values(b, "mxfp8").T).float())


def test_the_error_of_a_mean_of_gradients_falls_as_one_over_n():
    layer, x = layer_of("nvfp4", 32, 32), torch.randn(21, 32, requires_grad=True)
    grad = torch.randn(21, 32)
    draws = [torch.autograd.grad(layer(x), (x, layer.weight), grad) for _ in range(1024)]
    exact = (
        grad.double() @ values(layer.weight, "nvfp4", block_rows=16),
        grad.double().T @ x.detach().double(),
    )
    for drawn, expected in zip(zip(*draws, strict=True), exact, strict=True):
        errors = torch.stack(drawn) - expected
        for n in 4, 64, 1024:
            means = errors.unflatten(0, (-1, n)).mean(1)
            assert 0.75 < means.square().mean() * n / errors.square().mean() < 1.25


def test_a_seed_repeats_its_bits_while_steps_and_layers_differ():
    layer, x = layer_of("nvfp4"), torch.randn(19, 40, requires_grad=True)
    assert_equal(step(layer, layer, x), step(layer, layer, x))
    twins = layer, copy.deepcopy(layer)
    draws = []
    for _ in range(2):
        y = sum(each(x) for each in twins)
        draws += torch.autograd.grad(y.square().sum(), [each.weight for each in twins])
    assert len({each.numpy().tobytes() for each in draws}) == 4


QAT_CASES = [
    *({"weights": name, "activations": name} for name in FORMATS),
    {"weights": "int4", "group_size": 32},
    {"weights": "uint4", "group_size": 72, "activations": "fp8"},
    {"weights": "fp8_block", "block_rows": 128, "activations": "fp8_block"},
    {"weights": "nvfp4", "rule": "search", "activations": "bf16"},
    {},
]


@pytest.mark.parametrize("options", QAT_CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_qat_gives_the_bits_of_the_converted_layer(options, dtype):
    wide, x = torch.nn.Linear(72, 24, dtype=dtype), torch.randn(2, 9, 72, dtype=dtype)
    layer = bs.TrainingLinear.from_float(wide, "qat", **options)
    for autocast in False, True:
        with torch.autocast("cpu", enabled=autocast):
            expected = bs.Linear.from_float(wide, **options)(x)
            assert_equal([layer(x), layer.to_inference()(x)], [expected] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("weights", "activations"), [("nvfp4", "nvfp4"), ("mxfp4", "fp8")])
def test_qat_gives_the_bits_of_the_converted_layer_on_a_gpu(weights, activations):
    wide = torch.nn.Linear(512, 512, device="cuda")
    layer = bs.TrainingLinear.from_float(wide, "qat", weights=weights, activations=activations)
    x = torch.randn(200, 512, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(step(layer, layer, x)[0], bs.Linear.from_float(wide, weights, activations)(x))


def test_qat_passes_gradients_straight_through():
    layer, x, grad = layer_of("qat"), torch.randn(17, 40, requires_grad=True), torch.randn(17, 24)
    layer(x).backward(grad)
    torch.testing.assert_close(x.grad, grad @ values(layer.weight, "nvfp4").float())
    torch.testing.assert_close(layer.weight.grad, grad.T @ values(x, "nvfp4").float())
    torch.testing.assert_close(layer.bias.grad, grad.sum(0))


@every_recipe
def test_autocast_keeps_the_weight_and_its_gradient_wide(recipe):
    layer, x = layer_of(recipe), torch.randn(17, 40)
    with torch.autocast("cpu"):
        found = step(layer, layer, x)
    assert [each.dtype for each in found] == [torch.bfloat16, *[torch.float32] * 3]
    y, of_x, *rest = step(layer, layer, x.bfloat16())
    assert_equal(found, [y, of_x.float(), *rest])


@every_recipe
def test_an_overflow_reaches_the_gradients(recipe):
    layer, x = layer_of(recipe), torch.randn(17, 40, requires_grad=True)
    layer(x).backward(torch.ones(17, 24).index_fill(0, torch.tensor(3), float("inf")))
    assert not layer.weight.grad.isfinite().all()


@every_recipe
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing_changes_no_bit(recipe, kind):
    model, x, options = mlp(recipe), torch.randn(17, 40), {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])
    assert_equal(step(lambda x: checkpoint(model, x, **options), model, x), step(model, model, x))


@every_recipe
@pytest.mark.parametrize("backend", ["aot_eager", *["inductor"] * EVERYTHING])
def test_a_compiled_step_has_the_bits_of_an_eager_one(recipe, backend):
    torch._dynamo.reset()
    layer = layer_of(recipe)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True), torch.autocast("cpu"):
        for x in torch.randn(2, 17, 40), torch.randn(3, 300, 40):
            *ours, of_bias = step(compiled, layer, x)
            *eager, expected = step(layer, layer, x)
            assert_equal(ours, eager)
            torch.testing.assert_close(of_bias, expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert torch.equal(compiled(x), layer(x))


def test_checkpointing_inside_a_compiled_function():
    torch._dynamo.reset()
    model, x = mlp("mxfp8").eval(), torch.randn(17, 40)
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_equal(step(compiled, model, x), step(model, model, x))


@every_recipe
def test_frozen_parts_get_no_gradient_and_change_no_other(recipe):
    layer, x = layer_of(recipe), torch.randn(17, 40)
    _, of_x, of_weight, _ = step(layer, layer, x)
    layer.bias.requires_grad_(False).grad = layer.weight.grad = None
    torch.manual_seed(1)
    layer(x).relu_().backward(torch.ones(17, 24))
    assert (layer.bias.grad, layer.weight.grad.shape) == (None, of_weight.shape)
    layer.weight.requires_grad_(False)
    _, frozen, *rest = step(layer, layer, x)
    assert rest == [None, None]
    assert (frozen - of_x).norm() <= (0.3 * of_x.norm() if recipe == "nvfp4" else 0)


@every_recipe
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_tokens_and_no_memory(recipe, device):
    layer = layer_of(recipe).to(device)
    y, of_x, of_weight, _ = step(layer, layer, torch.ones(2, 0, 40, device=device))
    assert (y.shape, of_x.shape, of_weight.shape) == ((2, 0, 24), (2, 0, 40), (24, 40))
    assert device == "meta" or not of_weight.any()


@every_recipe
@pytest.mark.parametrize(("k", "n"), [(0, 4), (50, 0)])
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_no_features(recipe, k, n):
    layer, x = layer_of(recipe, k, n), torch.ones(3, k)
    _, of_x, of_weight, _ = step(layer, layer, x)
    assert_equal([of_x, of_weight], [torch.zeros(3, k), torch.zeros(n, k)])


@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_a_second_derivative_is_refused(loss):
    layer, x = layer_of("nvfp4"), torch.randn(4, 40, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss(layer(x)), x, create_graph=True)


@pytest.mark.parametrize("filter", ["*.linear?", "layers.1.linear?"])
@pytest.mark.parametrize("padding", [None, torch.arange(5) >= torch.tensor([[5], [3]])])
def test_pytorchs_encoder_calls_the_layers_in_inference(filter, padding):
    block = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 32)
    served = bs.quantize_model(copy.deepcopy(model), "nvfp4", filter=filter)
    # An input that needs a gradient takes no fast path.
    expected = served(x.requires_grad_(), src_key_padding_mask=padding)
    with torch.no_grad():
        for each in served, bs.convert_for_training(model, "qat", filter=filter):
            torch.testing.assert_close(each(x, src_key_padding_mask=padding), expected, atol=1e-4, rtol=0)


@every_recipe
def test_states_interchange_and_conversion_keeps_the_outputs(recipe):
    wide, model, x, calls = mlp().eval(), mlp(recipe).eval(), torch.randn(17, 40), []
    model.load_state_dict(wide.state_dict())
    mlp().load_state_dict(model.state_dict())
    expected = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    handle = model[0].register_forward_hook(lambda *_: calls.append(1))
    assert bs.convert_for_inference(model) is model
    assert (type(model[0]), hasattr(model[0], "_recipe")) == (bs.Linear, False)
    assert torch.equal(model(x), expected)
    handle.remove()
    model(x)
    assert calls == [1]


@every_recipe
def test_it_learns(recipe):
    teacher, model, x = mlp().eval(), mlp(recipe).eval(), torch.randn(129, 40)
    optimizer, target, losses = torch.optim.Adam(model.parameters(), 0.01), teacher(x).detach(), []
    for _ in range(40):
        optimizer.zero_grad()
        (loss := (model(x) - target).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.2 * losses[0]


def test_gpt2_keeps_its_state_and_its_tied_head():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 9))
    served, before = (
        bs.quantize_model(copy.deepcopy(model), "int4", group_size=32),
        dict(model.named_parameters()),
    )
    bs.convert_for_training(model, "qat", weights="int4", group_size=32)
    assert all(before[name] is each for name, each in model.named_parameters())
    assert sum(isinstance(each, bs.TrainingLinear) for each in model.modules()) == 4
    (out := model(tokens, labels=tokens)).loss.backward()
    assert all(each.grad.shape == each.shape and each.grad.any() for each in model.parameters())
    assert torch.equal(out.logits, served(tokens).logits)
    square, wanted = (each.transformer.h[0].attn.c_proj for each in (model, served))
    assert torch.equal(bs.Linear.from_float(square, "int4", group_size=32).weight.codes, wanted.weight.codes)
    with pytest.raises(ValueError, match="quantized by convert_for_inference"):
        bs.quantize_model(model)
    assert torch.equal(out.logits, bs.convert_for_inference(model)(tokens).logits)


def test_filters_mix_recipes_without_a_warning():
    with warnings.catch_warnings(action="error"):
        model = bs.convert_for_training(bs.convert_for_training(mlp(), "nvfp4", filter="0"), "mxfp8")
    assert [model[0].recipe, model[3].recipe] == ["nvfp4", "mxfp8"]


def test_a_refusal_leaves_the_model_as_it_was():
    model = mlp()
    torch.nn.utils.parametrizations.weight_norm(model[3])
    with pytest.raises(ValueError, match="3: the weight or the bias is computed"):
        bs.convert_for_training(model)
    assert type(model[0]) is torch.nn.Linear


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda wide: bs.TrainingLinear.from_float(wide, "fp4"), ValueError, "choose from nvfp4, mxfp8, qat"),
        (lambda wide: bs.TrainingLinear.from_float(wide, weights="int4"), ValueError, "for the recipe 'qat'"),
        (lambda wide: bs.TrainingLinear.from_float(wide, "QAT", rule="floor"), ValueError, "no scale rule"),
        (lambda wide: bs.TrainingLinear.from_float(bs.Linear.from_float(wide)), TypeError, "do not train"),
        (lambda wide: bs.TrainingLinear.from_float(wide.double()), TypeError, "weight must be"),
        (lambda wide: bs.TrainingLinear.from_float(torch.nn.ReLU()), TypeError, "not ReLU"),
        (lambda wide: bs.TrainingLinear.from_float(wide)(torch.ones(2, 9)), ValueError, "8 input features"),
        (lambda wide: bs.Linear.from_float(wide.weight), TypeError, "not Parameter"),
        (lambda wide: bs.convert_for_training(wide), TypeError, "TrainingLinear.from_float"),
        (lambda wide: bs.convert_for_inference(torch.nn.Sequential(wide)), ValueError, "no TrainingLinear"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.nn.Linear(8, 8))


def test_other_transforms_are_refused():
    layer, x = layer_of("mxfp8"), torch.randn(4, 40)
    with pytest.raises(RuntimeError, match="setup_context"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(forward_ad.make_dual(x, x))


@every_recipe
def test_a_trained_model_is_saved_and_loaded(recipe, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 9))
    bs.convert_for_training(model, recipe, **RECIPES[recipe])
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = model.eval()(tokens).logits
    # On its own sample, a fixed scale is the one that training found.
    bs.save(bs.convert_for_inference(model, calibration=[tokens]), tmp_path / "saved")
    assert torch.equal(model(tokens).logits, expected)
    loaded = bs.load_model(tmp_path / "saved", dtype=torch.float32)
    torch.testing.assert_close(loaded(tokens).logits, expected, atol=0.02, rtol=0)


def test_experts_are_left_with_a_warning():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    )
    with pytest.warns(UserWarning, match="stacked experts"):
        bs.convert_for_training(model)
    assert sum(isinstance(each, bs.TrainingLinear) for each in model.modules()) == 4
