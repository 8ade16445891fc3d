"""Layers whose inputs are rotated."""

import copy
import io

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tl_blockscaled as bs
from maint.tiny_models import logits_of, tiny_model
from tests.checkpoints.helpers import relative_error
from tests.formats.cases import normal
from tl_blockscaled.backends.gemm import plan_gemm
from tl_blockscaled.nn import linear
from tl_blockscaled.ops import fused_quantize
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.runtime import target_of

K = 128


def sylvester(size):
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


def with_signs(size):
    """Unlike Hadamard's, it is not its own transpose."""
    return normal(size, seed=3).sign()[:, None] * sylvester(size)


def whole(matrix):
    return torch.block_diag(*[matrix] * (K // len(matrix)))


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(K, K), torch.nn.GELU(), torch.nn.Linear(K, 64))


@pytest.mark.parametrize("activations", [None, "mxfp8"])
@pytest.mark.parametrize("matrix", [sylvester(32), with_signs(64)], ids=["Hadamard's", "with signs"])
def test_the_weights_undo_it_in_outputs_gradients_and_tangents(matrix, activations):
    w, x, seed = normal(48, K, seed=1), normal(2, 5, K).requires_grad_(), normal(2, 5, 48, seed=2)
    layer = bs.Linear(q := bs.quantize(w @ whole(matrix), "mxfp8"), None, activations, input_rotation=matrix)
    folded = bs.dequantize(q) @ whole(matrix).T
    assert relative_error(y := layer(x), x @ w.T) < 0.05
    assert relative_error(torch.autograd.grad(y, x, seed)[0], seed @ folded) < 1e-5
    assert (
        relative_error(torch.func.jvp(layer, (x.detach(),), (x.detach().cos(),))[1], x.cos() @ folded.T)
        < 1e-5
    )
    assert relative_error(bs.dequantize_model(torch.nn.Sequential(layer))[0].weight, folded) < 1e-6


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_the_quantizer_rotates_and_nothing_else_does(format, monkeypatch):
    layer, x = bs.Linear.from_float(mlp()[0], format, format, rotation=32), normal(7, K).bfloat16()
    monkeypatch.setattr(linear, "rotate", None)
    wanted = bs.linear(bs.hadamard_quantize(x, format, size=32), layer.weight, layer.bias, out_dtype=x.dtype)
    assert torch.equal(layer(x), wanted)
    assert f"activations={format}, rotation=32" in repr(layer)


@pytest.mark.parametrize("calibrates", [False, True])
def test_it_wins_where_a_few_inputs_are_large(calibrates):
    x = normal(512, K) * torch.where(torch.arange(K) % 32 == 5, 12, 1)
    model, errors = torch.nn.Sequential(mlp()[0]), []
    model[0].weight.data[:, 5::32] /= 12
    for rotation in (None, 32):
        options = {"rotation": rotation, "calibration": [x[:256]] if calibrates else None}
        errors.append(
            relative_error(bs.quantize_model(copy.deepcopy(model), "mxfp8", "mxfp4", **options)(x), model(x))
        )
    assert errors[1] < 0.8 * errors[0]


def test_calibration_takes_the_input_scale_from_rotated_inputs():
    x = normal(64, K)
    model = bs.quantize_model(mlp(), "nvfp4", "nvfp4", rotation=16, calibration=[x])
    assert model[0].input_scale.item() == pytest.approx((x @ whole(sylvester(16))).abs().max().item() / 2688)


def test_state_dicts_pickles_and_copies_keep_it():
    model, x = bs.quantize_model(mlp(), "mxfp4", "mxfp4", rotation=32), normal(3, K)
    state, y = model.state_dict(), model(x)
    torch.testing.assert_close(state["0.input_rotation"], sylvester(32))
    with torch.device("meta"):
        empty, moved = (bs.quantize_model(mlp(), "mxfp4", "mxfp4", rotation=32) for _ in range(2))
    empty.load_state_dict(state, assign=True)
    others = [bs.quantize_model(mlp(), "mxfp4", "mxfp4", rotation=size) for size in (None, 64)]
    for other in (others := [*others, moved.to_empty(device="cpu")]):
        other.load_state_dict(state)
    torch.save(model, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (empty, *others, pickled, copy.deepcopy(model)):
        assert each[0]._hadamard_size == 32
        assert torch.equal(each(x), y)
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.input_rotation"):
        model.load_state_dict(bs.quantize_model(mlp(), "mxfp4", "mxfp4").state_dict())


def test_a_state_may_bring_another_matrix():
    w, x = bs.quantize(normal(16, K), "mxfp4"), normal(3, K)
    layer, other = (bs.Linear(w, None, "mxfp4", input_rotation=each) for each in (32, with_signs(32)))
    layer.load_state_dict(other.state_dict())
    wanted = bs.dequantize(bs.quantize(x @ whole(with_signs(32)), "mxfp4")) @ bs.dequantize(w).T
    assert relative_error(layer(x), wanted) < 1e-5


@pytest.mark.parametrize("steps", [{"pre_quant_scale": torch.ones(K)}, {"input_order": torch.arange(K)}])
def test_an_input_of_one_feature_is_not_broadcast(steps):
    with pytest.raises(ValueError, match=f"the layer has {K} input features"):
        bs.Linear(bs.quantize(normal(8, K), "mxfp4"), **steps)(normal(3, 1))


def test_what_is_assigned_later_is_checked_and_used():
    layer, x = bs.Linear(w := bs.quantize(normal(8, K), "mxfp4"), input_rotation=32), normal(3, K)
    layer.input_order, layer.pre_quant_scale, layer.input_rotation = torch.arange(K).flip(0), x[0], None
    assert relative_error(layer(x), x.flip(1) * x[0] @ bs.dequantize(w).T) < 1e-6
    with pytest.raises(ValueError, match="must name each of the 128 input features once"):
        layer.input_order = torch.zeros(K, dtype=torch.int64)


def test_a_fused_model_gives_the_same_and_compiles_whole():
    plain = bs.quantize_model(tiny_model("llama", num_hidden_layers=1), "mxfp4", "mxfp4", rotation=32)
    fused = bs.fuse_model(copy.deepcopy(plain))
    assert sum(type(each).__name__ == "Part" for each in fused.modules()) == 5
    assert relative_error(logits_of(fused), logits_of(plain)) < 1e-5
    assert torch.equal(logits_of(torch.compile(fused, backend="eager", fullgraph=True)), logits_of(fused))
    assert torch.equal(logits_of(bs.dequantize_model(fused)), logits_of(bs.dequantize_model(plain)))


def test_an_adapter_merges_into_rotated_weights():
    model, x = bs.quantize_model(mlp(), "mxfp8", rotation=32), normal(9, K)
    model[0].input_rotation = with_signs(32)
    adapted = get_peft_model(model, LoraConfig(target_modules=["0"], init_lora_weights=False))
    wanted = adapted(x)
    assert relative_error(adapted.merge_and_unload()(x), wanted) < 0.05


@pytest.mark.parametrize(("format", "scale"), [("mxfp4", None), ("nvfp4", None), ("nvfp4", 0.01)])
def test_the_kernels_that_are_built_ahead_are_those_that_it_calls(format, scale, monkeypatch):
    layer, x = (
        bs.Linear(bs.quantize(normal(64, K), format), None, format, scale, input_rotation=32),
        normal(1, K),
    )
    target, needed = target_of(torch.device("cpu"), "sm_120a"), []
    monkeypatch.setattr(
        linear,
        "multiply",
        lambda fields, _: needed.extend(plan_gemm(target, GemmArguments(*fields).spec(), (1,)).recipes),
    )
    layer(x.bfloat16())

    def note(spec, x, *_):
        needed[:0] = bs.backends.quantize.plan_quantize(target, spec, x.shape).recipes
        raise StopIteration

    monkeypatch.setattr(fused_quantize, "has_kernel", lambda *_: True)
    monkeypatch.setattr(fused_quantize, "run_quantizer", note)
    with pytest.raises(StopIteration):
        layer(x.bfloat16())
    assert list(layer._spec(torch.bfloat16).recipes(target, 1)) == needed


def test_experts_are_left_unrotated_with_a_warning():
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        model = bs.quantize_model(tiny_model("mixtral"), "mxfp8", rotation=32)
    assert any("without the rotation" in str(each.message) for each in caught)
    assert model.model.layers[0].self_attn.q_proj.input_rotation is not None


@pytest.mark.parametrize(
    ("rotation", "message"),
    [
        (24, "one of"),
        (True, "one of"),
        ("hadamard", "one of"),
        (256, "128 input features of '0'; choose 16 or"),
    ],
)
def test_a_size_that_does_not_fit_changes_nothing(rotation, message):
    with pytest.raises(ValueError, match=message):
        bs.quantize_model(model := mlp(), rotation=rotation)
    assert not any(isinstance(each, bs.Linear) for each in model)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [(torch.ones(4, 8), "square"), (torch.eye(24), "do not divide"), (torch.eye(8) / 0, "NaN or Inf")],
)
def test_a_bad_matrix_is_refused(matrix, message):
    with pytest.raises(ValueError, match=message):
        bs.Linear(bs.quantize(normal(8, K), "mxfp4"), input_rotation=matrix)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_gpu_gives_the_same_and_replays_it(format):
    layer, x = bs.Linear.from_float(mlp()[0].bfloat16(), format, format, rotation=32), normal(8, K).bfloat16()
    wanted, x = layer(x), x.cuda()
    with torch.no_grad():
        assert relative_error(layer.cuda()(x).cpu(), wanted) < 0.01
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        graph.replay()
    assert relative_error(y.cpu(), wanted) < 0.01
