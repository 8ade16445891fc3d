"""Two small e4m3 layers in one gfx1201 kernel, with the activation between them. Needs no GPU."""

import tilelang.language as T
import torch

from tl_blockscaled import emulate
from tl_blockscaled.layouts import CHAIN_STORED
from tl_blockscaled.macros import ChainMma

TOKENS, INPUTS, HIDDEN, OUTPUTS = 128, 64, 32, 16

chain = ChainMma(tokens=64)


@T.prim_func
def two_layers(
    X: T.Tensor((TOKENS, INPUTS), "uint8"),
    W1: chain.weights(HIDDEN, INPUTS),
    W2: chain.weights(OUTPUTS, HIDDEN),
    Y: T.Tensor((TOKENS, OUTPUTS), "float32"),
):
    with T.Kernel(TOKENS // chain.tokens, threads=chain.threads) as block:
        image = chain.alloc_image(INPUTS)
        T.copy(X[block * chain.tokens, 0], image)
        hidden = chain.alloc_accumulator(HIDDEN)
        chain(chain.prepare(W1, HIDDEN, INPUTS), image, hidden)
        chain.activate(hidden)
        chain.stage(hidden, image)
        out = chain.alloc_accumulator(OUTPUTS)
        chain(chain.prepare(W2, OUTPUTS, HIDDEN), image, out)
        chain.store(out, Y, block * chain.tokens)


if __name__ == "__main__":
    torch.manual_seed(0)
    shapes = (TOKENS, INPUTS), (HIDDEN, INPUTS), (OUTPUTS, HIDDEN)
    x, w1, w2 = ((torch.randn(shape) / 2).to(torch.float8_e4m3fn) for shape in shapes)
    y = torch.empty(TOKENS, OUTPUTS)
    stored = [CHAIN_STORED.pack(w.view(torch.uint8)) for w in (w1, w2)]
    emulate.build(two_layers, "gfx1201")(x.view(torch.uint8), *stored, y)

    expected = torch.nn.functional.gelu(x.float() @ w1.float().T) @ w2.float().T
    error = (y - expected).norm() / expected.norm()
    assert error < 0.05
    print(f"Emulated for gfx1201, the result is {error:.1%} from float32 with the true GELU.")
