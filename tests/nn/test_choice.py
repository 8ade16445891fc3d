"""Which layers `quantize_model` and the command take, and which of those share a tensor scale."""

import copy
import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import tl_blockscaled as bs
from maint.make_stored import gemma4, llava, qwen2_moe
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import quantized_names, relative_error, tiny_llama
from tl_blockscaled.cli import main


def quantized_layers(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, bs.Linear)}


def model_of(shapes):
    """Linear layers of those [N, K] under those names, each with larger weights than the one before."""
    model = torch.nn.Module()
    for at, (name, (n, k)) in enumerate(shapes.items()):
        *path, leaf = name.split(".")
        parent = model
        for step in path:
            parent.add_module(step, parent := getattr(parent, step, None) or torch.nn.Module())
        parent.add_module(leaf, layer := torch.nn.Linear(k, n, bias=False))
        layer.weight.data *= 3**at
    return model


@pytest.fixture
def command(tmp_path, capsys):
    """Gives the output's tensors, and all that was printed."""

    def run(source, *options):
        if isinstance(source, transformers.PreTrainedModel):
            source.save_pretrained(tmp_path / "source")
        else:
            (tmp_path / "source").mkdir()
            save_file(source, tmp_path / "source" / "model.safetensors")
        capsys.readouterr()
        assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "out"), *options]) == 0
        return bs.load(tmp_path / "out"), "".join(capsys.readouterr()).replace(str(tmp_path), "")

    return run


@pytest.mark.parametrize(
    ("make", "part", "reason"),
    [
        (gemma4, "router", "routers"),
        (lambda: tiny_model("granitemoe"), "router", "routers"),
        (qwen2_moe, "shared_expert_gate", "routers"),
        (llava, "vision_tower", "vision and audio towers"),
        (llava, "projector", "vision and audio towers"),
        (lambda: tiny_model("mamba"), "dt_proj", "the model reads itself"),
    ],
    ids=["gemma4", "granite", "qwen2_moe", "tower", "projector", "mamba"],
)
def test_both_leave_a_part_of_a_real_family_and_say_why(make, part, reason, command):
    tensors, said = command(make())
    assert any(part in name for name in tensors)
    assert [name for name in quantized_names(tensors) if part in name] == []
    assert any(reason in line and part in line for line in said.splitlines()), said
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = bs.quantize_model(make())
    assert [name for name in quantized_layers(model) if part in name] == []
    if any(part in name and isinstance(layer, torch.nn.Linear) for name, layer in model.named_modules()):
        assert any(reason in str(each.message) for each in caught)


def test_both_go_by_the_same_names(command):
    taken = dict.fromkeys(
        ["moe.experts.0.up", "moe.experts.1.up", "mlp.gate_proj", "ffn.gate", "revision.fc", "attn.o_proj"],
        (64, 32),
    )
    left = {"moe.gate": (2, 32), "block.router.proj": (8, 32), "mlp.shared_expert_gate": (1, 32)}
    left |= dict.fromkeys(
        ["visual.blocks.0.qkv", "audio_tower.fc", "mm_projector.0", "mtp.fc", "q.lora_A.default", "lm_head"],
        (32, 32),
    )
    model = model_of(taken | left)
    tensors, said = command(model.state_dict(), "--json")
    assert set(quantized_names(tensors)) == {f"{name}.weight" for name in taken}
    assert set(json.JSONDecoder().raw_decode(said)[0]["left"]) == {f"{name}.weight" for name in left}
    with pytest.warns(UserWarning, match="routers.*towers.*draft heads.*adapters"):
        assert quantized_layers(bs.quantize_model(model)) == set(taken)


def test_a_filter_takes_what_the_default_leaves(command):
    assert any(
        "router" in name for name in quantized_layers(bs.quantize_model(gemma4(), filter="*.router.*"))
    )
    tensors, said = command(gemma4(), "--include", "*.router.proj")
    assert quantized_names(tensors) == ["model.layers.0.router.proj.weight"]
    assert "vLLM" in said


def test_a_vision_model_alone_is_no_tower():
    config = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    assert len(quantized_layers(bs.quantize_model(transformers.CLIPVisionModel(config)))) == 6


def test_draft_blocks_that_are_numbered_on_from_the_last_are_left(command, tmp_path):
    model = tiny_llama(num_nextn_predict_layers=1)
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))
    tensors, said = command(model)
    assert {name.split(".")[2] for name in quantized_names(tensors)} == {"0", "1"}
    assert "draft heads" in said


def test_layers_that_the_configs_model_lacks_are_left(command, tmp_path):
    """BERT's published files have a pooler, and name a class that has none."""
    model = tiny_model("bert")
    model.bert.pooler = model_of({"dense": (64, 64)})
    tensors, said = command(model)
    assert isinstance(tensors["bert.pooler.dense.weight"], torch.Tensor)
    assert "does not have (1): 'bert.pooler.dense'" in said
    assert len(quantized_layers(bs.load_model(tmp_path / "out"))) == 13


def test_stacked_experts_of_an_unknown_form_are_reported(command):
    shapes = {"mlp.experts.gate_up_proj": (8, 128, 64), "self_attn.o_proj.weight": (64, 64)}
    _, said = command({name: torch.randn(shape) for name, shape in shapes.items()})
    assert "experts stacked in one tensor" in said
    assert "'mlp.experts.gate_up_proj'" in said
    with pytest.warns(UserWarning, match="experts stacked in one tensor.*experts.up_proj"):
        bs.quantize_model(tiny_model("nemotron_h"))


@pytest.mark.parametrize(
    "group",
    [
        "self_attn.q_a_proj self_attn.kv_a_proj_with_mqa",
        "linear_attn.in_proj_qkv linear_attn.in_proj_z",
        "linear_attn.in_proj_b linear_attn.in_proj_a",
        "attention.self.query attention.self.key attention.self.value",
        "attention.wq attention.wk attention.wv",
        "attn.wq_a attn.wkv",
    ],
    ids=lambda group: group.rpartition(".")[2],
)
def test_both_give_layers_that_engines_fuse_one_tensor_scale(group, command):
    model = model_of(dict.fromkeys([*group.split(), "other"], (32, 64)))
    tensors, _ = command(model.state_dict())
    bs.quantize_model(model, share_scales=True)
    for weight_of in (lambda name: tensors[f"{name}.weight"], lambda name: model.get_submodule(name).weight):
        (scale,) = {float(weight_of(name).tensor_scale) for name in group.split()}
        assert scale != float(weight_of("other").tensor_scale)


def test_excluding_part_of_a_fused_group_is_reported(command):
    _, said = command(tiny_llama(), "--exclude", "*.v_proj")
    assert any("v_proj" in line and "fuses them, as vLLM" in line for line in said.splitlines())


class Reader(torch.nn.Module):
    """Each layer but `called` and `described` has its weight read, each in another way."""

    def __init__(self):
        super().__init__()
        for name in ("called", "described", "direct", "aliased", "passed", "in_method"):
            self.add_module(name, torch.nn.Linear(32, 32))
        self.listed = torch.nn.ModuleList([torch.nn.Linear(32, 32)])

    def forward(self, x):
        x = self.described(self.called(x).to(self.described.weight.dtype)) @ self.direct.weight
        layer = self.aliased
        x = multiply(self.passed, torch.nn.functional.linear(x, layer.weight))
        return sum(self.project(x) @ each.weight.T for each in self.listed)

    def project(self, x):
        return x @ self.in_method.weight[:, :32]


def multiply(layer, x):
    return x @ layer.weight


@pytest.mark.parametrize("filter", [None, "*"])
def test_a_layer_whose_weight_the_model_reads_is_always_left(filter):
    model, x = Reader(), torch.randn(4, 32)
    wanted = model(x)
    with pytest.warns(UserWarning, match=r"the model reads itself \(5\)"):
        bs.quantize_model(model, "mxfp8", filter=filter)
    assert quantized_layers(model) == {"called", "described"}
    assert relative_error(model(x), wanted) < 0.1


def test_mamba_runs():
    model = tiny_model("mamba")
    wanted = logits_of(model)
    with pytest.warns(UserWarning, match="dt_proj"):
        assert relative_error(logits_of(bs.quantize_model(model, "mxfp8")), wanted) < 0.1


def test_gpt2s_conv1d_layers_are_quantized_along_k():
    original = tiny_model("gpt2")
    with warnings.catch_warnings(action="error"):
        model = bs.quantize_model(copy.deepcopy(original))
    assert len(quantized_layers(model)) == 8
    for name in quantized_layers(model):
        wanted = bs.quantize(original.get_submodule(name).weight.T, "nvfp4")
        assert torch.equal(bs.dequantize(model.get_submodule(name).weight), bs.dequantize(wanted))


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=16, target_modules=["q_proj"]),
        peft.LoraConfig(r=16, target_modules=["q_proj"], use_dora=True, modules_to_save=["down_proj"]),
        peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
    ],
    ids=["LoRA", "DoRA", "IA3"],
)
@pytest.mark.filterwarnings("ignore:quantize_model left")
def test_adapters_still_train(config):
    model = peft.get_peft_model(tiny_llama().float(), config)
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert quantized_layers(bs.quantize_model(model))
    assert [name for name, each in model.named_parameters() if each.requires_grad] == list(trainable)
    ids = torch.arange(8)[None]
    model(input_ids=ids, labels=ids).loss.backward()
    assert all(each.grad is not None for each in trainable.values())
