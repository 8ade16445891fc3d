"""`maint/replay` tells a change of names from a change of instructions or of a choice."""

from maint import replay

SASS = """
        /*0000*/                   LDSM.16.M88.4 R4, [R2] ;      /* 0x000000000204783b */
        /*0010*/              @!P0 BRA 0x0 ;                     /* 0xfffffffc00f88947 */
"""


def call(choice="64x64x256", source="int i;", assembly=SASS):
    return {"choice": choice, "kernels": [{"source": source, "assembly": assembly}]}


def test_each_kind_of_difference_is_told_apart():
    new = {
        "same": call(),
        "renamed": call(source="int j;", assembly=SASS.replace("0x000000000204783b", "0x1")),
        "chosen": call(choice="128x128x128"),
        "changed": call(assembly=SASS.replace("LDSM.16.M88.4", "LDS.128")),
        "moved": call(assembly=SASS.replace("R4", "R8")),
    }
    assert replay.compare(dict.fromkeys(new, call()), new) == (
        [
            "chosen: chose 64x64x256, and now 128x128x128",
            "changed: 2 instructions, and now 2 (LDS +1, LDSM -1)",
            "moved: 2 instructions, and now 2 (with other operands or order)",
        ],
        "1 calls are the same, 1 differ only in source, and 3 differ.",
    )


def test_a_call_is_recorded_with_its_choice_and_its_instructions():
    (record,) = replay.record(None, "gemm sm_120a nvfp4 x nvfp4 M = 5 plain").values()
    assert "x8x" in record["choice"]
    assert any(line.startswith("OMMA") for line in replay.instructions(record["kernels"][0]["assembly"]))
