"""Remakes tests/checkpoints/fixtures by running each tool on a one-layer model with random weights.

Run it in an environment of its own; it does not import tl_blockscaled:

    python -m venv peers && peers/bin/pip install torch==2.13.0 transformers accelerate \\
        nvidia-modelopt compressed-tensors auto-round gguf comfy-kitchen 'mlx[cpu]'
    peers/bin/pip install --no-deps autoawq
    peers/bin/python maint/make_checkpoints.py [FIXTURE ...]

Beside each checkpoint goes `expected.npz`: every ninth row of each weight as the tool itself dequantizes it,
and the float32 logits, for tokens 0 to 7, of the model that has those weights.
"""

import argparse
import copy
import importlib.util
import json
import runpy
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parent.parent / "tests" / "checkpoints" / "fixtures"
TOOLS = (
    "nvidia-modelopt",
    "compressed-tensors",
    "auto-round",
    "autoawq",
    "gguf",
    "comfy-kitchen",
    "mlx",
    "transformers",
    "torch",
)
TOKENS = torch.arange(8)[None]
ROWS = slice(None, None, 9)
SIZES = {"vocab_size": 16, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}

Weights = dict[str, torch.Tensor]


def llama() -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **SIZES, intermediate_size=96, num_key_value_heads=1, initializer_range=0.1
    )
    config.architectures = ["LlamaForCausalLM"]
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def projections(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def expect(folder: Path, weights: Weights, logits: torch.Tensor | None = None) -> None:
    arrays = {name: weight.detach().float()[..., ROWS, :].numpy() for name, weight in weights.items()}
    if logits is not None:
        arrays["logits"] = logits.detach().numpy()
    np.savez_compressed(folder / "expected.npz", **arrays)


def expect_of_llama(folder: Path, weights: Weights, others: Weights | None = None) -> None:
    """`others` are for the logits alone: what the tool changed besides the weights' type."""
    model = llama().float()
    assert not model.load_state_dict(weights | (others or {}), strict=False).unexpected_keys
    expect(folder, weights, model(TOKENS).logits)


def modelopt(recipe: str, folder: Path) -> None:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    def round_on_cpu(x: torch.Tensor, *_: object) -> torch.Tensor:
        q, scales, tensor_scale = NVFP4QTensor.quantize(x, 16)
        return q.dequantize(scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})

    # AWQ's search rounds with a kernel that is only for CUDA.
    with patch("modelopt.torch.quantization.tensor_quant.dynamic_block_quantize_op", round_on_cpu):
        model = mtq.quantize(llama(), copy.deepcopy(getattr(mtq, recipe)), lambda model: model(TOKENS))
        export_hf_checkpoint(model, export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name, module in projections(llama()).items():
        codes, scales = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
        if "NVFP4" in recipe:
            weights[f"{name}.weight"] = NVFP4QTensor(module.weight.shape, torch.float32, codes).dequantize(
                scale=scales, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
            )
        else:
            weights[f"{name}.weight"] = MXFP4QTensor(module.weight.shape, torch.float32, codes).dequantize(
                scale=scales.reshape(-1, 1), block_sizes={-1: 32}
            )
    # AWQ scales some layers' inputs, and folds other scales into the norms before them.
    others = {name: value for name, value in stored.items() if "norm" in name}
    for name in projections(model):
        if (smoothing := stored.get(f"{name}.pre_quant_scale")) is not None:
            others[f"{name}.weight"] = weights[f"{name}.weight"] * smoothing
    expect_of_llama(folder, weights, others)


def modelopt_experts(folder: Path) -> None:
    """Quantizes a Llama 4, whose experts are stacked as [experts, K, N]."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    torch.manual_seed(0)
    sizes = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16, "num_local_experts": 2}
    config = transformers.Llama4TextConfig(**SIZES, **sizes, initializer_range=0.1)
    config.architectures = ["Llama4ForCausalLM"]
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    model = mtq.quantize(copy.deepcopy(plain), recipe, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    stored, weights, plain = load_file(folder / "model.safetensors"), {}, plain.float()
    for name, codes in stored.items():
        if codes.dtype == torch.uint8:
            is_stack = codes.ndim == 3
            stem = f"{name}_weight" if is_stack else name
            codes, scales = (
                each.mT.contiguous() if is_stack else each for each in (codes, stored[f"{stem}_scale"])
            )
            shape = torch.Size((*codes.shape[:-1], 2 * codes.shape[-1]))
            weights[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scales, double_scale=stored[f"{stem}_scale_2"], block_sizes={-1: 16}
            )
            plain.get_parameter(name).data = weights[name].mT if is_stack else weights[name]
    expect(folder, weights, plain(TOKENS).logits)


def rotate(model: torch.nn.Module) -> None:
    """Puts a Hadamard matrix between v and o, wholly folded into their weights."""
    from compressed_tensors import transform

    steps = [
        transform.TransformArgs(targets="re:.*v_proj", location="weight_output"),
        transform.TransformArgs(targets="re:.*o_proj", location="weight_input", inverse=True),
    ]
    scheme = transform.TransformScheme(type="hadamard", head_dim=32, apply=steps)
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"R2": scheme}))


def compressed_tensors(preset: str, folder: Path, is_rotated: bool = False) -> None:
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = llama(), ct.preset_name_to_scheme(preset, ["Linear"])
    if is_rotated:
        rotate(model)
    if scheme.weights.type == "int":
        scheme.weights.group_size = 32
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for module in projections(model).values():
        weight, global_scale = module.weight.data, None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.data = generate_gparam(*weight.float().aminmax())
            module.input_global_scale.data = generate_gparam(torch.tensor(-5.0), torch.tensor(5.0))
        blocks = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
        scale, zero = calculate_qparams(*blocks.aminmax(dim=-1), scheme.weights, global_scale)
        module.weight_scale.data.copy_(scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="20KB" if preset == "NVFP4" else "1GB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    expect_of_llama(folder, {f"{name}.weight": each.weight for name, each in projections(model).items()})


def auto_round(format: str, folder: Path, is_symmetric: bool = True) -> None:
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        tool = AutoRound(
            llama(), tokenizer, bits=4, group_size=32, sym=is_symmetric, iters=0, disable_opt_rtn=True
        )
        tool.quantize_and_save(scratch, format=format)
        (config,) = Path(scratch).rglob("config.json")
        for file in config.parent.iterdir():
            if file.suffix == ".safetensors" or file.name.startswith(("config", "quantiz", "model")):
                shutil.copy(file, folder)
    if format in ("auto_awq", "auto_gptq") and not is_symmetric:
        return expect_by(decode_awq if format == "auto_awq" else decode_gptq, folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=transformers.AutoRoundConfig(backend="torch")
    )
    expect_of_llama(
        folder,
        {f"{name}.weight": each(torch.eye(each.infeatures)).T for name, each in projections(model).items()},
    )


def expect_by(decode: Callable[..., torch.Tensor], folder: Path) -> None:
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in projections(llama()):
        parts = {key.removeprefix(f"{name}."): part for key, part in stored.items() if key.startswith(name)}
        weights[f"{name}.weight"] = decode(**parts)
    expect_of_llama(folder, weights)


def decode_awq(qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Only the file of AutoAWQ's decoder is run, which needs none of its package's requirements."""
    package: Any = importlib.util.find_spec("awq")
    names = runpy.run_path(str(Path(package.origin).parent / "utils" / "packing_utils.py"))
    return names["dequantize_gemm"](qweight, qzeros, scales.float(), 4, 32).T


def decode_gptq(g_idx: torch.Tensor, **parts: torch.Tensor) -> torch.Tensor:
    """Uses AutoRound's layer for GPTQ's files, which takes no more outputs than inputs at a time."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    layer, values = QuantLinear(4, 32, len(g_idx), 32, False), []
    layer.g_idx, count = g_idx, parts["scales"].shape[1] // 32
    for pieces in zip(*(parts[key].chunk(count, 1) for key in ("qweight", "qzeros", "scales")), strict=True):
        layer.qweight, layer.qzeros, layer.scales = *pieces[:2], pieces[2].float()
        values.append(layer(torch.eye(len(g_idx))).T)
    return torch.cat(values)


def activation_order(folder: Path) -> None:
    """AutoRound packs the weights as GPTQ does, and their columns are then dealt to groups at random."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def quantize(name: str, weight: torch.Tensor) -> tuple[Weights, torch.Tensor]:
        (n, k), linear = weight.shape, torch.nn.Linear(*weight.shape[::-1], bias=False)
        layer, groups = QuantLinear(4, 32, k, n, False), (torch.randperm(k) // 32).int()
        linear.weight.data = weight.float()
        least, most = linear.weight.data.view(n, -1, 32).aminmax(dim=-1)
        scales = ((most - least) / 15).half()
        layer.pack(linear, scales, (-least / scales).round(), device="cpu")
        parts = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales, "g_idx": groups}
        return {f"{name}.{key}": part.contiguous() for key, part in parts.items()}, decode_gptq(**parts)

    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    write_llama(folder, quantize, quantization_config=config)


def block_fp8(tool: str, folder: Path) -> None:
    """Writes one weight in blocks of 128 x 128 with float scales. A model that wide would be large."""
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(256, 256, bias=False)})
    weight = model.proj.weight.data.normal_().mul_(torch.rand(256, 1) * torch.linspace(0.1, 2, 256))
    if tool == "transformers":
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        settings = transformers.FineGrainedFP8Config()
        holder, config = SimpleNamespace(quantization_config=settings), settings.to_dict()
        stored = Fp8Quantize(holder).convert({"proj.weight": weight})
        values = Fp8Dequantize(holder)._dequantize_one(*stored.values(), torch.float32)
    elif tool == "modelopt":
        import modelopt.torch.quantization as mtq
        from modelopt.torch.export.quant_utils import get_quant_config
        from modelopt.torch.export.unified_export_hf import _export_quantized_weight
        from modelopt.torch.quantization.qtensor import FP8QTensor

        recipe = copy.deepcopy(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
        model = mtq.quantize(model, recipe, lambda model: model.proj(torch.ones(256)))
        config = get_quant_config(model)["quantization"] | {"quant_method": "modelopt"}
        _export_quantized_weight(model.proj, torch.float32)
        stored = {name: each for name, each in model.state_dict().items() if "quantizer" not in name}
        values = FP8QTensor(weight.shape, torch.float32, stored["proj.weight"]).dequantize(
            scale=stored["proj.weight_scale"][:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    else:
        from compressed_tensors import quantization as ct
        from compressed_tensors.compressors import ModelCompressor
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = ct.preset_name_to_scheme("FP8_BLOCK", ["Linear"])
        ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
        blocks = weight.view(2, 128, 2, 128).transpose(1, 2).flatten(2)
        model.proj.weight_scale.data.copy_(calculate_qparams(*blocks.aminmax(dim=-1), scheme.weights)[0])
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stored = {name: each.clone() for name, each in model.state_dict().items()}
        (folder / "config.json").write_text("{}")
        compressor.update_config(folder)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        compressor.decompress_model(model)
        values = model.proj.weight
    save_file({name: each.contiguous() for name, each in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}, indent=2) + "\n")
    expect(folder, {"proj.weight": values})


def gpt_oss(folder: Path) -> None:
    """transformers quantizes these only on a GPU, so the bytes are random, and it decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    config = transformers.GptOssConfig(
        **SIZES, intermediate_size=32, num_key_value_heads=1, head_dim=16, num_local_experts=3
    )
    config.num_experts_per_tok, config.architectures = 2, ["GptOssForCausalLM"]
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    stored, weights = model.state_dict(), {}
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
        scales = stored[f"{name}_scales"] = torch.randint(119, 124, (experts, n, k // 32)).byte()
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales)
        weights[name] = model.get_parameter(name).mT
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    expect(folder, weights, model.float()(TOKENS).logits)
    config.quantization_config = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    }
    config.save_pretrained(folder)


def write_llama(
    folder: Path, quantize: Callable[[str, torch.Tensor], tuple[Weights, torch.Tensor]], **config: Any
) -> None:
    """`quantize` gives the tensors to store for a layer, and their values."""
    model, weights = llama(), {}
    stored = model.state_dict()
    for name in projections(model):
        parts, weights[f"{name}.weight"] = quantize(name, stored.pop(f"{name}.weight"))
        stored |= parts
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    model.config.update(config)
    model.config.save_pretrained(folder)
    expect_of_llama(folder, weights)


def fp8(block: tuple[int, int] | None, folder: Path) -> None:
    """Writes `quant_method: fp8`, with a power of two for each block, or one scale for each weight."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(
        weight_block_size=block, scale_fmt="ue8m0" if block else "float", modules_to_not_convert=["lm_head"]
    )
    tool = SimpleNamespace(quantization_config=config)

    def quantize(name: str, weight: torch.Tensor) -> tuple[Weights, torch.Tensor]:
        parts = Fp8Quantize(tool).convert({f"{name}.weight": weight})
        values = Fp8Dequantize(tool)._dequantize_one(*parts.values(), torch.float32)
        if block is None:
            # As AutoFP8 and vLLM name it.
            parts[f"{name}.weight_scale"] = parts.pop(f"{name}.weight_scale_inv").reshape(())
        return parts, values

    write_llama(folder, quantize, quantization_config=config.to_dict())


def mlx(folder: Path) -> None:
    """Writes its three modes in one model, with the config that mlx-lm writes for such a mix."""
    import mlx.core as mx

    sizes = {"nvfp4": (4, 16), "mxfp4": (4, 32), "mxfp8": (8, 32)}
    described = {
        mode: {"bits": bits, "group_size": size, "mode": mode} for mode, (bits, size) in sizes.items()
    }
    others = {"model.layers.0.mlp.up_proj": "mxfp4", "model.layers.0.mlp.down_proj": "mxfp8"}

    def quantize(name: str, weight: torch.Tensor) -> tuple[Weights, torch.Tensor]:
        mode, x = others.get(name, "nvfp4"), mx.array(weight.float().numpy())
        largest = {"global_scale": mx.abs(x).max()} if name.endswith("o_proj") else {}
        words, scales = mx.quantize(x, mode=mode, **largest)
        values = mx.dequantize(words, scales, mode=mode, dtype=mx.float32, **largest)
        parts = {"weight": words, "scales": scales} | largest
        stored = {f"{name}.{key}": torch.from_numpy(np.array(part)) for key, part in parts.items()}
        return stored, torch.from_numpy(np.array(values))

    config = described["nvfp4"] | {name: described[mode] for name, mode in others.items()}
    write_llama(folder, quantize, quantization=config, quantization_config=config)


def comfyui(folder: Path) -> None:
    """comfy-kitchen makes and decodes the tensors. "whole" needs no padding, so it looks like ModelOpt's."""
    from comfy_kitchen import tensor

    torch.manual_seed(0)
    layouts = {
        "nvfp4": "TensorCoreNVFP4Layout",
        "mxfp8": "TensorCoreMXFP8Layout",
        "float8_e4m3fn": "TensorCoreFP8Layout",
    }
    layers = {
        "whole": ("nvfp4", (128, 64)),
        "padded_scales": ("nvfp4", (144, 80)),
        "padded_codes": ("nvfp4", (20, 40)),
        "mxfp8": ("mxfp8", (32, 160)),
        "fp8": ("float8_e4m3fn", (20, 40)),
    }
    stored, weights = {}, {}
    for name, (format, shape) in layers.items():
        q = tensor.QuantizedTensor.from_float(torch.randn(shape), layouts[format])
        marker = {"format": format} | ({"orig_shape": shape} if name == "padded_codes" else {})
        stored |= q.state_dict(f"{name}.weight")
        stored[f"{name}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
        weights[f"{name}.weight"] = q.dequantize()
    save_file({name: each.contiguous() for name, each in stored.items()}, folder / "dit.safetensors")
    expect(folder, weights)


def gguf_file(folder: Path) -> None:
    import gguf

    torch.manual_seed(0)
    writer, weights = gguf.GGUFWriter(folder / "model.gguf", "llama"), {}
    writer.add_array("tokenizer.ggml.tokens", ["a", "bc"])
    shapes = {"MXFP4": (20, 96), "Q4_0": (20, 64), "Q8_0": (10, 32), "BF16": (10, 8), "F16": (10, 8)}
    tensors = [(kind.lower(), kind, shape) for kind, shape in shapes.items()]
    for name, kind, shape in [*tensors, ("experts", "MXFP4", (3, 10, 64)), ("f32", "F32", (10, 8))]:
        qtype = gguf.GGMLQuantizationType[kind]
        data = gguf.quantize(torch.randn(shape).numpy(), qtype)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=qtype)
        weights[f"{name}.weight"] = torch.tensor(gguf.dequantize(data, qtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expect(folder, weights)


FIXTURES: dict[str, Callable[[Path], None]] = {
    "modelopt_nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt_nvfp4_a16": partial(modelopt, "W4A16_NVFP4_CFG"),
    "modelopt_mxfp4": partial(modelopt, "W4A8_MXFP4_FP8_CFG"),
    "modelopt_awq": partial(modelopt, "NVFP4_AWQ_LITE_CFG"),
    "modelopt_experts": modelopt_experts,
    "ct_nvfp4": partial(compressed_tensors, "NVFP4"),
    "ct_mxfp4": partial(compressed_tensors, "MXFP4A16"),
    "ct_mxfp6": partial(compressed_tensors, "MXFP6A16"),
    "ct_mxfp8": partial(compressed_tensors, "MXFP8"),
    "ct_fp8": partial(compressed_tensors, "FP8_DYNAMIC"),
    "ct_int4": partial(compressed_tensors, "W4A16"),
    "ct_int4_fp8": partial(compressed_tensors, "W4AFP8"),
    "ct_uint4": partial(compressed_tensors, "W4A16_ASYM"),
    "ct_rotated": partial(compressed_tensors, "MXFP4A16", is_rotated=True),
    "autoround": partial(auto_round, "auto_round"),
    "autoround_gptq": partial(auto_round, "auto_gptq"),
    "autoround_asymmetric": partial(auto_round, "auto_round:gptqmodel", is_symmetric=False),
    "gptq_asymmetric": partial(auto_round, "auto_gptq", is_symmetric=False),
    "gptq_activation_order": activation_order,
    "awq": partial(auto_round, "auto_awq", is_symmetric=False),
    "gpt_oss": gpt_oss,
    "fp8_blocks": partial(fp8, (32, 32)),
    "block_fp8": partial(block_fp8, "transformers"),
    "block_fp8_ct": partial(block_fp8, "compressed-tensors"),
    "block_fp8_modelopt": partial(block_fp8, "modelopt"),
    "fp8_tensor": partial(fp8, None),
    "mlx": mlx,
    "comfyui": comfyui,
    "gguf": gguf_file,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", nargs="*", default=FIXTURES, help=", ".join(FIXTURES))
    names = parser.parse_args().fixtures
    if unknown := [name for name in names if name not in FIXTURES]:
        parser.error(f"there is no fixture called {unknown[0]!r}; --help lists them")
    for name in names:
        make, folder = FIXTURES[name], FOLDER / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
    (FOLDER / "versions.json").write_text(
        json.dumps({tool: version(tool) for tool in TOOLS}, indent=2) + "\n"
    )


if __name__ == "__main__":
    main()
