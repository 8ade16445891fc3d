"""Times greedy decoding at batch 1, for a transformers Llama of Llama-3-8B's shape with random weights.

python -m maint.bench.decode [--weights nvfp4] [--context 256] [--json decode.json]

Three models race: bfloat16; `quantize_model` as it comes, which leaves the output head in bfloat16; and the
same with the head quantized too. All run transformers' own layers and "sdpa" attention over the whole of a
static cache, with q, k, v, gate and up apart. One decoder layer is compiled with `fullgraph=True` and serves
all 32, and a whole step, from embedding to argmax, is replayed as one CUDA graph. The time without the graph
is given too. The bfloat16 model holds the dequantized weights, so all must give about the same logits.
"""

import argparse
import copy
import inspect
import json
import sys
import time
from pathlib import Path

import torch

import tl_blockscaled as bs
from tl_blockscaled.ops.timing import Burst, race

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LEAST_SPEEDUP = 1.8
MOST_ERROR = 0.2
"""Of the logits' norm. Unrelated logits would give about 1.4."""

_DTYPE = torch.bfloat16
_ROUNDS = 15
_UNGRAPHED_STEPS = 10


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


class LayerCache:
    """One layer's static cache. transformers' own holds every layer's, so each would be compiled apart."""

    def __init__(self, shape: tuple[int, ...], position: torch.Tensor) -> None:
        self.keys = torch.zeros(shape, dtype=_DTYPE, device=position.device)
        self.values, self.position = torch.zeros_like(self.keys), position

    def update(self, keys, values, *_, **__):
        return self.keys.index_copy_(2, self.position, keys), self.values.index_copy_(
            2, self.position, values
        )


class Decoder:
    """Each call takes `token` at `position`, returns the logits, and moves on to the likeliest token."""

    def __init__(self, model: torch.nn.Module, context: int, backend: str = "inductor") -> None:
        self.model, config, device = model, model.config, model.device
        self.token = torch.ones((1, 1), dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.slots = torch.arange(context, device=device).view(1, 1, 1, context)
        shape = (1, config.num_key_value_heads, context, config.head_dim)
        self.caches = [LayerCache(shape, self.position) for _ in model.model.layers]
        for layer in model.model.layers:
            layer.self_attn.layer_idx = 0
        parameters = inspect.signature(layer.forward).parameters
        self.cache_keyword = "cache" if "cache" in parameters else "past_key_values"
        self.start, self.layer, self.finish = (
            torch.compile(part, backend=backend, fullgraph=True, dynamic=False)
            for part in (self._start, self._layer, self._finish)
        )

    def _start(self):
        hidden = self.model.model.embed_tokens(self.token)
        mask = torch.where(self.slots <= self.position, 0, -torch.inf).to(_DTYPE)
        return hidden, mask, self.model.model.rotary_emb(hidden, self.position[None])

    def _layer(self, layer, cache, hidden, mask, rotation):
        return layer(hidden, attention_mask=mask, position_embeddings=rotation, **{self.cache_keyword: cache})

    def _finish(self, hidden):
        return self.model.lm_head(self.model.model.norm(hidden))

    @torch.no_grad()
    def __call__(self, _: int = 0) -> torch.Tensor:
        hidden, mask, rotation = self.start()
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            hidden = self.layer(layer, cache, hidden, mask, rotation)
        logits = self.finish(hidden)
        self.token.copy_(logits.argmax(-1))
        self.position.add_(1).remainder_(self.slots.numel())
        return logits

    def logits_after(self, tokens: list[int]) -> torch.Tensor:
        self.position.zero_()
        for token in tokens:
            self.token.fill_(token)
            logits = self()
        return logits.float()


def quantized_copies(model: torch.nn.Module, weights: str) -> dict[str, torch.nn.Module]:
    """It also rounds the weights of `model` to theirs."""
    with_head = bs.quantize_model(copy.deepcopy(model), weights, filter="*")
    for name, layer in with_head.named_modules():
        if isinstance(layer, bs.Linear):
            original = model.get_submodule(name).weight
            original.copy_(bs.dequantize(bs.quantize(original, weights), _DTYPE))
    usual = copy.copy(with_head)
    usual._modules = {**with_head._modules, "lm_head": model.lm_head}
    return {weights: usual, f"{weights} with its head": with_head}


def logit_errors(decoders: dict[str, Decoder]) -> dict[str, float]:
    logits = {name: decoder.logits_after([5, 17, 3]) for name, decoder in decoders.items()}
    return {
        name: float((each - logits["bf16"]).norm() / logits["bf16"].norm()) for name, each in logits.items()
    }


def ungraphed_microseconds(decoder: Decoder) -> float:
    decoder.token.item()
    start = time.perf_counter()
    for _ in range(_UNGRAPHED_STEPS):
        decoder()
    decoder.token.item()
    return (time.perf_counter() - start) / _UNGRAPHED_STEPS * 1e6


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.decode", description=__doc__.splitlines()[0])
    parser.add_argument("--weights", default="nvfp4")
    parser.add_argument("--context", type=int, default=256, help="the length of the cache")
    parser.add_argument("--json", type=Path, help="also write every figure there")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a CUDA GPU, and a build of PyTorch that sees it")
    began = time.perf_counter()

    def note(step: str) -> None:
        print(f"{time.perf_counter() - began:3.0f} s: {step}", file=sys.stderr, flush=True)

    model = random_llama(LLAMA_3_8B, "cuda")
    note("made the model")
    decoders = {"bf16": Decoder(model, args.context)}
    decoders["bf16"]()
    note("compiled it")
    copies = quantized_copies(model, args.weights)
    note("quantized it")
    decoders |= {name: Decoder(each, args.context) for name, each in copies.items()}
    errors = logit_errors(decoders)
    note(f"compiled those; errors of the logits: {errors}")
    ungraphed = {name: ungraphed_microseconds(decoder) for name, decoder in decoders.items()}
    times = race({name: Burst(decoder, 1) for name, decoder in decoders.items()}, _ROUNDS)

    card = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, a cache of {args.context} tokens"
    print(
        card, "", "| Weights | ms a token | Speed-up | ms without the graph | Error of the logits |", sep="\n"
    )
    print("|---|---:|---:|---:|---:|")
    for name, each in times.items():
        cells = (each / 1e3, times["bf16"] / each, ungraphed[name] / 1e3, errors[name])
        print(f"| {name} |", *(f"{cell:.2f} |" for cell in cells))
    if args.json:
        args.json.write_text(
            json.dumps({"card": card, "graph": times, "no graph": ungraphed, "error": errors})
        )
    if not all(error < MOST_ERROR for error in errors.values()):
        sys.exit("the quantized models' logits are wrong, so their times mean nothing")
    if times["bf16"] / times[args.weights] < LEAST_SPEEDUP:
        sys.exit(f"{args.weights} falls short of {LEAST_SPEEDUP} times the speed of bf16")


if __name__ == "__main__":
    main()
