"""`fuse_model` against the same model unfused."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import StaticCache

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.nn import linear, module
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import target_of

K = 64


class Attention(nn.Module):
    def __init__(self, sizes=(64, 24, 40), biases=(True, False, True)):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = map(nn.Linear, [K] * 3, sizes, biases)

    def forward(self, x):
        q = self.q_proj(x)
        k, v = self.k_proj(x), self.v_proj(x)
        q *= 2
        return torch.cat([q.view(-1), k.view(-1).sin(), v.view(-1)])


class Mlp(nn.Module):
    def __init__(self, act=None, width=96, biases=(True, True)):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(K, width, bias) for bias in biases)
        self.w2, self.act, self.limit = nn.Linear(width, K), act or nn.SiLU(), None

    def forward(self, x):
        up = self.w3(x)
        if self.limit is not None:
            up = up.clamp(-self.limit, self.limit)
        return self.w2(up * self.act(self.w1(x)))


def block(**options):
    return bs.quantize_model(nn.Sequential(Mlp(), Attention()), **options)


def both(model):
    return model, bs.fuse_model(copy.deepcopy(model))


def assert_same_state(found, wanted):
    assert list(found) == list(wanted)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture
def products(monkeypatch):
    """Calls a model, and gives the number of weight rows in each product that it made."""
    rows, multiply = [], linear.multiply
    monkeypatch.setattr(linear, "multiply", lambda f, *rest: rows.append(f[1].rows) or multiply(f, *rest))

    def of(model, *inputs):
        rows.clear()
        with torch.no_grad():
            model(*inputs)
        return list(rows)

    return of


@pytest.fixture
def in_strips(monkeypatch):
    """Layers hold their weights as they would on Hopper."""

    def lay_out(w, kind):
        return w if isinstance(w, RepackedTensor) else RepackedTensor(w, kind)

    monkeypatch.setattr(module, "lay_out", lay_out)


def test_a_llama_layer_makes_four_products_and_two_norms(products, monkeypatch):
    plain, fused = both(bs.quantize_model(tiny_model("llama", num_hidden_layers=1)))
    norms, rms_norm = [], torch.rms_norm
    monkeypatch.setattr(torch, "rms_norm", lambda *given: norms.append(given) or rms_norm(*given))
    ids = torch.tensor([[3, 4, 5]])
    assert products(plain, ids) == [64, 64, 64, 64, 128, 128, 64]
    assert products(fused, ids) == [192, 64, 256, 64]
    assert len(norms) == 3


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "phi", "bert", "whisper", "mt5", "qwen2_moe"])
def test_a_family_keeps_its_logits_its_names_and_its_files(family, tmp_path):
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) / 4
    plain, fused = both(bs.quantize_model(model))
    torch.testing.assert_close(logits_of(fused), logits_of(plain), rtol=1e-4, atol=1e-5)
    assert [name for name, _ in fused.named_modules()] == [name for name, _ in plain.named_modules()]
    assert_same_state(fused.state_dict(), plain.state_dict())
    for name, each in (("plain", plain), ("fused", fused)):
        bs.save(each, tmp_path / name)
    for file in (tmp_path / "plain").glob("*.json"):
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()
    assert torch.equal(*(logits_of(bs.load_model(tmp_path / name)) for name in ("plain", "fused")))


@pytest.mark.parametrize("seed", range(30))
def test_any_formats_and_shapes_give_the_same_outputs_gradients_and_state(seed):
    draw = random.Random(seed)
    coin = lambda count: [draw.random() < 0.5 for _ in range(count)]  # noqa: E731
    if seed % 2:
        model = Attention([draw.randint(1, 150) for _ in range(3)], coin(3))
    else:
        act = draw.choice([nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.3, inplace=True), nn.Mish()])
        model = Mlp(act, draw.randint(1, 150), coin(2))
    options = {"weights": draw.choice(list(FORMATS)), "activations": draw.choice([None, *FORMATS])}
    plain, fused = both(bs.quantize_model(model, filter=["*_proj", "w1", "w3"], **options))
    x = torch.randn(*draw.choice([(), (1,), (5,), (2, 3), (0,)]), K, requires_grad=True)
    results = []
    for each in (plain, fused):
        y = each(x)
        results.append([y, *torch.autograd.grad(y.cos().sum(), [x, *each.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_same_state(fused.state_dict(), plain.state_dict())


def test_it_returns_the_model_keeps_its_layers_and_may_be_called_again(products):
    model, x = block(), torch.randn(3, K)
    layers, wanted = list(model.modules()), model(x)
    assert bs.fuse_model(bs.fuse_model(model)) is model
    assert list(model.modules()) == layers
    assert products(model, x) == [192, 64, 128]
    torch.testing.assert_close(model(x), wanted)


def test_a_second_call_joins_the_layers_that_were_quantized_since(products):
    model = tiny_model("llama", num_hidden_layers=1, num_attention_heads=4)
    kind = type(attention := model.model.layers[0].self_attn)
    bs.fuse_model(bs.quantize_model(bs.fuse_model(bs.quantize_model(model, filter="*.o_proj"))))
    assert products(model, torch.tensor([[3, 4, 5]])) == [128 + 64 + 64, 64, 256, 64]
    bs.dequantize_model(model)
    assert type(attention) is kind


def test_autocast_does_not_hide_that_the_input_is_the_same(products):
    plain, fused = both(bs.quantize_model(Attention()))
    x = torch.randn(3, K)
    with torch.autocast("cpu", torch.bfloat16):
        assert products(fused, x) == [128]
        torch.testing.assert_close(fused(x), plain(x))


def test_a_fused_model_exports():
    model, x = bs.fuse_model(block()), torch.randn(3, K)
    with torch.no_grad():
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_a_fused_layer_still_works_alone_and_keeps_nothing():
    plain, fused = both(block())
    with torch.inference_mode():
        x = torch.randn(3, K)
        for name in ("0.w1", "0.w3", "1.q_proj", "1.k_proj"):
            torch.testing.assert_close(fused.get_submodule(name)(x), plain.get_submodule(name)(x))
            torch.testing.assert_close(
                bs.linear(x, fused.get_submodule(name).weight), bs.linear(x, plain.get_submodule(name).weight)
            )
            x += 1


def test_hooks_and_changes_after_fusing_are_honoured():
    models, x = both(block()), torch.randn(3, K)
    changes = [
        lambda model: model[1].k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * 3),
        lambda model: model[1].v_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].add_(1)),
        lambda model: setattr(model[1].q_proj, "activations", bs.MXFP4),
        lambda model: setattr(model[0], "limit", 0.1),
        lambda model: model[0].w1.register_forward_hook(lambda _, inputs, y: y + 1),
        lambda model: setattr(model[0], "act", nn.Tanh()),
        lambda model: setattr(model[0].w3, "weight", bs.quantize(torch.ones(96, K), "nvfp4")),
    ]
    for change in changes:
        plain, fused = map(copy.deepcopy, models)
        for each in (plain, fused):
            change(each)
        with torch.no_grad():
            torch.testing.assert_close(fused(x), plain(x))
            assert not torch.allclose(plain(x), models[0](x))


class Crossing(Attention):
    def forward(self, x, other):
        return self.q_proj(x), self.k_proj(other), self.v_proj(other)


class Aliasing(Attention):
    def forward(self, x, other):
        q = self.q_proj(x)
        other += 1
        return q, self.k_proj(x), self.v_proj(x) if len(x) > 9 else None


def test_only_layers_that_surely_share_an_input_are_joined(products):
    x = torch.randn(3, K)
    assert products(bs.fuse_model(bs.quantize_model(Crossing())), x, x + 1) == [64, 24 + 40]
    assert products(bs.fuse_model(bs.quantize_model(Aliasing())), x, x) == [64, 24]
    mixed = bs.quantize_model(bs.quantize_model(Attention(), "fp8", filter="k_proj"))
    assert products(bs.fuse_model(mixed), x) == [64 + 40, 24]


class OddRMSNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(K)), 1e-5, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps, self.training)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, w, eps, _: w * x / (x.square().mean(-1, True).sqrt() + eps),
        lambda x, w, eps, _: F.layer_norm(x, (K,), w, eps=eps),
        lambda x, w, eps, _: F.rms_norm(x, (K,), w, eps).float(),
        lambda x, w, eps, is_training: F.dropout(F.rms_norm(x, (K,), w, eps), 0.5, is_training),
    ],
)
def test_a_norm_that_computes_anything_else_is_left(formula):
    model = bs.fuse_model(nn.Sequential(OddRMSNorm(formula), block()))
    assert type(model[0]) is OddRMSNorm


def test_a_forward_that_was_patched_is_left(products):
    model = bs.quantize_model(Mlp())
    model.forward = lambda x: model.w1(x)
    assert products(bs.fuse_model(model), torch.randn(3, K)) == [96]


def test_a_float_model_is_left_with_a_warning_and_anything_else_is_refused():
    model = tiny_model("llama")
    kinds = [type(each) for each in model.modules()]
    with pytest.warns(UserWarning, match="has no quantized layer"):
        assert [type(each) for each in bs.fuse_model(model).modules()] == kinds
    with pytest.raises(TypeError, match="not str"):
        bs.fuse_model("llama")
    with pytest.raises(ValueError, match="fused with others"):
        bs.fuse_model(block())[0].w1.weight = bs.quantize(torch.ones(96, K), "fp8")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_apart(clone, products):
    model, x = bs.fuse_model(block()), torch.randn(3, K)
    twin, wanted = clone(model), model(x)
    model.load_state_dict(block().state_dict())
    assert torch.equal(twin(x), wanted)
    assert products(twin, x) == [192, 64, 128]


def test_a_calibrated_state_loads_in_place_or_into_a_model_on_meta(products):
    options, x = {"activations": "nvfp4"}, torch.randn(3, K)
    source = block(calibration=[x], **options)
    with torch.device("meta"):
        assigned, emptied = (bs.fuse_model(block(**options)) for _ in range(2))
    for model in (bs.fuse_model(block(**options)), emptied.to_empty(device="cpu"), assigned):
        model.load_state_dict(source.state_dict(), assign=model is assigned)
        assert_same_state(model.state_dict(), source.state_dict())
        torch.testing.assert_close(model(x), source(x))
        assert products(model, x) == [192, 64, 128]


@pytest.mark.usefixtures("in_strips")
@pytest.mark.parametrize("weights", ["nvfp4", "mxfp4", "uint4", "fp8"])
def test_weights_that_are_laid_out_for_a_gpu_load_where_they_lie(weights):
    source, model = block(weights=weights), bs.fuse_model(block(weights=weights))
    strips = [layer._whole.weight.strips for layer in (model[0].w1, model[1].q_proj)]
    model.load_state_dict(source.state_dict())
    assert_same_state(model.state_dict(), source.state_dict())
    assert model[0].w3._whole.weight.strips is strips[0]
    assert model[1].v_proj._whole.weight.strips is strips[1]


@pytest.mark.usefixtures("in_strips")
def test_the_kernels_that_are_built_ahead_are_those_that_a_call_needs(monkeypatch):
    from tl_blockscaled.backends.gemm import plan_gemm
    from tl_blockscaled.ops.arguments import GemmArguments

    model, calls, multiply = bs.fuse_model(block()).bfloat16(), [], linear.multiply
    monkeypatch.setattr(linear, "multiply", lambda fields: calls.append(fields) or multiply(fields))
    with torch.no_grad():
        model(torch.randn(1, K).bfloat16())
    target = target_of(torch.device("cpu"), "sm_90a")
    for fields, layer in zip(calls, (model[0].w1._whole, model[0].w2, model[1].q_proj._whole), strict=True):
        needed = plan_gemm(target, GemmArguments(*fields).spec(), (1,)).recipes
        assert list(layer._spec(torch.bfloat16).recipes(target, 1)) == needed
    assert model[0].w1 not in linear.LAYERS


def test_the_weights_are_held_once_and_freed_with_the_model():
    model = block()
    before = weakref.ref(model[1].q_proj.weight.codes)
    gc.disable()
    try:
        bs.fuse_model(model)(torch.randn(3, K))
        assert before() is None
        after = [weakref.ref(layer._whole.weight.codes) for layer in (model[0].w1, model[1].q_proj)]
        del model
        assert [each() for each in after] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("rotation", [None, 32])
def test_a_fused_model_compiles_to_one_graph_of_fewer_products(rotation):
    torch.compiler.reset()
    plain, fused = both(bs.quantize_model(tiny_model("qwen2", num_hidden_layers=1), rotation=rotation))
    graphs = []
    compiled = torch.compile(fused, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with torch.no_grad():
        for ids in torch.randint(60, (2, 1, 5)):
            torch.testing.assert_close(compiled(ids).logits, plain(ids).logits)
    (graph,) = graphs
    assert sum("tl_blockscaled" in str(node.target) for node in graph.graph.nodes) == 4
    # CUDA graphs would copy any other input on every call.
    inputs = graph.graph.find_nodes(op="placeholder")
    copied = [each.name for each in inputs if not each.meta["tensor_dict"].get("_dynamo_static_input_type")]
    assert len(copied) == 1, copied


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_one_compiled_token_attends_by_sums_and_heeds_the_mask(family):
    torch.compiler.reset()
    plain, fused = both(bs.quantize_model(tiny_model(family, num_hidden_layers=1, num_attention_heads=4)))
    graphs, ids, mask = [], torch.randint(60, (3, 6)), torch.ones(3, 6, dtype=torch.long)
    mask[1, :3] = mask[2] = 0
    compiled = torch.compile(fused, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    logits = []
    with torch.no_grad():
        for model, step in ((plain, plain), (fused, compiled)):
            cache = StaticCache(model.config, max_cache_len=6)
            model(ids[:, :5], mask[:, :5], past_key_values=cache)
            logits.append(step(ids[:, 5:], mask, past_key_values=cache).logits)
        compiled(ids, mask, use_cache=False)
    torch.testing.assert_close(*logits)
    assert ["scaled_dot_product_attention" in graph.code for graph in graphs] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("activations", [None, "fp8"])
def test_a_fused_model_on_a_gpu_gives_the_logits_of_the_cpu(activations):
    plain, fused = both(bs.quantize_model(tiny_model("qwen2"), activations=activations).bfloat16())
    ids = torch.tensor([[5, 17, 3]])
    with torch.no_grad():
        found, wanted = fused.cuda()(ids.cuda()).logits.float().cpu(), plain(ids).logits.float()
    assert (found - wanted).norm() < 0.06 * wanted.norm()
    assert_same_state(fused.cpu().state_dict(), plain.state_dict())
