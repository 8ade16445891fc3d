"""Causal flash attention in NVFP4. On SM120, P goes from one product to the next in registers."""

from functools import partial

import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Pipeline, Schedule
from tl_blockscaled.testing import Place
from tl_blockscaled.tiling import Tile

P_SCALE = 1 / (6 * 448)  # P is at most one, and this puts that at the top of NVFP4's range.


def attention(atom, schedule, heads, S, D, rows=64, keys=64):
    """`heads` is (batch, heads). V comes transposed, so that its blocks run along the keys."""
    qk, pv = (BlockMma(Tile(atom, shape, warps=(4, 1))) for shape in ((rows, keys, D), (rows, D, keys)))
    stage, per_row = {"k": qk.b, "v": pv.b}, partial(T.alloc_fragment, rows, "float32")

    def steps(job):  # A job is a tile of queries, and a step a tile of keys. Later keys are all masked.
        return T.ceildiv(job.token + rows, keys)

    pipeline = Pipeline(pv, schedule, (S, D, S), batch=heads, operands=stage, accumulators=0, steps=steps)

    @T.macro
    def load(K, SFK, Vt, SFV, stage, job, step):
        stage.k.load(K, SFK, step, 0, batch=job.batch)
        stage.v.load(Vt, SFV, 0, step, batch=job.batch)

    @T.macro
    def start(Q, SFQ, job):
        """Gives Q, and for each row its largest score, the total of its weights and its weighted sum."""
        q, top, total = qk.a.alloc_shared(), per_row(), per_row()
        q.load(Q, SFQ, job.block_m, 0, batch=job.batch)
        T.fill(top, -1e30)
        T.clear(total)
        return q, top, total, pv.alloc_accumulator()

    @T.macro
    def multiply(alpha, stage, q, top, total, out):
        """Takes in a tile of keys. What came before fades, since a row's largest score may rise."""
        p, fading, added = qk.alloc_accumulator(), per_row(), per_row()
        qk(q, stage.k, p)
        for i, j in T.Parallel(rows, keys):
            p[i, j] = T.Select(stage.step * keys + j <= stage.job.token + i, p[i, j] * alpha, -1e30)
        T.copy(top, fading)
        T.reduce_max(p, top, clear=False)
        for i, j in T.Parallel(rows, keys):
            p[i, j] = T.exp(p[i, j] - top[i])
        T.reduce_sum(p, added)
        for i in T.Parallel(rows):
            fading[i] = T.exp(fading[i] - top[i])
            total[i] = total[i] * fading[i] + added[i]
        for i, j in T.Parallel(rows, D):
            out[i, j] *= fading[i]
        pv(pv.a.from_fragment(p, P_SCALE), stage.v, out)

    @T.macro
    def finish(Y, v_scale, job, q, top, total, out):
        for i, j in T.Parallel(rows, D):
            if job.has_row(i):
                Y[*job.batch, job.row(i), j] = out[i, j] * (P_SCALE * v_scale / total[i])

    @T.prim_func
    def kernel(
        Q: qk.a.codes((*heads, S), D),
        SFQ: qk.a.scales((*heads, S), D),
        K: qk.b.codes((*heads, S), D),
        SFK: qk.b.scales((*heads, S), D),
        Vt: pv.b.codes((*heads, D), S),
        SFV: pv.b.scales((*heads, D), S),
        alpha: T.float32,
        v_scale: T.float32,
        Y: T.Tensor((*heads, S, D), "bfloat16"),
    ):
        macros = partial(load, K, SFK, Vt, SFV), partial(multiply, alpha), partial(finish, Y, v_scale)
        pipeline.run(*macros, start=partial(start, Q, SFQ))

    return kernel


def main(place):
    heads, S, D = (1, 2), 150, 64
    q, k, vt = (bs.quantize(torch.randn(*heads, *shape), "nvfp4") for shape in ((S, D), (S, D), (D, S)))
    exact = bs.dequantize(q), bs.dequantize(k), bs.dequantize(vt).mT
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True)

    atom = find_atom(place.arch, "nvfp4", "nvfp4")
    kernel = attention(atom, Schedule.per_tile(), heads, S, D, rows=max(64, atom.m))
    parts = [part.to(place.device) for each in (q, k, vt) for part in (each.codes, each.scales)]
    y = torch.empty(*heads, S, D, dtype=torch.bfloat16, device=place.device)
    place.build(kernel)(*parts, float(q.tensor_scale * k.tensor_scale) / D**0.5, float(vt.tensor_scale), y)
    # All of this error comes from rounding P to four bits.
    assert (y.cpu() - expected).norm() < 0.09 * expected.norm()
    print(f"Attention matches PyTorch on {place}")


if __name__ == "__main__":
    main(Place.here())
