"""Prints the table of chosen tiles in docs/sm120.md.

maint/run python -m maint.sm120_table
"""

from tl_blockscaled import NVFP4
from tl_blockscaled.cli._cases import SHAPES
from tl_blockscaled.ops.sm120.choice import Shape, choose, size_class

SM_COUNTS = (48, 170, 188)
TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


def table() -> str:
    return "\n".join(map(_table, SM_COUNTS))


def _table(sm_count: int) -> str:
    shapes = [Shape(n, k, NVFP4, NVFP4, sm_count) for n, k in SHAPES]
    every_m = {size_class(m) for m in range(1, TOKENS[-1] + 1)}
    rows = [[f"M, on {sm_count} SMs", *(f"{n} x {k}" for n, k in SHAPES)], ["---"] * (1 + len(SHAPES))]
    rows += [[str(m), *(_cell(shape, m) for shape in shapes)] for m in TOKENS]
    least = (min(_busy(shape, m) for m in every_m) for shape in shapes)
    rows.append(["Least at any M", *(f"{share:.0%}" for share in least)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _cell(shape: Shape, m: int) -> str:
    tile = choose(shape, m)
    return f"{'x'.join(map(str, tile.shape))}{' split' * tile.split_k}, {_busy(shape, m):.0%}"


def _busy(shape: Shape, m: int) -> float:
    return shape.work(choose(shape, m), m).busy


if __name__ == "__main__":
    print(table(), end="")
