"""Each way to store an operand and to load it, with the float64 matrix that the loads should add up to."""

import math
from dataclasses import dataclass

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tests.oracles.products import exact_activations, exact_in

PLAIN = {"bf16": torch.bfloat16, "f16": torch.float16}
LOADS = ("tile", "offset", "gather", "batch", "pages", "short k")
PAGE_ROWS = 16


def exact(kind, shape, k, seed):
    """An operand with leading axes, and its values."""
    rows = math.prod(shape)
    if kind in PLAIN:
        return tuple(each.view(*shape, k) for each in exact_activations(PLAIN[kind], rows, k, seed))
    q, values = exact_in(kind, rows, k, seed)
    parts = (each.view(*shape, -1) for each in (q.codes, q.scale_bytes()))
    return bs.QuantizedTensor.from_parts(*parts, q.format, shape=(*shape, k)), values.view(*shape, k)


@dataclass
class Source:
    """The kernel reads all that is particular to a load from `numbers`, at run time."""

    load: str
    stored: object
    numbers: list
    values: torch.Tensor

    @staticmethod
    def draw(load, kind, rows, k, seed):
        generator = torch.Generator().manual_seed(seed)
        pages = -(-rows // PAGE_ROWS)
        shapes = {
            "offset": (rows + 50,),
            "gather": (45,),
            "batch": (2, 3, rows),
            "pages": (pages + 2, 2, PAGE_ROWS),
        }
        stored, values = exact(kind, shapes.get(load, (rows,)), k, seed)
        if load == "offset":
            return Source(load, stored, [37, rows], values[37 : 37 + rows])
        if load == "gather":
            order = torch.randint(-2, 47, (rows,), generator=generator)
            is_real = (order >= 0) & (order < 45)
            return Source(load, stored, order.tolist(), values[order.clamp(0, 44)] * is_real[:, None])
        if load == "batch":
            return Source(load, stored, [1, 1], values[1, 1])
        if load == "pages":
            table = torch.randperm(pages + 2, generator=generator)[:pages]
            return Source(load, stored, [rows, *table.tolist()], values[table, 1].flatten(0, 1)[:rows])
        end = k - 45 if load == "short k" else k
        return Source(load, stored, [end], values * (torch.arange(k) < end))

    def types(self, operand, k):
        rows = tuple(self.stored.shape[:-1])
        return operand.codes(rows, k), operand.scales(rows, k), T.Tensor((len(self.numbers),), "int32")

    def arguments(self, operand):
        return *operand.arguments(self.stored), torch.tensor(self.numbers, dtype=torch.int32)

    def stage(self, tile, codes, scales, numbers, block, step):
        if self.load == "gather":
            first, last = block * tile.operand.tile.rows, len(self.numbers) - 1

            def row_of(i):
                return T.Select(first + i <= last, numbers[T.min(first + i, last)], -1)

            tile.load_rows(codes, scales, row_of, step)
        elif self.load == "pages":
            tile.load_pages(codes, scales, lambda n: numbers[n + 1], block, step, rows=numbers[0], batch=1)
        elif self.load == "offset":
            tile.load(codes, scales, block, step, first_row=numbers[0], rows=numbers[1])
        elif self.load == "batch":
            tile.load(codes, scales, block, step, batch=(numbers[0], numbers[1]))
        else:
            tile.load(codes, scales, block, step, k=numbers[0] if self.load == "short k" else None)
