"""An author's pipeline on prepared weights of the formats that are not e2m1."""

import pytest
import torch

from tests.macros.test_pipeline import GPU, HOPPER, K, M, N, kernel_of, place_of, run
from tests.oracles.products import exact_activations, exact_in
from tl_blockscaled.atoms import find_atom
from tl_blockscaled.macros import BlockMma, Epilogue, Output, Pipeline, Schedule
from tl_blockscaled.tiling import Tile

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}


@pytest.mark.parametrize("emulate", [HOPPER, GPU])
@pytest.mark.parametrize(
    ("a", "b"),
    [("mxfp4", "mxfp8"), ("bf16", "mxfp6_e2m3"), ("f16", "uint4"), ("bf16", "fp8_block"), ("fp8", "fp8")],
)
def test_it_is_exact(emulate, a, b):
    place = place_of(emulate)
    atom = find_atom(place.arch, a, b, prepared=True)
    assert atom.kind == "prepared" or place.arch != HOPPER
    x, x_values = exact_activations(_DTYPES[a], M, K, 1) if a in _DTYPES else exact_in(a, M, K, 1)
    (w, w_values), mma = exact_in(b, N, K, 2), BlockMma(Tile.default(atom, M))
    scales = {"a_scale": x, "w_scale": w} if b == "fp8" else {}
    output = Output(Epilogue("float32", **dict.fromkeys(scales, "per_row")), M, N)
    pipeline, y = Pipeline(mma, Schedule.persistent(1), (M, N, K)), output.empty("cpu")
    kernel = kernel_of(mma, lambda load: pipeline.run(load, None, output.declare()))
    run(place, kernel, *mma.a.arguments(x), *mma.b.arguments(w), *output.arguments(y, **scales))
    assert torch.equal(y.double(), x_values @ w_values.T)
