"""vLLM itself, through the plug-in, against `load_model` of the same checkpoint."""

import gc
import json
import os
import socket
import subprocess
import sys
import time
import warnings
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm import LLM, SamplingParams

import tl_blockscaled as bs
from maint.tiny_models import tiny_model
from maint.vllm_on_cpu import worker
from tl_blockscaled.backends.moe import plan_moe
from tl_blockscaled.cli import main
from tl_blockscaled.nn import module
from tl_blockscaled.ops import moe
from tl_blockscaled.ops.repacked import RepackedTensor
from tl_blockscaled.runtime import target_of

PROMPTS = [[5, 17, 3, 9, 44], [8, 2], [61, 7, 7, 30, 12, 50, 21, 4, 19]]
COUNT = 8
FIXTURES = Path(__file__).parents[2] / "tests" / "checkpoints" / "fixtures"
OF_OTHER_TOOLS = (
    "ct_fp8 ct_int4 ct_int4_fp8 ct_mxfp4 ct_mxfp6 ct_mxfp8 ct_nvfp4 ct_rotated ct_uint4 modelopt_mxfp4 "
    "modelopt_nvfp4 modelopt_nvfp4_a16"
)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 1}
SIZES = {"qwen3_moe": {"moe_intermediate_size": 256}, "phi3": {"num_key_value_heads": 2}}
USUAL = {
    "quantization": "tl_blockscaled",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 1 << 26,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "worker_extension_cls": f"{worker.__name__}.Worker",
}
MOST_SECONDS_TO_START = 240


def write(folder, family="llama", seed=0, flavor="compressed-tensors", **options):
    model = tiny_model(family, **WIDE | SIZES.get(family, {}) | {"tie_word_embeddings": False})
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.ndim > 1):
            # Each matrix has a size of its own, so that a tensor scale in the wrong place shows.
            parameter.normal_(
                std=0.03 + 0.06 * torch.rand((), generator=generator).item(), generator=generator
            )
    if options.get("activations") == "nvfp4":
        options["calibration"] = [torch.randint(64, (4, 32), generator=generator)]
    with warnings.catch_warnings(action="ignore"):
        bs.save(bs.quantize_model(model, **options), folder, flavor)
    return folder


@contextmanager
def serving(folder, **options):
    server = LLM(str(folder), **USUAL | options)
    try:
        yield server
    finally:
        server.llm_engine.engine_core.shutdown()
        gc.collect()


def served(server, prompts=PROMPTS, count=COUNT):
    greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
    results = server.generate([{"prompt_token_ids": each} for each in prompts], greedy, use_tqdm=False)
    return [list(each.outputs[0].token_ids) for each in results]


@torch.no_grad()
def expected(folder, prompts=PROMPTS, count=COUNT):
    model = bs.load_model(folder, dtype=torch.float32)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return [model.generate(torch.tensor([each]), **options)[0, len(each) :].tolist() for each in prompts]


def hold_as_on_hopper(monkeypatch):
    def lay_out(w, kind):
        return w if isinstance(w, RepackedTensor) else RepackedTensor(w, kind)

    monkeypatch.setattr(module, "lay_out", lay_out)


def test_smollm2_gives_the_tokens_of_load_model(tmp_path):
    from transformers import AutoTokenizer

    main(["quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", str(folder := tmp_path / "smollm2")])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer(text).input_ids for text in ("The capital of France is", "def fibonacci(n):")]
    with serving(folder) as server:
        tokens = served(server, prompts, 12)
    assert tokens == expected(folder, prompts, 12)
    assert "Paris" in tokenizer.decode(tokens[0])


CASES = {
    "nvfp4": {},
    "nvfp4 x nvfp4": {"activations": "nvfp4"},
    "nvfp4 with its head": {"filter": ["*_proj", "*.experts.*", "lm_head"]},
    "mxfp4 x mxfp8": {"weights": "mxfp4", "activations": "mxfp8"},
    "mxfp6": {"weights": "mxfp6_e2m3"},
    "mxfp8": {"weights": "mxfp8"},
    "fp8 x fp8": {"weights": "fp8", "activations": "fp8"},
    "fp8 in squares": {"weights": "fp8_block", "block_rows": 128},
    "int4": {"weights": "int4", "group_size": 64},
    "int4 by rows": {"weights": "int4", "group_size": "row"},
    "uint4": {"weights": "uint4"},
    "ModelOpt's nvfp4 x nvfp4": {"activations": "nvfp4", "flavor": "modelopt"},
    "ModelOpt's fp8 x fp8": {"weights": "fp8", "activations": "fp8", "flavor": "modelopt"},
}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_each_format_gives_the_tokens_of_load_model(tmp_path, family, options):
    folder = write(tmp_path / "model", family, **options)
    with serving(folder) as server:
        assert served(server) == expected(folder)


@pytest.mark.parametrize(
    "family", ["qwen2", "phi3", "gemma3_text", "mixtral", "qwen2_moe", "olmoe", "llama4_text"]
)
def test_other_families_give_the_tokens_of_load_model(tmp_path, family):
    folder = write(tmp_path / "model", family)
    with serving(folder) as server:
        assert served(server) == expected(folder)


@pytest.mark.parametrize("name", OF_OTHER_TOOLS.split())
def test_other_tools_own_files_give_the_tokens_of_load_model(name):
    prompts = [[token % 16 for token in each] for each in PROMPTS]
    with serving(FIXTURES / name) as server:
        assert served(server, prompts) == expected(FIXTURES / name, prompts)


@pytest.mark.parametrize(
    ("name", "advice"), [("awq", "tl-blockscaled convert"), ("modelopt_awq", "load it with load_model")]
)
def test_what_is_not_served_is_refused_with_advice(name, advice):
    with pytest.raises(ValueError, match=advice):
        serving(FIXTURES / name).__enter__()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_vllms_compiler_gives_the_same_tokens(tmp_path, monkeypatch, family):
    hold_as_on_hopper(monkeypatch)
    folder = write(tmp_path / "model", family)
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with serving(folder, enforce_eager=False) as server:
        assert served(server) == expected(folder)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
@pytest.mark.parametrize("case", ["nvfp4", "ModelOpt's nvfp4 x nvfp4", "uint4", "mxfp4 x mxfp8"])
def test_a_reload_writes_in_place(tmp_path, monkeypatch, mode, case):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    if case != "nvfp4":
        hold_as_on_hopper(monkeypatch)
    first, second = (write(tmp_path / str(seed), "qwen3_moe", seed, **CASES[case]) for seed in (0, 1))
    with serving(first) as server:
        (before,) = server.collective_rpc("held_weights")
        for folder in (second, first):
            server.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
            assert served(server) == expected(folder)
        assert server.collective_rpc("held_weights") == [before]
    assert expected(first) != expected(second)


def test_the_kernels_that_experts_build_as_they_load_are_those_that_a_call_needs(tmp_path, monkeypatch):
    hold_as_on_hopper(monkeypatch)
    calls, run_moe, target = [], moe.run_moe, target_of(torch.device("cpu"), "sm_90a")
    monkeypatch.setattr(moe, "run_moe", lambda given: calls.append(given) or run_moe(given))
    with serving(write(tmp_path / "model", "qwen3_moe"), dtype="bfloat16") as server:
        served(server)
        (layer,) = server.apply_model(lambda model: model.model.layers[1].mlp.experts.routed_experts)
    needed = {each for given in calls for each in plan_moe(target, given.spec(), len(given.x)).recipes}
    assert len(needed) >= 4
    assert needed <= set(layer.quant_method._recipes(layer, target))


@pytest.mark.parametrize(
    ("name", "limit", "theirs", "settings"),
    [
        ("silu", 1.5, "SiluAndMulWithClamp", {"swiglu_limit": 1.5, "alpha": 1, "beta": 0}),
        ("swigluoai_uninterleave", 2.0, "SiluAndMulWithClamp", {"swiglu_limit": 2, "alpha": 1.7, "beta": 1}),
        ("swiglustep", 1.5, "SwigluStepAndMul", {"limit": 1.5}),
        ("gelu", None, "GeluAndMul", {"approximate": "none"}),
        ("gelu_tanh", None, "GeluAndMul", {"approximate": "tanh"}),
    ],
)
def test_each_gate_is_vllms_own(name, limit, theirs, settings):
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from tl_blockscaled.formula import Formula
    from tl_blockscaled.integrations.serving.experts import _gate_of

    layer = SimpleNamespace(
        activation=MoEActivation(name), swiglu_limit=limit, swiglu_alpha=1.7, swiglu_beta=1
    )
    x, gate = torch.linspace(-6, 6, 512).view(4, 128).T, _gate_of(layer, "experts")
    wanted = getattr(activation, theirs).forward_native(SimpleNamespace(**settings), x)
    torch.testing.assert_close(gate(*x.chunk(2, -1)), wanted)
    assert Formula.trace(gate, 2).inputs == 2


def test_a_server_that_began_with_dummy_weights_takes_real_ones(tmp_path):
    folder = write(tmp_path / "model", "qwen3_moe")
    with serving(folder, load_format="dummy") as server:
        weights = load_file(folder / "model.safetensors").items()
        server.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        assert served(server) == expected(folder)


@pytest.mark.parametrize(("case", "by_experts"), [("nvfp4", False), ("uint4", False), ("nvfp4", True)])
def test_two_ranks_hold_their_shares_and_give_the_same_tokens(tmp_path, case, by_experts):
    folder = write(tmp_path / "model", "qwen3_moe", **CASES[case])
    with serving(folder, tensor_parallel_size=2, enable_expert_parallel=by_experts) as server:
        tokens, ranks = served(server), server.collective_rpc("held_weights")
    assert tokens == expected(folder)
    tensors = bs.load(folder)

    def whole(name):
        return bs.dequantize(tensors[f"model.layers.1.{name}.weight"])

    for rank, held in enumerate(ranks):
        (qkv,), (o,), (gate_up, down) = (
            map(torch.tensor, held[f"model.layers.1.{name}"][0])
            for name in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.experts.routed_experts")
        )
        # There is one head of keys, so both ranks hold it.
        q, k, v = (whole(f"self_attn.{each}_proj") for each in "qkv")
        assert torch.allclose(qkv, torch.cat((q.chunk(2)[rank], k, v)), 1e-6, 0)
        assert torch.allclose(o, whole("self_attn.o_proj").chunk(2, 1)[rank], 1e-6, 0)
        own = {"gate": gate_up[:, 0::2], "up": gate_up[:, 1::2], "down": down}
        for name, axis in (("gate", 1), ("up", 1), ("down", 2)):
            stack = torch.stack([whole(f"mlp.experts.{expert}.{name}_proj") for expert in range(4)])
            assert torch.allclose(own[name], stack.chunk(2, 0 if by_experts else axis)[rank], 1e-6, 0)


def test_the_http_server_takes_the_flag(tmp_path):
    folder = write(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "maint.vllm_on_cpu.command", "serve", folder]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    for name, value in USUAL.items():
        flag, text = name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", text]
    request = {"prompt": PROMPTS[0], "max_tokens": COUNT, "temperature": 0}
    request |= {"ignore_eos": True, "return_token_ids": True}
    with subprocess.Popen(command, env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as server:
        try:
            reply = post_when_ready(server, port, "/v1/completions", request)
        finally:
            server.terminate()
    assert reply["choices"][0]["token_ids"] == expected(folder)[0]


def post_when_ready(server, port, path, request):
    for _ in range(MOST_SECONDS_TO_START):
        assert server.poll() is None
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", path, json.dumps(request), {"Content-Type": "application/json"})
            return json.load(connection.getresponse())
        time.sleep(1)
    raise TimeoutError("the server did not start")


def test_without_the_flag_vllm_keeps_its_own_method(tmp_path):
    from vllm.engine.arg_utils import EngineArgs

    folder = write(tmp_path / "model")
    config = EngineArgs(str(folder), skip_tokenizer_init=True, max_model_len=64).create_engine_config()
    assert config.model_config.quantization == "compressed-tensors"
    assert type(config.quant_config).__module__.startswith("vllm.")


def test_an_unquantized_checkpoint_is_refused(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tl-blockscaled quantize"), serving(tmp_path):
        pass


@pytest.mark.parametrize("options", [{"cpu_offload_gb": 1}, {"load_format": "sharded_state"}])
def test_options_that_would_miss_the_weights_are_refused(options):
    with pytest.raises(ValueError, match="--quantization tl_blockscaled cannot"):
        serving(FIXTURES / "ct_nvfp4", **options).__enter__()


def test_a_missing_scale_is_named(tmp_path):
    file = write(tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.self_attn.k_proj.weight_global_scale"]
    save_file(tensors, file)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.qkv_proj: weight_global_scale is missing"):
        serving(file.parent).__enter__()


def test_another_release_of_vllm_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.31.2")
    with pytest.raises(ImportError, match=r"needs vllm>=0\.35,<0\.36, and this is 0\.31\.2"):
        serving(write(tmp_path / "model")).__enter__()
