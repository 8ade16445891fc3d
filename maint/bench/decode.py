"""Times greedy decoding at batch 1, for a transformers Llama of Llama-3-8B's shape with random weights.

python -m maint.bench.decode [--weights nvfp4] [--only CASE...] [--json decode.json]

`generate` is timed in bfloat16 and as `quantize_model` and `fuse_model` leave the model, with the default
cache and with the static one. A step in a CUDA graph is timed through the loop that docs/models.md gives,
which is read from that page. A prompt of 128 tokens and 128 new ones make a cache of 256.

Compiling a whole model takes a minute or more, so each model has a process of its own. They compile at once,
and then take turns to be timed.
"""

import argparse
import json
import multiprocessing
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tl_blockscaled as bs
from tl_blockscaled.fusion import unfuse

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LEAST_SPEEDUPS = {"generate": 1.1, "generate, static cache": 1.5}
MOST_GRAPH_MILLISECONDS = 2.25
LEAST_AGREEMENT = 0.8
"""The share of a run's tokens that the unfused model ranks among its first few. Chance gives none."""

_PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_DTYPE = torch.bfloat16
_GRAPH = "CUDA graph"
_WARM_ROUNDS, _ROUNDS, _FIRST_FEW = 2, 3, 8


class Case(NamedTuple):
    is_quantized: bool
    is_graphed: bool
    has_quantized_head: bool = False
    attention: str = "sdpa"


RECIPE = "fused, with its head, eager attention"
CASES = {
    "bf16": Case(False, False),
    "fused": Case(True, False),
    RECIPE: Case(True, True, True, "eager"),
    "fused, with its head, sdpa": Case(True, True, True),
    "fused, eager attention": Case(True, True, False, "eager"),
}


class Job(NamedTuple):
    sizes: dict[str, int]
    weights: str
    device: str
    length: int = 128
    """Of the prompt, and of what follows it."""


class Run(NamedTuple):
    milliseconds: float
    """For each token."""
    tokens: torch.Tensor


def random_llama(sizes: dict[str, int], device: str) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=_DTYPE, attn_implementation="sdpa")
    model.to_empty(device=device).requires_grad_(False).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.02) if parameter.ndim == 2 else parameter.fill_(1)
    return model


def documented_loop() -> Callable[..., Any]:
    import transformers

    samples = re.findall(r"```python\n(.*?)```", _PAGE.read_text(encoding="utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "recipe.py")
        file.write_text(next(each for each in samples if "def greedy_tokens" in each), encoding="utf-8")
        return runpy.run_path(str(file), {"torch": torch, "transformers": transformers})["greedy_tokens"]


class Contender:
    def __init__(self, case: Case, job: Job) -> None:
        self.model: Any = random_llama(job.sizes, job.device)
        self.model.set_attn_implementation(case.attention)
        self.model.generation_config.eos_token_id = None
        if case.is_quantized:
            bs.fuse_model(
                bs.quantize_model(self.model, job.weights, filter="*" if case.has_quantized_head else None)
            )
        self.prompt = torch.randint(job.sizes["vocab_size"], (1, job.length), device=job.device)
        self._count, self._loop = job.length, documented_loop()(self.model, self.prompt, job.length)
        self._tokens: list[torch.Tensor] = []
        # One more round is for the profile.
        self._steps = job.length // (_WARM_ROUNDS + _ROUNDS + 1)
        self.ways: dict[str, Callable[[], Run]] = (
            {_GRAPH: self._graphed}
            if case.is_graphed
            else {"generate": self._generated, "generate, static cache": lambda: self._generated("static")}
        )

    def kernels(self) -> dict[str, tuple[float, float]]:
        """The launches and the microseconds of each, in one step of the graph."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._graphed()
        events = (each for each in profile.events() if each.device_type.name == "CUDA")
        launches, spent, last_end = Counter[str](), Counter[str](), 0.0
        for event in sorted(events, key=lambda each: each.time_range.end):
            # Kernels overlap, so each counts from the end of the one before it.
            spent[event.name] += event.time_range.end - max(event.time_range.start, last_end)
            launches[event.name] += 1
            last_end = event.time_range.end
        return {name: (launches[name] / self._steps, us / self._steps) for name, us in spent.most_common()}

    @torch.no_grad()
    def agreement(self, runs: dict[str, Run]) -> dict[str, float]:
        """It unfuses the model. Near ties go either way, so each token is judged on what came before."""
        unfuse(self.model)
        shares = {}
        for way, (_, tokens) in runs.items():
            logits = self.model(torch.cat((self.prompt, tokens[:, :-1]), 1)).logits[:, -tokens.shape[1] :]
            shares[way] = (logits.topk(_FIRST_FEW).indices == tokens[..., None]).any(-1).float().mean().item()
        return shares

    def _generated(self, cache: str | None = None) -> Run:
        start = time.perf_counter()
        output = self.model.generate(
            self.prompt, max_new_tokens=self._count, do_sample=False, cache_implementation=cache
        )
        output[0, -1].item()
        return Run((time.perf_counter() - start) / self._count * 1e3, output[:, -self._count :])

    def _graphed(self) -> Run:
        """Takes the loop a few steps further. Each step reads the whole cache, so all cost the same."""
        start = time.perf_counter()
        self._tokens += islice(self._loop, self._steps)
        self._tokens[-1].item()
        return Run((time.perf_counter() - start) / self._steps * 1e3, torch.cat(self._tokens, 1))


def measure(name: str, job: Job, turn: Any, everyone: Any) -> dict[str, Any]:
    began = time.perf_counter()
    try:
        # Five bfloat16 models would not fit at once.
        with turn:
            contender = Contender(CASES[name], job)
            torch.cuda.empty_cache()
        for way in [*contender.ways.values()] * _WARM_ROUNDS:
            way()
        print(f"{time.perf_counter() - began:3.0f} s: compiled {name}", file=sys.stderr, flush=True)
    finally:
        # One that fails must not keep the others waiting.
        everyone.wait()
    rounds = []
    for _ in range(_ROUNDS):
        with turn:
            rounds.append({way: run() for way, run in contender.ways.items()})
    with turn:
        return {
            "ms": {way: statistics.median(each[way].milliseconds for each in rounds) for way in rounds[0]},
            "kernels": contender.kernels() if name == RECIPE and job.device == "cuda" else {},
            "agreement": contender.agreement(rounds[-1]),
        }


def race(names: list[str], job: Job) -> tuple[dict[str, Any], list[str]]:
    """Gives the results, and a line for each case that failed."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max((os.cpu_count() or 1) // len(names), 1)))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        turn, everyone = manager.Lock(), manager.Barrier(len(names))
        futures = {name: pool.submit(measure, name, job, turn, everyone) for name in names}
        errors = {name: error for name, future in futures.items() if (error := future.exception())}
    for error in errors.values():
        traceback.print_exception(error)
    results = {name: future.result() for name, future in futures.items() if name not in errors}
    return results, [f"{name} failed: {type(error).__name__}" for name, error in errors.items()]


def report(results: dict[str, Any]) -> list[str]:
    """Prints the tables, and gives a line for each goal that is missed."""
    misses = []
    print("| Model | How | ms a token | Over bf16's speed | Tokens that agree |\n|---|---|---:|---:|---:|")
    for name, result in results.items():
        for way, ms in result["ms"].items():
            speedup, agreement = (
                results.get("bf16", {"ms": {}})["ms"].get(way, 0) / ms,
                result["agreement"][way],
            )
            print(f"| {name} | {way} | {ms:.3f} | {f'{speedup:.2f}' if speedup else ''} | {agreement:.2f} |")
            if agreement < LEAST_AGREEMENT:
                misses.append(f"{name}, by {way}, gives wrong tokens, so its time means nothing")
            if name == "fused" and 0 < speedup < LEAST_SPEEDUPS[way]:
                misses.append(f"{way} falls short of {LEAST_SPEEDUPS[way]} times the speed of bf16")
            if name == RECIPE and ms > MOST_GRAPH_MILLISECONDS:
                misses.append(f"a step in a graph takes more than {MOST_GRAPH_MILLISECONDS} ms")
    if kernels := results.get(RECIPE, {}).get("kernels"):
        print("\n| Kernel | Launches in a step | Microseconds in a step |\n|---|---:|---:|")
        for kernel, (count, microseconds) in kernels.items():
            print(f"| {kernel:.90} | {count:.0f} | {microseconds:.1f} |")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.decode", description=__doc__.splitlines()[0])
    parser.add_argument("--weights", default="nvfp4")
    parser.add_argument(
        "--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help="; ".join(CASES)
    )
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    results, failures = race(args.only, Job(LLAMA_3_8B, args.weights, "cuda"))
    card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {args.weights}"
    print(card, end="\n\n")
    if args.json:
        args.json.write_text(json.dumps({"card": card, **results}))
    if problems := failures + report(results):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
