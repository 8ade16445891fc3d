"""Reads the contract of selectors or descriptors back out of generated CUDA."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ..tiling import Issue, OperandUse
from ..toolchain import Kernel, Lowered, get_arch
from ._syntax import SourceError
from ._tensor_trace import tensor_issues, tensor_products, uses_tensor_memory
from ._trace import Mma, MmaOperand, trace
from ._tracer import Values, by_product, check_roles
from ._values import Pointer, Widened


def parse_issues(
    program: Lowered | Kernel | str, values: Values | None = None, *, product: int | None = None
) -> list[Issue]:
    """The MMAs of one turn of a kernel's main loop, to compare with `Tile.issues()`.

    Every address is evaluated for every thread of the first block, in every turn. A turn that differs from
    the first by more than its stage's place in shared memory is a `SourceError`. `values` gives dynamic sizes
    that a loop or an address needs, another block, or a parameter's integers:
    `{"m": 300, "blockIdx.x": 2, "Counts": [100, 200]}`.

    Of several products, each gives its own list, and they are joined in the order in which they first run.
    `product` picks one. On SM100 an issue holds the MMA's descriptors and scale ids.
    """
    if not isinstance(program, Lowered | Kernel | str):
        raise TypeError(f"expected CUDA source or lower(func, arch), not {type(program).__name__}")
    if not isinstance(program, str) and get_arch(program.arch).is_amd:
        raise ValueError(f"parse_issues reads CUDA, not HIP for {program.arch}; use emulate.build")
    source = program if isinstance(program, str) else program.source
    if uses_tensor_memory(source):
        return _joined(tensor_products(source, values or {}), product, tensor_issues)
    return _joined(by_product(trace(source, values or {}), _product_of), product, _repeated)


def _joined(products: list[Any], product: int | None, issues_of: Callable[[Any], list[Any]]) -> list[Issue]:
    """Gives the issues of one product, or else of all of them."""
    if not products:
        raise SourceError("the kernel runs no block-scaled MMA")
    if product is not None and product not in range(len(products)):
        raise ValueError(
            f"the kernel has {len(products)} products, counted from 0, and no product {product!r}"
        )
    chosen = products if product is None else [products[product]]
    return [issue for turns in chosen for issue in issues_of(turns)]


def _product_of(mma: Mma) -> tuple[str, ...]:
    """A product has its own accumulator, or its own operands."""
    return mma.accumulator[0], *(
        each.codes[0].address.buffer if each.codes else "" for each in (mma.a, mma.b)
    )


def _repeated(turns: list[list[Mma]]) -> list[Issue]:
    """Gives the issues that all turns of a product must have."""
    first = _issues(turns[0], turns[0])
    for number, turn in enumerate(turns[1:], 1):
        if len(turn) != len(first):
            raise SourceError(f"line {turn[0].line}: turn {number} has {len(turn)} MMAs, not {len(first)}")
        for mma, issue, expected in zip(turn, _issues(turn, turns[0]), first, strict=True):
            if issue != expected:
                raise SourceError(
                    f"line {mma.line}: this MMA or its loads differ between turns 0 and {number}"
                )
    return first


def _issues(turn: list[Mma], first_turn: list[Mma]) -> list[Issue]:
    check_roles(_sources(turn))
    a_stage, b_stage = _stage(turn[0].a, first_turn[0].a), _stage(turn[0].b, first_turn[0].b)
    issues = []
    steps: Counter[tuple[str, int]] = Counter()
    for mma in turn:
        uses = _use(mma.a, *a_stage), _use(mma.b, *b_stage)
        issues.append(Issue(steps[mma.accumulator], mma.accumulator[1], *uses, mma.instruction))
        steps[mma.accumulator] += 1
    return issues


def _stage(operand: MmaOperand, first: MmaOperand) -> tuple[int, int]:
    """How far the codes and the scales of a turn lie beyond those of the first."""
    if operand.scales is None or first.scales is None:
        return 0, 0
    return (
        operand.codes[0].address.offset[0] - first.codes[0].address.offset[0],
        operand.scales.address.offset[0] - first.scales.address.offset[0],
    )


def _use(operand: MmaOperand, codes_stage: int, scales_stage: int) -> OperandUse:
    return OperandUse(
        operand.register,
        operand.word,
        operand.byte_id,
        operand.thread_id,
        code_offsets=tuple(_offsets(register.address, codes_stage) for register in operand.codes),
        scale_offsets=() if operand.scales is None else _offsets(operand.scales.address, scales_stage),
        code_end_offsets=tuple(
            _offsets(each.end, codes_stage) for each in operand.codes if isinstance(each, Widened)
        ),
    )


def _offsets(pointer: Pointer, stage: int) -> tuple[int, ...]:
    return tuple((pointer.offset - stage).tolist())


def _sources(turn: list[Mma]) -> Iterator[tuple[int, str, str]]:
    for mma in turn:
        for side, operand in (("A", mma.a), ("B", mma.b)):
            for part, loaded in (*(("codes", codes) for codes in operand.codes), ("scales", operand.scales)):
                if loaded is not None:
                    yield mma.line, loaded.address.buffer, f"{side}'s {part}"
