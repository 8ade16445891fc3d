"""Finds the variables of a generated SM120 GEMM by what they do, so that no test depends on their names."""

import re

_MMA = re.compile(r"^ *(?:tl::sm120_mma_sync|bs_mma_)\S*[^(]*\((.*)\);$", re.MULTILINE)
_INDEXED = re.compile(r"(\w+)(?: \+ \d+\)|\[\d+\])")


def named_by_role(source):
    """The same source, with these names:

    ACC is the accumulator. A_REGS0 and A_WORDS0 hold A's codes and scale words for the first K step, and
    A_REGS1 and A_WORDS1 for the next. They are read from A_CODES and A_SCALES in shared memory. B's are
    alike. STEP counts the loop around the MMAs.
    """
    roles, mmas = {}, list(_MMA.finditer(source))
    uses = [_INDEXED.findall(mma[1]) for mma in mmas]
    roles[uses[0][0]] = "ACC"
    for side, codes, words in (("A", 1, -2), ("B", 2, -1)):
        for role, position, buffer in (("REGS", codes, "CODES"), ("WORDS", words, "SCALES")):
            names = list(dict.fromkeys(use[position] for use in uses))
            roles |= {name: f"{side}_{role}{number}" for number, name in enumerate(names)}
            load = re.search(rf"^(?=.*\b{names[0]}\[0\]).*?\*\)(\w+)\)\[", source, re.MULTILINE)
            roles[load[1]] = f"{side}_{buffer}"
    indent = len(mmas[0][0]) - len(mmas[0][0].lstrip())
    *_, step = re.findall(rf"^ {{0,{indent - 1}}}for \(int (\w+) =", source[: mmas[0].start()], re.MULTILINE)
    return renamed(source, roles | {step: "STEP"})


def renamed(source, names):
    return re.sub(r"\b\w+\b", lambda word: names.get(word[0], word[0]), source)


def planting(pattern, replacement, count=0):
    """An edit of the source as `named_by_role` gives it. The pattern must be found."""

    def edit(source):
        planted, found = re.subn(pattern, replacement, named_by_role(source), count=count)
        assert found, f"the source has no {pattern}"
        return planted

    return edit


FULL_WAIT = r"\w+\[.*\]\.wait\(.*;(?=(?:\n(?!.*\.wait\().*)*?\n.*ldmatrix)"
"""The consumers' wait for a stage: the last before they read it."""
EMPTY_WAIT = r"\w+\[.*\]\.wait\(.*;(?=(?:\n(?!.*\.wait\().*)*?\n.*tma_load)"
"""The producer's wait: the last before it loads."""
RELEASE = r"tl::fence_proxy_async\(\);\s*\w+\[.*\]\.arrive\(\);"
