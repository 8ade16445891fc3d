"""`Experts` alone: its values and gradients, and all that PyTorch does to a module."""

import copy
import pickle

import pytest
import torch
from torch.utils import _pytree

import tl_blockscaled as bs
from maint.tiny_models import tiny_model
from tests.checkpoints.helpers import relative_error
from tests.formats.cases import normal
from tests.nn.mixtures import HIDDEN, WIDTH, by_definition, experts_of, routes
from tl_blockscaled.formats import FORMATS
from tl_blockscaled.nn import Experts
from tl_blockscaled.ops.repacked import RepackedTensor

SCALES = {"input_scale": 0.002, "hidden_scale": 0.02}


@pytest.mark.parametrize(("seed", "format"), list(enumerate(FORMATS)))
def test_values_and_gradients(seed, format):
    count = 1 + seed % 5
    experts, (x, ids, weights) = (
        experts_of(seed, format, count=count),
        routes(seed, 1 + 3 * seed, count, 1 + seed % 3),
    )
    ids[1::3, 0] = -1
    inputs = x.requires_grad_(), weights.requires_grad_(), *experts.parameters()
    y, wanted = experts(x, ids, weights), by_definition(experts, x, ids, weights)
    assert relative_error(y, wanted) < 1e-5
    ours, theirs = (torch.autograd.grad(each.sin().sum(), inputs) for each in (y, wanted))
    assert max(map(relative_error, ours, theirs)) < 1e-4


def test_a_gate_leading_axes_and_no_tokens():
    experts, given = experts_of(0, gate=lambda g, u: g.tanh() + u), routes(0, 6)
    y = experts(*(each.unflatten(0, (2, 3)) for each in given))
    assert y.shape == (2, 3, HIDDEN)
    assert relative_error(y.flatten(0, 1), by_definition(experts, *given, lambda g, u: g.tanh() + u)) < 1e-5
    assert experts(*(each[0] for each in given)).shape == (HIDDEN,)
    assert experts(*(each[:0] for each in given)).shape == (0, HIDDEN)


def test_activations_and_their_scales_are_used():
    given = routes(0, 16)
    errors = [
        relative_error(
            experts_of(0, "nvfp4", *options, **scales)(*given), by_definition(experts_of(0), *given)
        )
        for options, scales in (((), {}), (["nvfp4"], SCALES), (["nvfp4"], {"hidden_scale": 1e-5}))
    ]
    assert errors[0] < 1e-5 < 0.02 < errors[1] < 0.25 < 0.5 < errors[2]


def test_casts_change_only_the_biases_and_the_output():
    experts, (x, ids, weights) = experts_of(0, activations="nvfp4", **SCALES), routes(0, 5)
    with torch.autocast("cpu", torch.bfloat16):
        y = experts(x, ids, weights)
    assert torch.equal(y, experts(x.bfloat16(), ids, weights))
    halved = copy.deepcopy(experts).half()
    assert (halved.down_bias.dtype, halved.input_scale.dtype) == (torch.float16, torch.float32)
    assert torch.equal(bs.dequantize(halved.gate_up), bs.dequantize(experts.gate_up))


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_its_own(copier):
    experts, given = experts_of(0, "uint4"), routes(0, 5)
    twin, wanted = copier(experts), experts(*given)
    experts.load_state_dict(experts_of(1, "uint4").state_dict())
    assert torch.equal(twin(*given), wanted)
    assert not torch.equal(experts(*given), wanted)


def addresses(experts):
    held = _pytree.tree_leaves((experts.gate_up, experts.down, experts.input_scale, experts.hidden_scale))
    return [each.data_ptr() for each in held if each is not None]


@pytest.mark.parametrize("is_repacked", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "uint4", "fp8"])
def test_a_state_is_row_major_and_loads_in_place(format, is_repacked):
    scales = [{key: value * (1 + seed) for key, value in SCALES.items()} for seed in range(2)]
    experts, other = (experts_of(seed, format, "nvfp4", **scales[seed]) for seed in range(2))
    if is_repacked:
        experts.gate_up, experts.down = (RepackedTensor(w, bs.NVFP4) for w in (experts.gate_up, experts.down))
    before, state = addresses(experts), other.state_dict()
    assert state[f"down_{format}"].shape[:2] == state["down_scales"].shape[:2] == (4, HIDDEN)
    experts.load_state_dict(state)
    assert addresses(experts) == before
    assert torch.equal(experts(*routes(0, 5)), other(*routes(0, 5)))
    torch.testing.assert_close(dict(experts.state_dict()), dict(state), rtol=0, atol=0)


def test_loading_leaves_the_callers_stacks_alone():
    source = experts_of(0)
    wanted, experts = bs.dequantize(source.down), Experts(source.gate_up, source.down)
    experts.load_state_dict(experts_of(1).state_dict(), strict=False)
    assert torch.equal(bs.dequantize(source.down), wanted)
    assert not torch.equal(bs.dequantize(experts.down), wanted)


@pytest.mark.parametrize("assign", [False, True])
def test_from_the_meta_device(assign):
    source = experts_of(0, activations="nvfp4", **SCALES)
    experts = experts_of(1, activations="nvfp4", **SCALES).to("meta")
    (experts if assign else experts.to_empty(device="cpu")).load_state_dict(
        source.state_dict(), assign=assign
    )
    assert torch.equal(experts(*routes(0, 5)), source(*routes(0, 5)))


@pytest.mark.parametrize(
    ("options", "lost", "message"),
    [
        ({}, "gate_up_tensor_scale", "Missing key.*gate_up_tensor_scale"),
        ({}, "hidden_scale", "Missing key.*hidden_scale"),
        ({}, "down_scales", "lacks down_scales"),
        ({"format": "mxfp4"}, None, "holds mxfp4"),
        ({"count": 3}, None, "gate_up: "),
    ],
)
def test_a_state_that_does_not_fit(options, lost, message):
    (state := experts_of(0, activations="nvfp4", **SCALES, **options).state_dict()).pop(lost, None)
    with pytest.raises(RuntimeError, match=message):
        experts_of(1, activations="nvfp4", **SCALES).load_state_dict(state)


def test_numbers_may_be_assigned_as_the_scales():
    experts = experts_of(0, activations="nvfp4")
    experts.input_scale, experts.hidden_scale = 0.25, 2
    state = experts.cpu().state_dict()
    assert [state[name].item() for name in SCALES] == [0.25, 2]


def test_bad_arguments():
    experts, (x, ids, weights) = experts_of(0), routes(0, 5)
    stacks = experts.gate_up, experts.down
    for call, message in [
        (lambda: Experts(*stacks[::-1]), "down must be"),
        (lambda: Experts(stacks[0][0], stacks[1][0]), "join them with stack"),
        (lambda: Experts(*stacks, normal(4, WIDTH)), "one value per weight row"),
        (lambda: Experts(*stacks, gate=lambda g, u: g.sin()), "sin cannot run"),
        (lambda: Experts(*stacks, hidden_scale=1.0), "hidden_scale is a tensor scale of nvfp4"),
        (lambda: Experts(*stacks, activations="nvfp4", input_scale=torch.ones(4)), "must be one value"),
        (lambda: Experts.from_float(torch.nn.Linear(4, 4)), "Linear is not known to be"),
        (lambda: experts(x), "their ids and their weights"),
        (lambda: experts(x, ids[1:], weights[1:]), r"\(5, 64\), \(4, 2\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def wide_experts(family, **settings):
    model = tiny_model(family, num_hidden_layers=1, **settings)
    return next(each for name, each in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize(
    ("family", "settings", "gate"),
    [
        ("mixtral", {}, bs.swiglu),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, None),
        ("gpt_oss", {}, bs.clamped_swiglu),
        ("gpt_oss", {"swiglu_limit": 0.5}, None),
    ],
)
def test_from_float_keeps_the_gate_through_a_pickle_and_compiling(family, settings, gate):
    wide, given = wide_experts(family, **settings), routes(0, 7)
    for stack in (wide.gate_up_proj, wide.down_proj):
        # These are exact in mxfp8, along either axis.
        stack.data = (stack.data * 16).round().clamp(-4, 4) / 4
    experts = pickle.loads(pickle.dumps(Experts.from_float(wide, "mxfp8")))
    assert experts.gate is gate or (gate is None and experts.gate not in (bs.swiglu, bs.clamped_swiglu))
    assert relative_error(experts(*given), wide(*given)) < 1e-5
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert relative_error(compiled(*given), wide(*given)) < 1e-5


def test_llama_4s_experts_keep_their_one_argument():
    wide = wide_experts("llama4_text")
    copies = normal(4 * 5, HIDDEN) * (torch.arange(20) % 3 == 0)[:, None]
    assert relative_error(Experts.from_float(wide, "mxfp8")(copies), wide(copies)) < 0.08


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*could not be loaded in place")
@pytest.mark.parametrize(("format", "activations"), [("nvfp4", None), ("mxfp4", None), ("nvfp4", "nvfp4")])
def test_a_captured_cuda_graph_gives_the_new_weights_results(format, activations):
    first, second = (experts_of(seed, format, activations).bfloat16() for seed in range(2))
    x, ids, weights = routes(0, 8)
    experts, given = copy.deepcopy(first).cuda(), [each.cuda() for each in (x.bfloat16(), ids, weights)]
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        experts(*given)
        with torch.cuda.graph(graph):
            y = experts(*given)
    for source in (second, first):
        experts.load_state_dict(source.state_dict())
        graph.replay()
        assert relative_error(y.cpu(), source(x.bfloat16(), ids, weights)) < (0.1 if activations else 0.02)
        torch.testing.assert_close(
            copy.deepcopy(experts).cpu().state_dict(), source.state_dict(), rtol=0, atol=0
        )
