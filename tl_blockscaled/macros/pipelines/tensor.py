"""One warp multiplies into tensor memory, while the tile's own threads finish the job before."""

from functools import partial
from typing import Any

import tilelang.language as T
from tvm import tirx

from ...atoms.tcgen05 import COLUMNS, LEAST_COLUMNS
from ...tiling.tensor_memory import TensorTile
from ...tiling.tile import WARPGROUP_THREADS
from ...toolchain import get_arch
from .. import instructions
from ..bits import WARP_LANES, variable
from ..instructions import wait_for_inputs
from ..jobs import Job, Jobs
from ..ring import Crew, RegisterBudget, Ring, alloc_ring
from ..source import importing
from ..tcgen05 import instructions as tcgen05
from ..tcgen05.product import TensorSums, load_sums, own_address, start_product
from ..team import Team
from .cuts import Exchange, alloc_exchange
from .producer import FIRST_TEAM_BARRIER, MOST_ACCUMULATORS_AS_LAUNCHED, ProducerPipeline
from .program import Program, State
from .rehearsal import nodes_of, rehearse

_ALLOCATED_BARRIER = 15
_REGISTERS = RegisterBudget(producer=56, consumer=208, helper=40)
_RESERVED_BYTES = 1024
"""An SM has this much more shared memory than one block can ask for."""
_STEP = "rehearsed_step"


class TensorPipeline(ProducerPipeline):
    """Has two rings. Stages go from the producers to the issuing warp, and sums from there to the consumers.

    The consumers take a whole accumulator to their registers and release it at once. So even where tensor
    memory has room for only one, the next job's products run during `finish`.
    """

    def __init__(self, program: Program) -> None:
        assert isinstance(program.tile, TensorTile)
        self._tile = tile = program.tile
        # Each accumulator starts where an allocation of its own could.
        self._sum_columns = max(tile.sum_columns, LEAST_COLUMNS)
        self._job_columns = program.accumulators * self._sum_columns
        self._slots = 2 if 2 * self._job_columns + tile.scale_columns <= COLUMNS else 1
        used = self._slots * self._job_columns + tile.scale_columns
        self._columns = 1 << (used - 1).bit_length()
        super().__init__(program)

    @staticmethod
    def suits(program: Program, jobs: Jobs) -> bool:
        """Tells whether each step only multiplies into the pipeline's accumulators, and nothing else does."""
        if not isinstance(program.tile, TensorTile) or not program.accumulators:
            return False
        if program.is_plain:
            return True
        if program.multiply is not None and (program.start is not None or not _only_multiplies(program)):
            return False
        pipeline = TensorPipeline(program)
        # A product in `start` or `finish` would wait for the columns that this pipeline holds.
        nodes = nodes_of(rehearse(partial(pipeline._emit, jobs, 1)).body)
        allocations = sum(_is_call(node, tcgen05.ALLOCATE) for node in nodes)
        return pipeline._columns <= COLUMNS and allocations == 1

    def _choose_crew(self) -> Crew:
        program, threads = self._program, self._tile.threads
        is_light = program.accumulators * self._tile.accumulators <= MOST_ACCUMULATORS_AS_LAUNCHED
        trades = threads > WARPGROUP_THREADS and not (is_light and program.start is None)
        return Crew(
            threads,
            _REGISTERS if trades else None,
            WARP_LANES if self._loads_by_tma() else WARPGROUP_THREADS,
            issuers=WARPGROUP_THREADS if trades else WARP_LANES,
        )

    @T.inline
    def _emit(self, jobs: Jobs, stages: int) -> None:
        program, crew = self._program, self._crew
        cluster = self._ranks if self._ranks > 1 else None
        with T.Kernel(jobs.blocks, threads=crew.threads, cluster_dims=cluster) as block:
            ring, sums = alloc_ring(stages, 1, crew), alloc_ring(self._slots, crew.consumers)
            exchange = alloc_exchange(program, block) if self._ranks > 1 else None
            slot = T.alloc_shared((self._slot_words(stages),), "int32")
            tiles = self._alloc_tiles(stages)
            # Columns that were held before this wait could be those that the kernel before still needs.
            wait_for_inputs(program.dependent_launch)
            sums.rewind()
            with importing(instructions.SOURCE), tcgen05.declare_tcgen05(self._tile.atom):
                ring.run(
                    jobs,
                    block,
                    crew,
                    partial(self._fill, ring, crew, tiles),
                    partial(self._finish, sums, slot, jobs, exchange),
                    issue=partial(self._issue, ring, sums, slot, tiles, jobs),
                )

    def _slot_words(self, stages: int) -> int:
        """Sizes the shared buffer that takes the address of the block's tensor memory.

        One word is enough for that. In clusters it is padded, so that no more blocks fit on an SM than can
        get their columns. A block without them would wait for another to end, which could be waiting for it.
        """
        if self._ranks == 1:
            return 1
        operands, arch = self._program.operands.values(), get_arch(self._tile.atom.archs[0])
        least = (arch.shared_bytes + _RESERVED_BYTES) // (COLUMNS // self._columns + 1)
        return max(1, (least - stages * sum(operand.tile.stage_bytes for operand in operands)) // 4)

    @T.inline
    def _issue(self, ring: Ring, sums: Ring, slot: Any, tiles: Any, jobs: Jobs) -> None:
        tcgen05.allocate(slot, self._columns)
        tensor_memory = self._await_columns(slot)
        for number in T.serial(jobs.count):
            job = jobs[number]
            turn = sums.wait_until_empty()
            for step in T.unroll(job.first_step, job.end_step, unroll_factor=1):
                stage = ring.wait_until_full()
                tcgen05.fence_after()
                if self._crew.producers > WARP_LANES:
                    T.fence_proxy_async()
                self._multiply(self._expect(ring, tiles, stage, job, step), tensor_memory, turn, job, step)
                tcgen05.commit(ring.empty[stage])
                ring.advance()
            tcgen05.commit(sums.full[turn])
            sums.advance()
        for _ in T.serial(self._slots):
            sums.wait_until_empty()
            sums.advance()
        tcgen05.fence_after()
        tcgen05.free(tensor_memory, self._columns)

    def _multiply(self, tiles: Any, tensor_memory: Any, turn: Any, job: Job, step: Any) -> None:
        program, tile = self._program, self._tile
        begun: set[int] = set()
        tidied: set[Any] = set()
        scales = tensor_memory + self._slots * self._job_columns

        def add(number: int, a: Any, b: Any) -> None:
            for operand in (a, b):
                if operand not in tidied:
                    operand.tidy_scales()
            sums = tensor_memory + turn * self._job_columns + number * self._sum_columns
            start_product(tile, a, b, sums, scales, True if number in begun else step > job.first_step)
            begun.add(number)
            tidied.update((a, b))

        state = State(tuple(TensorSums(tile, partial(add, n)) for n in range(program.accumulators)), ())
        program.step(program.role(Team(tile.threads)), tiles, job, step, state, None)

    @T.inline
    def _finish(self, sums: Ring, slot: Any, jobs: Jobs, exchange: Exchange | None, warp: Any) -> None:
        program, tile = self._program, self._tile
        role = program.role(Team(tile.threads, barrier=FIRST_TEAM_BARRIER if program.is_plain else None))
        own_sums = variable(own_address(tile, self._await_columns(slot), warp * WARP_LANES))
        for number in T.serial(jobs.count):
            job = jobs[number]
            state = program.begin(role, job)
            turn = sums.wait_until_full()
            tcgen05.fence_after()
            # A job with no steps keeps the zeros of its registers.
            if job.first_step < job.end_step:
                for n, acc in tuple(enumerate(state.accumulators)):
                    load_sums(tile, own_sums + turn * self._job_columns + n * self._sum_columns, acc.values)
                tcgen05.wait_for_loads()
            tcgen05.fence_before()
            sums.release(turn)
            sums.advance()
            state.settle()
            self._end(role, job, state, exchange, number)
        program.clear_rest(role, jobs, tile.threads)

    def _await_columns(self, slot: Any) -> Any:
        """Gives the address of the columns, once the issuing warp has them."""
        tcgen05.fence_before()
        T.evaluate(instructions.barrier_sync(_ALLOCATED_BARRIER, self._tile.threads + WARP_LANES))
        tcgen05.fence_after()
        return variable(tcgen05.allocated_address(slot))


def _only_multiplies(program: Program) -> bool:
    """Rehearses a step, to see if it is a plain list of products that leaves out no accumulator."""
    tile: Any = program.tile
    added: set[int] = set()

    def add(number: int, *_: Any) -> None:
        added.add(number)
        T.evaluate(T.call_extern("handle", _STEP))

    def emit(job: Job, step: Any) -> None:
        tiles = {name: operand.alloc_stages(1).at(0) for name, operand in program.operands.items()}
        program.trace_load(job, step, lambda name, _: tiles[name].expect(None))
        state = State(tuple(TensorSums(tile, partial(add, n)) for n in range(program.accumulators)), ())
        with T.attr(0, _STEP, 0):
            program.step(program.role(Team(tile.threads)), tiles, job, step, state, None)

    nodes = nodes_of(program.rehearse_step(emit).body)
    body = next(node.body for node in nodes if getattr(node, "attr_key", None) == _STEP)
    statements = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    are_products = all(_is_call(getattr(each, "value", None), _STEP) for each in statements)
    return are_products and len(added) == program.accumulators


def _is_call(node: Any, name: str) -> bool:
    return isinstance(node, tirx.Call) and any(getattr(each, "value", None) == name for each in node.args[:1])
