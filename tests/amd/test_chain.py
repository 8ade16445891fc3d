"""gfx1201's chained engine, bit for bit against a NumPy model of it."""

import runpy
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tilelang.language as T
import torch

from tests.amd.assembly import assert_no_scratch
from tests.oracles import amd
from tl_blockscaled import emulate
from tl_blockscaled.macros import ChainMma, cubic_gelu
from tl_blockscaled.toolchain import compile_kernel

E4M3 = ml_dtypes.float8_e4m3fn
EXAMPLE = Path(__file__).parent.parent.parent / "examples/gfx1201_chain.py"
TOKENS, K = 32, 64

chain = ChainMma(TOKENS)


@T.prim_func
def blocks(
    X: T.Tensor((TOKENS, K), "uint8"),
    W16: chain.weights(16, K),
    W32: chain.weights(32, K),
    Prepared16: chain.weights(16, K),
    Prepared32: chain.weights(32, K),
    Sums: T.Tensor((4 * TOKENS, 32), "float32"),
    Fragments: T.Tensor((chain.threads, 4), "uint32"),
    Images: T.Tensor((2 * TOKENS, K), "uint8"),
):
    with T.Kernel(1, threads=chain.threads):
        image, other = chain.alloc_image(K), chain.alloc_image(K)
        T.copy(X, image)
        chain.prepare(W16, 16, K, Prepared16)
        weights = chain.prepare(W32, 32, K)
        T.copy(weights, Prepared32)

        step, whole, rounded, second = (chain.alloc_accumulator(rows) for rows in (32, 32, 32, 16))
        chain.step(weights, image, step, 2)
        chain(weights, image, whole)
        chain(weights, image, rounded, round_steps=True)

        fragment = chain.read_fragment(image, 1)
        for r in T.unroll(4):
            Fragments[T.get_thread_binding(), r] = fragment[r]
        chain.write_fragment(fragment, other, 1)
        T.copy(other, Images[0, 0])

        chain.stage(whole, image)
        T.copy(image, Images[TOKENS, 0])
        chain(Prepared16, image, second)
        for n, acc in tuple(enumerate((step, whole, rounded, second))):
            chain.store(acc, Sums, n * TOKENS)


def random_e4m3(rows, k, seed, spread=12):
    generator = np.random.default_rng(seed)
    return np.clip(generator.normal(size=(rows, k)) * spread * generator.random((rows, 1)), -448, 448).astype(
        E4M3
    )


def as_tensor(array):
    return torch.from_numpy(array.view(np.uint8))


X, W16, W32 = random_e4m3(TOKENS, K, 0), random_e4m3(16, K, 1), random_e4m3(32, K, 2)


@cache
def results():
    outputs = {
        "prepared16": torch.empty(16 * K, dtype=torch.uint8),
        "prepared32": torch.empty(32 * K, dtype=torch.uint8),
        "sums": torch.zeros(4 * TOKENS, 32),
        "fragments": torch.empty(64, 4, dtype=torch.uint32),
        "images": torch.empty(2 * TOKENS, K, dtype=torch.uint8),
    }
    inputs = map(as_tensor, (X, amd.stored(W16), amd.stored(W32)))
    emulate.build(blocks, "gfx1201")(*inputs, *outputs.values())
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def sums(n):
    return results()["sums"][n * TOKENS : (n + 1) * TOKENS]


def test_weights_are_prepared_for_16_and_for_32_rows():
    assert (results()["prepared16"] == amd.prepared(W16)).all()
    assert (results()["prepared32"] == amd.prepared(W32)).all()


def test_one_k16_step():
    assert (sums(0) == amd.phase(W32[:, 32:48], X[:, 32:48])).all()


def test_a_k64_chain_with_and_without_rounding():
    assert (sums(1) == amd.phase(W32, X)).all()
    assert (sums(2) == amd.phase(W32, X, round_steps=True)).all()
    assert (sums(2) != sums(1).astype(np.float16)).any()


def test_the_accumulator_becomes_an_operand_and_the_rest_of_the_image_zero():
    total, image = amd.phase(W32, X), results()["images"][TOKENS:]
    assert (image[:, :32] == amd.staged(total).view(np.uint8)).all()
    assert not image[:, 32:].any()
    assert np.abs(total).max() > 480, "nothing saturates"
    assert (np.clip(total, -448, 448).astype(E4M3) != amd.staged(total)).any(), "float16 makes no difference"


def test_a_second_phase_sums_nothing_stale():
    assert (sums(3)[:, :16] == amd.phase(W16[:, :32], amd.staged(amd.phase(W32, X)))).all()


def test_a_fragment_has_the_engines_order_and_returns_to_its_image():
    thread, r, b = np.indices((64, 4, 4))
    row, k = amd.fragment_position(thread // 32, thread % 32, r, b)
    assert (results()["fragments"].view(np.uint8).reshape(64, 4, 4) == X.view(np.uint8)[row, 32 + k]).all()
    image = results()["images"][:TOKENS]
    assert (image[:, 32:] == X.view(np.uint8)[:, 32:]).all()
    assert not image[:, :32].any()


def test_the_activation_on_every_finite_float16():
    @T.prim_func
    def activate(Pairs: T.Tensor((63488,), "uint32")):
        with T.Kernel(496, threads=128) as block:
            index = block * 128 + T.get_thread_binding()
            Pairs[index] = cubic_gelu(Pairs[index])

    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    x = np.stack([every[np.isfinite(every)], every[np.isfinite(every)][::-1]], axis=1)
    pairs = x.copy().view(np.uint32)[:, 0]
    emulate.build(activate, "gfx1201")(torch.from_numpy(pairs))
    assert (pairs == amd.activation(x).view(np.uint32)[:, 0]).all()


def test_the_example_chains_two_phases_and_compiles():
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    x, w1, w2 = (example[name].view(torch.uint8).numpy().view(E4M3) for name in ("x", "w1", "w2"))
    hidden = amd.staged(amd.activation(amd.phase(w1, x).astype(np.float16)))
    assert (example["y"].numpy() == amd.phase(w2, hidden)).all()
    kernel = compile_kernel(example["two_layers"], "gfx1201")
    for instruction in ("v_wmma_f32_16x16x16_fp8_fp8", "v_pk_fma_f16", "v_cvt_pk_fp8_f32"):
        assert f"\t{instruction} " in kernel.assembly
    assert_no_scratch(kernel)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda W, image: chain.alloc_accumulator(24), ValueError, "rows must be a positive multiple of 16"),
        (lambda W, image: chain.prepare(W, 32, 64), TypeError, r"declare W as chain.weights\(32, 64\)"),
        (lambda W, image: chain(W, image, chain.alloc_accumulator(16)), ValueError, "up to the 32 of"),
        (lambda W, image: chain.stage(chain.alloc_accumulator(48), image), ValueError, "48 output channels"),
        (lambda W, image: chain.step(W, image, chain.alloc_accumulator(32), 2), ValueError, "chunks 0 to 1"),
        (lambda W, image: chain.activate(image), TypeError, "must come from this chain.alloc_accumulator"),
    ],
)
def test_misuse_is_refused(body, error, message):
    def trace():
        @T.prim_func
        def kernel(W: chain.weights(32, 32)):
            with T.Kernel(1, threads=chain.threads):
                body(W, chain.alloc_image(32))

    with pytest.raises(error, match=message):
        trace()
