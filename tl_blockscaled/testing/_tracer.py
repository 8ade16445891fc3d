"""Runs a kernel's loops, branches and index arithmetic for all the threads of one block at once.

_trace.py and _tensor_trace.py each add the instructions of one kind of tensor core.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ._syntax import TYPE_BYTES, Expression, SourceError, Statement, parse_expression, parse_kernel
from ._values import Integers, Pointer, Value, constant, evaluate, integers
from ._variables import ASSIGNMENT, Variables

BUFFER = re.compile(r"\b(\w+) (\w+)\[\d*\];$|^(void)\* (\w+) =")

_MOST_STATEMENTS = 10_000_000
_MOST_TURNS = 10_000
_FOR = re.compile(r"for \(\w+ (\w+) = (.+); \1 < (.+); \+\+\1\) \{")
_IF = re.compile(r"if \((.+)\) \{")
_BREAK = re.compile(r"if \((.+)\) \{ break; \}")
_SCALAR = re.compile(r"\w+ (\w+) = (.+);")

Values = Mapping[str, int | Sequence[int]]
AnyMma = TypeVar("AnyMma")


def by_product(
    turns: list[list[AnyMma]], product_of: Callable[[AnyMma], Hashable]
) -> list[list[list[AnyMma]]]:
    """Gives the turns of each product, in the order in which the products first run."""
    products: dict[Hashable, dict[int, list[AnyMma]]] = {}
    for number, turn in enumerate(turns):
        for mma in turn:
            products.setdefault(product_of(mma), {}).setdefault(number, []).append(mma)
    return [list(each.values()) for each in products.values()]


def check_roles(sources: Iterable[tuple[int, str, str]]) -> None:
    """Takes each read's line, buffer and role. Offsets alone would not show a read of the wrong buffer."""
    roles: dict[str, str] = {}
    for line, buffer, role in sources:
        if roles.setdefault(buffer, role) != role:
            raise SourceError(f"line {line}: {buffer} supplies both {roles[buffer]} and {role}")


class Tracer(ABC):
    def __init__(self, source: str, values: Values) -> None:
        self.kernel, threads = parse_kernel(source)
        self._threads = np.arange(threads)
        """Those that reach the statement at hand."""
        self._names: dict[str, Value | str] = {f"blockIdx.{axis}": 0 for axis in "xyz"}
        self._names |= {
            name: _items(name, value) if np.ndim(value) else value for name, value in values.items()
        }
        self._variables = Variables(threads)
        matches = (ASSIGNMENT.fullmatch(statement.text) for statement in self.kernel.walk())
        self._mutable = {match[1] for match in matches if match}

    def run(self, statements: list[Statement]) -> None:
        for statement in statements:
            try:
                self._run(statement)
            except RecursionError:
                raise SourceError(
                    f"line {statement.line}: this refers to itself, or nests too deeply"
                ) from None
            except SourceError as error:
                if str(error).startswith("line "):
                    raise
                raise SourceError(f"line {statement.line}: {error}, in `{statement.text[:160]}`") from None

    @abstractmethod
    def _matters(self, text: str) -> bool:
        """Tells whether a statement feeds or is an MMA. A block that holds one has to be followed."""

    @abstractmethod
    def _follow(self, statement: Statement) -> None:
        """Takes each statement that neither opens a block nor sets an integer variable."""

    def _run(self, statement: Statement) -> None:
        text = statement.text
        if text.endswith("{"):
            self._run_block(statement)
        elif not self._variables.run(text, self._threads, self._integers):
            if match := BUFFER.search(text):
                element, name = filter(None, match.groups())
                self._names[name] = Pointer(name, 0, TYPE_BYTES.get(element, 0))
            elif (match := _SCALAR.fullmatch(text)) and match[1] not in self._mutable:
                self._names[match[1]] = match[2]  # Parsed if it is ever needed: many are floats or vectors.
            self._follow(statement)

    def _run_block(self, block: Statement) -> None:
        if any(self._matters(statement.text) for statement in block.walk()):
            self._enter(block)
        elif assigned := self._variables.assigned_by(block):
            everyone = self._threads
            try:
                self._enter(block)
            except SourceError as error:
                self._threads = everyone
                for name in assigned:
                    self._variables.forget(name, error)

    def _enter(self, block: Statement) -> None:
        if match := _FOR.fullmatch(block.text):
            start, stop = (self._constant(parse_expression(match[i]), "a loop bound") for i in (2, 3))
            if (stop - start) * len(block.walk()) > _MOST_STATEMENTS:
                raise SourceError(
                    f"a loop of {stop - start:,} turns is too long to follow; use smaller sizes"
                )
            for index in range(start, stop):
                self._names[match[1]] = index
                self.run(block.body)
        elif match := _IF.fullmatch(block.text):
            everyone, taken = self._threads, self._integers(match[1]) != 0
            for self._threads, branch in ((everyone[taken], block.body), (everyone[~taken], block.otherwise)):
                if len(self._threads):
                    self.run(branch)
            self._threads = everyone
        elif block.text == "while (1) {" and block.body and (match := _BREAK.fullmatch(block.body[0].text)):
            for _ in range(_MOST_TURNS):
                if self._constant(parse_expression(match[1]), "the end of a loop"):
                    return
                self.run(block.body[1:])
            raise SourceError("this loop does not end")
        elif block.text == "{":
            self.run(block.body)
        else:
            raise SourceError("cannot follow this kind of block")

    def _value(self, expression: Expression) -> Value:
        return evaluate(expression, self._look_up)

    def _look_up(self, name: str) -> Value:
        if name == "threadIdx.x":
            return self._threads
        if name in self._variables:
            return self._variables.read(name, self._threads)
        if name not in self._names:
            raise SourceError(f"the value of {name} is unknown; give it as values={{{name!r}: ...}}")
        value = self._names[name]
        return self._value(parse_expression(value)) if isinstance(value, str) else value

    def _integers(self, text: str) -> Integers:
        return self._per_thread(self._value(parse_expression(text)))

    def _per_thread(self, value: Value) -> Integers:
        return np.broadcast_to(integers(value), self._threads.shape)

    def _constant(self, expression: Expression, what: str) -> int:
        return constant(self._value(expression), what)

    def _pointer(self, expression: Expression) -> Pointer:
        if not isinstance(value := self._value(expression), Pointer):
            raise SourceError("expected a pointer")
        return value


def _items(name: str, values: Any) -> Callable[[int], int]:
    def item(index: int) -> int:
        if not 0 <= index < len(values):
            raise SourceError(f"{name} has no item {index}")
        return int(values[index])

    return item
