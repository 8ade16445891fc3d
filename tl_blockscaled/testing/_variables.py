"""Follows the integers that a kernel assigns to, such as its place in a ring of stages."""

import re
from collections.abc import Callable

import numpy as np

from ._syntax import SourceError, Statement
from ._values import Integers

_DECLARATION = re.compile(r"(?:int|bool) (\w+)(?:\[(\d{1,4})\]| = (.+));")
ASSIGNMENT = re.compile(r"(\w+)(?:\[(.*?)\])? = (.+);")
_FILL = re.compile(r"\*\(int[24]\*\)\((\w+) \+ (\d+)\) = make_int[24]\(([\w, ]+)\);")


class Variables:
    """Each is evaluated where it is assigned, for the threads that get there. A scalar is item 0."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._items: dict[str, list[Integers | SourceError]] = {}
        self._arrays: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._items

    def assigned_by(self, block: Statement) -> set[str]:
        matches = (ASSIGNMENT.fullmatch(statement.text) for statement in block.walk())
        return {match[1] for match in matches if match and match[1] in self}

    def run(self, text: str, threads: Integers, evaluate: Callable[[str], Integers]) -> bool:
        """Whether the statement declares or assigns to one. What fails is an error only once it is read."""
        if (match := _FILL.fullmatch(text)) and match[1] in self:
            parts = enumerate(match[3].split(", "), int(match[2]))
            return all(self.run(f"{match[1]}[{item}] = {value};", threads, evaluate) for item, value in parts)
        if match := _DECLARATION.fullmatch(text):
            name, size, value = match.groups()
            self._items[name] = [SourceError(f"{name} is read before it is set")] * int(size or 1)
            if size:
                self._arrays.add(name)
                return True
            index = None
        elif (match := ASSIGNMENT.fullmatch(text)) and match[1] in self:
            name, index, value = match.groups()
        else:
            return False
        if not (index or "0").isdecimal() or int(index or 0) >= len(self._items[name]):
            self.forget(name, SourceError(f"cannot follow {name}[{index}]"))
            return True
        items, item = self._items[name], int(index or 0)
        try:
            values = evaluate(value)
        except SourceError as error:
            items[item] = error
            return True
        if isinstance(items[item], SourceError):
            items[item] = np.zeros(self._threads, dtype=np.int64)
        items[item][threads] = values  # type: ignore[index]
        return True

    def forget(self, name: str, why: SourceError) -> None:
        self._items[name] = [why] * len(self._items[name])

    def read(self, name: str, threads: Integers) -> Integers | Callable[[int], Integers]:
        """A scalar's values, or a function that gives those of an array's item."""

        def item(index: int) -> Integers:
            if not 0 <= index < len(self._items[name]):
                raise SourceError(f"{name} has no item {index}")
            if isinstance(values := self._items[name][index], SourceError):
                raise values
            return values[threads]

        return item if name in self._arrays else item(0)
