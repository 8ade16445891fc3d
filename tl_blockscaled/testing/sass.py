"""Counts the instructions in disassembled SASS, such as `Kernel.sass`."""

import re
from collections import Counter

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;\n]*);")
_TARGET = re.compile(r"0x([0-9a-f]+)\s*$")


def count_opcodes(sass: str, modifiers: bool = False) -> Counter[str]:
    """How often each opcode occurs: "LDS", or with `modifiers` "LDS.64"."""
    opcodes = (match[2] for match in _instructions(sass))
    return Counter(opcode if modifiers else opcode.split(".")[0] for opcode in opcodes)


def main_loop(sass: str) -> str:
    """The instructions of the shortest loop that holds a tensor-core MMA."""
    instructions = _instructions(sass)
    positions, loops = {}, []
    for end, match in enumerate(instructions):
        # Each function's addresses start from zero again.
        positions[address := int(match[1], 16)] = end
        target = _TARGET.search(match[3]) if match[2].startswith("BRA") else None
        if target and int(target[1], 16) <= address:
            body = instructions[positions[int(target[1], 16)] : end + 1]
            # A wait's slow path lies past the kernel's end and jumps back, which only looks like a loop.
            if any("MMA" in each[2] for each in body) and not any(each[2] == "EXIT" for each in body):
                loops.append(body)
    if not loops:
        raise ValueError("no loop holds an MMA; the compiler unrolls a main loop of few turns")
    return "\n".join(match[0] for match in min(loops, key=len))


def _instructions(sass: str) -> list[re.Match[str]]:
    instructions = list(_INSTRUCTION.finditer(sass))
    if not instructions:
        raise ValueError("this text holds no SASS instruction; pass a compiled kernel's `sass`")
    return instructions
