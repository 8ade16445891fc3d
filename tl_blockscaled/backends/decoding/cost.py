"""Estimates how long a config takes. The constants are fitted to `maint.tune`'s times on an H100."""

import math
from dataclasses import dataclass
from statistics import fmean

from ...integers import ceil_div
from ...layouts.strips import RECORD_K
from ...specs.gemm import GemmSpec
from ...tiling.decoding import Decoding
from ..backend import used_experts
from .candidates import DecodingConfig
from .configs import SmallMConfig, WgmmaConfig

_BYTES_PER_US = 3.1e6
_L2_BYTES_PER_US_AND_SM = 81e3
_CROWDING = 1.5
_SPREADS = (-1.6, -0.6, 0, 0.6, 1.6)
"""Five experts this many standard deviations from the mean count stand for all."""


@dataclass(frozen=True)
class CostModel:
    spec: GemmSpec
    decoding: Decoding
    sm_count: int

    def microseconds(self, config: DecodingConfig, m: int) -> float:
        spec = self.spec
        one_matrix = 4 * math.prod(self.decoding.strips.shape(spec.n, spec.k)) / _BYTES_PER_US
        reading = used_experts(spec, m) * one_matrix
        if isinstance(config, SmallMConfig):
            return 2.2 + (1.0 if spec.storage else 1.2) * _overlapped(reading, self._small_m(config, m))
        repacking = 0.0 if spec.storage else 2.0 + 2 * one_matrix * (spec.experts or 1)
        main_loops, stores = self._wgmma(config, m)
        crowding = _CROWDING if self.may_crowd(config, m) else 1
        return (
            repacking
            + 2.0
            + 0.6 * (config.split_k > 1)
            + _overlapped(reading, crowding * main_loops)
            + stores
        )

    def may_crowd(self, config: DecodingConfig, m: int) -> bool:
        """While another kernel drains, blocks that could each have an SM share the first free ones."""
        if not isinstance(config, WgmmaConfig) or config.blocks_per_sm == 1:
            return False
        return self._tiles(config, m)[0] * config.split_k <= self.sm_count

    def _tiles(self, config: DecodingConfig, m: int) -> tuple[int, int, float]:
        """Counts all tiles, the tiles of tokens, and the tokens that each one multiplies."""
        down, width = ceil_div(m, config.tokens), float(config.tokens)
        if self.spec.experts:
            used = used_experts(self.spec, m)
            counts = (max(1, round(m / used + spread * math.sqrt(m / used))) for spread in _SPREADS)
            down = round(used * fmean(ceil_div(count, config.tokens) for count in counts))
            width = min(config.tokens, m / down + 12)
        return down * ceil_div(self.spec.n, config.channels), down, width

    def _small_m(self, config: SmallMConfig, m: int) -> float:
        tiles, records = (
            self._tiles(config, m)[0],
            ceil_div(self.spec.k, RECORD_K * config.warps) * config.warps,
        )
        loading_tokens = 0.00014 * min(m, config.tokens) * self.decoding.operand.itemsize
        record = config.strips * (0.012 + 0.0012 * config.tokens) + loading_tokens
        later_waves = ceil_div(tiles, self.sm_count * config.blocks_per_sm) - 1
        # Each block walks the experts' counts anew.
        start = 1.6 + 0.03 * (self.spec.experts or 0)
        return (
            ceil_div(tiles, self.sm_count) * records * record + later_waves * start / config.blocks_per_sm**2
        )

    def _wgmma(self, config: WgmmaConfig, m: int) -> tuple[float, float]:
        """Estimates the busiest SM's main loops, and its stores."""
        decoding, size = self.decoding, self.decoding.operand.itemsize
        tiles, token_tiles, width = self._tiles(config, m)
        # A cluster lies within one GPC, and larger ones leave some of its SMs over.
        sms = self.sm_count if config.split_k <= 2 else int(0.85 * self.sm_count)
        jobs = ceil_div(tiles, max(1, sms // config.split_k))

        promoting = 0.01 + 0.00012 * width if decoding.promotion_k else 0
        fragment = _overlapped(0.08 if decoding.is_fp8 else 0.098, 0.00056 * size * width + promoting)
        multiplying = config.consumers * config.fragments * fragment + 0.045 / min(jobs, config.blocks_per_sm)

        busy = tiles * config.split_k / (self.sm_count * jobs)
        loading = busy * RECORD_K * (config.tokens * size + 0.56 * config.channels) / _L2_BYTES_PER_US_AND_SM
        # TMA takes longer to fill a row with zeros than to load one.
        loading += 0.00095 * size * (-m % config.tokens) / min(jobs, token_tiles)

        records = ceil_div(self.spec.k, config.k * config.split_k) * config.records
        later_waves = (ceil_div(jobs, config.blocks_per_sm) - 1) * (3.7 if config.split_k > 1 else 0)
        stores = 1e-4 * jobs * width * config.channels
        return jobs * records * _overlapped(multiplying, loading) + later_waves, stores


def _overlapped(first: float, second: float) -> float:
    """Two things at once take a little longer than the slower."""
    return (first**8 + second**8) ** (1 / 8)
