"""Quantizes, runs, saves and loads a tiny random model of each of many families of transformers.

python -m maint.sweep_families [FAMILY ...] [--weights nvfp4] [--dtype float32]

A model's twin is the float model with the dequantized weights. Each way to a quantized model must give its
twin's logits, and transformers must load the files unless `save` warned that it would not.
"""

import argparse
import contextlib
import copy
import io
import json
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import tl_blockscaled as bs
from maint.tiny_models import FAMILIES, logits_of, tiny_model
from tl_blockscaled.cli import main as command
from tl_blockscaled.nn import Experts

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}
"""The most relative error in the logits. Quantizing to NVFP4 moves these models' by about 0.1."""
_IN_TRANSFORMERS = 0.02
"""The most relative error in a weight that transformers has loaded. It decodes them in bfloat16."""


@dataclass
class Result:
    layers: int
    """How many `quantize_model` replaced."""
    errors: dict[str, float]
    """How far the logits are from the twin's, for each way to a quantized model."""
    in_transformers: str
    faults: list[str]


def sweep(family: str, folder: Path, weights: str = "nvfp4", dtype: torch.dtype = torch.float32) -> Result:
    (original := tiny_model(family).to(dtype)).save_pretrained(folder / "float")
    # As a user would have it: some tensors stay float32.
    original = type(original).from_pretrained(folder / "float", dtype=dtype)
    size = 32 if weights == "int4" else None
    with _caught():
        model = bs.quantize_model(copy.deepcopy(original), weights, group_size=size, share_scales=True)
    twin = twin_of(model, original)
    with _caught() as said:
        bs.save(model, folder / "saved")
    with _caught():
        errors = {
            "in memory": _error(model, twin),
            "saved": _error(bs.load_model(folder / "saved", dtype=dtype), twin),
        }
        report, told = _run_command(folder / "float", folder / "command", "--weights", weights)
        loaded, file_twin = bs.load_model(folder / "command", dtype=dtype), _twin_of_file(folder, original)
        errors["command"] = _error(loaded, file_twin)
        outcomes = {
            "saved": _in_transformers(folder / "saved", twin, " ".join(str(each.message) for each in said)),
            "command": _in_transformers(folder / "command", file_twin, told),
        }
    faults = [f"{way}: off by {error:.1e}" for way, error in errors.items() if not error < TOLERANCES[dtype]]
    faults += [f"{way}: {outcome}" for way, outcome in outcomes.items() if outcome not in ("same", "warned")]
    ours, theirs = _quantized_layers(model), _quantized_layers(loaded)
    # Where transformers splits a tensor of the file, `load_model` dequantizes it.
    if theirs - ours or (ours - theirs and sum(report["quantized"].values()) == len(theirs)):
        faults.append(f"only one of quantize_model and the command took {sorted(ours ^ theirs)[0]}")
    if not _error(twin, original) > (TOLERANCES[torch.float32] if dtype == torch.float32 else 0):
        faults.append("quantizing changed nothing, so nothing was checked")
    return Result(len(ours), errors, "/".join(dict.fromkeys(outcomes.values())), faults)


@contextlib.contextmanager
def _caught() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught


def _quantized_layers(model: torch.nn.Module) -> set[str]:
    return {name for name, layer in model.named_modules() if isinstance(layer, bs.Linear | Experts)}


def twin_of(model: torch.nn.Module, original: torch.nn.Module) -> torch.nn.Module:
    twin = copy.deepcopy(original)
    for name in _quantized_layers(model):
        layer, quantized = twin.get_submodule(name), model.get_submodule(name)
        if isinstance(quantized, Experts):
            gate_up, down = bs.dequantize(quantized.gate_up), bs.dequantize(quantized.down)
            _fill_experts(layer, gate_up[:, 0::2], gate_up[:, 1::2], down)
            continue
        values = bs.dequantize(quantized.weight)
        values = values if isinstance(layer, torch.nn.Linear) else values.T
        layer.weight = torch.nn.Parameter(values.to(layer.weight.dtype))
    return twin


def _fill_experts(layer: Any, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
    """Takes projections [experts, N, K]. The defaults are for Llama 4's module, which has no flags."""
    if getattr(layer, "is_concatenated", True):
        gate_up = torch.cat((gate, up), 1)
    else:
        gate_up = torch.stack((gate, up), 2).flatten(1, 2)
    for parameter, values in ((layer.gate_up_proj, gate_up), (layer.down_proj, down)):
        parameter.data.copy_(values.mT if getattr(layer, "is_transposed", True) else values)


def _twin_of_file(folder: Path, original: Any) -> torch.nn.Module:
    """transformers loads the float checkpoint, with the dequantized weights in their places."""
    state = bs.load(folder / "float")
    is_conv1d = any(type(module).__name__ == "Conv1D" for module in original.modules())
    cut = defaultdict(list)
    for name, value in bs.load(folder / "command").items():
        if isinstance(value, bs.QuantizedTensor) and name in state:
            state[name] = bs.dequantize(value).T if is_conv1d else bs.dequantize(value)
        elif isinstance(value, bs.QuantizedTensor):
            layer, _, projection, _ = name.rsplit(".", 3)
            cut[layer, projection].append(bs.dequantize(value))
    config = copy.deepcopy(original.config)
    twin = type(original).from_pretrained(None, config=config, state_dict=state, dtype=original.dtype)
    # These came from stacks, in the order of the model's layers.
    modules = (each for each in twin.modules() if "gate_up_proj" in each._parameters)
    for layer, module in zip(dict.fromkeys(layer for layer, _ in cut), modules, strict=False):
        _fill_experts(module, *(torch.stack(cut[layer, f"{each}_proj"]) for each in ("gate", "up", "down")))
    return twin


def _run_command(*arguments: object) -> tuple[dict[str, Any], str]:
    """Runs `tl-blockscaled quantize`, and gives its report and its warnings."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = command(["quantize", *map(str, arguments), "--json"])
    if status:
        raise ValueError(err.getvalue())
    return json.loads(out.getvalue()), err.getvalue()


def _error(model: torch.nn.Module, twin: Any) -> float:
    """Gives the worst position's error, or in bfloat16 the median, since rounding can reroute a token."""
    errors = list(map(_distance, logits_of(model)[0], logits_of(twin)[0]))
    return float(torch.tensor(errors).max() if twin.dtype == torch.float32 else torch.tensor(errors).median())


def _distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    found, wanted = found.detach().double(), wanted.detach().double()
    return float((found - wanted).norm() / wanted.norm().clamp(min=1e-30))


def _in_transformers(folder: Path, twin: Any, warned: str) -> str:
    """`save` must warn of transformers just where that goes wrong."""
    problem = _problem_in_transformers(folder, twin)
    if "transformers 5" in warned:
        return "warned" if problem else "transformers loads it, and save warned that it would not"
    return f"{problem}, with no warning from save" if problem else "same"


def _problem_in_transformers(folder: Path, twin: Any) -> str | None:
    """Compares weights and not logits, as in bfloat16 rounding alone can send a token to another expert."""
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            theirs = type(twin).from_pretrained(folder, dtype=torch.bfloat16)
            # The first call decodes the weights.
            logits_of(theirs)
    except Exception as refusal:
        return f"transformers raises {refusal!r:.150}"
    state = theirs.state_dict()
    for name, module in theirs.named_modules():
        if type(module).__name__ == "SequentialLlama4TextExperts":
            parts = [[each.gate_proj.weight, each.up_proj.weight] for each in module]
            state[f"{name}.gate_up_proj"] = torch.stack([torch.cat(each).T for each in parts])
            state[f"{name}.down_proj"] = torch.stack([each.down_proj.weight.T for each in module])
    for name, wanted in twin.named_parameters():
        found = state.get(name, torch.empty(0))
        if found.shape != wanted.shape or not _distance(found, wanted) < _IN_TRANSFORMERS:
            return f"transformers has another {name}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("families", nargs="*", default=list(FAMILIES), metavar="FAMILY")
    parser.add_argument("--weights", default="nvfp4")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = []
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = sweep(family, Path(folder), arguments.weights, getattr(torch, arguments.dtype))
            except Exception as error:
                result = Result(0, {}, "", [f"{error!r:.300}"])
        worst = max(result.errors.values(), default=float("nan"))
        print(
            f"{family:24} {FAMILIES.get(family, ''):16} {result.layers:3} layers, error {worst:.0e}, "
            f"in transformers: {'; '.join(result.faults) or result.in_transformers}",
            flush=True,
        )
        failed += [family] * bool(result.faults)
    print(f"{len(arguments.families) - len(failed)} of {len(arguments.families)} families pass")
    sys.exit(f"These fail: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
