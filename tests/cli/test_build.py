"""`build` must list every kernel that the model goes on to call. Only the GPU's test compiles them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import tl_blockscaled as bs
from tl_blockscaled.backends import plan, tuning
from tl_blockscaled.backends.choose import choose
from tl_blockscaled.backends.gemm import backend_for, plan_gemm
from tl_blockscaled.cli import build, main
from tl_blockscaled.nn import linear
from tl_blockscaled.ops import ahead, call
from tl_blockscaled.ops.arguments import GemmArguments
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import Target
from tl_blockscaled.runtime.gpus import target_named

FIXTURES = Path(__file__).parents[1] / "checkpoints" / "fixtures"
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
CONFIG = transformers.Qwen2Config(**SIZES, num_hidden_layers=1, vocab_size=64, dtype="bfloat16")
TOKENS = (1, 9, 40, 100, 700, 5000)

RUN_MODEL = """
import os, sys
sys.modules.update(tilelang=None, tvm=None)
os.environ["PATH"] = ""
import copy, torch, transformers, tl_blockscaled as bs
torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(sys.argv[1]))
on_gpu, on_cpu = bs.quantize_model(copy.deepcopy(model).cuda()), bs.quantize_model(model)
for count in 1, 9, 40, 100, 700:
    tokens = torch.arange(count)[None] % 64
    actual, expected = on_gpu(tokens.cuda()).logits.float().cpu(), on_cpu(tokens).logits.float()
    assert (actual - expected).norm() < 0.02 * expected.norm(), count
"""


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    """Runs the command, and gives the recipes that it would have compiled."""

    def listed(*arguments):
        recipes = []
        monkeypatch.setattr(
            build, "entries", lambda asked: recipes.extend(asked) or [{"a": b""}] * len(asked)
        )
        assert main(["build", "-o", str(tmp_path / "bundle"), *map(str, arguments)]) == 0, (
            capsys.readouterr().err
        )
        return {(each.factory, each.arguments, each.target) for each in recipes}

    return listed


@pytest.fixture
def called(monkeypatch):
    """Gives the recipes that a function's calls bind, as if its CPU tensors were on that GPU."""

    def called(target, function):
        recipes = set()

        def load_all(asked):
            recipes.update((each.factory, each.arguments, target) for each in asked)
            return [SimpleNamespace(_launch_joining=lambda *_: None)] * len(asked)

        with monkeypatch.context() as patch:
            patch.setattr(plan, "load_all", load_all)
            patch.setattr(call, "_LAUNCHES", {})
            patch.setattr(call, "start", lambda _: False)
            patch.setattr(call, "target_of", lambda *_: target)
            patch.setattr(sys.modules[bs.moe.__module__], "target_of", lambda *_: target)
            function()
        return recipes

    return called


def use_layers(model, target, dtype):
    for layer in (each for each in model.modules() if isinstance(each, bs.Linear)):
        w, format = layer.weight, layer.activations
        if target.has_wgmma:
            w = RepackedTensor(w, format or torch.bfloat16)
        for m in TOKENS:
            x = torch.zeros(m, layer.in_features, dtype=dtype)
            a = bs.quantize(x, format, tensor_scale=layer.input_scale, emulate=target.arch) if format else x
            bs.linear(a, w, layer.bias, dtype, emulate=target.arch)


@pytest.mark.parametrize(
    ("gpu", "weights", "activations", "dtype"),
    [
        ("h100", "nvfp4", None, "bfloat16"),
        ("h100-pcie", "mxfp4", "fp8", "float16"),
        ("h20", "int4", "int4", "float16"),
        ("h200", "mxfp8", None, "float32"),
        ("RTX 5080", "nvfp4", "nvfp4", "bfloat16"),
        ("gfx950:200", "mxfp4", "mxfp8", "bfloat16"),
    ],
)
@torch.no_grad()
def test_a_config_gives_the_kernels_of_quantize_model(
    gpu, weights, activations, dtype, listed, called, tmp_path
):
    CONFIG.save_pretrained(tmp_path)
    model = transformers.Qwen2ForCausalLM(CONFIG).to(getattr(torch, dtype))
    target, matrix = target_named(gpu), model.model.layers[0].mlp.up_proj.weight
    bs.quantize_model(model, weights, activations)

    def use():
        bs.quantize(matrix, weights, emulate=target.arch)
        use_layers(model, target, matrix.dtype)

    options = "--gpu", gpu, "--weights", weights, "--activations", activations or "none", "--dtype", dtype
    assert len(needed := called(target, use)) > 2
    assert needed <= listed(tmp_path, *options)


@pytest.mark.parametrize(
    ("gpu", "weights", "activations"), [("h100", "mxfp4", None), ("RTX 5080", "nvfp4", "nvfp4")]
)
@torch.no_grad()
def test_a_config_gives_the_kernels_of_its_experts(gpu, weights, activations, listed, called, tmp_path):
    config = transformers.MixtralConfig(
        **SIZES, num_hidden_layers=1, vocab_size=64, num_experts_per_tok=3, dtype="bfloat16"
    )
    config.save_pretrained(tmp_path)
    model, target = (
        bs.quantize_model(transformers.MixtralForCausalLM(config).bfloat16(), weights, activations),
        target_named(gpu),
    )
    (experts,) = (each for each in model.modules() if isinstance(each, bs.Experts))
    stacks = [
        RepackedTensor(w, torch.bfloat16) if target.has_wgmma else w for w in (experts.gate_up, experts.down)
    ]

    def use():
        for m in TOKENS:
            routes = torch.zeros(m, 3, dtype=torch.int64), torch.zeros(m, 3)
            bs.moe(
                torch.zeros(m, 128).bfloat16(), *stacks, *routes, activations=activations, emulate=target.arch
            )

    assert len(needed := called(target, use)) > 4
    assert needed <= listed(
        tmp_path, "--gpu", gpu, "--weights", weights, "--activations", activations or "none"
    )


def test_a_checkpoint_whose_only_quantized_weights_are_experts(listed):
    factories = {factory for factory, *_ in listed(FIXTURES / "gpt_oss", "--gpu", "h100")}
    assert {"routing:sort_kernel", "gemm.wgmma.gemm:wgmma_gemm", "routing:sum_kernel"} <= factories


@pytest.mark.parametrize("width", [64, 36])
def test_transposed_and_odd_weights_get_their_own_quantizers(width, listed, called, tmp_path):
    config = transformers.GPT2Config(n_embd=width, n_head=2, n_layer=1, vocab_size=64, dtype="float32")
    config.save_pretrained(tmp_path)
    model, target = transformers.GPT2LMHeadModel(config), target_named("h100")
    for matrix in model.transformer.h[0].mlp.c_fc.weight.T, model.lm_head.weight:
        needed = called(target, lambda: bs.quantize(matrix, "nvfp4", emulate=target.arch))  # noqa: B023
        assert len(needed) == 2
        assert needed <= listed(tmp_path, "--gpu", "h100", "--filter", "*")


@pytest.mark.parametrize("fixture", ["ct_nvfp4", "modelopt_mxfp4", "autoround_gptq"])
@torch.no_grad()
def test_a_checkpoint_gives_the_kernels_of_load_model(fixture, listed, called):
    model, target = bs.load_model(FIXTURES / fixture), target_named("h100")
    assert len(needed := called(target, lambda: use_layers(model, target, model.dtype))) > 2
    assert needed <= listed(FIXTURES / fixture, "--gpu", "h100")


@pytest.mark.parametrize("source", ["config", "ct_nvfp4"])
@torch.no_grad()
def test_a_fused_model_has_kernels_of_its_own(source, listed, monkeypatch, tmp_path):
    CONFIG.save_pretrained(tmp_path)
    folder, target, calls = tmp_path if source == "config" else FIXTURES / source, target_named("h100"), []
    plain = transformers.Qwen2ForCausalLM(CONFIG).bfloat16()
    model = bs.fuse_model(bs.quantize_model(plain) if source == "config" else bs.load_model(folder))
    multiply = linear.multiply
    monkeypatch.setattr(linear, "multiply", lambda *given: calls.append(given[0]) or multiply(*given))
    model(torch.arange(3)[None])
    needed = set()
    for given in (GemmArguments(*fields) for fields in calls):
        w = RepackedTensor(given.w, getattr(given.a, "format", torch.bfloat16))
        recipes = plan_gemm(target, given._replace(w=w).spec(), (3,)).recipes
        needed |= {(each.factory, each.arguments, target) for each in recipes}
    assert needed <= listed(folder, "--gpu", "h100", "--fused")
    assert not needed <= listed(folder, "--gpu", "h100")


def test_a_bundle_carries_its_tuning(listed, tmp_path, monkeypatch):
    w = RepackedTensor(bs.quantize(torch.ones(512, 256), "nvfp4"), torch.bfloat16)
    spec = GemmArguments(torch.ones(1, 256).bfloat16(), w, None, torch.bfloat16).spec()
    backend = backend_for(spec, Target("sm_90a", 132))
    slowest = max(backend.candidates(1), key=lambda config: backend.cost(config, 1))
    with monkeypatch.context() as builder:
        builder.setenv("TL_BLOCKSCALED_TUNING", str(tmp_path / "mine.json"))
        tuning.remember(backend, 1, slowest, {})
        assert any(slowest in arguments for _, arguments, _ in listed("--shape", "512,256", "--gpu", "h100"))
    assert choose(backend, 1) != slowest
    monkeypatch.setenv("TL_BLOCKSCALED_KERNELS", str(tmp_path / "bundle"))
    assert choose(backend, 1) == slowest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to build"),
        (["--shape", "64,64", "--gpu", "v100"], "unknown GPU 'v100'; choose from h100"),
        (["--shape", "64,64", "--gpu", "sm_90a:0"], "unknown GPU"),
        (["--shape", "64x64", "--fused"], "--fused is for a model"),
        (["--kernel", "abc"], "names no kernel"),
        ([str(FIXTURES / "ct_nvfp4"), "--gpu", "h100", "--weights", "int4"], "is quantized already"),
        ([str(FIXTURES / "gguf" / "model.gguf"), "--gpu", "h100"], "give each layer's --shape"),
    ],
)
def test_it_refuses_by_name_and_writes_nothing(arguments, message, tmp_path, capsys):
    assert main(["build", "-o", str(tmp_path / "bundle"), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_layer_that_lacks_a_kernel_starts_only_those_that_the_others_need_now(monkeypatch):
    target, started = target_named("rtx-5090"), []
    layers = [bs.Linear(bs.quantize(torch.ones(n, 64), "mxfp8"), activations="mxfp8") for n in (8, 24, 8)]
    monkeypatch.setattr(ahead, "LAYERS", layers)
    monkeypatch.setattr(ahead, "start", started.extend)
    ahead.start_other_layers(bs.quantize(torch.ones(40, 64), "mxfp8"), torch.bfloat16, target, 300)
    assert started == []
    ahead.start_other_layers(ahead.LAYERS[0].weight, torch.bfloat16, target, 300)
    gemms = [(each.arguments[1].swapped, each.arguments[0].n) for each in started if "gemm" in each.factory]
    # Only the tiles for few tokens are swapped.
    assert (sorted(gemms[:2]), sorted(gemms[2:])) == ([(False, 8), (False, 24)], [(True, 8), (True, 24)])


def test_a_layer_that_quantizes_its_input_starts_its_gemm_with_the_quantizer(monkeypatch):
    layer, started = bs.Linear(bs.quantize(torch.ones(8, 64), "mxfp8"), activations="mxfp8"), []
    monkeypatch.setattr(ahead, "target_of", lambda _: target_named("rtx-5090"))
    monkeypatch.setattr(ahead, "start", started.extend)
    for refused in torch.ones(0, 64), torch.ones(3, 32), torch.ones(3, 64).int(), torch.ones(()):
        ahead.start_layer(layer, refused)
    ahead.start_layer(layer, torch.ones(2, 3, 64))
    assert [each.factory.partition(":")[2] for each in started] == ["quantize_kernel", "block_gemm"]


@pytest.mark.gpu
def test_a_model_runs_from_a_bundle_with_no_tools(tmp_path, capsys):
    CONFIG.save_pretrained(tmp_path)
    assert main(["build", str(tmp_path), "-o", str(tmp_path / "bundle"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kernels"] > 2
    changed = {
        "TL_BLOCKSCALED_KERNELS": str(tmp_path / "bundle"),
        "TILELANG_CACHE_DIR": str(tmp_path / "none"),
    }
    subprocess.run([sys.executable, "-c", RUN_MODEL, tmp_path], env=os.environ | changed, check=True)
