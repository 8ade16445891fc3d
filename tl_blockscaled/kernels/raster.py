"""The order in which a persistent kernel visits the tiles of its output."""

from typing import Any

import tilelang.language as T

_BAND_TOKENS = 1024
"""Tiles are visited in bands of this many tokens, so that one wave shares its operands in L2."""


@T.macro
def place(index: Any, token_tiles: Any, channel_tiles: int, tile_tokens: int) -> tuple[Any, Any]:
    """Which tile of tokens and which of channels, in variables: TileLang would repeat the divisions."""
    band = max(1, _BAND_TOKENS // tile_tokens)
    token_tile, channel_tile = T.alloc_var("int32"), T.alloc_var("int32")
    first, within = index // (band * channel_tiles) * band, index % (band * channel_tiles)
    height = T.min(band, token_tiles - first)
    token_tile = first + T.truncmod(within, height)
    channel_tile = T.truncdiv(within, height)
    return token_tile, channel_tile
