"""Emits an `Epilogue`: it declares the parameters, and takes a tile's sums to the output."""

from typing import Any

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ..specs.epilogue import Epilogue
from ..specs.gemm import GemmSpec
from .bits import variable
from .jobs import Job, Jobs
from .staging import Staging
from .sums import Sums

ONE_ROLE = {"tl.disable_warp_specialized": True}
"""A `T.Pipelined` kernel that stages its sums needs this pass config, as that work goes by thread index."""


class Output:
    """Make it before `T.Kernel`. It appends `a_scale`, `w_scale`, `bias`, `out`, and those of a `Staging`.

    Any of the first three that the epilogue lacks is a tensor of shape [1], which the kernel never reads.
    """

    def __init__(self, spec: GemmSpec, m: Any, arch: str) -> None:
        self.epilogue = epilogue = spec.epilogue
        self._m, self.channels, format = m, spec.weight_rows, epilogue.out_format
        self.a_scale = arg("a_scale", T.Tensor((m if epilogue.a_scale == "per_row" else 1,), "float32"))
        self.w_scale = arg(
            "w_scale", T.Tensor((self.channels if epilogue.w_scale == "per_row" else 1,), "float32")
        )
        self.bias = arg(
            "bias", T.Tensor((self.channels if epilogue.bias else 1,), epilogue.bias or "float32")
        )
        width, dtype = (
            (format.code_bytes(spec.out_n), "uint8") if format else (spec.out_n, epilogue.out_dtype)
        )
        self.out = arg("out", T.Tensor((m, width), dtype))
        self.staging = Staging(spec, self.out, arch) if spec.is_fused else None

    def scaled(self, total: Any, row: Any, channel: Any) -> Any:
        """Applies the tensor scales and the bias to one sum, which may lie past an edge."""
        # Unlike guarded loads, clamped ones are shared along a row or column, and so spill nothing.
        row, channel = T.min(row, self._m - 1), T.min(channel, self.channels - 1)
        return self.scaled_inside(total, row, channel)

    def scaled_inside(self, total: Any, row: Any, channel: Any) -> Any:
        return with_scales_and_bias(self.epilogue, total, row, channel, self.a_scale, self.w_scale, self.bias)

    @T.inline
    def store(self, sums: Sums, job: Job) -> None:
        """Finishes sums that lie in registers. Their whole team must call it."""
        token, channel = variable(job.token + sums.first[0]), variable(job.channel + sums.first[1])
        # No load moves above a store, so all the loads come first.
        for i in T.unroll(sums.shape[0]):
            for j in T.unroll(sums.shape[1]):
                down, across = sums.offset(i, j)
                index = sums.register(i, j)
                sums.values[index] = self.scaled(sums.values[index], token + down, channel + across)
        if self.staging is None:
            sums.store(self.out, job.token, job.channel, job.end_row - job.token)
        else:
            self.staging.store(sums, job)

    @T.inline
    def store_fragment(self, sums: Any, job: Job, threads: int) -> None:
        """Finishes a whole tile of [tokens, channels] that TileLang has laid out."""
        for i, j in T.Parallel(*sums.shape):
            # The variable keeps TileLang from trying those loads as vectors, and warning that it cannot.
            sums[i, j] = variable(self.scaled(sums[i, j], job.token + i, job.channel + j))
        if self.staging is None:
            T.copy(sums, self.out[job.token, job.channel])
        else:
            self.staging.store_fragment(sums, job, threads)

    def clear_rest(self, jobs: Jobs, threads: int) -> None:
        """Zeroes what no tile stores. Each block's first `threads` call it after their last job."""
        if self.staging is not None:
            self.staging.clear_rest(jobs, threads)


def with_scales_and_bias(
    epilogue: Epilogue, total: Any, row: Any, channel: Any, a_scale: Any, w_scale: Any, bias: Any
) -> Any:
    if epilogue.w_scale:
        total = total * w_scale[channel if epilogue.w_scale == "per_row" else 0]
    if epilogue.a_scale:
        total = total * a_scale[row if epilogue.a_scale == "per_row" else 0]
    return total + T.cast(bias[channel], "float32") if epilogue.bias else total
