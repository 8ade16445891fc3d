import pytest
import torch

from tl_blockscaled.toolchain import arch_of_capability, arch_of_device, get_arch


@pytest.mark.parametrize(
    ("capability", "arch"),
    [
        ((12, 0), "sm_120a"),
        ((12, 1), "sm_121a"),
        ((9, 0), "sm_90a"),
        ((10, 0), "sm_100a"),
        ((10, 3), "sm_103a"),
        ((11, 0), "sm_110a"),
        ((8, 0), "sm_80"),
        ((8, 6), "sm_86"),
        ((8, 7), "sm_87"),
        ((8, 9), "sm_89"),
    ],
)
def test_a_capability_gets_the_target_with_all_its_instructions(capability, arch):
    assert arch_of_capability(capability) == arch


@pytest.mark.parametrize("name", ["sm_120", "sm_120f"])
def test_a_target_that_would_compile_to_a_trap_is_refused(name):
    with pytest.raises(ValueError, match="write 'sm_120a'"):
        get_arch(name)


def test_other_targets_are_refused():
    with pytest.raises(ValueError, match=r"'sm_75'.*sm_120a"):
        get_arch("sm_75")
    with pytest.raises(TypeError, match="a name such as"):
        get_arch(120)
    with pytest.raises(ValueError, match="no kernels for 'mps'"):
        arch_of_device("mps")


def test_an_unsupported_gpu_is_named_with_the_way_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    served = r".* 8\.0 \(sm_80\), .* 8\.9 \(sm_89\), 9\.0 \(sm_90a\), 10\.0 .* 12\.1 .*\.cpu\(\)"
    with pytest.raises(RuntimeError, match=rf"cuda:99 \(Tesla T4\) has compute capability 7\.5{served}"):
        arch_of_device("cuda:99")
