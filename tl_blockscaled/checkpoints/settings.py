"""JSON files, read whatever their encoding, line ends and letter case."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .errors import fault, first_line

T = TypeVar("T")

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Settings:
    """A JSON object. A null counts as absent, and a value of the wrong type is an error naming the file."""

    file: Path
    values: dict[str, Any]

    @staticmethod
    def read(file: Path, text: str | bytes | None = None) -> "Settings":
        try:
            # Given bytes, `json` finds the encoding and drops a byte-order mark.
            values = json.loads(file.read_bytes() if text is None else text)
        except (ValueError, RecursionError) as error:
            raise fault(file, f"not valid JSON ({first_line(error)}); mend it or fetch it again") from None
        if not isinstance(values, dict):
            raise fault(file, "must hold a JSON object")
        return Settings(file, values)

    def raw(self, key: str) -> Any:
        if key in self.values:
            return self.values[key]
        return next((value for name, value in self.values.items() if name.lower() == key.lower()), None)

    def get(self, key: str, default: T) -> T:
        """The value, which must have the type of `default`."""
        value = self.raw(key)
        if value is not None and type(value) is not type(default):
            raise fault(self.file, f"{key!r} must be {_KINDS[type(default)]}, not {value!r:.60}")
        return default if value is None else value

    def word(self, key: str, default: str = "") -> str:
        return self.get(key, default).strip().lower()

    def names(self, key: str) -> list[str]:
        names: list[Any] = self.get(key, [])
        if not all(isinstance(name, str) for name in names):
            raise fault(self.file, f"{key!r} must be a list of strings, not {names!r:.60}")
        return names

    def section(self, key: str) -> "Settings":
        return Settings(self.file, self.get(key, {}))

    def sections(self) -> Iterator[tuple[str, "Settings"]]:
        return ((key, self.section(key)) for key in self.values)

    def without(self, *keys: str) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key.lower() not in keys}

    def __bool__(self) -> bool:
        return bool(self.values)
