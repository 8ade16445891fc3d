"""Llama 4's block, which sends each token only to its own experts. Importing this imports transformers.

Pickled models name the class, so it cannot move.
"""

import importlib
from typing import Any

import torch

from .experts import Experts
from .wide_experts import LLAMA4

_Block: Any = importlib.import_module(LLAMA4).Llama4TextMoe


class SparseLlama4Moe(_Block):
    """The original block copies every token for every expert, and scales all but a few copies to zero."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not isinstance(self.experts, Experts):
            return super().forward(hidden_states)
        tokens = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(tokens)
        best, ids = scores.topk(self.top_k)
        # The score scales an expert's input, so each of a token's experts needs a row of its own.
        rows, ids = tokens[:, None] * best[..., None], ids[..., None]
        routed = self.experts(rows, ids, torch.ones_like(ids, dtype=rows.dtype))
        return self.shared_expert(tokens) + routed.sum(1), logits
