"""What `save` writes, against what the tools themselves write and read."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tl_blockscaled as bs
from tests.checkpoints.helpers import FIXTURES, LAYER, TOKENS, contents, read_json, relative_error, tiny_llama

CT, MODELOPT = "compressed-tensors", "modelopt"


def stored(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def random_weights(format="nvfp4", shape=(8, 128), seed=0, **options):
    return bs.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(seed)), format, **options)


def with_dequantized_weights(model):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, bs.Linear):
            dense = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            dense.weight.data = bs.dequantize(layer.weight, torch.bfloat16)
            model.set_submodule(name, dense)
    return model


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8", "int4", "uint4", "mixed"])
def test_transformers_loads_it_and_gives_our_logits(format, tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    if format == "mixed":
        bs.quantize_model(bs.quantize_model(model, "mxfp8", filter="*.q_proj"), "mxfp4", filter="*.mlp.*")
    else:
        bs.quantize_model(model, format, group_size=64 if "int4" in format else None, share_scales=True)
    bs.save(model, tmp_path, shard_bytes=30_000)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    logits = theirs(TOKENS).logits
    # It rounds weights to bfloat16, and for these two their scales as well. Quantizing costs 0.2 in NVFP4.
    assert relative_error(logits, model(TOKENS).logits) < 0.02
    if format not in ("nvfp4", "fp8"):
        assert torch.equal(logits, with_dequantized_weights(model)(TOKENS).logits)


@pytest.mark.parametrize(
    ("weights", "activations"), [("nvfp4", "nvfp4"), ("mxfp8", "mxfp8"), ("int4", "fp8")]
)
def test_transformers_quantizes_activations_as_we_do(weights, activations, tmp_path):
    options = {"group_size": 64 if weights == "int4" else None, "share_scales": True, "calibration": [TOKENS]}
    bs.save(model := bs.quantize_model(tiny_llama(), weights, activations, **options), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(TOKENS)
    x, ours = torch.randn(64, 64).clamp(-2, 2).bfloat16(), model.get_submodule(LAYER)
    output = theirs.get_submodule(LAYER)(x)
    assert relative_error(output, ours(x)) < 0.6 * relative_error(output, bs.linear(x, ours.weight))


@pytest.mark.parametrize(
    "fixture", sorted({each.name for each in FIXTURES.glob("[cm]*_*")} - {"ct_int4_fp8"})
)
@pytest.mark.filterwarnings("ignore:.*different tensor scales")
def test_it_writes_what_the_tool_wrote(fixture, tmp_path):
    source, flavor = FIXTURES / fixture, CT if fixture.startswith("ct") else MODELOPT
    bs.save(bs.load(source), tmp_path, flavor)
    ours, theirs = stored(tmp_path), stored(source)
    if fixture == "ct_fp8":
        theirs = {name: t.float() if name.endswith("_scale") else t for name, t in theirs.items()}
    torch.testing.assert_close(
        *({k: v for k, v in each.items() if "global" in k} for each in (ours, theirs)), rtol=2**-23, atol=0
    )
    exact = [{name: t for name, t in each.items() if "global" not in name} for each in (ours, theirs)]
    assert contents(exact[0]) == contents(exact[1])

    our_config, their_config = (read_json(folder / "config.json") for folder in (tmp_path, source))
    ours, theirs = our_config.pop("quantization_config"), their_config.pop("quantization_config")
    assert our_config == their_config
    if flavor == MODELOPT:
        assert read_json(tmp_path / "hf_quant_config.json") == read_json(source / "hf_quant_config.json")
    else:
        assert (ours["format"], ours["quantization_status"]) == (theirs["format"], "compressed")
        ours, theirs = (each["config_groups"]["group_0"] for each in (ours, theirs))
        for key in ("weights", "input_activations"):
            wanted = {k: v for k, v in (theirs[key] or {}).items() if v is not None and k != "observer"}
            assert (ours[key] or {}) == wanted


@pytest.mark.parametrize("flavor", [CT, MODELOPT])
@pytest.mark.parametrize("target", ["folder", "one.safetensors"])
def test_every_bit_comes_back(flavor, target, tmp_path, monkeypatch):
    monkeypatch.setattr("tl_blockscaled.checkpoints.shards._PIECE_BYTES", 1000)
    # One tensor scale in seven is no float32's reciprocal.
    tensors = {f"layers.{n}.weight": random_weights(seed=n) for n in range(40)}
    shared = torch.randn(6, 5)
    tensors |= {"mx.weight": random_weights("mxfp4"), "experts": random_weights(shape=(2, 3, 32))}
    tensors |= {"a": shared, "b": shared, "strided": shared.T, "odd": torch.ones(3, dtype=torch.bool)}
    tensors |= {"empty": torch.zeros(0, 4), "step": torch.tensor(7)}
    if flavor == CT:
        tensors |= {f"{name}.weight": random_weights(name) for name in ("mxfp6_e2m3", "mxfp8", "fp8", "int4")}
        tensors["row.weight"] = random_weights("int4", (4, 40), group_size="row", scale_dtype=torch.float16)
    bs.save(tensors, tmp_path / target, flavor, shard_bytes=5000)
    assert contents(bs.load(tmp_path / target)) == contents(tensors)
    assert [file.name for file in tmp_path.iterdir()] == [target]


def test_fused_layers_with_their_own_scales_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="gate_proj.*up_proj have different tensor scales"):
        bs.save(bs.quantize_model(tiny_llama()), tmp_path)


def test_nvfp4_experts_get_a_warning(tmp_path):
    with pytest.warns(
        UserWarning, match="drops the tensor scales of NVFP4 experts such as 'moe.experts.0.w1'"
    ):
        bs.save({"moe.experts.0.w1.weight": bs.quantize(torch.randn(8, 32), "nvfp4")}, tmp_path)


def test_a_config_from_a_folder_brings_its_tokenizer(tmp_path):
    (source := tmp_path / "source").mkdir()
    for name in ("config.json", "tokenizer.json", "hf_quant_config.json", "pytorch_model.bin"):
        (source / name).write_text('{"hidden_size": 3}')
    bs.save({"a.weight": random_weights()}, tmp_path / "out", config=source)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "config.json",
        "tokenizer.json",
        "model.safetensors",
    }
    assert read_json(tmp_path / "out" / "config.json")["hidden_size"] == 3


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (lambda: random_weights(shape=(4, 40)), {}, "whole nvfp4 blocks"),
        (lambda: bs.cat([random_weights(), random_weights(seed=1)]), {}, "different tensor scales"),
        (lambda: random_weights("mxfp6_e3m2"), {}, "no name for mxfp6_e3m2"),
        (lambda: random_weights("int4"), {"flavor": MODELOPT}, "use the flavor compressed-tensors"),
        (random_weights, {"activations": "nvfp4"}, "input_scale"),
        (lambda: torch.ones(2, device="meta"), {}, "meta"),
        (lambda: 3, {}, "not a tensor"),
    ],
)
def test_what_a_flavor_cannot_hold_is_refused_by_name(value, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=f"cannot save 'a.weight'.*{message}"):
        bs.save({"a.weight": value()}, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_state_dict_is_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="pass the model itself"):
        bs.save(bs.Linear(random_weights()).state_dict(), tmp_path)


def test_what_could_not_be_read_back_is_not_saved(tmp_path):
    with pytest.raises(bs.CheckpointError, match=r"a\.weight_scale"):
        bs.save({"a.weight": torch.ones(2, 2), "a.weight_scale": torch.ones(2)}, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("flavor", [CT, MODELOPT])
@pytest.mark.parametrize(
    "formats",
    [
        {"A": "nvfp4", "B": "mxfp4"},
        {"proj.weight": None, "attn.proj.weight": "nvfp4"},
        {"1.weight": None, "2.1.weight": "nvfp4"},
        {"fc.weight": "nvfp4", "head.fc.weight": "mxfp4"},
    ],
)
def test_a_layers_name_is_not_taken_for_a_class_or_a_pattern(formats, flavor, tmp_path):
    x = torch.randn(4, 64)
    tensors = {name: bs.quantize(x, format) if format else x for name, format in formats.items()}
    bs.save(tensors, tmp_path / "saved", flavor)
    assert contents(bs.load(tmp_path / "saved")) == contents(tensors)
