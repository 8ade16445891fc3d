"""`quantize --calibrate` changes the chosen weights, and nothing else of the checkpoint."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import contents, files_in, quantized_names, relative_error
from tl_blockscaled.cli import main

CALIBRATE = ["--calibrate", "text.txt", "--samples", "2", "--sample-tokens", "32"]


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Saves a model in "source", with a tokenizer and any other tensors, and gives all its tensors."""
    monkeypatch.chdir(tmp_path)
    words = {f"w{number}": number for number in range(60)}
    tokenizer = Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("source")
    Path("text.txt").write_text(" ".join(list(words) * 3))

    def save(model, others):
        model.bfloat16().save_pretrained("source")
        tensors = {
            name: each.clone() for name, each in load_file("source/model.safetensors").items()
        } | others
        save_file(tensors, "source/model.safetensors", {"format": "pt"})
        return tensors

    return save


@pytest.mark.parametrize(
    ("family", "others", "options"),
    [
        (
            "glm4_moe",
            {"model.layers.1.mlp.gate.e_score_correction_bias": 7 + torch.arange(4) / 1000},
            ["--include", "*.self_attn.*"],
        ),
        (
            "llama",
            {"mtp.fc.weight": torch.ones(64, 128), "mtp.norm.weight": torch.ones(64)},
            ["--exclude", "mtp.*"],
        ),
        ("llava", {"step": torch.tensor(7)}, []),
        ("gpt2", {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)}, []),
    ],
    ids=["float32 router bias", "draft head", "renamed by transformers", "Conv1D"],
)
def test_every_other_tensor_name_and_file_is_as_it_was(source, family, others, options):
    tensors = source(tiny_model(family), others)
    assert main(["quantize", "source", "plain", *options]) == 0
    assert main(["quantize", "source", "out", *options, *CALIBRATE]) == 0
    plain, written = bs.load("plain"), bs.load("out")
    assert set(written) == set(tensors)
    chosen = quantized_names(written)
    assert chosen == quantized_names(plain)
    rest = [name for name in tensors if name not in chosen]
    assert contents({name: written[name] for name in rest}) == contents(
        {name: tensors[name] for name in rest}
    )
    assert all(contents(written)[name] != contents(plain)[name] for name in chosen)
    assert all(
        relative_error(bs.dequantize(written[name]), bs.dequantize(plain[name])) < 0.5 for name in chosen
    )
    ours, theirs = (
        {name: data for name, data in files_in(Path(folder)).items() if name.stem not in ("model", "config")}
        for folder in ("out", "source")
    )
    assert ours == theirs
    assert Path("out/config.json").read_text() == Path("plain/config.json").read_text()


@pytest.mark.filterwarnings("ignore:.*are not the weights of an nn.Linear")
@pytest.mark.parametrize(("family", "count"), [("mixtral", 24), ("llama4_text", 24), ("nemotron_h", 8)])
def test_experts_that_transformers_stacks_get_scales_for_their_inputs(source, family, count):
    source(model := tiny_model(family), {})
    assert main(["quantize", "source", "out", "--activations", "nvfp4", *CALIBRATE]) == 0
    written = bs.load("out")
    experts = [name.removesuffix("weight") for name in quantized_names(written) if ".experts." in name]
    assert len(experts) == count
    # These inputs have a root mean square of about 1, or of a fraction of that.
    assert all(0.05 < 2688 * written[f"{name}input_scale"] < 20 for name in experts)
    assert relative_error(logits_of(bs.load_model("out")), logits_of(model)) < 0.5


@pytest.mark.parametrize(
    ("family", "weights"), [("mixtral", "nvfp4"), ("llama4_text", "int4"), ("gpt_oss", "mxfp4")]
)
def test_experts_are_calibrated_under_the_names_that_they_have_without(source, family, weights):
    source(tiny_model(family, num_hidden_layers=1), {})
    options = ["--weights", weights, "--include", "*.experts.*"]
    assert main(["quantize", "source", "plain", *options]) == 0
    assert main(["quantize", "source", "out", *options, *CALIBRATE]) == 0
    plain, written = bs.load("plain"), bs.load("out")
    assert set(written) == set(plain)
    errors = [
        relative_error(*(bs.dequantize(each[name]) for each in (written, plain)))
        for name in quantized_names(plain)
    ]
    assert 0 < sorted(errors)[len(errors) // 2] <= max(errors) < 0.3
    assert Path("out/config.json").read_text() == Path("plain/config.json").read_text()


def test_the_text_is_not_replaced(source, capsys):
    source(tiny_model("llama"), {})
    Path("out").mkdir()
    text = Path("text.txt").rename("out/tokenizer.json").read_text()
    assert main(["quantize", "source", "out", "--overwrite", "--calibrate", "out/tokenizer.json"]) == 1
    assert Path("out/tokenizer.json").read_text() == text


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "rotation"), [("llama", 32), ("gpt2", None), ("gemma2", None), ("mixtral", 16)]
)
def test_distilling_writes_what_quantize_model_gives(source, family, rotation):
    tensors = source(model := tiny_model(family), {})
    options = ["--method", "distill", "--generated-tokens", "64", "--activations", "nvfp4"]
    options += ["--rotation", str(rotation)] if rotation else []
    assert main(["quantize", "source", "out", *CALIBRATE, *options]) == 0
    pieces = (torch.arange(180) % 60)[None].split(32, 1)[::3]
    how = {"method": "distill", "generated_tokens": 64, "share_scales": True, "rotation": rotation}
    wide = type(model).from_pretrained("source", dtype=torch.float32)
    wanted = logits_of(bs.quantize_model(wide, "nvfp4", "nvfp4", calibration=pieces, **how))
    found = logits_of(bs.load_model("out", dtype=torch.float32))
    # Rescaled biases are rounded to the file's type, which then moves some activations' codes.
    assert relative_error(found, wanted) <= (0.15 if family == "gpt2" else 0)
    plain = {name: each for name, each in bs.load("out").items() if name in tensors and torch.is_tensor(each)}
    changed = [name for name, each in plain.items() if not torch.equal(each, tensors[name])]
    assert changed
    assert all(tensors[name].ndim == 1 and plain[name].dtype == torch.bfloat16 for name in changed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "distill"], "add --calibrate"),
        ([*CALIBRATE, "--generated-tokens", "8"], "is for --method distill"),
        (["--rotation", "128"], "choose 16 or 32 or 64"),
        (["--rotation", "32", "--flavor", "modelopt"], "modelopt cannot say"),
    ],
)
def test_options_that_do_not_go_together_write_nothing(source, options, message, capsys):
    source(tiny_model("llama"), {})
    assert main(["quantize", "source", "out", *options]) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
