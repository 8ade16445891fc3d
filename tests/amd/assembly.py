"""Reads clang's assembly."""

import re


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


def assert_no_scratch(kernel):
    assert kernel.resources.spill_bytes == 0
    assert "\tscratch_" not in kernel.assembly
