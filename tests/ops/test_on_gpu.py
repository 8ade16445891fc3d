"""What only a real GPU can show: streams, graphs, dependent launches, repeatability and size."""

import io
import subprocess
import sys

import pytest
import torch

import tl_blockscaled as bs
from tests.oracles.products import exact_activations, exact_operand
from tl_blockscaled.runtime import loading

pytestmark = pytest.mark.gpu

N = K = 4096


@pytest.fixture(scope="module")
def weights():
    w, values = exact_operand(N, K, seed=0, tensor_scale=2.0**-8)
    return w, bs.prepare(w.cuda()), values.cuda()


def test_every_m_is_exact_and_compiles_nothing(weights, monkeypatch):
    _, prepared, values = weights
    monkeypatch.setattr(loading.cache, "find_entry", lambda *_: pytest.fail("a new kernel after prepare"))
    tokens = exact_activations(torch.bfloat16, 4200, K, seed=1)[0].cuda()
    expected = (tokens.double() @ values.T).bfloat16()
    for m in [*range(1, 300), *range(300, 4200, 97)]:
        assert torch.equal(bs.linear(tokens[:m], prepared), expected[:m]), bs.explain(tokens[:m], prepared)


def test_a_new_process_compiles_nothing_for_any_m():
    program = """
import sys, torch, tl_blockscaled as bs
if sys.argv[1] == "again":
    sys.modules.update(tilelang=None, tvm=None)
sixes = torch.full((4096, 256), 6.0, dtype=torch.bfloat16, device="cuda")
w = bs.prepare(bs.quantize(sixes[:256], "nvfp4", tensor_scale=1.0))
for m in range(1, 4097):
    assert (bs.linear(sixes[:m], w) == 36 * 256).all()
"""
    for turn in ("first", "again"):
        subprocess.run([sys.executable, "-c", program, turn], check=True)


def test_a_prepared_tensor_is_one_copy_that_can_be_undone(weights):
    w, prepared, _ = weights
    assert prepared.nbytes <= w.nbytes
    saved = io.BytesIO()
    torch.save(prepared, saved)
    saved.seek(0)
    loaded = torch.load(saved, weights_only=False)
    assert type(loaded) is bs.QuantizedTensor
    for q in (prepared, prepared.cpu(), loaded):
        assert torch.equal(q.codes.cpu(), w.codes)
        assert torch.equal(q.scales.cpu(), w.scales)


@pytest.mark.parametrize("m", [1, 16, 64, 300])
def test_a_dependent_chain_in_a_graph_on_a_side_stream(weights, m):
    """Each kernel starts before the last has ended, and reads what that one writes."""
    _, prepared, _ = weights
    x = torch.randn(m, K, device="cuda").bfloat16()

    def chain(wait):
        y = x
        for _ in range(12):
            y = bs.linear(y, prepared)
            wait()
        return y

    chain(lambda: None)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        replayed = chain(lambda: None)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert replayed.isfinite().all()
        assert torch.equal(replayed, chain(torch.cuda.synchronize))


def test_an_output_of_more_than_2_to_the_31_elements():
    w, values = exact_operand(16384, 64, seed=2)
    a = torch.ones(131073, 64, dtype=torch.bfloat16, device="cuda")
    a[-1] = 2
    out = bs.linear(a, w.cuda())
    assert torch.equal(out[-2:].cpu(), torch.stack([values.sum(1), 2 * values.sum(1)]).bfloat16())


@pytest.mark.parametrize("m", [None, 7])
def test_a_compiled_gemm_runs(m):
    w, w_values = exact_operand(33, 464, seed=3, tensor_scale=0.5)
    a, a_values = exact_activations("nvfp4", 7, 464, seed=4)
    gemm = bs.compile_gemm(33, 464, m, out_dtype=torch.float32)
    for weights in (w.cuda(), bs.prepare(w.cuda(), "nvfp4", out_dtype=torch.float32)):
        assert torch.equal(gemm(a.cuda(), weights).cpu().double(), a_values @ w_values.T)
