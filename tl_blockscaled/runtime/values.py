"""Writes the package's frozen values as JSON and reads them back. Equal values give equal text."""

import dataclasses
import importlib
import numbers
from typing import Any

import torch

from ..formats import FORMATS, Format

_PACKAGE = __name__.partition(".")[0]


def encode(value: Any) -> Any:
    if value is None or isinstance(value, bool | str | float):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Format) and FORMATS.get(value.name) == value:
        return {"format": value.name}
    kind, names = type(value), _field_names(type(value))
    if names is None and isinstance(value, tuple):
        return [*map(encode, value)]
    package, _, module = kind.__module__.partition(".")
    if names is None or package != _PACKAGE:
        raise TypeError(f"a kernel is built from {_PACKAGE}'s own values, and a {kind.__name__} is not one")
    return {
        "class": f"{module}:{kind.__name__}",
        "of": {name: encode(getattr(value, name)) for name in names},
    }


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode, data))
    if not isinstance(data, dict):
        return data
    if "format" in data:
        return FORMATS[data["format"]]
    if "dtype" in data and isinstance(dtype := getattr(torch, data["dtype"]), torch.dtype):
        return dtype
    if _field_names(kind := own_name(data["class"])) is None:
        raise ValueError(f"{data['class']!r} is not a class of values")
    return kind(**{name: decode(field) for name, field in data["of"].items()})


def own_name(path: str) -> Any:
    """Finds "module:name" in this package. What a module has only imported does not count."""
    module, _, name = path.partition(":")
    found = getattr(importlib.import_module(f"{_PACKAGE}.{module}"), name)
    if getattr(found, "__module__", "").partition(".")[0] != _PACKAGE:
        raise ValueError(f"{path!r} is not defined in {_PACKAGE}")
    return found


def brief(value: Any) -> str:
    """Describes a value for a message, without the fields that are unset."""
    names = _field_names(type(value))
    if names is None or type(value).__str__ is not object.__str__:
        return str(value).removeprefix("torch.")
    fields = (f"{name}={brief(field)}" for name in names if (field := getattr(value, name)))
    return f"({', '.join(fields)})"


def _field_names(kind: Any) -> tuple[str, ...] | None:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None)
