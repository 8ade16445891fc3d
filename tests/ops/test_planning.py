"""`explain`, `prepare` and `compile_gemm`, with no GPU."""

import pytest
import torch

import tl_blockscaled as bs


def weights(n, k):
    return bs.quantize(torch.ones(n, k), "nvfp4")


def tokens(m, k, dtype=torch.bfloat16):
    return torch.ones(m, k, dtype=dtype)


def test_explain_on_the_cpu():
    assert bs.explain(tokens(1, 64), weights(8, 64)).arch == "cpu"


@pytest.mark.parametrize(
    ("a", "arch", "phrases"),
    [
        (tokens(1, 512), "sm_90a", ["small-M mma.sync"]),
        (tokens(2048, 512), "sm_90a", ["wgmma", "prepare(w) does that once"]),
        (weights(4, 512), "sm_90a", ["expanded exactly to bfloat16"]),
        (tokens(4, 512, torch.float32), "sm_90a", ["three bfloat16 terms"]),
        (tokens(4, 1024)[:, :512], "sm_90a", ["not contiguous"]),
        (tokens(4, 500), "sm_90a", ["pad K = 500"]),
        (weights(300, 512), "sm_120a", ["block-scaled persistent", "SMs busy"]),
        (weights(300, 464), "sm_121a", ["too odd for TMA"]),
        (tokens(300, 512), "sm_120a", ["bf16 mma.sync GEMM on decoding tiles", "decoded exactly to bf16"]),
        (tokens(0, 512), "sm_120a", ["nothing to multiply"]),
    ],
)
def test_explain_names_the_route(a, arch, phrases):
    text = str(bs.explain(a, weights(1024, a.shape[-1]), arch=arch))
    assert all(phrase in text for phrase in phrases), text


def test_the_direct_route_has_no_extra_steps():
    assert bs.explain(tokens(1, 512), weights(1024, 512), arch="sm_90a").extra_steps == ()


def test_prepare_leaves_cpu_weights_alone_but_checks_its_arguments():
    w = weights(8, 64)
    assert bs.prepare(w, activations="nvfp4") is w
    with pytest.raises(ValueError, match="'int8'; choose from bf16"):
        bs.prepare(w, activations="int8")
    with pytest.raises(TypeError, match="use quantize"):
        bs.prepare(torch.ones(8, 64))


@pytest.mark.parametrize(
    ("arch", "a", "m", "instruction", "shared_limit"),
    [
        ("sm_120a", "nvfp4", None, "OMMA.SF", 101_376),
        ("sm_121a", "fp16", 3, "HMMA.16816.F32", 101_376),
        ("sm_90a", "bf16", 1, "HMMA.16816.F32.BF16", 232_448),
        ("sm_90a", "bf16", None, "HGMMA", 232_448),
    ],
)
def test_compile_gemm_needs_no_gpu(arch, a, m, instruction, shared_limit):
    gemm = bs.compile_gemm(n=4096, k=7168, m=m, a=a, w="nvfp4", arch=arch)
    assert instruction in gemm.sass
    assert gemm.binary.startswith(b"\x7fELF")
    assert ("int m" in gemm.source) == (m is None)
    assert gemm.resources.spill_bytes == 0
    assert 0 < gemm.resources.shared_bytes <= shared_limit


def test_a_compiled_gemm_refuses_other_operands():
    gemm = bs.compile_gemm(n=4096, k=7168, m=3, a="fp16", arch="sm_121a")
    w = weights(4096, 7168)
    with pytest.raises(TypeError, match=r"cannot take torch\.bfloat16"):
        gemm(tokens(3, 7168), w)
    with pytest.raises(ValueError, match="cannot take M = 4"):
        gemm(tokens(4, 7168, torch.float16), w)
    with pytest.raises(RuntimeError, match="cannot run on 'cpu'"):
        gemm(tokens(3, 7168, torch.float16), w)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"arch": "sm_75"}, ValueError, "choose from sm_90a"),
        ({"arch": "sm_120"}, ValueError, "write 'sm_120a'"),
        ({"n": 0}, ValueError, "n must be a positive int"),
        ({"m": 1.5}, ValueError, "m must be a positive int"),
        ({"a": "fp32"}, TypeError, "compile for 'bf16'"),
        ({"w": "bf16"}, ValueError, "unknown format"),
    ],
)
def test_compile_gemm_refuses_by_name(change, error, message):
    with pytest.raises(error, match=message):
        bs.compile_gemm(**{"n": 64, "k": 64, "arch": "sm_120a"} | change)
