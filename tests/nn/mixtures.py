"""Seeded experts and routes, and what they should give."""

import torch

import tl_blockscaled as bs
from tests.formats.cases import normal
from tl_blockscaled.nn import Experts

HIDDEN, WIDTH = 64, 96
FAMILIES = ("gpt_oss", "qwen3_moe", "mixtral", "deepseek_v3", "llama4_text")


def experts_of(seed, format="nvfp4", activations=None, count=4, **options):
    def stack(n, k, seed):
        return bs.stack(bs.quantize(normal(n, k, seed=seed + e) * (1 + e) / 16, format) for e in range(count))

    biases = (normal(count, n, seed=seed).requires_grad_() for n in (2 * WIDTH, HIDDEN))
    stacks = stack(2 * WIDTH, HIDDEN, 100 * seed), stack(HIDDEN, WIDTH, 100 * seed + 50)
    return Experts(*stacks, *biases, activations=activations, **options)


def routes(seed, tokens, count=4, top_k=2):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(count, (tokens, top_k), generator=generator)
    return normal(tokens, HIDDEN, seed=seed), ids, torch.rand(tokens, top_k, generator=generator)


def by_definition(experts, x, ids, weights, gate=lambda g, u: g * g.sigmoid() * u):
    """In float64, with every expert on every token."""
    gate_up, down = (bs.dequantize(each, torch.float64) for each in (experts.gate_up, experts.down))
    sums = torch.einsum("th,enh->ten", x.double(), gate_up) + experts.gate_up_bias
    outputs = torch.einsum("tei,ehi->teh", gate(sums[..., 0::2], sums[..., 1::2]), down) + experts.down_bias
    shares = (weights[..., None] * (ids[..., None] == torch.arange(len(down)))).sum(1)
    return (shares[..., None] * outputs).sum(1)


def packed(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, Experts)}
