"""Rewrites asm statements as C++. A model sees an instruction's text and operands, never its wrapper."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .errors import NoModel

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_ASM = re.compile(
    rf"{_STRING}|\b(?:asm|__asm__|__asm)\b(?:\s*(?:volatile|__volatile__|inline)\b)*\s*(?P<open>\()"
)
_TOKEN = re.compile(rf"{_STRING}|'(?:[^'\\]|\\.)*'|::|[^\s]")
_LINE_MARKER = re.compile(r'^# \d+ ".*$', re.MULTILINE)
_STATEMENT = re.compile(
    r"[\s{};]*(?:(?P<label>[\w$%=]+)\s*:(?!:)"
    r"|(?:@(?P<guard>!?[\w%]+)\s+)?(?P<opcode>[\w.:]+)(?P<operands>[^;]*)(?:;|$))"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_SPECIAL_REGISTERS = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_SPECIAL_REGISTERS |= {
    "laneid": "emu::lane_index()",
    "clusterid": "emu::cluster_position()",
    "nclusterid": "emu::cluster_grid()",
    "cluster_ctaid": "emu::position_in_cluster()",
    "cluster_nctaid": "emu::cluster_shape()",
    "cluster_ctarank": "emu::cluster_rank()",
    "cluster_nctarank": "emu::cluster_ranks()",
}


class Operands:
    """An instruction's operands as C++ expressions of type `Reg`."""

    def __init__(self, text: str, value_of: Callable[[str], str]) -> None:
        self.texts: list[str] = [each.strip() for each in _OPERAND.findall(text)]
        self._value_of = value_of
        self.before: list[str] = []
        self.after: list[str] = []

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> str:
        (only,) = self.items(index)
        return only

    def items(self, index: int) -> list[str]:
        """The members of `{a, b}`, `[map, {x, y}]` or `value|predicate`."""
        return [
            self._value_of(each) for each in re.split(r"[,|]", re.sub(r"[][{}\s]", "", self.texts[index]))
        ]

    def array(self, index: int, length: int | None = None, written: bool = False) -> str:
        items, name = self.items(index), f"emu_vector{index}"
        if length not in (None, len(items)):
            raise ValueError(f"operand {index + 1} has {len(items)} registers, not {length}")
        self.before.append(
            f"emu::Reg {name}[{len(items)}]{'' if written else ' = {' + ', '.join(items) + '}'};"
        )
        if written:
            self.after += [f"{item} = {name}[{position}];" for position, item in enumerate(items)]
        return name

    def places(self, index: int, length: int) -> str:
        """The addresses of a vector's registers, for an instruction that still uses them after it issues."""
        items, name = self.items(index), f"emu_places{index}"
        if length != len(items):
            raise ValueError(f"operand {index + 1} has {len(items)} registers, not {length}")
        self.before.append(f"const void *{name}[] = {{{', '.join(f'&{each}' for each in items)}}};")
        return name


Model = Callable[[str, Operands], str]
"""From an opcode and its operands to C++ statements."""


@dataclass(frozen=True)
class Asm:
    """One asm statement, and where it lies in its source."""

    start: int
    end: int
    text: str
    outputs: Sequence[tuple[str, str]]
    """A constraint and an expression for each."""
    inputs: Sequence[tuple[str, str]]

    @property
    def opcodes(self) -> list[str]:
        return [each["opcode"] for each in self._statements() if each["opcode"]]

    def translate(self, model: Model) -> str:
        """One C++ statement, short of its semicolon."""
        declared = self._declared()
        lines = [f"[[maybe_unused]] emu::Reg {name} = 0;" for name in declared.values()]
        for statement in self._statements():
            if statement["label"]:
                lines.append(f"{self._label(statement['label'])}:;")
            elif not statement["opcode"].startswith(".reg."):
                lines.append(self._instruction(statement, declared, model))
        body, before, after = " ".join(lines), [], []
        for number, (constraint, expression) in enumerate([*self.outputs, *self.inputs]):
            name, is_output = f"emu_{number}", number < len(self.outputs)
            if re.search(rf"&{name}\b", body):
                before.append(f"auto &&{name} = {expression};")
            # A statement that only pins its registers, as a compiler's fence does, touches none of them.
            elif re.search(rf"\b{name}\b", body):
                value = "0" if constraint.startswith("=") else f"emu::to_register({expression})"
                before.append(f"emu::Reg {name} = {value};")
                after += [f"emu::from_register({expression}, {name});"] * is_output
        return f"do {{ {' '.join([*before, body, *after])} }} while (0)"

    def _statements(self) -> Iterator[re.Match[str]]:
        # Comments go, and so does space between the parts of an opcode.
        return _STATEMENT.finditer(re.sub(r"//.*|/\*[\s\S]*?\*/|\s+(?=\.[A-Za-z])", "", self.text))

    def _declared(self) -> dict[str, str]:
        names = ["_"]
        for statement in self._statements():
            if (statement["opcode"] or "").startswith(".reg."):
                for name, count in re.findall(
                    r"(?<![.\w])%*([A-Za-z_$][\w$]*)(?:<(\d+)>)?", statement["operands"]
                ):
                    names += [f"{name}{number}" for number in range(int(count))] if count else [name]
        return {name: f"emu_local{number}" for number, name in enumerate(names)}

    def _label(self, name: str) -> str:
        return f"emu_{self.start}_{re.sub(r'[^A-Za-z0-9]', '_', name.strip())}"

    def _instruction(self, statement: re.Match[str], declared: dict[str, str], model: Model) -> str:
        opcode = statement["opcode"]
        operands = Operands(statement["operands"], lambda text: _value_of(text, declared))
        try:
            jumps = opcode.split(".")[0] == "bra"
            body = f"goto {self._label(statement['operands'])};" if jumps else model(opcode, operands)
        except (ValueError, IndexError) as error:
            raise NoModel.of(
                f"{opcode} with the operands {' '.join(statement['operands'].split())}"
            ) from error
        guard = f"if ({_value_of(statement['guard'], declared)}) " if statement["guard"] else ""
        return f"{guard}{{ {' '.join([*operands.before, body, *operands.after])} }}"


def replace_asm(source: str, replacement: Callable[[Asm], str | None]) -> str:
    """Preprocessed `source` with each asm statement replaced, unless `replacement` gives None."""
    parts, done = [], 0
    for match in _ASM.finditer(source):
        if match["open"] and match.start() >= done:
            asm = _parse(source, match.start(), match.end())
            if (text := replacement(asm)) is not None:
                parts += [source[done : asm.start], text, "\n" * source.count("\n", asm.start, asm.end)]
                done = asm.end
    return "".join([*parts, source[done:]])


def _parse(source: str, start: int, opened: int) -> Asm:
    sections: list[list[tuple[str, str]]] = [[]]
    depth, strings, text, expression_start, position = 0, "", "", 0, opened
    while token := _TOKEN.search(source, position):
        position = token.end()
        if marker := _LINE_MARKER.match(source, token.start()):
            position = marker.end()
        elif token[0] == "(":
            depth += 1
            expression_start = position if depth == 1 else expression_start
        elif token[0] == ")" and depth:
            depth -= 1
            if not depth:
                expression = _LINE_MARKER.sub("", source[expression_start : token.start()])
                sections[-1].append((strings, " ".join(expression.split())))
                strings = ""
        elif token[0] == ")":
            break
        elif not depth and token[0].startswith('"'):
            if len(sections) == 1:
                text += token[0][1:-1].encode().decode("unicode_escape")
            else:
                strings += token[0][1:-1]
        elif not depth and token[0].startswith(":"):
            sections += [[] for _ in token[0]]
    sections += [[], []]
    return Asm(start, position, text, outputs=sections[1], inputs=sections[2])


def _value_of(text: str, declared: dict[str, str]) -> str:
    if text.startswith("!"):
        return f"emu::Reg(!{_value_of(text[1:], declared)})"
    if "+" in text:
        return f"({' + '.join(_value_of(term, declared) for term in text.split('+'))})"
    if re.fullmatch(r"%\d+", text):
        return f"emu_{text[1:]}"
    name, _, axis = text.lstrip("%").partition(".")
    if name in declared and not axis:
        return declared[name]
    if name in _SPECIAL_REGISTERS:
        return f"emu::Reg({_SPECIAL_REGISTERS[name]}{axis and f'.{axis}'})"
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return f"emu::Reg(0x{text[2:]})"
    return f"emu::Reg({int(text.removesuffix('U'), 0) % 2**64}ull)"
