"""The public interface: what public_api.txt pins, what the code has, and the page that lists it.

A line of that file is `module:name(parameters)`. No command rewrites it: to publish a name, add its line.
"""

import importlib
import inspect
from itertools import groupby
from pathlib import Path
from typing import Any

PINS = Path(__file__).with_name("public_api.txt")

_HEAD = """# API

What this page lists is public, and keeps working. Any other module, name or member is private, with or
without an underscore, and so is the constructor of a class that is listed without parameters.
`help(name)` has the whole description, and [the command line](cli.md) has its own page.

`maint/run python -m maint.tables` writes this page from the code and `maint/public_api.txt`.
"""


def pinned() -> list[str]:
    return PINS.read_text(encoding="utf-8").splitlines()


def parse(pin: str) -> tuple[str, str]:
    """A module, and a name in it such as "Tile.issues"."""
    module, _, name = pin.partition("(")[0].partition(":")
    return module, name


def as_in_the_code(pin: str) -> str:
    module, name = parse(pin)
    found = _find(module, name)
    return f"{module}:{name}{_parameters(found) if '(' in pin else ''}"


def page() -> str:
    parts, homes = [_HEAD], {}
    for module, pins in groupby(pinned(), lambda pin: parse(pin)[0]):
        parts.append(f"\n## `{module}`\n\n{_summary(importlib.import_module(module))}\n\n")
        for name, (own, *members) in groupby(pins, lambda pin: parse(pin)[1].partition(".")[0]):
            found = _find(module, name)
            home = homes.setdefault((name, id(found)), module)
            parts.append(_item(own) if home == module else f"- `{name}`: The same as `{home}.{name}`.\n")
            if attributes := [f"`{parse(pin)[1].partition('.')[2]}`" for pin in members if "(" not in pin]:
                parts.append(f"  - Attributes: {', '.join(attributes)}\n")
            parts += [f"  {_item(pin)}" for pin in members if "(" in pin]
    return "".join(parts)


def _item(pin: str) -> str:
    summary = _summary(_find(*parse(pin)))
    return f"- `{pin.partition(':')[2]}`{': ' if summary else ''}{summary}\n"


def _find(module: str, name: str) -> Any:
    """An attribute that only instances have is None."""
    owner, _, member = name.partition(".")
    found = getattr(importlib.import_module(module), owner)
    if not member:
        return found
    if hasattr(found, member):
        return getattr(found, member)
    if any(member in _instance_attributes(each) for each in found.__mro__):
        return None
    raise AttributeError(f"{module}.{owner} has no {member}")


def _instance_attributes(kind: type) -> set[str]:
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    return {*inspect.get_annotations(kind), *(code.co_names if code else ())}


def _function(found: Any) -> Any:
    """What `T.macro` or `T.inline` wraps."""
    return getattr(found, "orig_func", getattr(found, "_func", found))


def _parameters(found: Any) -> str:
    """Names, kinds and defaults. Annotations print differently from one Python to the next."""
    signature = inspect.signature(found.__init__ if inspect.isclass(found) else _function(found))
    parameters = [
        each.replace(
            annotation=each.empty,
            default=_Text(each.default) if each.default is not each.empty else each.empty,
        )
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


class _Text:
    """A default that prints with no address."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return getattr(self._value, "__name__", None) or repr(self._value).replace("<factory>", "...")


def _summary(found: Any) -> str:
    """The first paragraph of its own docstring."""
    found = _function(found)
    is_described = inspect.ismodule(found) or inspect.isclass(found) or inspect.isroutine(found)
    text = inspect.cleandoc(found.__doc__ or "") if is_described else ""
    is_generated = inspect.isclass(found) and text.startswith(f"{found.__name__}(")
    return "" if is_generated else " ".join(text.partition("\n\n")[0].split())
