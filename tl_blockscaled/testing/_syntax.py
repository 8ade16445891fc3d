"""Parses the C++ that TileLang prints: a statement to a line, and expressions of integers and pointers."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

TYPE_BYTES = {
    **dict.fromkeys(("void", "char", "uchar", "int8_t", "uint8_t", "bool"), 1),
    **dict.fromkeys(("short", "ushort", "int16_t", "uint16_t"), 2),
    **dict.fromkeys(("int", "uint", "int32_t", "uint32_t", "float"), 4),
    **dict.fromkeys(("int64_t", "uint64_t"), 8),
}

_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_PRECEDENCE = {operator: level for level, names in enumerate(_LEVELS) for operator in names.split()}
_TOKEN = re.compile(r"[A-Za-z_]\w*(?:(?:::|\.)\w+)*|\d\w*|<<|>>|[<>=!]=|&&|\|\||\S")
_INTEGER = re.compile(r"(0x[0-9a-f]{1,16}|0|[1-9][0-9]{0,18})[ul]*", re.IGNORECASE)
_KERNEL = re.compile(r"__global__ void __launch_bounds__\(([1-9]\d{0,3})\b.*\{$")


class SourceError(ValueError):
    """Generated source that cannot be followed, or that does something no contract allows."""


@dataclass(frozen=True)
class Expression:
    """`kind` is "number", "name", "call", "cast", "unary", "binary", "index" or "select"."""

    kind: str
    text: str = ""
    operands: tuple["Expression", ...] = ()


@dataclass
class Statement:
    """One line. Where it opens a block, `body` is that block and `otherwise` its `else`."""

    line: int
    text: str
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)

    def walk(self) -> list["Statement"]:
        return [self, *(inner for child in self.body + self.otherwise for inner in child.walk())]


def parse_kernel(source: str) -> tuple[Statement, int]:
    """The one kernel in `source`, or of several the one with an MMA, and its threads."""
    lines = [line.strip() for line in source.splitlines()]
    starts = [(index, match) for index, line in enumerate(lines) if (match := _KERNEL.search(line))]
    if len(starts) > 1:
        ends = [index for index, _ in starts[1:]] + [len(lines)]
        bodies = ("".join(lines[index + 1 : end]) for (index, _), end in zip(starts, ends, strict=True))
        starts = [start for start, body in zip(starts, bodies, strict=True) if "_mma_" in body] or starts
    if len(starts) != 1:
        raise SourceError(f"expected the CUDA source of one kernel, and found {len(starts)} kernels")
    start, match = starts[0]
    kernel = Statement(start + 1, "{")
    blocks = [kernel.body]
    for number, text in enumerate(lines[start + 1 :], start + 2):
        if text.startswith("}"):
            blocks.pop()
            if not blocks:
                return kernel, int(match[1])
            if text == "} else {":
                blocks.append(blocks[-1][-1].otherwise)
            elif text.startswith("} else "):
                chained = Statement(number, text.removeprefix("} else "))
                blocks[-1][-1].otherwise.append(chained)
                blocks.append(chained.body)
        elif text:
            blocks[-1].append(statement := Statement(number, text))
            if text.endswith("{"):
                blocks.append(statement.body)
    raise SourceError("the source ends inside its kernel")


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    parser = _Parser(text)
    expression = parser.expression()
    parser.expect("")
    return expression


class _Parser:
    """Precedence climbing. The empty token is the end of the text."""

    def __init__(self, text: str) -> None:
        self._unread: list[str] = _TOKEN.findall(text)[::-1]

    def expression(self) -> Expression:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        chosen = self.expression()
        self.expect(":")
        return Expression("select", operands=(condition, chosen, self.expression()))

    def expect(self, token: str) -> None:
        if not self._accept(token):
            raise SourceError(f"expected {_quote(token)} and found {_quote(self._peek())}")

    def _binary(self, level: int) -> Expression:
        left = self._unary()
        while _PRECEDENCE.get(self._peek(), -1) >= level:
            operator = self._take()
            left = Expression("binary", operator, (left, self._binary(_PRECEDENCE[operator] + 1)))
        return left

    def _unary(self) -> Expression:
        if self._peek() in ("-", "!", "~", "*", "&"):
            return Expression("unary", self._take(), (self._unary(),))
        if self._peek() == "(" and self._peek(1) in ("const", *TYPE_BYTES):
            self._take()
            return Expression("cast", self._type(")"), (self._unary(),))
        operand = self._primary()
        while self._accept("["):
            operand = Expression("index", operands=(operand, self.expression()))
            self.expect("]")
        return operand

    def _primary(self) -> Expression:
        token = self._take()
        if token == "(":
            inner = self.expression()
            self.expect(")")
            return inner
        if number := _INTEGER.fullmatch(token):
            return Expression("number", number[1])
        if token in ("static_cast", "reinterpret_cast"):
            self.expect("<")
            return Expression("cast", self._type(">"), (self._primary(),))
        if not token[:1].isidentifier():
            raise SourceError(f"expected an integer or a pointer and found {_quote(token)}")
        if token.startswith("tl::") and self._accept("<"):
            while self._take() not in (">", ""):
                pass
        if not self._accept("("):
            return Expression("name", token)
        arguments: list[Expression] = []
        while not self._accept(")"):
            if arguments:
                self.expect(",")
            arguments.append(self.expression())
        return Expression("call", token, tuple(arguments))

    def _type(self, closer: str) -> str:
        self._accept("const")
        name = self._take()
        if name not in TYPE_BYTES:
            raise SourceError(f"cannot follow a cast to {_quote(name)}")
        name += "*" * self._accept("*")
        self.expect(closer)
        return name

    def _peek(self, ahead: int = 0) -> str:
        return self._unread[-1 - ahead] if ahead < len(self._unread) else ""

    def _take(self) -> str:
        return self._unread.pop() if self._unread else ""

    def _accept(self, token: str) -> bool:
        found = self._peek() == token
        if found:
            self._take()
        return found


def _quote(token: str) -> str:
    return repr(token) if token else "the end of the statement"
