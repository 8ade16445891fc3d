"""Measures what quantizing costs a language model: KL divergence from float32, in nats per token.

python -m maint.measure_kl nvfp4 nvfp4:search nvfp4:calibrated nvfp4:distilled
python -m maint.measure_kl --activations mxfp4 --rotation 32 mxfp4:calibrated
python -m maint.measure_kl --of cache nvfp4 nvfp4:search nvfp4:uncentred
python -m maint.measure_kl --of prefill nvfp4 mxfp8

The text is the first 4 x 1024 tokens of `pydoc_data.topics`, keys sorted, joined by newlines. It changes with
Python's version, and the documented figures are 3.11's. Calibration never sees it.

A cache takes the first 64 tokens of each 1024 as an exact prompt. Only the others count, and each of them
attends to the cache alone, as in generation.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tl_blockscaled as bs
from maint.capture_layers import MODEL
from tl_blockscaled.integrations.ledger import MOST_DECODED_TOKENS

TEST_SHAPE = (4, 1024)
PROMPT_TOKENS = 64
METHODS = {"calibrated": "calibrate", "distilled": "distill"}
CALIBRATION_SHAPE = (16, 512)
CALIBRATION_MODULES = ("pickletools", "difflib", "turtle", "smtplib", "statistics", "heapq", "ftplib", "pdb")


def calibration_text() -> str:
    """Joins the start of the source of a few standard modules, which is mostly their docstrings."""
    return "\n".join(Path(find_spec(name).origin).read_text("utf-8")[:5000] for name in CALIBRATION_MODULES)


def batches_of(tokenizer, text: str, shape: tuple[int, int]) -> list[torch.Tensor]:
    count, length = shape
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    if ids.numel() < count * length:
        raise SystemExit(f"the text has {ids.numel()} tokens, and {count * length} are needed")
    return list(ids[:, : count * length].split(length, dim=1))


@torch.no_grad()
def log_probabilities(model, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, use_cache=False).logits[0].float().log_softmax(-1)


@torch.no_grad()
def with_cache(model, recipe: str, ids: torch.Tensor) -> torch.Tensor:
    """Leaves out the prompt's rows. A step of several tokens gives what they would one at a time."""
    format, *options = recipe.split(":")
    rule = next((each for each in options if each != "uncentred"), None)
    cache = bs.quantized_cache(model, format, rule, centre_keys="uncentred" not in options)
    model(ids[:, :PROMPT_TOKENS], past_key_values=cache)
    steps = ids[:, PROMPT_TOKENS:].split(MOST_DECODED_TOKENS, 1)
    return torch.cat([model(each, past_key_values=cache).logits[0] for each in steps]).log_softmax(-1)


@torch.no_grad()
def with_prefill(model, format: str, ids: torch.Tensor) -> torch.Tensor:
    return model(ids, past_key_values=bs.quantized_cache(model, prefill=format)).logits[0].log_softmax(-1)


def divergence(exact: torch.Tensor, approximate: torch.Tensor) -> float:
    """Gives the mean over tokens, from log-probabilities [tokens, vocabulary]."""
    return torch.nn.functional.kl_div(approximate, exact, reduction="batchmean", log_target=True).item()


def report(
    name: str, run: Callable, tests: list[torch.Tensor], exact: list[torch.Tensor], note: str = ""
) -> None:
    """Prints the divergence, and how often the likeliest token is the same."""
    kls, agreements = [], []
    for ids, wanted in zip(tests, exact, strict=True):
        found = run(ids)
        kls.append(divergence(wanted[-len(found) :], found))
        agreements.append((wanted[-len(found) :].argmax(-1) == found.argmax(-1)).float().mean().item())
    kl, agreement = (sum(each) / len(each) for each in (kls, agreements))
    print(f"{name:20} KL {kl:.4f}   same top token {agreement:.1%}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "recipes",
        nargs="+",
        help="FORMAT or FORMAT:RULE; for weights also FORMAT:calibrated, FORMAT:distilled or a checkpoint's "
        "folder; a cache's may end in :uncentred; prefill takes only FORMAT",
    )
    parser.add_argument("--of", choices=("weights", "cache", "prefill"), default="weights")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--activations", help="a format to quantize activations to")
    parser.add_argument("--rotation", type=int, help="how many input features to rotate together")
    parser.add_argument("--share-scales", action="store_true", help="as checkpoints for serving engines do")
    parser.add_argument("--calibration", type=Path, help="a text file to calibrate on")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tests = batches_of(tokenizer, "\n".join(topics[key] for key in sorted(topics)), TEST_SHAPE)
    text = arguments.calibration.read_text("utf-8") if arguments.calibration else calibration_text()
    samples = batches_of(tokenizer, text, CALIBRATION_SHAPE)
    exact = [log_probabilities(model, ids) for ids in tests]
    for recipe in arguments.recipes:
        if arguments.of != "weights":
            run = with_cache if arguments.of == "cache" else with_prefill
            report(recipe, partial(run, model, recipe), tests, exact)
            continue
        format, _, rule = recipe.partition(":")
        how = {"calibration": samples, "method": METHODS[rule]} if rule in METHODS else {"rule": rule or None}
        start = time.process_time()
        if Path(recipe).is_dir():
            quantized = bs.load_model(recipe, dtype=torch.float32)
        else:
            quantized = bs.quantize_model(
                copy.deepcopy(model),
                format,
                arguments.activations,
                share_scales=arguments.share_scales,
                rotation=arguments.rotation,
                **how,
            )
        seconds = time.process_time() - start
        report(
            recipe, partial(log_probabilities, quantized), tests, exact, f"   made in {seconds:.0f} s of CPU"
        )


if __name__ == "__main__":
    main()
