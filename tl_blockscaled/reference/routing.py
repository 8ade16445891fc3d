"""Sorts tokens by expert, and sums what the experts give, in plain PyTorch on any device.

A slot is one of a token's choices. Slot `t * top_k + j` is choice j of token t.
"""

import torch


def sort_slots(expert_ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives the slots in the order of their experts, each slot's place there, and the experts' counts.

    Slots that name no expert come last, and their place is -1.
    """
    is_real = (expert_ids >= 0) & (expert_ids < experts)
    keys = expert_ids.long().where(is_real, experts).flatten()
    order = keys.argsort(stable=True)
    counts = keys.new_zeros(experts + 1).scatter_add(0, keys, torch.ones_like(keys))
    return order, order.argsort().view(expert_ids.shape).where(is_real, -1), counts[:experts]


def weighted_sum(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Adds up each token's rows in float32, in the order of its slots. An unused slot may hold anything."""
    total = rows.new_zeros((places.shape[0], rows.shape[1]), dtype=torch.float32)
    for slot in range(places.shape[1]):
        place, weight = places[:, slot, None], weights[:, slot, None].float()
        own = rows[place[:, 0].clamp(min=0)].float()
        total = total + own.where(place >= 0, 0) * weight.where(place >= 0, 0)
    return total
