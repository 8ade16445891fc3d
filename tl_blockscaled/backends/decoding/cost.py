"""Estimates how long a config takes."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import torch

from ...formats import UE8M0
from ...integers import ceil_div, round_up
from ...layouts.strips import RECORD_K, STRIP_ROWS
from ...specs.gemm import GemmSpec
from ...tiling.decoding import Decoding
from ..backend import used_experts
from .candidates import DecodingConfig
from .configs import SmallMConfig, WgmmaConfig, small_m_step

_CROWDING = 1.5
_STARVING = 1.12
"""A wide tile takes this much longer with only three stages."""
_SMS_IN_LARGE_CLUSTERS = 0.85
"""A cluster lies within one GPC, and one of more than two blocks leaves some of its SMs over."""
_SPREADS = (-1.6, -0.6, 0, 0.6, 1.6)
"""Five experts this many standard deviations from the mean count stand for all."""
_FAVOURS = (0.3, 0.8, 1.9)
"""Real routers have favourites, so three more have these multiples of the mean."""
_EXPERT_ROW_NS, _GATHERED_ROW_NS = 0.15, 0.5
"""Each token of an expert's tile adds this to a record, since its copy holds the tensor cores up."""
_FINDING_NS = 600
"""It takes this long to find a tile among the experts."""
_ROOMY = 0.1
"""Stages with twice the room that an expert's tokens need hold fewer weights, and take this much longer."""


class Rates(NamedTuple):
    """Holds the model's rates in nanoseconds, which `maint.fit_costs` has fitted to times on an H200.

    They are fitted together to rank tiles, so none is a measurement by itself. Those of a main loop are for
    one record, 64 elements of K, of a strip or of a fragment of four strips.
    """

    memory_megabyte: float = 251
    l2_kilobyte: float = 9.15
    sm_kilobyte: float = 23.9
    """One SM takes this long to read from memory, however idle the others are."""
    cluster: float = 1300
    later_cluster: float = 3610

    small_start: float = 2600
    small_later_start: float = 1360
    small_strip: float = 3.18
    small_decoding: float = 2.72
    small_widening: float = 5.63
    small_token: float = 0.509
    small_tokens_kilobyte: float = 2.28
    small_wait: float = 804

    start: float = 1780
    token_byte: float = 0.424
    hot_token_byte: float = 0.624
    """With all SMs multiplying, the power limit lowers the clock."""
    fragment: float = 26.4
    fp8_fragment: float = 42
    decoding: float = 13.3
    promotion: float = 0.414
    token_scale: float = 0.863
    hindrance: float = 0.703
    """Other instructions add this share of their time to the tensor cores', as they share the registers."""
    fp8_hindrance: float = 0.652
    wait: float = 3.99
    overlapped_wait: float = 114
    zero_row_byte: float = 0.409
    tile: float = 299
    stored_sum: float = 0.0696


@dataclass(frozen=True)
class CostModel:
    spec: GemmSpec
    decoding: Decoding
    sm_count: int
    rates: Rates = Rates()  # noqa: RUF009

    def microseconds(self, config: DecodingConfig, m: int) -> float:
        spec, rates = self.spec, self.rates
        reading = used_experts(spec, m) * self._reading_one
        time = rates.cluster * (config.split_k > 1)
        if isinstance(config, SmallMConfig):
            streaming = _overlapped(reading, self._small_m(config, m))
            time -= rates.small_wait * spec.has_old_counts
            return (time + rates.small_start + (1.0 if spec.storage else 1.2) * streaming) / 1e3
        time += 0 if spec.storage else rates.start + 2 * self._reading_one * (spec.experts or 1)
        main_loops, ends = self._wgmma(config, m)
        crowding = _CROWDING if self.may_crowd(config, m) else 1
        needed = max(STRIP_ROWS, _FAVOURS[-1] * m / used_experts(spec, m))
        slowing = 1 + _ROOMY * max(0, math.log2(config.tokens / needed)) if spec.experts else 1
        return slowing * (time + rates.start + _overlapped(reading, crowding * main_loops) + ends) / 1e3

    def may_crowd(self, config: DecodingConfig, m: int) -> bool:
        """Tells whether blocks that could each have an SM may share the first that the last kernel frees."""
        if not isinstance(config, WgmmaConfig) or config.blocks_per_sm == 1:
            return False
        return self._tiles(config, m)[0] * config.split_k <= self.sm_count

    @cached_property
    def _record_kilobytes(self) -> float:
        return 4e-3 * self.decoding.strips.record_words

    @cached_property
    def _reading_one(self) -> float:
        """Estimates the time to read one expert's weights, or all of them if there are no experts."""
        records = ceil_div(self.spec.n, STRIP_ROWS) * ceil_div(self.spec.k, RECORD_K)
        return records * self._record_kilobytes / 1e3 * self.rates.memory_megabyte

    @cached_property
    def _instructions(self) -> float:
        """Counts the instructions that decode two weights, as the SASS has them."""
        decoding, bits = self.decoding, self.decoding.format.element.bits
        if decoding.is_fp8:
            return 0 if bits == 8 else 2.5 if decoding.is_integer else 1.5
        if decoding.converts:
            return (1 if decoding.operand == torch.float16 else 4) + (decoding.format.scale == UE8M0)
        return 2.75 if decoding.is_integer else 4.75 if bits == 6 else 3.6

    def _tiles(self, config: DecodingConfig, m: int) -> tuple[int, int, float]:
        """Counts all tiles, the tiles of tokens, and the tokens that each one multiplies."""
        down, width = ceil_div(m, config.tokens), float(config.tokens)
        if self.spec.experts:
            used = used_experts(self.spec, m)
            mean, widths = m / used, getattr(config, "widths", [config.tokens])
            counts = [
                *(mean + spread * math.sqrt(mean) for spread in 2 * _SPREADS),
                *(mean * each for each in _FAVOURS),
            ]
            rows = [max(1, round(count)) for count in counts]
            tiles = [ceil_div(each, config.tokens) for each in rows]
            down = round(used * fmean(tiles))
            width = fmean(
                [min(w for w in widths if w * n >= each) for each, n in zip(rows, tiles, strict=True)], tiles
            )
        return down * ceil_div(self.spec.n, config.channels), down, width

    def _jobs(self, config: DecodingConfig, tiles: int) -> int:
        """Counts the jobs of the busiest SM."""
        sms = self.sm_count if config.split_k <= 2 else int(_SMS_IN_LARGE_CLUSTERS * self.sm_count)
        if config.split_k > 2 and config.blocks_per_sm > 1:
            return ceil_div(tiles * config.split_k, max(1, sms))
        return ceil_div(tiles, max(1, sms // config.split_k))

    def _small_m(self, config: SmallMConfig, m: int) -> float:
        rates, step_k = self.rates, small_m_step(self.decoding)
        jobs = self._jobs(config, self._tiles(config, m)[0])
        turns = ceil_div(self.spec.k, step_k * config.warps * config.split_k)
        strip = rates.small_strip + rates.small_token * config.tokens
        strip += rates.small_decoding * self._instructions + rates.small_widening * self.decoding.is_fp8
        tokens = min(m, config.tokens) * RECORD_K * self.decoding.operand.itemsize / 1e3
        loading = config.strips * self._record_kilobytes * rates.sm_kilobyte
        record = _overlapped(config.strips * strip, loading) + tokens * rates.small_tokens_kilobyte
        waves = ceil_div(jobs, config.blocks_per_sm)
        busy = jobs * turns * config.warps * step_k // RECORD_K * record
        start = rates.small_later_start + 1000 * bool(self.spec.experts)
        waiting = waves * turns / config.depth * rates.small_wait
        return _overlapped(busy, waiting, 2) + (waves - 1) * start / config.blocks_per_sm**2

    def _wgmma(self, config: WgmmaConfig, m: int) -> tuple[float, float]:
        """Estimates the busiest SM's main loops, and what lies between and after them."""
        rates, size = self.rates, self.decoding.operand.itemsize
        tiles, token_tiles, width = self._tiles(config, m)
        jobs = self._jobs(config, tiles)
        if jobs > config.blocks_per_sm and not self.spec.experts:
            # The blocks that take one tile more may share an SM.
            jobs = round_up(jobs, config.blocks_per_sm)

        rows = width if self.spec.experts else m / token_tiles
        loading = (rows * size * RECORD_K / 1e3 + config.strips * self._record_kilobytes) * rates.l2_kilobyte
        loading = max(loading, config.strips * self._record_kilobytes * rates.sm_kilobyte / token_tiles)
        last = (m - 1) % config.tokens + 1
        loaded = config.tokens if last > config.most_rows_in_boxes else round_up(last, config.box_rows)
        loading += rates.zero_row_byte * size * (loaded - last) / min(jobs, token_tiles)
        record = _overlapped(self._multiplying(config, width, min(jobs, config.blocks_per_sm)), loading)
        if config.fragments > 1 and config.tokens > 128 and config.stages(self.decoding) < 4:
            record *= _STARVING
        if self.spec.experts:
            record += rows * size / 2 * (_GATHERED_ROW_NS if self.spec.gathers else _EXPERT_ROW_NS)

        records = ceil_div(self.spec.k, config.k * config.split_k) * config.records
        later_waves = (ceil_div(jobs, config.blocks_per_sm) - 1) * (config.split_k > 1) * rates.later_cluster
        ends = jobs * (rates.tile + rates.stored_sum * width * config.channels)
        if self.spec.experts:
            # A consumer that leads works in the meantime. So does another block, if both wait for memory.
            is_hidden = config.lead or (config.blocks_per_sm > 1 and config.tokens == STRIP_ROWS)
            ends = (ends + jobs * _FINDING_NS) / (2 if is_hidden else 1)
        fragments = m * self.spec.n * self.spec.k / (4 * STRIP_ROWS * RECORD_K)
        at_full_power = fragments * size * rates.hot_token_byte / self.sm_count
        return _overlapped(jobs * records * record, at_full_power) + later_waves, ends

    def _multiplying(self, config: WgmmaConfig, width: float, blocks: int) -> float:
        """Estimates one block's record, whose pace the SM's pipes set, or else one warp's waits."""
        rates, decoding = self.rates, self.decoding
        tensor = rates.token_byte * decoding.operand.itemsize * width
        decodes = rates.fp8_fragment if decoding.is_fp8 else rates.fragment
        decodes += rates.decoding * self._instructions
        promotes = 0.0
        if decoding.promotion_k:
            by_token = rates.token_scale * bool(decoding.token_format and not config.transposed)
            promotes = (rates.promotion + by_token) * width * RECORD_K / decoding.promotion_k
        others = decodes + promotes
        hindered = tensor + (rates.fp8_hindrance if decoding.is_fp8 else rates.hindrance) * others
        shared = config.consumers * config.fragments * _overlapped(hindered, others)
        if config.overlap:
            own = _overlapped(tensor, decodes) + promotes
            alone = config.fragments * own + rates.overlapped_wait / config.records
        else:
            hidden = promotes * (1 - 1 / config.passes) if config.alternates else 0
            alone = config.fragments * (tensor + others - hidden) + rates.wait
        return _overlapped(shared, alone / blocks)


def _overlapped(first: float, second: float, power: int = 8) -> float:
    """Two things at once take a little longer than the slower."""
    return (first**power + second**power) ** (1 / power)
