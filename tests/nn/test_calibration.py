"""Calibrated quantization, judged by the error of the outputs."""

import copy

import pytest
import torch

import tl_blockscaled as bs
from maint.tiny_models import tiny_model
from tests.formats.cases import NAMES, normal
from tests.nn.test_linear import exact, mlp
from tl_blockscaled.nn import calibration


def correlated(rows, k, seed):
    """Inputs that lie near 16 directions, as a real layer's lie near a few."""
    return normal(rows, 16, seed=seed) @ normal(16, k, seed=99) + 0.5 * normal(rows, k, seed=seed + 50)


def output_error(q, w, x):
    return (x.double() @ (exact(q) - w).T).norm()


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("k", [384, 301])
def test_outputs_on_unseen_inputs_are_closer(format, k):
    w, unseen = normal(24, k), correlated(200, k, seed=2)
    q = bs.quantize_calibrated(w, correlated(1000, k, seed=1).view(2, 500, k), format)
    plain = bs.quantize(w, format)
    assert (q.format, q.shape) == (plain.format, plain.shape)
    assert output_error(q, w, unseen) < 0.5 * output_error(plain, w, unseen)


@pytest.mark.gpu
def test_it_runs_on_a_gpu():
    w, x = normal(24, 384).bfloat16(), correlated(1000, 384, seed=1)
    q = bs.quantize_calibrated(w.cuda(), x).cpu()
    assert output_error(q, w, x) < 0.5 * output_error(bs.quantize(w, "nvfp4"), w, x)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("inputs", [torch.eye(96), torch.zeros(1, 96)], ids=["uncorrelated", "zero"])
def test_inputs_that_tell_nothing_give_the_search_rule(format, inputs):
    w = normal(8, 96)
    w[3], w[5, :32] = 0, 0
    q = bs.quantize_calibrated(w, inputs, format)
    assert torch.equal(exact(q), exact(bs.quantize(w, format, "search")))


@pytest.mark.parametrize(
    ("w", "inputs", "message"),
    [
        (normal(4, 32), normal(9, 16), r"\(4, 32\) and \(9, 16\)"),
        (normal(4, 32), normal(0, 32), "at least one input"),
        (normal(4, 32), normal(9, 32) / 0, "sample inputs hold NaN or Inf"),
        (normal(4, 32) / 0, normal(9, 32), "weights hold NaN or Inf"),
    ],
)
def test_bad_samples_are_refused(w, inputs, message):
    with pytest.raises(ValueError, match=message):
        bs.quantize_calibrated(w, inputs)


@pytest.mark.parametrize("pass_bytes", [1, 1 << 30], ids=["a pass for each layer", "one pass"])
def test_a_calibrated_model_is_closer(pass_bytes, monkeypatch):
    monkeypatch.setattr(calibration, "_PASS_BYTES", pass_bytes)
    a, b, c = correlated(900, 80, seed=1).chunk(3)
    unseen, calls = correlated(200, 80, seed=2), []
    model = bs.quantize_model(
        mlp(), calibration=iter([a, (b,), {"input": c}]), progress=lambda *call: calls.append(call)
    )
    ours, plain = ((m(unseen) - mlp()(unseen)).norm() for m in (model, bs.quantize_model(mlp())))
    assert ours < 0.6 * plain
    assert calls == [(1, 2), (2, 2)]
    assert all(layer.training and not layer._forward_pre_hooks for layer in model)


def test_calibration_fixes_the_scale_of_activations():
    x = correlated(50, 80, seed=1)
    model = bs.quantize_model(mlp(), activations="nvfp4", calibration=[x, x / 2])
    assert model[0].input_scale == x.abs().max() / 2688


def test_a_layer_that_no_batch_reaches_is_named():
    model = mlp()
    model[1].spare = torch.nn.Linear(32, 4)
    with pytest.warns(UserWarning, match="'1.spare'"):
        bs.quantize_model(model, calibration=normal(9, 80))
    assert isinstance(model[1].spare, bs.Linear)


@pytest.mark.parametrize("samples", [[], "some text", ["some text"]])
def test_what_is_no_batch_is_refused(samples):
    with pytest.raises((TypeError, ValueError), match="batch"):
        bs.quantize_model(mlp(), calibration=samples)


@pytest.mark.parametrize(("rule", "target"), [(None, 2688), ("search", 1536)])
def test_fused_layers_can_share_a_scale(rule, target):
    largest = {"q_proj": 1, "k_proj": 4, "v_proj": 2, "o_proj": 8, "gate_proj": 3, "up_proj": 1}
    largest |= {"q_a_proj": 5, "kv_proj": 2}
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 8) for name in largest})
    for name, value in largest.items():
        model[name].weight.data[0, 0] = -value
    bs.quantize_model(model, rule=rule, share_scales=True)
    scales = [layer.weight.tensor_scale.item() * target for layer in model.values()]
    assert scales == pytest.approx([4, 4, 4, 8, 3, 3, 5, 5])


class Refiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.step = torch.nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.step(input=self.step(x) * 100)


def test_a_model_that_works_in_place_leaves_the_batches_as_they_were():
    model, x = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(64, 64)), torch.randn(128, 64)
    bs.quantize_model(model, calibration=[batch := x.clone()])
    assert torch.equal(batch, x)


def test_every_call_of_a_layer_counts():
    model, x = Refiner(), normal(128, 64)
    largest = (model.step(x) * 100).abs().max().item()
    bs.quantize_model(model, "nvfp4", "nvfp4", calibration=[x])
    assert model.step.input_scale.item() == pytest.approx(largest / 2688)


@pytest.mark.parametrize(
    ("family", "side"),
    [("llama", "left"), ("llama", "right"), ("bert", "right"), ("switch_transformers", "right")],
)
@pytest.mark.filterwarnings("ignore:quantize_model left", "ignore:no calibration batch")
def test_what_stands_in_masked_positions_changes_nothing(family, side):
    model, ids = tiny_model(family), torch.randint(3, 63, (4, 24))
    mask = (torch.arange(24) < torch.tensor([[9], [24], [15], [9]])).long()
    mask = mask.flip(1) if side == "left" else mask

    def calibrated(pad):
        batch = {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}
        if model.config.is_encoder_decoder:
            batch |= {f"decoder_{key}": value[:, 4:20] for key, value in batch.items()}
        return bs.quantize_model(copy.deepcopy(model), "nvfp4", "nvfp4", calibration=[batch]).state_dict()

    torch.testing.assert_close(calibrated(pad=0), calibrated(pad=2), rtol=0, atol=0)


class FixedLength(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.layer = torch.nn.Parameter(torch.zeros(6, 32)), torch.nn.Linear(32, 8)

    def forward(self, x, attention_mask):
        return self.layer(x + self.positions)


def test_padding_is_ignored_in_a_model_that_takes_one_length():
    x, mask = normal(3, 6, 32), torch.arange(6) < torch.tensor([[2], [6], [4]])
    batch = x.masked_fill(~mask[..., None], 1000), mask
    model = bs.quantize_model(FixedLength(), activations="nvfp4", calibration=[batch])
    assert model.layer.input_scale.item() == pytest.approx(x[mask].abs().max().item() / 2688)


class TwoExperts(torch.nn.Module):
    def __init__(self, calls_idle_ones):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(64, 64, bias=False) for _ in range(2))
        self.calls_idle_ones = calls_idle_ones

    def forward(self, x):
        choice, y = (x[:, 0] > 0).long(), torch.zeros_like(x)
        for index in range(2) if self.calls_idle_ones else choice.unique().tolist():
            y[choice == index] = self.experts[index](x[choice == index])
        return y


@pytest.mark.parametrize("calls_idle_ones", [False, True])
@pytest.mark.filterwarnings("ignore:transformers 5")
def test_an_expert_with_no_sample_takes_its_fellows_scale_and_can_be_saved(calls_idle_ones, tmp_path):
    x = normal(128, 64)
    x[:, 0] = -1
    with pytest.warns(UserWarning, match="'experts.1'.*took the input_scale"):
        model = bs.quantize_model(TwoExperts(calls_idle_ones), "nvfp4", "nvfp4", calibration=[x])
    bs.save(model, tmp_path)
    assert bs.load(tmp_path)["experts.1.input_scale"].item() == pytest.approx(x.abs().max().item() / 2688)
