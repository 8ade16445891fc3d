"""`quantize_model(method="distill")`, and its parts."""

import copy
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tl_blockscaled as bs
from maint.tiny_models import FAMILIES, logits_of, tiny_model
from tests.checkpoints.helpers import contents, relative_error
from tests.formats.cases import normal
from tl_blockscaled.nn import calibration, distilling, placing
from tl_blockscaled.nn.balancing import find_balance
from tl_blockscaled.nn.batches import calls_of
from tl_blockscaled.nn.choosing import choose_layers
from tl_blockscaled.nn.float_layers import matrix_of
from tl_blockscaled.nn.sensitivity import _noise
from tl_blockscaled.nn.two_sided import round_two_sided
from tl_blockscaled.nn.wide_experts import WideExperts

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left", "ignore:no calibration token")

BALANCED = {"llama": 8, "gemma2": 8, "gpt2": 4, "opt": 8, "phi3": 4, "bert": 3, "mixtral": 4, "olmo2": 4}
"""How many inputs of two blocks come feature by feature from a norm or a layer, and go nowhere else."""
TEXT_FAMILIES = [name for name, kind in FAMILIES.items() if kind in ("dense", "MoE", "state-space")]


def ids(*shape, seed=0):
    return torch.randint(2, 60, shape, generator=torch.Generator().manual_seed(seed))


def uneven_model(family="llama", **settings):
    """As in trained models, a few features are far larger than the rest, and have small weights."""
    model = tiny_model(family, **settings)
    for block in model.model.layers:
        for norm, owner, leaves in (
            (block.input_layernorm, block.self_attn, "qkv"),
            (block.post_attention_layernorm, block.mlp, ("gate", "up")),
        ):
            norm.weight.data[::16] *= 8
            for leaf in leaves:
                getattr(owner, f"{leaf}_proj").weight.data[:, ::16] /= 8
    return model


@torch.no_grad()
def divergence(model, wide):
    exact, found = (each(ids(16, 32, seed=1)).logits.float().log_softmax(-1) for each in (wide, model))
    return (exact.exp() * (exact - found)).sum(-1).mean().item()


def distilled(model, *formats, calibration=None, **options):
    batches = [ids(4, 16)] if calibration is None else calibration
    return bs.quantize_model(model, *formats, calibration=batches, method="distill", **options)


def mlp():
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 96), torch.nn.ReLU(inplace=True), torch.nn.Linear(96, 8)
    return torch.nn.Sequential(torch.nn.LayerNorm(64), *layers)


def correlated(rows, width, seed):
    return normal(rows, width, seed=seed) @ (
        normal(width, width, seed=seed + 1) / torch.arange(1, width + 1)[:, None]
    )


@pytest.mark.parametrize(
    ("format", "block_rows"),
    [
        ("nvfp4", 1),
        ("nvfp4", 16),
        ("mxfp4", 1),
        ("mxfp8", 1),
        ("fp8", 1),
        ("fp8_block", 128),
        ("int4", 1),
        ("uint4", 1),
    ],
)
def test_knowing_the_gradients_lowers_the_cost_in_any_format_and_shape(format, block_rows):
    w, x, g = normal(75, 150), correlated(1024, 150, 1), correlated(1024, 75, 3)
    rule = "search" if format in ("nvfp4", "mxfp4", "mxfp8") and block_rows == 1 else None
    plain = bs.quantize(w, format, rule, block_rows=block_rows)

    def cost(q):
        return (g @ (bs.dequantize(q) - w) @ x.T).square().sum().item()

    one_side, both = (round_two_sided(w, x.T @ x, each, 10**6, plain, block_rows) for each in (None, g.T @ g))
    assert cost(one_side) == pytest.approx(
        cost(bs.quantize_calibrated(w, x, format, block_rows=block_rows)), rel=0.4
    )
    assert cost(both) < 0.5 * cost(one_side) < 0.25 * cost(plain)
    assert block_rows == 1 or torch.equal(both.scale_bytes(), plain.scale_bytes())


def test_the_noise_has_the_curvature_of_the_divergence():
    logits = normal(6) * 2
    curvature = torch.autograd.functional.hessian(
        lambda z: -(logits.softmax(0) * z.log_softmax(0)).sum(), logits
    )
    noise = _noise(logits.expand(20000, 6), True, 0)
    assert relative_error(noise.T @ noise / len(noise), curvature) < 0.03


@pytest.mark.parametrize("family", TEXT_FAMILIES if os.getenv("TL_BLOCKSCALED_TEST_ALL") else BALANCED)
def test_balancing_finds_what_it_may_rescale_and_changes_no_output(family):
    model = tiny_model(family)
    names = [name for name in choose_layers(model, None)[0] if not WideExperts.of(model.get_submodule(name))]
    before = logits_of(model)
    balance = find_balance(model, names, calls_of(model, [ids(2, 16)]), (), lambda: None)
    for name, values in balance.parameters.items():
        model.get_parameter(name).data = values
    for name in names:
        matrix = matrix_of(model.get_submodule(name))
        matrix.detach().copy_(balance.applied(name, matrix))
    assert relative_error(logits_of(model), before) < 1e-4
    found = {tuple(scales.tolist()) for scales in balance.columns.values()}
    assert len(found) == BALANCED.get(family, len(found))


@pytest.mark.parametrize("is_norm", [False, True])
@pytest.mark.parametrize(("bound", "is_balanced"), [(1.1, False), (100, True)])
def test_no_feature_is_enlarged_into_a_clamp_that_the_samples_stay_under(is_norm, bound, is_balanced):
    torch.manual_seed(0)
    maker = torch.nn.LayerNorm(64) if is_norm else torch.nn.Linear(64, 64)
    x, taker = normal(400, 64), torch.nn.Linear(64, 16)
    taker.weight.data[:, :4] *= 20
    limit = bound * maker(x).abs().max().item()
    wide = torch.nn.Sequential(maker, torch.nn.Hardtanh(-limit, limit), taker)
    balance = find_balance(wide, [*choose_layers(wide, "*")[0]], calls_of(wide, [x]), (), lambda: None)
    assert ("2" in balance.columns) == is_balanced
    assert relative_error(distilled(copy.deepcopy(wide), "mxfp8", calibration=[x])(x), wide(x)) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_that_also_feeds_an_unquantized_layer_is_left(dtype):
    model = uneven_model(num_hidden_layers=1).to(dtype)
    before = copy.deepcopy(model.model.layers[0])
    distilled(model, filter=["*.[qk]_proj", "*.mlp.*"], generated_tokens=0)
    block = model.model.layers[0]
    assert torch.equal(block.input_layernorm.weight, before.input_layernorm.weight)
    assert (
        block.post_attention_layernorm.weight[::16].max()
        < 0.7 * before.post_attention_layernorm.weight[::16].max()
    )


@pytest.mark.parametrize(
    ("weights", "activations", "rotation"),
    [("nvfp4", None, None), ("nvfp4", "nvfp4", None), ("mxfp4", "mxfp4", 32)],
)
@pytest.mark.filterwarnings("ignore:.*transform_config")
def test_it_beats_calibration_on_other_tokens_and_saves_as_any_model(
    weights, activations, rotation, tmp_path
):
    wide, batches = uneven_model(), [ids(16, 32)]
    options = {"calibration": batches, "rotation": rotation, "share_scales": True}
    calibrated = bs.quantize_model(copy.deepcopy(wide), weights, activations, **options)
    model = distilled(copy.deepcopy(wide), weights, activations, **options)
    assert divergence(model, wide) < 0.7 * divergence(calibrated, wide)
    assert model.state_dict().keys() == calibrated.state_dict().keys()
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.tensor_scale == attention.v_proj.weight.tensor_scale
    assert attention.q_proj.input_scale == attention.v_proj.input_scale
    bs.save(model, tmp_path)
    assert torch.equal(logits_of(bs.load_model(tmp_path)), logits_of(model))


class TwoHeads(torch.nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.trunk, self.other, self.pack = mlp(), torch.nn.Linear(64, 8), pack

    def forward(self, x):
        normed = self.trunk[0](x)
        return self.pack(self.trunk[1:](normed), self.other(normed))


@pytest.mark.parametrize("filter", ["*", "trunk.*"])
@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"logits": a, "boxes": b}])
def test_every_output_keeps_its_meaning(pack, filter):
    x, wide = normal(256, 64) * torch.logspace(-1, 1, 64), TwoHeads(pack)
    model = distilled(copy.deepcopy(wide), "mxfp8", calibration=[x], filter=filter)
    for found, wanted in zip(tree_leaves(model(x)), tree_leaves(wide(x)), strict=True):
        assert relative_error(found, wanted) < 0.05


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_any_module_is_fitted_to_its_outputs_in_any_mode(mode):
    x, wide, model = correlated(2048, 64, 1), mlp(), mlp()
    calibrated = bs.quantize_model(mlp(), calibration=[x[:1024]], filter="1")
    with mode():
        distilled(model, calibration=[x[:1024]], filter="1")
    assert relative_error(model(x[1024:]), wide(x[1024:])) < 0.9 * relative_error(
        calibrated(x[1024:]), wide(x[1024:])
    )
    model(x).sum().backward()


def test_it_repeats_itself_in_any_number_of_passes_and_leaves_no_trace(monkeypatch):
    first, second = (tiny_model("llama", num_hidden_layers=1).train() for _ in range(2))
    second.model.norm.requires_grad_(False)
    distilled(first)
    torch.manual_seed(5)
    state, reports = torch.get_rng_state(), []
    monkeypatch.setattr(calibration, "_PASS_BYTES", 100_000)
    distilled(second, progress=lambda *report: reports.append(report))
    assert contents(first.state_dict()) == contents(second.state_dict())
    assert reports == [(done + 1, len(reports)) for done in range(len(reports))]
    assert torch.equal(torch.get_rng_state(), state)
    assert all(each.training and not each._forward_hooks for each in second.modules())
    assert [name for name, each in second.named_parameters() if not each.requires_grad] == [
        "model.norm.weight"
    ]
    assert all(each.grad is None for each in second.parameters())


@pytest.mark.parametrize(("asked", "written"), [(None, 128), (0, 0), (320, 320)])
def test_a_language_model_writes_as_much_as_it_is_asked_to(asked, written):
    model, seen = tiny_model("llama", num_hidden_layers=1), set()
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: seen.update(map(tuple, args[0].tolist()))
    )
    distilled(model, generated_tokens=asked)
    assert sum(len(each) for each in seen if len(each) == 16) == 64 + written


def test_the_models_generation_config_changes_nothing_and_is_kept():
    plain, model = (tiny_model("llama", num_hidden_layers=1) for _ in range(2))
    model.generation_config.update(stop_strings=["a"], prompt_lookup_num_tokens=3, no_repeat_ngram_size=1)
    assert contents(distilled(model).state_dict()) == contents(distilled(plain).state_dict())
    assert model.generation_config.stop_strings == ["a"]


def test_a_model_inside_an_adapter_keeps_its_generation_config():
    peft, model = pytest.importorskip("peft"), tiny_model("llama", num_hidden_layers=1)
    own = model.generation_config
    distilled(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2)))
    assert model.generation_config is own


def test_padding_does_not_count():
    mask, results = (torch.arange(16) < torch.tensor([[16], [9], [9], [4]])).long(), []
    for filler in (1, 7):
        batch = {"input_ids": ids(4, 16).where(mask.bool(), filler), "attention_mask": mask}
        results.append(
            contents(distilled(tiny_model("llama", num_hidden_layers=1), calibration=[batch]).state_dict())
        )
    assert results[0] == results[1]


def test_experts_are_calibrated_beside_the_distilled_layers():
    model = distilled(
        copy.deepcopy(wide := tiny_model("qwen2_moe")), "nvfp4", "nvfp4", calibration=[ids(8, 32)]
    )
    assert model.model.layers[1].mlp.experts.hidden_scale is not None
    assert divergence(model, wide) < divergence(
        bs.quantize_model(copy.deepcopy(wide), "nvfp4", "nvfp4"), wide
    )


def test_an_output_too_wide_for_its_gradients_is_still_fitted(monkeypatch):
    monkeypatch.setattr(distilling, "_MOST_OUTPUTS", 4)
    x, wide = correlated(512, 64, 1), mlp()
    fitted, plain = distilled(mlp(), calibration=[x]), bs.quantize_model(mlp(), rule="search")
    assert relative_error(fitted(x), wide(x)) < 0.7 * relative_error(plain(x), wide(x))


def test_an_interrupt_at_any_point_leaves_the_model_as_it_was(monkeypatch):
    model = uneven_model(num_hidden_layers=1)
    before, modules, put_layer = contents(model.state_dict()), list(model.modules()), placing.put_layer

    def interrupted(**options):
        with pytest.raises(KeyboardInterrupt):
            distilled(model, generated_tokens=32, **options)
        assert (contents(model.state_dict()), list(model.modules())) == (before, modules)
        assert not any(each._forward_hooks for each in modules)
        assert all(each.requires_grad for each in model.parameters())

    def stop(*_):
        raise KeyboardInterrupt

    for last in (1, 2, 4, 7, 12):
        interrupted(progress=lambda done, total, last=last: done == min(last, total) and stop())
    with model.lm_head.register_forward_hook(stop), pytest.raises(KeyboardInterrupt):
        distilled(model, generated_tokens=0)
    monkeypatch.setattr(
        placing, "put_layer", lambda *args: put_layer(*args) or ("down" in args[1][0] and stop())
    )
    interrupted()


class Detached(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).detach()


def made_for_inference():
    with torch.inference_mode():
        return mlp()


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (mlp, {"calibration": None}, "needs samples"),
        (mlp, {"method": "distil"}, "unknown method 'distil'; choose from calibrate, distill"),
        (mlp, {"method": None, "generated_tokens": 8}, "only the method 'distill'"),
        (mlp, {"generated_tokens": -1}, "zero or more"),
        (mlp, {"generated_tokens": 8}, "only a causal language model"),
        (mlp, {"calibration": []}, "at least one batch"),
        (mlp, {"calibration": [normal(4, 64) / 0]}, "1: the sample inputs hold NaN or Inf"),
        (lambda: Detached(*mlp()), {}, "no gradient came back"),
        (made_for_inference, {}, "inference_mode"),
    ],
)
def test_what_cannot_be_distilled_is_refused_and_kept(make, options, message):
    before = contents((model := make()).state_dict())
    with pytest.raises(ValueError, match=message):
        bs.quantize_model(model, **{"calibration": [normal(4, 64)], "method": "distill"} | options)
    assert contents(model.state_dict()) == before


@pytest.mark.gpu
def test_it_runs_on_a_gpu():
    wide, batches = uneven_model(num_hidden_layers=1), [ids(16, 32)]
    calibrated = bs.quantize_model(copy.deepcopy(wide), "nvfp4", "nvfp4", calibration=batches)
    model = distilled(copy.deepcopy(wide).cuda(), "nvfp4", "nvfp4", calibration=batches)
    assert divergence(model.cpu(), wide) < 0.7 * divergence(calibrated, wide)
