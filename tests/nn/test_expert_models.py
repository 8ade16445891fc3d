"""`quantize_model` on transformers' mixtures of experts."""

import copy
import gc
import io
import weakref

import pytest
import torch

import tl_blockscaled as bs
from maint.sweep_families import twin_of
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import relative_error
from tests.formats.cases import normal
from tests.nn.mixtures import FAMILIES, packed

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left")

IDS = torch.randint(3, 60, (4, 32), generator=torch.Generator().manual_seed(0))


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return file


@pytest.mark.parametrize("family", FAMILIES)
def test_experts_are_packed_and_match_their_twin(family):
    original = tiny_model(family)
    stacks = {name: each for name, each in original.named_parameters() if name.endswith("_proj")}
    model = copy.deepcopy(original)
    alive = [weakref.ref(model.get_parameter(name)) for name in stacks]
    assert bs.quantize_model(model) is model
    gc.collect()
    assert [each() for each in alive] == [None] * len(stacks)
    assert set(packed(model)) == {name.rpartition(".")[0] for name in stacks}
    # That is 4.5 bits, and a float32 for each row of 64 or more.
    held = sum(each.gate_up.nbytes + each.down.nbytes for each in packed(model).values())
    assert 8 * held / sum(each.numel() for each in stacks.values()) < 5.1
    twin = twin_of(model, original)
    assert max(relative_error(twin.get_parameter(name), each) for name, each in stacks.items()) < 0.11
    inputs = [normal(1, 9, 64).requires_grad_() for _ in range(2)]
    ours, theirs = (each(inputs_embeds=x).logits for each, x in zip((model, twin), inputs, strict=True))
    (ours.sin().sum() + theirs.sin().sum()).backward()
    assert relative_error(ours, theirs) < 1e-5
    assert relative_error(inputs[0].grad, inputs[1].grad) < 1e-4
    file = pickled(model)
    assert file.tell() < pickled(original).tell() / 3
    assert torch.equal(
        logits_of(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), logits_of(model)
    )


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_sends_a_token_only_to_its_own_experts(top_k):
    original, seen = tiny_model("llama4_text", num_experts_per_tok=top_k), []
    model = bs.quantize_model(copy.deepcopy(original))
    block = model.model.layers[0].feed_forward
    with block.experts.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel())):
        assert relative_error(logits_of(model), logits_of(twin_of(model, original))) < 1e-5
    assert seen == [16 * top_k]
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(normal(1, 5, 64)), block(normal(1, 5, 64)))


@pytest.mark.parametrize(
    ("filter", "layers"),
    [
        ("*.experts", [0, 1]),
        ("*.1.mlp.*", [1]),
        (["*.gate_up_proj", "*.0.*.down_proj"], [0]),
        ("*.self_attn.*", []),
        (lambda name, layer: "experts" not in name, []),
        (lambda name, layer: layer.weight.shape == (layer.out_features, layer.in_features), [0, 1]),
        (lambda name, layer: layer.in_features == 64, []),
    ],
)
def test_a_filter_chooses_experts_by_both_their_stacks(filter, layers):
    model = bs.quantize_model(tiny_model("gpt_oss"), filter=filter)
    assert list(packed(model)) == [f"model.layers.{number}.mlp.experts" for number in layers]


def test_experts_that_are_left_are_named():
    with pytest.warns(UserWarning, match="only some projections were chosen.*mlp.experts"):
        bs.quantize_model(tiny_model("mixtral"), filter=["*.down_proj", "*.o_proj"])
    model = tiny_model("mixtral")
    table = {name: "attn" in name for name, each in model.named_modules() if type(each) is torch.nn.Linear}
    with pytest.warns(UserWarning, match="the filter raised an error for.*mlp.experts"):
        assert not packed(bs.quantize_model(model, filter=lambda name, _: table[name]))
    with pytest.warns(UserWarning, match="experts stacked in one tensor"):
        assert not packed(bs.quantize_model(tiny_model("mixtral", hidden_act="mish")))
    with pytest.raises(TypeError, match=r"Experts\.from_float"):
        bs.quantize_model(model.model.layers[0].mlp.experts)


def test_a_model_on_the_meta_device_takes_a_state():
    model = bs.quantize_model(tiny_model("gpt_oss"))
    with torch.device("meta"):
        block = bs.quantize_model(tiny_model("gpt_oss")).model.layers[0].mlp
    block.load_state_dict(model.model.layers[0].mlp.state_dict(), assign=True)
    assert torch.equal(block(normal(1, 5, 64))[0], model.model.layers[0].mlp(normal(1, 5, 64))[0])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_with_wide_experts_comes_back_whole(family, assign):
    earlier = bs.quantize_model(tiny_model(family), filter=lambda name, _: "attn" in name).bfloat16()
    model = bs.quantize_model(tiny_model(family), filter=["*attn*", "*.experts"]).bfloat16()
    with pytest.warns(UserWarning, match="holds unquantized experts"):
        model.load_state_dict(earlier.state_dict(), assign=assign)
    torch.testing.assert_close(dict(model.state_dict()), dict(earlier.state_dict()), rtol=0, atol=0)
    assert torch.equal(logits_of(model), logits_of(earlier))
    assert packed(bs.quantize_model(model))


@pytest.mark.parametrize("part", ["model", "model.layers.1"])
def test_a_part_of_a_model_takes_a_state_with_wide_experts(part):
    earlier = bs.quantize_model(tiny_model("mixtral"), filter="*attn*").get_submodule(part)
    ours = bs.quantize_model(tiny_model("mixtral")).get_submodule(part)
    with pytest.warns(UserWarning, match="holds unquantized experts"):
        ours.load_state_dict(earlier.state_dict())
    torch.testing.assert_close(dict(ours.state_dict()), dict(earlier.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("trained", ["", "norm", "bias", "nothing"])
def test_a_state_with_wide_experts_thaws_nothing(trained):
    earlier = bs.quantize_model(tiny_model("gpt_oss"), filter="*attn*")
    model = bs.quantize_model(tiny_model("gpt_oss"))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    with pytest.warns(UserWarning, match="holds unquantized experts"):
        model.load_state_dict(earlier.state_dict())
    wanted = {name: trained in name for name, _ in earlier.named_parameters()}
    assert {name: each.requires_grad for name, each in model.named_parameters()} == wanted


def test_the_float_models_state_is_refused():
    model = bs.quantize_model(tiny_model("mixtral"))
    with pytest.raises(RuntimeError, match="gate_up_proj: the state holds unquantized weights"):
        model.load_state_dict(tiny_model("mixtral").state_dict())
    assert len(packed(model)) == 2


def one_block(family):
    layer = tiny_model(family, num_hidden_layers=1, decoder_sparse_step=1).model.layers[0]
    return layer.feed_forward if family == "llama4_text" else layer.mlp


def output_of(block, x):
    y = block(x)
    return y[0] if isinstance(y, tuple) else y


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral", "llama4_text"])
@pytest.mark.parametrize(("tokens", "rank", "bound"), [(512, 8, 0.5), (96, 64, 1.1)])
def test_calibration_helps_and_few_tokens_do_no_harm(family, tokens, rank, bound):
    mixing = normal(rank, 64, seed=1) / rank**0.5 if rank < 64 else torch.eye(64)
    samples, others = (normal(1, count, rank, seed=count) @ mixing for count in (tokens, 1000))
    plain = bs.quantize_model(one_block(family), rule="search", filter="experts")
    fitted = bs.quantize_model(one_block(family), filter="experts", calibration=[samples])
    wanted = output_of(one_block(family), others)
    errors = [relative_error(output_of(each, others), wanted) for each in (fitted, plain)]
    assert errors[0] < bound * errors[1]


def test_an_expert_is_fitted_to_its_own_tokens_and_an_idle_one_is_rounded():
    def calibrated(x):
        (block := one_block("qwen3_moe")).gate.top_k = 1
        block.gate.weight.data = 100 * torch.eye(4, 64)
        with pytest.warns(UserWarning, match=r"routed to 2 experts, such as 'experts\.2'"):
            return bs.quantize_model(block, activations="nvfp4", calibration=[x]).experts

    x = normal(1, 64, 64)
    x[0, :32, 0], x[0, 32:, 1] = 6.0, 6.0
    first, second = calibrated(x), calibrated(torch.cat((x[:, :32], x[:, 48:]), 1))
    plain = bs.quantize_model(one_block("qwen3_moe"), rule="search").experts
    for stack in ("gate_up", "down"):
        a, b, c = (bs.dequantize(getattr(each, stack)) for each in (first, second, plain))
        assert [torch.equal(*pair) for pair in zip(a, b, strict=True)] == [True, False, True, True]
        assert [torch.equal(*pair) for pair in zip(a, c, strict=True)] == [False, False, True, True]
    weights = one_block("qwen3_moe").experts.gate_up_proj
    gate, up = (x.view(2, 32, 64) @ weights[:2].mT).chunk(2, -1)
    assert first.input_scale.item() == pytest.approx(6 / 2688)
    assert first.hidden_scale.item() == pytest.approx((gate * gate.sigmoid() * up).abs().max().item() / 2688)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_padding_is_no_sample(family):
    def calibrated(padding):
        mask = torch.arange(32) < torch.tensor([[32], [20], [9], [32]])
        # A mask with an axis of queries keeps the batch in one piece.
        seen = (mask[:, None] & torch.ones(32, 32, dtype=torch.bool).tril())[:, None]
        batch = {"input_ids": IDS.where(mask, padding), "attention_mask": seen}
        model = tiny_model(family, num_hidden_layers=1)
        return bs.quantize_model(model, filter="*.experts", calibration=[batch]).state_dict()

    torch.testing.assert_close(calibrated(1), calibrated(2), rtol=0, atol=0)
