"""SmolLM2's own weights times its own activations."""

import os

import pytest
import torch
from safetensors.torch import load_file

import tl_blockscaled as bs
from maint.capture_layers import LAYERS, capture
from tests.ops.backends import BACKENDS
from tests.oracles.products import values_of
from tl_blockscaled.ops.repacked import RepackedTensor


@pytest.fixture(scope="module")
def tensors():
    saved = os.environ.get("TL_BLOCKSCALED_TEST_LAYERS")
    return load_file(saved) if saved else capture()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layer", LAYERS)
def test_linear_is_close_to_float64(tensors, layer, backend, record_property):
    w, errors = bs.quantize(tensors[f"{layer}.weight"], "nvfp4"), []
    for m in (1, 16, 300):
        x = tensors[f"{layer}.input"][:m]
        quantized = bs.quantize(x, "nvfp4")
        for a, values in ((x, x.double()), (quantized, values_of(quantized))):
            expected = values @ values_of(w).T
            errors.append(float((backend.linear(a, w) - expected).norm() / expected.norm()))
    record_property("relative_error", max(errors))
    assert all(error < 1e-4 for error in errors)


@pytest.mark.parametrize("layer", LAYERS)
def test_hopper_reads_them_in_place_with_its_tuned_kernels(tensors, layer):
    w = RepackedTensor(bs.quantize(tensors[f"{layer}.weight"], "nvfp4"), torch.bfloat16)
    for m, kernel in ((1, "small-M"), (4096, "wgmma")):
        told = bs.explain(torch.zeros(m, w.shape[1], dtype=torch.bfloat16), w, arch="sm_90a")
        assert (told.kernel.split()[0], told.extra_steps) == (kernel, ())


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_gpu_bytes_equal_the_cpus(tensors, layer):
    for x in (tensors[f"{layer}.weight"], tensors[f"{layer}.input"]):
        on_cpu, on_gpu = bs.quantize(x, "nvfp4"), bs.quantize(x.cuda(), "nvfp4").cpu()
        for part in ("codes", "scales", "tensor_scale"):
            assert torch.equal(getattr(on_gpu, part), getattr(on_cpu, part))
