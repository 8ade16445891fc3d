"""Trains a small language model from scratch in bf16, "nvfp4" and "mxfp8", and compares the held-out losses.

python -m maint.train_lm [--json FILE] [--svg FILE]

The text is the source of Python's standard library, byte by byte. The runs share their first weights and
their batches, and take a process each. Every linear layer but the output head is quantized.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

import tl_blockscaled as bs

from .loss_plot import WIDE, draw

MOST_EXCESS = {"nvfp4": 0.02, "mxfp8": 0.005}
"""A recipe fails if its final loss lies more than this share over bf16's."""

_BYTES = 256
_HEAD = 64
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "__pycache__"}
_EAGER_STEPS = 3
_EVALUATIONS = 10


class Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(width, width, bias=False) for _ in range(4))
        self.up = torch.nn.Linear(width, 4 * width, bias=False)
        self.down = torch.nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        h = _norm(x)
        q, k, v = (layer(h).unflatten(-1, (-1, _HEAD)) for layer in (self.q, self.k, self.v))
        q, k = (torch.addcmul(each * cos, each.roll(_HEAD // 2, -1), sin) for each in map(_norm, (q, k)))
        heads = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), is_causal=True
        )
        x = x + self.o(heads.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(_norm(x))))


class Transformer(torch.nn.Module):
    """A position also embeds the byte before it, so that one block can learn to copy from the context."""

    def __init__(self, width: int, blocks: int, context: int) -> None:
        super().__init__()
        self.own, self.before = torch.nn.Embedding(_BYTES, width), torch.nn.Embedding(_BYTES, width)
        self.blocks = torch.nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = torch.nn.Linear(width, _BYTES, bias=False)
        for embedding in self.own, self.before:
            torch.nn.init.normal_(embedding.weight, std=0.3)
        angles = torch.arange(context)[:, None, None] * 1e-3 ** torch.linspace(0, 1, _HEAD // 2)
        self.register_buffer("cos", angles.cos().repeat(1, 1, 2).bfloat16())
        self.register_buffer("sin", torch.cat((-angles.sin(), angles.sin()), -1).bfloat16())

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """Gives the loss, in nats per byte, of all but the first two bytes of each row."""
        text = text.long()
        x = self.own(text[:, 1:-1]) + self.before(text[:, :-2])
        with torch.autocast(text.device.type, torch.bfloat16, cache_enabled=False):
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
            logits = self.head(_norm(x))
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 2:].flatten())


def _norm(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-6).bfloat16()


def read_text() -> bytes:
    files = []
    for folder, inner, names in os.walk(sysconfig.get_path("stdlib")):
        inner[:] = set(inner) - _LEFT_OUT
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return b"".join(file.read_bytes() for file in sorted(files) if file.is_file())


def batches_of(text: bytes, args: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives uint8 [batches, rows, bytes] to train on, and others to hold out."""
    length, held_out, needed = args.context + 2, args.held_out * args.batch, args.steps * args.batch
    rows = torch.frombuffer(bytearray(text[: len(text) // length * length]), dtype=torch.uint8).view(
        -1, length
    )
    if len(rows) <= held_out:
        raise ValueError(f"the standard library has only {len(text):,} bytes of source here; hold out less")
    generator = torch.Generator().manual_seed(args.seed)
    test, rest = rows[torch.randperm(len(rows), generator=generator)].tensor_split([held_out])
    epochs = [torch.randperm(len(rest), generator=generator) for _ in range(math.ceil(needed / len(rest)))]
    return rest[torch.cat(epochs)[:needed]].view(-1, args.batch, length), test.view(-1, args.batch, length)


def replayed(step: Callable[[], None]) -> Callable[[], None]:
    """The first calls build the kernels and the optimizer's state, and the others replay a CUDA graph."""
    graph, calls = torch.cuda.CUDAGraph(), 0

    def call() -> None:
        nonlocal calls
        if (calls := calls + 1) <= _EAGER_STEPS:
            return step()
        if calls == _EAGER_STEPS + 1:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                step()
        graph.replay()

    return call


def train(recipe: str, text: bytes, args: argparse.Namespace) -> dict[str, Any]:
    began, device = time.monotonic(), torch.device(args.device)
    on_gpu = device.type == "cuda"
    if on_gpu:
        # No graph can be captured on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    torch.manual_seed(args.seed)
    model = Transformer(args.width, args.blocks, args.context).to(device)
    if recipe != WIDE:
        bs.convert_for_training(model, recipe, filter="blocks.*")
    batches, held_out = (each.to(device) for each in batches_of(text, args))
    batch, rate = batches[0].clone(), torch.tensor(args.rate, device=device)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=on_gpu
    )

    def step() -> None:
        optimizer.zero_grad()
        model(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    take_step, losses = replayed(step) if on_gpu else step, {}
    for done, each in enumerate(batches, 1):
        batch.copy_(each)
        rate.fill_(args.rate * min(10 * done / args.steps, (args.steps + 1 - done) / (0.9 * args.steps)))
        take_step()
        if done == 1:
            print(f"{recipe} took its first step after {time.monotonic() - began:.0f} s", flush=True)
        if done * _EVALUATIONS % args.steps < _EVALUATIONS:
            with torch.no_grad():
                losses[done] = torch.stack([model(each) for each in held_out]).mean().item()
            print(
                f"{recipe}, step {done}: {losses[done]:.4f} after {time.monotonic() - began:.0f} s",
                flush=True,
            )
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "parameters": sum(each.numel() for each in model.parameters()),
        "steps": list(losses),
        "losses": list(losses.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.train_lm", description=__doc__.splitlines()[0])
    sizes = {"steps": 1500, "width": 512, "blocks": 4, "context": 256, "batch": 32, "held-out": 24, "seed": 0}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{default} by default")
    parser.add_argument("--rate", type=float, default=1e-3, help="the peak of the learning rate")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--json", type=Path, help="write the settings and every loss there")
    parser.add_argument("--svg", type=Path, help="draw the losses there")
    args = parser.parse_args()
    if args.width % _HEAD:
        parser.error(f"the width is a multiple of {_HEAD}")

    text, recipes, runs, faults = read_text(), (WIDE, *MOST_EXCESS), {}, []
    workers = len(recipes) if args.device == "cuda" else 1
    with ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {recipe: pool.submit(train, recipe, text, args) for recipe in recipes}
    for recipe, job in jobs.items():
        if error := job.exception():
            traceback.print_exception(error)
            faults.append(f"{recipe} failed: {error}")
        else:
            runs[recipe] = job.result()
    if args.json:
        settings = {name: value for name, value in vars(args).items() if name not in ("json", "svg")}
        about = {"torch": torch.__version__, "python": sys.version.split()[0], "text_bytes": len(text)}
        args.json.write_text(json.dumps({**settings, **about, "runs": runs}, indent=1))
    if WIDE in runs:
        print("\n| Recipe | Final loss | Over bf16's |\n|---|---:|---:|")
        for recipe, run in runs.items():
            excess = run["losses"][-1] / runs[WIDE]["losses"][-1] - 1
            print(f"| {recipe} | {run['losses'][-1]:.4f} | {excess:+.2%} |")
            if not excess <= MOST_EXCESS.get(recipe, 0):
                faults.append(f"{recipe} does not end within {MOST_EXCESS.get(recipe, 0):.1%} of bf16's loss")
        if args.svg:
            args.svg.write_text(draw(runs))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
