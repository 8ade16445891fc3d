"""Stochastic rounding draws its bits from Philox4x32-7. The same arithmetic runs on tensors and on TIR.

The key is the seed. The counter is (column // 16, row, 0, 0), and its four words hold a byte for each of
sixteen elements, the first lowest. So an element's bits depend on its place alone, and not on who rounds it.

An element's noise is its own byte, followed by that of the other element of its pair. Each is then uniform
over 16 bits, which keeps it unbiased, for half the cost of 16 bits of its own. A pair's correlation is 1/128.
"""

from collections.abc import Callable, Iterable
from typing import Any

NOISE_BITS = 16
RUN = 16
"""One counter serves this many elements of a row."""

PRODUCTS_WITHOUT_ROW = (0, 1, 3, 4)
"""Counted in the order in which `philox` asks for them, these products do not depend on the row."""

_ROUNDS = 7
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def round_keys(key: tuple[Any, Any], add: Callable[[Any, int], Any]) -> list[tuple[Any, Any]]:
    """Gives the two words that each round takes. `add` wraps around."""
    (first, second), steps = key, _KEY_STEPS
    return [(add(first, n * steps[0] % 2**32), add(second, n * steps[1] % 2**32)) for n in range(_ROUNDS)]


def philox(
    counter: tuple[Any, Any, Any, Any],
    keys: Iterable[tuple[Any, Any]],
    multiply: Callable[[Any, int], tuple[Any, Any]],
) -> tuple[Any, Any, Any, Any]:
    """Gives four random words. `multiply` gives a product's high and low words."""
    a, b, c, d = counter
    for first, second in keys:
        (high_a, low_a), (high_c, low_c) = multiply(a, _MULTIPLIERS[0]), multiply(c, _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
    return a, b, c, d


def signed_seed(seed: int) -> int:
    """Gives the int64 that has the bits of a seed, which may be signed or not."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"a seed has 64 bits, and {seed} does not fit them")
    return seed - 2**64 if seed >= 2**63 else seed
