import pytest

from tl_blockscaled.testing import count_opcodes, main_loop

SASS = """
    /*0000*/       LDS R0, [R1] ;                     /* 0x0000000001007984 */
    /*0010*/       LDS.64 R2, [R1+0x10] ;
    /*0020*/  @!P0 BRA 0x70 ;
    /*0030*/       OMMA.SF.16864 R4, R8, R12, R4 ;
    /*0040*/       NOP ;
    /*0050*/   @P1 BRA 0x10 ;
    /*0060*/       EXIT ;
    /*0070*/       BRA 0x30 ;
    /*0080*/       BRA 0x80;
"""


def test_opcodes_are_counted_with_or_without_modifiers():
    assert count_opcodes(SASS) == {"LDS": 2, "BRA": 4, "OMMA": 1, "NOP": 1, "EXIT": 1}
    assert count_opcodes(SASS, modifiers=True)["LDS.64"] == 1


def test_the_main_loop_is_not_a_slow_path_that_jumps_back():
    assert count_opcodes(main_loop(SASS)) == {"LDS": 1, "BRA": 2, "OMMA": 1, "NOP": 1}


def test_text_without_a_loop_or_instructions_is_an_error():
    with pytest.raises(ValueError, match="no loop holds an MMA"):
        main_loop(SASS.replace("@P1 BRA 0x10", "NOP"))
    with pytest.raises(ValueError, match="no SASS instruction"):
        count_opcodes("__global__ void kernel() {}")
