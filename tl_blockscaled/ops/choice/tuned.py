"""The tiles that `maint.tune` measured fastest."""

import json
from functools import cache
from importlib.resources import files

from .candidates import DecodingTile, Shape, candidates

TABLE = files(__package__) / "tuned.json"


def key_of(shape: Shape) -> str:
    """Formats whose kernels have the same pipeline share their entries."""
    operand, promotion = "fp8" if shape.decoding.is_fp8 else "16-bit", shape.decoding.promotion_k
    sums = f"promoted every {promotion}" if promotion else "unpromoted"
    return f"{shape.sm_count} SMs, {operand}, {sums}, {shape.n}x{shape.k}"


def name_of(tile: DecodingTile) -> str:
    return f"{tile}, {tile.blocks_per_sm} per SM"


@cache
def tuned_tiles(shape: Shape) -> dict[int, DecodingTile]:
    """By M. A winner that is no candidate for this decoding leaves its M to the cost model."""
    if not (shape.repacked and shape.has_wgmma) or shape.experts:
        return {}
    by_name = {name_of(tile): tile for tile in candidates(shape)}
    winners = json.loads(TABLE.read_text(encoding="utf-8")).get(key_of(shape), {})
    return {int(m): by_name[name] for m, name in winners.items() if name in by_name}
