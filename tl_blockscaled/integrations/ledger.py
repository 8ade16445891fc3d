"""Keeps track of where a batch's tokens lie in the pages of a `KVCache`.

transformers counts positions, which padding takes too. Pages hold only real tokens, and a token's rank counts
the real ones before it. Each sequence has a ring of pages, so a sliding window reuses those that it has left.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..integers import ceil_div, round_up

PAGE_SIZE = 16
MOST_DECODED_TOKENS = 32
"""A step of more tokens than this is a prompt."""
_TABLE_COLUMNS = 64
"""The page table widens by this many at a time, since each width has a plan of its own."""


@dataclass(frozen=True, eq=False)
class Ledger:
    """Records the tokens so far. It never changes, so the layers that have the same window can share it."""

    window: int | None
    ranks: torch.Tensor
    """The rank of each position that is held, as [batch, positions], with -1 for padding."""
    lengths: torch.Tensor
    """The number of each sequence's real tokens, whether they are still held or not."""
    end: int = 0
    """The number of positions so far, with padding."""
    pages: int = 0
    """The number of pages in each sequence's ring."""
    has_padding: bool = False
    is_fixed: bool = False
    """Whether the rings hold every position, and never change their size."""

    @staticmethod
    def empty(window: int | None, batch: int, device: torch.device) -> "Ledger":
        ranks = torch.zeros((batch, 0), dtype=torch.int64, device=device)
        return Ledger(window, ranks, ranks.new_zeros(batch))

    @property
    def visible(self) -> torch.Tensor:
        """Gives the ranks of the positions that the next token may see."""
        return self.ranks[:, self.ranks.shape[1] - _visible(self.window, self.end) :]

    def columns(self, tokens: int) -> slice:
        """Gives the columns of a step's mask that count. Where the size is fixed, it has every position."""
        return (
            slice(self.end - _visible(self.window, self.end), self.end + tokens)
            if self.is_fixed
            else slice(None)
        )

    def slots(self, ranks: torch.Tensor) -> torch.Tensor:
        size = self.pages * PAGE_SIZE
        return (self._sequences * size + ranks % size).masked_fill_(ranks < 0, -1)

    def page_table(self) -> torch.Tensor:
        width = self.pages if self.is_fixed else round_up(ceil_div(self.end, PAGE_SIZE), _TABLE_COLUMNS)
        return self._page_of(torch.arange(width, device=self.ranks.device))

    def selected(self, sequences: torch.Tensor) -> "Ledger":
        sequences = sequences.to(self.ranks.device)
        return replace(self, ranks=self.ranks[sequences], lengths=self.lengths[sequences])

    def cropped(self, count: int) -> "Ledger":
        """Takes back the last `count` positions, and forgets those that the window has left."""
        end, kept = self.end - count, self.ranks.shape[1] - count
        if kept < _visible(self.window, end):
            raise RuntimeError(
                f"the cache cannot take back {count} tokens, since its sliding window has dropped the keys "
                "before them; call cache.activate_past_recording() before those tokens"
            )
        ranks = self.ranks[:, 0 if self.is_fixed else kept - _visible(self.window, end) : kept]
        return replace(self, ranks=ranks, lengths=self.lengths - (self.ranks[:, kept:] >= 0).sum(1), end=end)

    def advanced(self, mask: torch.Tensor | None, tokens: int, records: bool, wants_causal: bool) -> "Step":
        """Takes in `tokens` positions under SDPA's `mask`. If it `records`, it forgets none until a crop."""
        past, may_decode = self.visible, self.end > 0 and tokens <= MOST_DECODED_TOKENS
        mask = self._checked(mask, tokens, past.shape[1] + tokens)
        if mask is None:
            real = torch.ones((len(past), tokens), dtype=torch.bool, device=past.device)
        else:
            real = mask.diagonal(past.shape[1], 1, 2)
        own = (self.lengths[:, None] + real.cumsum(1) - 1).masked_fill_(~real, -1)
        all_real = is_regular = True
        if mask is not None:
            # Comparing a prompt's whole mask costs as much memory again, so it is done only where it decides.
            compares = may_decode or wants_causal
            all_real, is_regular = _read_mask(mask, past, own, self.window if may_decode else None, compares)
        decodes, end = may_decode and all_real and is_regular, self.end + tokens

        ranks = torch.cat((self.ranks, own), 1)
        kept = ranks.shape[1] if records else _visible(self.window, end)
        # A step that decodes reads its window from the pages, though the next step needs less of it.
        held = ranks.shape[1] if decodes else kept
        after = replace(
            self,
            ranks=ranks[:, ranks.shape[1] - kept :],
            lengths=self.lengths + real.sum(1),
            end=end,
            pages=self.pages if self.is_fixed else self._pages_for(held),
            has_padding=self.has_padding or not all_real,
        )
        slots = after.slots(own)
        slots[:, : max(tokens - held, 0)] = -1
        table, is_causal = after.page_table() if decodes else None, is_regular and not may_decode
        return Step(after, own, slots.flatten(), self._moves_to(after), table, is_causal)

    @property
    def _sequences(self) -> torch.Tensor:
        return torch.arange(len(self.ranks), device=self.ranks.device)[:, None]

    def _page_of(self, numbers: torch.Tensor) -> torch.Tensor:
        return self._sequences * self.pages + numbers % self.pages

    def _pages_for(self, positions: int) -> int:
        """Grows by an eighth, since spare pages are memory that quantizing was meant to save."""
        # The first and the last of them may each fill only a part of their page.
        needed = ceil_div(positions, PAGE_SIZE) + 1
        return self.pages if needed <= self.pages <= 2 * needed else needed + ceil_div(needed, 8)

    def _moves_to(self, after: "Ledger") -> tuple[torch.Tensor, torch.Tensor] | None:
        if self.pages in (0, after.pages):
            return None
        back = torch.arange(min(self.pages, after.pages), device=self.ranks.device)
        newest = (self.lengths[:, None] - 1) // PAGE_SIZE - back
        return self._page_of(newest), after._page_of(newest)

    def _checked(self, mask: torch.Tensor | None, tokens: int, keys: int) -> torch.Tensor | None:
        """Gives the mask as [batch, tokens, keys]."""
        if mask is None:
            if not self.has_padding:
                return None
            mask = self.ranks.new_ones((1, 1, tokens, keys), dtype=torch.bool).tril(keys - tokens)
        else:
            mask = mask[..., self.columns(tokens)]
        if mask.dtype != torch.bool or mask.shape[1:] != (1, tokens, keys):
            raise ValueError(
                f"a quantized cache takes a mask of torch.bool [batch, 1, {tokens}, {keys}], not "
                f"{mask.dtype} {list(mask.shape)}; pass an attention_mask of [batch, positions]"
            )
        return mask[:, 0].expand(len(self.ranks), -1, -1)


class Step(NamedTuple):
    """Says what a layer does with its new tokens."""

    after: Ledger
    ranks: torch.Tensor
    slots: torch.Tensor
    moves: tuple[torch.Tensor, torch.Tensor] | None
    """If the rings change their size, these pages of the old ones become those of the new."""
    page_table: torch.Tensor | None
    """The table for `decode_attention`, or None if that cannot do what the mask asks."""
    is_causal: bool
    """Whether this is a prompt in which each real token sees just the real ones up to itself."""


def _visible(window: int | None, end: int) -> int:
    return end if window is None else min(end, window - 1)


def _read_mask(
    mask: torch.Tensor, past: torch.Tensor, own: torch.Tensor, window: int | None, compares: bool
) -> tuple[bool, bool]:
    """Tells whether all new tokens are real, and whether the mask is just that of causality and `window`."""
    keys, queries = torch.cat((past, own), 1)[:, None], own[..., None]
    findings = [(own >= 0).all(), (mask[..., : past.shape[1]] & (past < 0)[:, None]).any()]
    if compares:
        expected = (keys >= 0) & (keys <= queries)
        if window is not None:
            expected &= keys > queries - window
        agrees = (mask == expected).all(-1)
        if window is not None:
            # Padding takes places in the mask's window, so a window of ranks may reach past all its columns.
            agrees &= mask.sum(-1) == (own + 1).clamp(max=window)
        findings.append((agrees | (own < 0)).all())
    all_real, shows_padding, *is_regular = torch.stack(findings).tolist()
    if shows_padding:
        raise ValueError(
            "this step attends to tokens that an earlier one masked as padding, and a quantized cache does "
            "not keep those; pass the attention_mask with every step"
        )
    return all_real, any(is_regular)
