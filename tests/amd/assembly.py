"""Reads clang's assembly."""

import re
from collections import Counter


def scaled_mfmas(assembly):
    """The cbsz, blgp, A's scale byte and B's of each scaled MFMA. The assembler leaves out what is zero."""
    found = []
    for line in re.findall(r"^\tv_mfma_scale_f32_16x16x128_f8f6f4 .*", assembly, re.MULTILINE):
        fields = {"cbsz": "0", "blgp": "0", "op_sel": "[0,0,0]"} | dict(
            re.findall(r"(\w+):(\[.*?\]|\d\b(?!\]))", line)
        )
        low, high = (list(map(int, re.findall(r"\d", fields[name]))) for name in ("op_sel", "op_sel_hi"))
        found.append((int(fields["cbsz"]), int(fields["blgp"]), low[0] + 2 * high[0], low[1] + 2 * high[1]))
    return found


def count_main_loop(assembly):
    """Counts the opcodes of the shortest loop that holds an MMA."""
    labels = re.findall(r"^(\.LBB\w+):", assembly, re.MULTILINE)
    loops = (re.search(rf"(?ms)^{label}:.*branch\w* {label}$", assembly) for label in labels)
    loop = min((each[0] for each in loops if each and re.search("v_mfma|v_wmma", each[0])), key=len)
    return Counter(re.findall(r"^\t(\w+)", loop, re.MULTILINE))


def assert_no_scratch(kernel):
    assert kernel.resources.spill_bytes == 0
    assert "\tscratch_" not in kernel.assembly
