"""Offers the pipeline to authors, who say only what to load, multiply and finish."""

from collections.abc import Callable, Mapping
from typing import Any

import tilelang.language as T
import torch
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Var
from tvm.tirx.script.builder import arg

from ...atoms.amd import is_amd
from ...layouts import Index
from ...specs.operands import count_words
from ...tiling.checks import check_choice, check_sizes
from ...tiling.schedule import Schedule, Work
from ..block_mma import BlockMma
from ..jobs import Job, Jobs
from ..loads import Axes, axes_of
from ..operand import Operand
from ..passes import traces_bodies
from ..waves.operand import SharedWaveOperand
from .cuts import add_pieces
from .producer import ProducerPipeline
from .program import Program
from .registers import RegisterPipeline
from .tensor import TensorPipeline


class Pipeline:
    """Runs the main loop of an (M, N, K) product. You say only what to load, multiply and finish.

    It deals the tiles out to blocks as `schedule` says, chooses the warps that load, and owns the barriers. A
    stage is the shared memory for one step along K. It keeps as many of the tile's `stages` as fit.

    With `experts`, the weights are that many matrices of N rows, and each takes its own count of the M rows.
    With `batch`, there is one product for each index of those axes. `operands` names what a stage holds, by
    default `mma.a` as "a" and `mma.b` as "b". A job has `accumulators` sets of sums, and `steps(job)` may end
    it after that many steps.

    `swapped` gives N's side to the tile's A, which suits few tokens. Then "a" is `mma.b`, and "b" is `mma.a`.
    `prefetch` is how many steps ahead the loads run where they pass through registers. With
    `dependent_launch`, the kernel starts while the one before it drains. `workspace_shape` gives stream-K's
    workspace another shape that is at least as large, and adds that parameter under any schedule.
    """

    def __init__(
        self,
        mma: BlockMma,
        schedule: Schedule,
        shape: tuple[Index, Index, Index],
        *,
        experts: int | None = None,
        batch: Axes = (),
        operands: Mapping[str, Operand] | None = None,
        accumulators: int = 1,
        steps: Callable[[Job], Index] | None = None,
        swapped: bool = False,
        prefetch: int = 2,
        dependent_launch: bool = True,
        workspace_shape: tuple[Index, ...] | None = None,
    ) -> None:
        for name, value, kind in (("mma", mma, BlockMma), ("schedule", schedule, Schedule)):
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        if not isinstance(shape, tuple | list) or len(shape) != 3:
            raise ValueError(f"shape must be (M, N, K), not {shape!r}")
        batch = axes_of(batch)
        sizes = dict(zip("MNK", shape, strict=True)) | {f"batch[{n}]": size for n, size in enumerate(batch)}
        check_sizes(**{name: size for name, size in sizes.items() if not hasattr(size, "dtype")})
        check_sizes(experts=1 if experts is None else experts)
        check_choice("prefetch", prefetch, (0, 1, 2))
        check_choice("accumulators", accumulators, range(5))
        tile = mma.tile
        first, second = (mma.b, mma.a) if swapped else (mma.a, mma.b)
        (m, n, k), sides = shape, (first.tile.rows, second.tile.rows)
        self._work = Work(schedule, m, n, k, *sides, tile.k, experts, alignment=sides, batch=batch)
        self._operands = {"a": first, "b": second} if operands is None else dict(operands)
        self._mma, self._accumulators, self._steps, self._swapped = mma, accumulators, steps, swapped
        self._prefetch, self._dependent_launch = prefetch, dependent_launch and not is_amd(tile.atom)
        pieces = schedule.pieces_shape(tile) if schedule.is_stream_k else None
        self._workspace_shape = workspace_shape or pieces
        self._check_operands()
        self._check_schedule()

    def run(
        self,
        load: Callable[..., None],
        multiply: Callable[..., None] | None,
        finish: Callable[..., None],
        start: Callable[[Job], Any] | None = None,
    ) -> None:
        """Emits the whole kernel. It opens `T.Kernel` itself, so make it the `T.prim_func`'s last statement.

        For each job, `start(job)` runs first. Each step then runs `load(stage, job, step)` and
        `multiply(stage, acc)`, and `finish(job, acc)` comes last. Whatever `start` returns follows the
        accumulators in `multiply` and `finish`. If `multiply` is None, a step is the one product of `a` and
        `b`. `load` is traced several times and may run in any warp, so it should only compute indices and
        call loads.

        It also appends the parameters that `arguments` fills.
        """
        self._check_macros(load, multiply, finish, start)
        if not traces_bodies("Pipeline.run"):
            return
        _check_is_given(self._work.k)
        self._check_swap()
        jobs, work, partials = Jobs(self._work, self._steps), self._work, None
        if self._workspace_shape is not None:
            workspace = arg("partials", T.Tensor(self._workspace_shape, "float32"))
            rows = 2 * work.schedule.blocks * work.tokens
            partials = T.Tensor((rows, work.channels), "float32", workspace.data)
        options = self._operands, self._accumulators, self._swapped, self._dependent_launch
        program = Program(self._mma, work, *options, load, multiply, finish, start, partials)
        program.set_pass_configs()
        if self._passes_through_registers:
            RegisterPipeline(program, self._prefetch).run(jobs)
        elif TensorPipeline.suits(program, jobs):
            TensorPipeline(program).run(jobs)
        else:
            ProducerPipeline(program).run(jobs)
        if work.schedule.is_stream_k:
            add_pieces(program, jobs)

    def arguments(self, device: torch.device | str, counts: torch.Tensor | None = None) -> list[torch.Tensor]:
        """Lists the kernel's last arguments, on the host: any experts' `counts`, and stream-K's workspace."""
        experts, listed = self._work.experts, []
        if (counts is None) != (experts is None):
            raise ValueError(f"the pipeline has experts={experts}, so give {'no ' * (experts is None)}counts")
        if counts is not None:
            if counts.shape != (experts,) or counts.dtype not in (torch.int32, torch.int64):
                raise ValueError(
                    f"counts must be {experts} of int32 or int64, not {counts.dtype} {list(counts.shape)}"
                )
            listed.append(count_words(counts.to(device)))
        if self._workspace_shape is not None:
            listed.append(torch.empty(self._workspace_shape, dtype=torch.float32, device=device))
        return listed

    @property
    def _passes_through_registers(self) -> bool:
        return all(operand.kind is SharedWaveOperand for operand in self._operands.values())

    def _check_operands(self) -> None:
        tile = self._mma.tile
        if not self._operands:
            raise ValueError("a stage needs an operand; give operands such as {'a': mma.a, 'b': mma.b}")
        for name, operand in self._operands.items():
            if not isinstance(operand, Operand):
                raise TypeError(f"operands[{name!r}] must be the `a` or `b` of a BlockMma, not {operand!r}")
            if not str(name).isidentifier() or name in ("job", "step"):
                raise ValueError(f"a stage cannot have an attribute named {name!r}; choose another name")
            own = operand.whole_tile
            if own.threads != tile.threads or not set(own.atom.archs) & set(tile.atom.archs):
                raise ValueError(
                    f"operand {name!r} is for {own.threads} threads on {operand.arch}, and the pipeline's "
                    f"tile for {tile.threads} on {tile.atom.archs[0]}; give all tiles the same"
                )

    def _check_schedule(self) -> None:
        work, schedule = self._work, self._work.schedule
        if work.experts and (work.batch or not isinstance(work.n, int)):
            raise ValueError("with experts there is no batch, and N must be an int")
        if (schedule.kind == "cluster" or schedule.ranks > 1) and self._passes_through_registers:
            raise ValueError(
                f"a tile of {self._mma.tile.atom} has no cluster schedule; use Schedule.stream_k"
            )
        if schedule.is_stream_k and (self._steps or self._accumulators != 1):
            raise ValueError("stream-K deals out equal steps of one accumulator; use Schedule.persistent")

    def _check_swap(self) -> None:
        """Two formats of one width have parameters of one shape, so no load would notice this mistake."""
        a, b, work = self._mma.a, self._mma.b, self._work
        if self._swapped and a.tile.format != b.tile.format:
            sizes = work.rows, work.n * (work.experts or 1)
            usual, swapped = (all(map(Operand.has_declared, sides, sizes)) for sides in ((a, b), (b, a)))
            if usual and not swapped:
                raise ValueError(
                    "with swapped=True the weights are the atom's A, so call find_atom(arch, weights, "
                    "tokens), and declare the weights by mma.a and the tokens by mma.b"
                )

    def _check_macros(self, load: Any, multiply: Any, finish: Any, start: Any) -> None:
        for name, given in (("load", load), ("multiply", multiply), ("finish", finish), ("start", start)):
            if not callable(given) and (given is not None or name in ("load", "finish")):
                raise TypeError(f"{name} must be a macro or a function, not {given!r}")
        sides = [self._mma.a, self._mma.b][:: -1 if self._swapped else 1]
        if multiply is None and (list(self._operands.values()) != sides or self._accumulators != 1):
            raise ValueError("with operands or accumulators of your own, give a `multiply`")
        if self._work.schedule.cuts_k and (start is not None or not self._accumulators):
            raise ValueError(
                "a schedule that cuts K can add up only the pipeline's accumulators, and not what `start` "
                "returns; use Schedule.per_tile, or Schedule.persistent with no cluster"
            )


def _check_is_given(k: Index) -> None:
    """Refuses a dynamic K that no parameter gives. The shapes of packed codes round it up."""
    function = IRBuilder.current().frames[0]
    known = (*function.args, *(size for buffer in function.buffer_map.values() for size in buffer.shape))
    if isinstance(k, Var) and not any(k.same_as(each) for each in known):
        raise ValueError(
            "no parameter gives the dynamic K; add one that is annotated with it, as in `k: K`, or make K a "
            "multiple, as in `256 * T.dynamic('steps')`"
        )
