"""Emits an `Epilogue`: it declares the parameters, and takes a tile's sums to the output."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
import torch
from tvm.tirx.script.builder import arg

from ..formats import FloatScale, Quantizer
from ..integers import ceil_div
from ..layouts import Index
from ..specs.epilogue import EpilogueSpec
from ..specs.gemm import GemmSpec
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.checks import check_sizes
from .accumulator import Accumulator, accumulator_layout
from .bits import WARP_LANES, variable
from .buffers import named
from .epilogue import Epilogue
from .formula import apply_formula
from .fragments import BlockScales, tile_shape
from .jobs import Job, Jobs
from .matrix import empty_quantized
from .opaque import laid_out
from .passes import traces_bodies
from .staging import Staging
from .stochastic import Seed
from .sums import Sums
from .team import Role, current_role

Scales = QuantizedTensor | torch.Tensor | float | None


class Output:
    """Stores the sums of a `Pipeline`'s [m, n] product, and applies an `Epilogue` on the way.

    Make it outside the kernel, and call `declare` inside. On the host, `empty` allocates the result and
    `arguments` lists what to pass.

    With `experts`, each has n rows of weights, and the rows that belong to none are zeroed if `clears_rest`.
    With a batch, m counts the rows of all its matrices.
    """

    def __init__(
        self,
        epilogue: Epilogue | EpilogueSpec,
        m: Index,
        n: int,
        experts: int | None = None,
        *,
        clears_rest: bool = True,
    ) -> None:
        if not isinstance(epilogue, Epilogue | EpilogueSpec):
            raise TypeError(
                f"Output takes an Epilogue, such as Epilogue(out_format='mxfp8'), not {epilogue!r}"
            )
        check_sizes(n=n, experts=1 if experts is None else experts)
        self.epilogue = traced = epilogue.traced() if isinstance(epilogue, Epilogue) else epilogue
        self.m, self.n, self.experts, self.columns = m, n, experts, n // traced.arity
        self.clears_rest = clears_rest
        self.quantizer = Quantizer.of(epilogue.out_format) if epilogue.out_format else None
        if self.quantizer and (self.quantizer.block_rows > 1 or self.quantizer.transposed):
            raise ValueError(
                "an Output takes a few rows at a time; for block_rows or a transpose, call "
                "QuantizedMatrix.quantize in `finish`"
            )
        if n % traced.arity:
            raise ValueError(f"a gate takes pairs of columns, so n must be even, not {n}")
        if (format := traced.out_format) and isinstance(format.scale, FloatScale):
            raise ValueError(f"an Output does not quantize to {format}; store through a QuantizedMatrix")
        if format and experts and self.columns % format.block_size:
            raise ValueError(f"an expert's {self.columns} columns must be whole {format} blocks")

    def declare(self, order: Any = None) -> "OutputParameters":
        """Appends the output's parameters to the kernel. Call it in the `T.prim_func`, before `Pipeline.run`.

        Where the kernel gathers its rows, `order` is its parameter that lists them. Row i then takes the
        tensor scale of the activations' row `order[i]`.
        """
        traces_bodies("Output.declare")
        if order is not None and (len(getattr(order, "shape", ())) != 1 or "int" not in str(order.dtype)):
            raise TypeError(
                f"order must be a parameter of the kernel with one integer for each row, not {order!r}"
            )
        return OutputParameters(self, None, order)

    def empty(
        self, device: torch.device | str, tensor_scale: TensorScale = None, rows: int | None = None
    ) -> torch.Tensor | QuantizedTensor:
        """Allocates the result on the host. Give NVFP4's one `tensor_scale`, and any dynamic `rows`."""
        rows, format = self.m if rows is None else rows, self.epilogue.out_format
        if not isinstance(rows, int):
            raise ValueError(f"the rows of this output are dynamic, {rows}; pass their number as rows=")
        if format is not None:
            return empty_quantized(format, (rows, self.columns), device, tensor_scale)
        if tensor_scale is not None:
            raise ValueError(f"a {self.epilogue.out_dtype} output has no tensor scale; leave it out")
        return torch.empty((rows, self.columns), dtype=getattr(torch, self.epilogue.out_dtype), device=device)

    def arguments(
        self,
        out: torch.Tensor | QuantizedTensor,
        a_scale: Scales = None,
        w_scale: Scales = None,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> list[Any]:
        """Lists the values to pass for the parameters that `declare` appended. Call it on the host.

        `out` comes from `empty`. Give just those of the others that the epilogue has. A `QuantizedTensor` may
        stand for its own scale.
        """
        scales = [_outer_scale(x) if isinstance(x, QuantizedTensor) else x for x in (a_scale, w_scale)]
        given = {"a_scale": scales[0], "w_scale": scales[1], "bias": bias, "residual": residual}
        for name, value in given.items():
            if (value is None) != ((kind := getattr(self.epilogue, name)) is None):
                raise ValueError(f"the epilogue has {name}={kind!r}, so give {'one' if kind else 'none'}")
        wanted, format = self.epilogue.out_format, out.format if isinstance(out, QuantizedTensor) else None
        if wanted != format:
            raise TypeError(f"the output is {wanted or 'floats'}, not {format or 'floats'}; use empty()")
        vectors = [
            x if x is None else torch.as_tensor(x, dtype=torch.float32, device=out.device) for x in scales
        ]
        first = [x if x is None else x.detach().reshape(-1) for x in (*vectors, bias)]
        rest = [] if residual is None else [residual.detach()]
        if not isinstance(out, QuantizedTensor):
            return [*first, out, *rest]
        if not out.format.has_tensor_scale:
            return [*first, out.codes, *rest, out.scales]
        scale = torch.ones(1, device=out.device) if out.tensor_scale is None else out.tensor_scale.view(-1)
        return [*first, out.codes, *rest, out.scales, 0.0, scale, torch.empty_like(scale)]


class OutputParameters:
    """Stores a job's sums inside a kernel. `Output.declare` gives one.

    Pass it to `Pipeline.run` as `finish`, and it applies the whole epilogue. In a `finish` of your own, call
    `apply_scales_and_bias`, change the sums as you like, and then call `store`.
    """

    def __init__(self, output: Output, arch: str | None, order: Any = None) -> None:
        self.output, self.epilogue = output, (epilogue := output.epilogue)
        m, self.channels, format = output.m, output.n * (output.experts or 1), epilogue.out_format
        by_row = epilogue.a_scale == "per_row"
        scaled_rows = 1 if not by_row else m if order is None else T.dynamic("scaled_rows")
        self.a_scale = arg("a_scale", T.Tensor((scaled_rows,), "float32"))
        if by_row and order is not None:
            self.a_scale = _Gathered(self.a_scale, order)
        scaled_channels = self.channels if epilogue.w_scale == "per_row" else 1
        self.w_scale = arg("w_scale", T.Tensor((scaled_channels,), "float32"))
        biases = self.channels if epilogue.bias else 1
        self.bias = arg("bias", T.Tensor((biases,), epilogue.bias or "float32"))
        width = format.code_bytes(output.columns) if format else output.columns
        self.out = arg("out", T.Tensor((m, width), "uint8" if format else epilogue.out_dtype))
        self.staging = None
        if output.experts or epilogue.is_staged:
            self.staging = Staging(epilogue, output.experts, output.columns, self.out, arch, output.quantizer)
        self._is_scaled = not (epilogue.a_scale or epilogue.w_scale or epilogue.bias)

    @staticmethod
    def of(spec: GemmSpec, m: Index, arch: str, order: Any) -> "OutputParameters":
        """Declares the output of one of the library's kernels that has no `Pipeline`."""
        output = Output(spec.epilogue, m, spec.n, spec.experts, clears_rest=spec.clears_rest)
        return OutputParameters(output, arch, order)

    def apply_scales_and_bias(self, sums: Any, job: Job) -> None:
        """Multiplies a fragment of the job's sums by the tensor scales, and adds the bias, in place."""
        self._check_tile(sums, job)
        self._is_scaled = True
        self._scale_fragment(sums, job.in_stacked_rows())

    def store(self, sums: Any, job: Job, *, seed: Seed = None, block_scales: BlockScales = None) -> None:
        """Applies what follows the bias to a fragment or shared tile, and stores what lies within the edges.

        A `Quantizer` may need a `seed`, or the whole output's `block_scales`.
        """
        inputs = {"seed": seed, "block_scales": block_scales}
        if self.epilogue.out_format is None and any(each is not None for each in inputs.values()):
            raise ValueError("this output is not quantized; leave seed and block_scales out")
        role = self._join(job)
        self._check_tile(sums, job)
        if not self._is_scaled:
            raise ValueError("the epilogue has scales or a bias; call apply_scales_and_bias before store")
        values = laid_out("finished", accumulator_layout(role.tile, role.swapped), lambda i, j: sums[i, j])
        held = Sums.of_accumulator(role.tile, values, role.team, role.swapped)
        self._store(held, job.in_stacked_rows(), inputs)

    def __call__(self, job: Job, acc: Accumulator | Sums) -> None:
        role = self._join(job)
        if isinstance(acc, Accumulator):
            acc = Sums.of_accumulator(acc.tile, acc.values, role.team, role.swapped)
        self.store_sums(acc, job.in_stacked_rows())

    def store_sums(self, sums: Sums, job: Job) -> None:
        """Applies the whole epilogue to a thread's registers, inside a pipeline or not."""
        (self._scale_row if sums.is_row else self._scale_registers)(sums, job)
        self._store(sums, job, {})

    def scaled(self, total: Any, row: Any, channel: Any) -> Any:
        """Applies the tensor scales and the bias to one sum, which may lie past an edge."""
        # Unlike guarded loads, clamped ones are shared along a row or column, and so spill nothing.
        row, channel = T.min(row, self.output.m - 1), T.min(channel, self.channels - 1)
        return self.scaled_inside(total, row, channel)

    def scaled_inside(self, total: Any, row: Any, channel: Any) -> Any:
        return with_scales_and_bias(self.epilogue, total, row, channel, self.a_scale, self.w_scale, self.bias)

    def clear_rest(self, jobs: Jobs, threads: int) -> None:
        """Zeroes what no tile stores. Each block's first `threads` call it after their last job."""
        if self.staging is not None:
            self.staging.clear_rest(jobs, threads, self.output.clears_rest)

    @T.inline
    def store_from_registers(self, sums: Sums, job: Job) -> None:
        """Finishes sums that have their scales and bias, where the epilogue `suits_registers`."""
        formula, arity, work = self.epilogue.formula, self.epilogue.arity, job.work
        results = sums.every(arity) if arity > 1 else sums
        if formula is not None:
            for i in T.unroll(results.shape[0]):
                for j in T.unroll(results.shape[1]):
                    given = [sums.values[sums.register(i, arity * j + each)] for each in range(arity)]
                    sums.values[results.register(i, j)] = apply_formula(formula, *given)
        overhangs = work.experts is not None and (work.alignment[0] > 1 or work.n % work.alignment[1] > 0)
        rows = job.end_row - job.token, job.first_row - job.token if overhangs else None
        results.store(self.out, job.token, job.column // arity, *rows)

    @T.inline
    def _scale_fragment(self, sums: Any, job: Job) -> None:
        # With these bounds in sight, TileLang guards no load.
        token, channel = T.max(job.token, 0), T.max(job.channel, 0)
        for i, j in T.Parallel(*sums.shape):
            # The variable keeps TileLang from trying those loads as vectors, and warning that it cannot.
            sums[i, j] = variable(self.scaled(sums[i, j], token + i, channel + j))

    @T.inline
    def _scale_registers(self, sums: Sums, job: Job) -> None:
        token, channel = variable(job.token + sums.first[0]), variable(job.channel + sums.first[1])
        # No load moves above a store, so all the loads come first.
        for i in T.unroll(sums.shape[0]):
            for j in T.unroll(sums.shape[1]):
                down, across = sums.offset(i, j)
                index = sums.register(i, j)
                sums.values[index] = self.scaled(sums.values[index], token + down, channel + across)

    def _scale_row(self, sums: Sums, job: Job) -> None:
        """Scales sums of which each lane has a row. The lanes share one copy of the channels' factors."""
        epilogue, count = self.epilogue, sums.shape[1]
        row = variable(T.min(job.token + sums.first[0], self.output.m - 1))
        place = variable(job.channel + sums.first[1]), count
        w_scale = _AcrossLanes(self.w_scale, *place) if epilogue.w_scale == "per_row" else self.w_scale
        bias = _AcrossLanes(self.bias, *place) if epilogue.bias else None
        with T.unroll(count) as j:
            total = with_scales_and_bias(epilogue, sums.values[j], row, j, self.a_scale, w_scale, bias)
            T.buffer_store(sums.values, total, [j])

    def _store(self, sums: Sums, job: Job, inputs: dict[str, Any]) -> None:
        # On the other tensor cores, a lane's neighbours hold too few adjacent outputs of a gate.
        has_runs = (role := current_role()) is not None and role.tile.by_warpgroups
        if self.staging is None or (has_runs and self.epilogue.suits_registers and sums.run > 1):
            self.store_from_registers(sums, job)
        else:
            self.staging.store(sums, job, inputs)

    def _join(self, job: Job) -> Role:
        """Checks that the pipeline at work is one for this output, and asks it to clear the rest."""
        role, output = current_role(), self.output
        if role is None:
            raise ValueError(
                "an Output stores only in a Pipeline's `finish`; elsewhere use a QuantizedMatrix"
            )
        work = job.work
        if not isinstance(work.n, int) or (work.n, work.experts) != (output.n, output.experts):
            raise ValueError(
                f"the Output has n={output.n} and experts={output.experts}, and the Pipeline {work.n} and "
                f"{work.experts}; give both the same"
            )
        if isinstance(work.rows, int) and isinstance(output.m, int) and work.rows != output.m:
            raise ValueError(f"the Output has {output.m} rows, and the Pipeline gives {work.rows}")
        if self.staging is not None and work.channels % self.epilogue.granule:
            raise ValueError(
                f"this epilogue needs a tile's N to be a multiple of {self.epilogue.granule}, "
                f"not {work.channels}"
            )
        if self not in role.outputs:
            role.outputs.append(self)
        return role

    def _check_tile(self, sums: Any, job: Job) -> None:
        if isinstance(sums, Accumulator):
            raise TypeError("this takes the fragment that mma.read(acc) gives, not the accumulator itself")
        if tile_shape(sums) != (shape := (job.work.tokens, job.work.channels)):
            raise ValueError(f"a job's tile is {list(shape)}, and {sums.name} is {list(sums.shape)}")


@dataclass(frozen=True)
class _Gathered:
    """Reads `values[order[row]]`. What a gather fills with zeros takes the nearest value."""

    values: Any
    order: Any

    def __getitem__(self, row: Any) -> Any:
        return self.values[T.max(T.min(self.order[row], self.values.shape[0] - 1), 0)]


class _AcrossLanes:
    """Holds `count` items of a vector from `first` on, spread over a warp's lanes. All read one together."""

    def __init__(self, vector: Any, first: Any, count: int) -> None:
        laps, lane = ceil_div(count, WARP_LANES), T.get_thread_binding() % WARP_LANES
        self._held = named("dealt", T.alloc_local((laps,), "float32"))
        for lap in range(laps):
            item = vector[T.min(first + lap * WARP_LANES + lane, vector.shape[0] - 1)]
            T.buffer_store(self._held, T.cast(item, "float32"), [lap])

    def __getitem__(self, index: Any) -> Any:
        return variable(T.shfl_sync(self._held[index // WARP_LANES], index % WARP_LANES))


def with_scales_and_bias(
    epilogue: EpilogueSpec, total: Any, row: Any, channel: Any, a_scale: Any, w_scale: Any, bias: Any
) -> Any:
    if epilogue.w_scale:
        total = total * w_scale[channel if epilogue.w_scale == "per_row" else 0]
    if epilogue.a_scale:
        total = total * a_scale[row if epilogue.a_scale == "per_row" else 0]
    return total + T.cast(bias[channel], "float32") if epilogue.bias else total


def _outer_scale(q: QuantizedTensor) -> torch.Tensor | float | None:
    """Gives the scale that no tile applies."""
    if q.format.per_row:
        return q.scale_values()
    return 1.0 if q.format.has_tensor_scale and q.tensor_scale is None else q.tensor_scale
