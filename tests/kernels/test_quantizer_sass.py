import pytest

from tests.quantizers import quantizer
from tl_blockscaled import NVFP4
from tl_blockscaled.testing import count_opcodes
from tl_blockscaled.toolchain import compile_kernel


@pytest.mark.parametrize(("arch", "in_hardware"), [("sm_120a", True), ("sm_90a", False)])
def test_e2m1_is_converted_by_the_hardware_that_can(arch, in_hardware):
    kernel = compile_kernel(quantizer(NVFP4, "nearest", arch), arch)
    opcodes = count_opcodes(kernel.sass, modifiers=True)
    assert any(opcode.startswith("F2FP.SATFINITE.E2M1.F32") for opcode in opcodes) == in_hardware
    assert kernel.resources.spill_bytes == 0
