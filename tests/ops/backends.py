"""The places where `linear` runs. Tests give CPU tensors and get a CPU tensor back."""

import os
from dataclasses import dataclass

import pytest
import torch

import tl_blockscaled as bs
from tl_blockscaled.ops.prepare import lay_out


@dataclass(frozen=True)
class Backend:
    device: str
    prepared: bool = False
    emulate: str | None = None

    def linear(self, a, w, bias=None, out_dtype=torch.float32):
        a, w = a.to(self.device), w.to(self.device)
        bias = None if bias is None else bias.to(self.device)
        if self.prepared:
            # Unlike `prepare`, this leaves the kernels for every other M unbuilt.
            w = lay_out(w, a.format if isinstance(a, bs.QuantizedTensor) else a.dtype)
        return bs.linear(a, w, bias, out_dtype, emulate=self.emulate).cpu()


BACKENDS = [
    pytest.param(Backend("cpu"), id="cpu"),
    pytest.param(Backend("cuda"), id="gpu", marks=pytest.mark.gpu),
    pytest.param(Backend("cuda", prepared=True), id="prepared", marks=pytest.mark.gpu),
]
_EVERYTHING = bool(os.environ.get("TL_BLOCKSCALED_TEST_ALL"))
EMULATED = ("sm_120a", "gfx950", "gfx1201") if _EVERYTHING else ("sm_120a",)
"""Each distinct kernel takes seconds to build, so only a sample of the tests adds these."""
EVERY_VENDOR = EMULATED if _EVERYTHING else (*EMULATED, "gfx950")

on_every_backend = pytest.mark.parametrize("backend", BACKENDS)
also_emulated, on_every_vendor = (
    pytest.mark.parametrize(
        "backend", [*BACKENDS, *(pytest.param(Backend("cpu", emulate=arch), id=arch) for arch in archs)]
    )
    for archs in (EMULATED, EVERY_VENDOR)
)
