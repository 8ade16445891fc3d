"""Times `quantize_model` and the first tokens of a Llama of Llama-3-8B's shape, each in a new process.

python -m maint.bench.startup [--weights nvfp4] [--activations FORMAT] [--prompt 128]

One process stays in bfloat16, one starts from an empty cache, and one finds that cache warm while it can
import no TileLang and find no compiler. They make their models first, and are then timed one at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from .decode import LLAMA_3_8B, random_llama

MOST_COLD_SECONDS = 25
MOST_SECONDS_OVER_BF16 = 3

_NEW_TOKENS = 4
# The first run also pays for reading PyTorch's GPU libraries from disk, which must not flatter the warm one.
_COLD, _WARM, _BF16 = _RUNS = "empty cache", "warm cache, no compiler", "bf16"


def first_tokens(run: str, args: argparse.Namespace) -> None:
    if run == _WARM:
        sys.modules.update(tilelang=None, tvm=None)
        os.environ["PATH"] = ""
    import tl_blockscaled as bs

    model = random_llama(LLAMA_3_8B, "cuda")
    prompt = torch.arange(args.prompt, device="cuda")[None]
    torch.cuda.synchronize()
    print("ready", flush=True)
    input()
    began = time.perf_counter()
    if run != _BF16:
        bs.quantize_model(model, args.weights, args.activations)
        torch.cuda.synchronize()
    quantizing = time.perf_counter() - began
    counts = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    tokens = model.generate(prompt, do_sample=False, pad_token_id=0, **counts)[0, args.prompt :].tolist()
    print(json.dumps([quantizing, time.perf_counter() - began, tokens]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.startup", description=__doc__.splitlines()[0])
    parser.add_argument("--weights", default="nvfp4")
    parser.add_argument("--activations")
    parser.add_argument("--prompt", type=int, default=128, help="its length in tokens")
    parser.add_argument("--run", choices=_RUNS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    if args.run:
        return first_tokens(args.run, args)

    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TILELANG_CACHE_DIR": cache, "TL_BLOCKSCALED_KERNELS": ""}
        command = [sys.executable, "-m", "maint.bench.startup", *sys.argv[1:], "--run"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = {run: subprocess.Popen([*command, run], env=environment, **pipes) for run in _RUNS}
        for process in processes.values():
            process.stdout.readline()
        results = {}
        for run, process in processes.items():
            answer = process.communicate("\n")[0]
            if process.returncode:
                sys.exit(f"the run {run!r} failed")
            results[run] = json.loads(answer)
    cores = len(os.sched_getaffinity(0))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cores} cores\n")
    print(f"| Run | quantize_model, s | And {_NEW_TOKENS} tokens, s |", "|---|---:|---:|", sep="\n")
    for run, (quantizing, whole, _) in results.items():
        print(f"| {run} | {quantizing:.1f} | {whole:.1f} |")
    if results[_COLD][2] != results[_WARM][2]:
        sys.exit("the cached kernels gave other tokens")
    if results[_COLD][1] > MOST_COLD_SECONDS:
        sys.exit(f"from an empty cache it takes more than {MOST_COLD_SECONDS} s")
    if results[_WARM][1] > results[_BF16][1] + MOST_SECONDS_OVER_BF16:
        sys.exit(f"with a warm cache it takes over {MOST_SECONDS_OVER_BF16} s more than in bfloat16")


if __name__ == "__main__":
    main()
