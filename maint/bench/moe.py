"""Times `moe` beside Humming's two GEMMs for experts, and checks the results that it timed.

Humming has no whole layer. Its tokens are sorted beforehand, outside the time, and our kernel sums them.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch

import tl_blockscaled as bs
from tl_blockscaled.ops.prepare import lay_out
from tl_blockscaled.ops.timing import Burst, Call, race
from tl_blockscaled.reference.routing import sort_slots
from tl_blockscaled.runtime import Recipe, load_all, target_of

from .contenders import humming_layer
from .report import markdown_row


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


MODELS = {
    "gpt-oss-20b": Model(32, 4, 2880, 2880),
    "qwen3-30b-a3b": Model(128, 8, 2048, 768),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "deepseek-v3": Model(256, 8, 7168, 2048),
}
_MOST_ERROR = 1e-2
_CHECKED_TOKENS = 4
_CLAMPED_SWIGLU = (
    "(__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f))) * (1.f + fminf(fmaxf(b, -7.f), 7.f)))"
)

Routes = list[tuple[torch.Tensor, torch.Tensor]]
Bind = Callable[[torch.Tensor, Routes], Call]


def random_stacks(model: Model, format: str) -> list[bs.QuantizedTensor]:
    """Each expert has codes of its own, and the scales of one quantized matrix."""
    torch.manual_seed(0)
    stacks = []
    for n, k in ((2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)):
        one = bs.quantize(torch.randn(n, k, device="cuda") * k**-0.5, format)
        codes = torch.randint(256, (model.experts, *one.codes.shape), dtype=torch.uint8, device="cuda")
        scales = one.scale_bytes().repeat(model.experts, 1, 1)
        stacks.append(bs.QuantizedTensor.from_parts(codes, scales, format, one.tensor_scale))
    return stacks


def random_routes(model: Model, tokens: int, skew: float) -> Routes:
    """Gives several routings, so that no call finds its experts in L2. The nth expert has odds n ** -skew."""
    torch.manual_seed(tokens)
    if tokens == 1:
        ids = list(torch.randperm(model.experts, device="cuda").view(-1, 1, model.top_k))
    else:
        ranks = (torch.randperm(model.experts, device="cuda") + 1.0 for _ in range(8 if tokens <= 256 else 2))
        ids = [(each**-skew).expand(tokens, -1).multinomial(model.top_k) for each in ranks]
    return [(each.clone(), torch.randn(each.shape, device="cuda").softmax(-1).bfloat16()) for each in ids]


def ours(model: Model, stacks: Sequence[bs.QuantizedTensor], counts: Sequence[int]) -> Bind:
    gate_up, down = (lay_out(each, torch.bfloat16) for each in stacks)
    return lambda x, routes: (
        lambda n: bs.moe(x, gate_up, down, *routes[n % len(routes)], gate=bs.clamped_swiglu)
    )


def humming(kind: str, model: Model, stacks: Sequence[bs.QuantizedTensor], counts: Sequence[int]) -> Bind:
    """ "indexed" gathers and scatters in the GEMMs, and "grouped_contiguous" copies the tokens first."""
    from humming.forward import may_process_input
    from humming.tune import get_heuristics_config

    layers, (experts, top_k, width, intermediate) = [humming_layer(each, "bf16") for each in stacks], model
    tables = [get_heuristics_config(layer.humming_config, gemm_type=kind) for layer in layers]
    tables = [[row for row in table if any(row[0] < n * top_k <= row[1] for n in counts)] for table in tables]
    compute = json.dumps({"gemm_type": kind, "use_f16_accum": False, "use_batch_invariant": False})
    target, is_indexed = target_of(torch.device("cuda")), kind == "indexed"
    (add_up,) = load_all(
        [Recipe("routing:sum_kernel", (width, top_k, "bfloat16", "bfloat16", target), target)]
    )

    def sorted_for(ids: torch.Tensor, table: Any) -> dict[str, torch.Tensor]:
        order, _, own = sort_slots(ids, experts)
        if not is_indexed:
            return {"expert_layout": torch.nn.functional.pad(own.cumsum(0), (1, 0)).int()}
        tile = next(row[2]["block_shape"][0] for row in table if row[0] < len(order) <= row[1])
        parts = (
            torch.nn.functional.pad(each, (0, -len(each) % tile), value=len(order))
            for each in order.split(own.tolist())
        )
        padded, owners = torch.cat(list(parts)).int(), torch.repeat_interleave(-(-own // tile)).int()
        return {
            "sorted_ids": padded,
            "expert_ids": owners,
            "num_tokens_padded": owners.new_tensor([len(padded)]),
        }

    def bind(x: torch.Tensor, routes: Routes) -> Call:
        slots = len(x) * top_k
        layouts = [[sorted_for(ids, table) for table in tables] for ids, _ in routes]
        in_order = torch.arange(slots, dtype=torch.int32, device=x.device).view(-1, top_k)
        places = [in_order if is_indexed else sort_slots(ids, experts)[1].int() for ids, _ in routes]

        def multiply(which: int, rows: torch.Tensor, columns: int, n: int, repeats: int) -> torch.Tensor:
            options = {
                "compute_config": compute,
                "tuning_config": json.dumps(tables[which]),
                "top_k": repeats,
            }
            out = x.new_empty(slots, columns)
            return layers[which](rows, outputs=out, valid_shape_m=slots, **options, **layouts[n][which])

        def call(n: int) -> torch.Tensor:
            n, rows, (first, second) = n % len(routes), x, (layer.humming_config for layer in layers)
            if not is_indexed:
                rows = may_process_input(
                    first, x, outputs=x.new_empty(slots, width), layout="scatter", scatter_idx=places[n]
                )[0]
            sums = multiply(0, rows, 2 * intermediate, n, top_k if is_indexed else 1)
            gate = {"activation_type": "binary_interleaved", "activation_impl": _CLAMPED_SWIGLU}
            hidden = may_process_input(second, sums, outputs=x.new_empty(slots, intermediate), **gate)[0]
            add_up(multiply(1, hidden, width, n, 1), places[n], routes[n][1], out := torch.empty_like(x))
            return out

        return call

    return bind


def contender(name: str, model: Model, stacks: Sequence[bs.QuantizedTensor], counts: Sequence[int]) -> Bind:
    return ours(model, stacks, counts) if name in bs.formats.FORMATS else humming(name, model, stacks, counts)


def fill_caches(name: str, format: str, model: Model, counts: Sequence[int]) -> None:
    """Runs in a process of its own, so that everyone compiles at once. Failures show again when timed."""
    with contextlib.suppress(Exception):
        bind = contender(name, model, random_stacks(model, format), counts)
        for tokens in counts:
            bind(
                torch.randn(tokens, model.hidden, device="cuda").bfloat16(), random_routes(model, tokens, 0)
            )(0)
    torch.cuda.empty_cache()


def expected(x: torch.Tensor, stacks: Sequence[bs.QuantizedTensor], ids: Any, weights: Any) -> torch.Tensor:
    out = torch.zeros(x.shape, device=x.device)
    for token, slot in itertools.product(*map(range, ids.shape)):
        gate_up, down = (bs.dequantize(each[int(ids[token, slot])]) for each in stacks)
        sums = gate_up @ x[token].float()
        out[token] += weights[token, slot] * (down @ bs.clamped_swiglu(sums[0::2], sums[1::2]))
    return out


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.moe", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:2])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256, 4096])
    parser.add_argument("--skews", nargs="+", type=float, default=[0], help="0 is uniform, and 1 Zipf's law")
    parser.add_argument(
        "--formats",
        nargs="+",
        choices=("mxfp4", "nvfp4"),
        default=["mxfp4", "nvfp4"],
        help="Humming takes the first",
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    peers = ["indexed", "grouped_contiguous"] if importlib.util.find_spec("humming") else []
    formats = {name: name for name in args.formats} | dict.fromkeys(peers, args.formats[0])
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for title, (name, format) in itertools.product(args.models, formats.items()):
            pool.submit(fill_caches, name, format, MODELS[title], args.tokens)

    print(
        f"{torch.cuda.get_device_name()}, in microseconds. The last column is Humming's best time over ours."
    )
    print(markdown_row(["Model", "Skew", "Tokens", *formats, "Ratio"]))
    ratios: dict[float, list[float]] = {skew: [] for skew in args.skews}
    for title in args.models:
        model = MODELS[title]
        stacks = {format: random_stacks(model, format) for format in args.formats}
        binds = {
            name: contender(name, model, stacks[format], args.tokens) for name, format in formats.items()
        }
        for skew, tokens in itertools.product(args.skews, args.tokens):
            routes, x = (
                random_routes(model, tokens, skew),
                torch.randn(tokens, model.hidden, device="cuda").bfloat16(),
            )
            bursts = {
                name: Burst(bind(x, routes), len(routes) * (1 + (tokens <= 16)))
                for name, bind in binds.items()
            }
            times, sample = race(bursts), slice(None, None, max(1, tokens // _CHECKED_TOKENS))
            wanted = {
                format: expected(x[sample], own, *(each[sample] for each in routes[-1]))
                for format, own in stacks.items()
            }
            for name, format in formats.items():
                error = (bursts[name].last[sample] - wanted[format]).norm() / wanted[format].norm()
                if not error < _MOST_ERROR:
                    sys.exit(f"{name} has an error of {error:.1e} for {title} and {tokens} tokens")
            ratios[skew].append(
                min((times[name] for name in peers), default=torch.nan) / times[args.formats[0]]
            )
            cells = (f"{time:.1f}" for time in times.values())
            print(
                markdown_row([title, f"{skew:g}", str(tokens), *cells, f"{ratios[skew][-1]:.2f}"]), flush=True
            )
    for skew, own in ratios.items() if peers else ():
        print(
            f"At a skew of {skew:g}: {geometric_mean(own):.2f} in geometric mean, and {min(own):.2f} at least"
        )


if __name__ == "__main__":
    main()
