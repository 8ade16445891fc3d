"""The NVFP4 quantizer and dequantizer, on every back end. Tests give CPU tensors and get CPU tensors back."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tl_blockscaled as bs
from tests.ops.backends import EMULATED, EVERY_VENDOR
from tests.oracles import nvfp4 as oracle
from tests.oracles.products import operand


@dataclass(frozen=True)
class Backend:
    device: str
    emulate: str | None = None

    def quantize(self, x, rule=None, tensor_scale=None):
        return bs.quantize(self.place(x), "nvfp4", rule, tensor_scale, emulate=self.emulate).cpu()

    def dequantize(self, q, dtype=torch.float32):
        return bs.dequantize(q.to(self.device), dtype, emulate=self.emulate).cpu()

    def place(self, x):
        """`x` on the device with its strides and offset, which `to` would not keep."""
        whole = x.new_empty(0).set_(x.untyped_storage()).to(self.device)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())


BACKENDS = [
    pytest.param(Backend("cpu"), id="cpu"),
    pytest.param(Backend("cuda"), id="gpu", marks=pytest.mark.gpu),
]
on_every_backend = pytest.mark.parametrize("backend", BACKENDS)
also_emulated, on_every_vendor = (
    pytest.mark.parametrize(
        "backend", [*BACKENDS, *(pytest.param(Backend("cpu", arch), id=arch) for arch in archs)]
    )
    for archs in (EMULATED, EVERY_VENDOR)
)

RULES = ("nearest", "ceil")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def varied(*shape, dtype=torch.bfloat16):
    """Gaussian values whose size changes every 16 elements, so that scales do."""
    generator = torch.Generator().manual_seed(sum(shape))
    sizes = 2 ** (torch.rand(*shape[:-1], -(-shape[-1] // 16), generator=generator) * 22 - 14)
    return (torch.randn(shape, generator=generator) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]).to(
        dtype
    )


def filled(value, *shape):
    return torch.full(shape, value, dtype=torch.bfloat16)


def assert_right_bytes(backend, x, rule="nearest", tensor_scale=None):
    q = backend.quantize(x, rule, tensor_scale)
    given = tensor_scale.numpy() if isinstance(tensor_scale, torch.Tensor) else tensor_scale
    codes, scales, used = oracle.quantize(x.float().reshape(-1, x.shape[-1]).numpy(), rule, given)
    assert (q.shape, q.format) == (x.shape, bs.NVFP4)
    np.testing.assert_array_equal(q.tensor_scale.numpy(), used, strict=True)
    np.testing.assert_array_equal(q.scales.numpy(), oracle.chunked(scales), strict=True)
    np.testing.assert_array_equal(q.codes.numpy(), codes.reshape(*x.shape[:-1], -1), strict=True)


@on_every_backend
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_dtype_rule_and_kind_of_tensor_scale(backend, dtype, rule):
    x = varied(2, 70, 592, dtype=dtype)
    for tensor_scale in (None, 1, 0.013, torch.tensor(0.7), torch.linspace(0.01, 3, 140).view(2, 70)):
        assert_right_bytes(backend, x, rule, tensor_scale)


@also_emulated
@pytest.mark.parametrize("rule", RULES)
def test_every_bfloat16(backend, rule):
    """In order, so that blocks take every scale; and beside a 6, so that elements meet every tie."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    beside_six = torch.cat([every.view(-1, 8), filled(6, 2**13, 8)], 1)
    for x in (every.view(-1, 256), beside_six.view(-1, 256)):
        for tensor_scale in (None, 1, 2.0**-120, 2.0**110):
            assert_right_bytes(backend, x, rule, tensor_scale)


@also_emulated
@pytest.mark.parametrize(
    "shape", [(1,), (16,), (1, 15), (3, 17), (129, 80), (33, 464), (2, 3, 5, 1001)], ids=str
)
def test_odd_shapes(backend, shape):
    assert_right_bytes(backend, varied(*shape))


VIEWS = {
    "left half": lambda x: x[..., :64],
    "offset by one": lambda x: x[..., 1:65],
    "odd row stride": lambda x: x.flatten().as_strided((20, 64), (67, 1)),
    "every other row": lambda x: x[:, ::2],
    "every other column": lambda x: x[..., ::2],
    "transposed": lambda x: x[0].T,
    "permuted": lambda x: x.transpose(0, 1),
    "broadcast": lambda x: x[0, :1].expand(9, -1),
}


@also_emulated
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(backend, view):
    assert_right_bytes(backend, VIEWS[view](varied(3, 48, 128)))


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_unaligned_rows_of_other_dtypes(backend, dtype):
    assert_right_bytes(backend, varied(5, 100, dtype=dtype)[:, 1:], "ceil", 0.5)


@on_every_backend
def test_a_tensor_of_more_than_a_million_elements(backend):
    assert_right_bytes(backend, varied(300, 4112), tensor_scale=torch.linspace(0.1, 1, 300))


@on_every_backend
@pytest.mark.parametrize(
    ("dtype", "k"), [*((dtype, 256) for dtype in (*DTYPES, torch.float64)), (DTYPES[0], 251)]
)
def test_dequantize_rounds_every_code_and_scale_once(backend, dtype, k):
    codes = (torch.arange(256) + torch.arange(130)[:, None]).byte() % 16
    scales = (torch.arange(16) + torch.arange(130)[:, None]).byte() % 128
    for tensor_scale in (0.3, torch.linspace(0.01, 20, 130)):
        q, values = operand(codes, scales, tensor_scale, k)
        expected = values if dtype == torch.float64 else values.float().to(dtype)
        torch.testing.assert_close(backend.dequantize(q, dtype), expected, rtol=0, atol=0, equal_nan=True)


@on_every_vendor
def test_a_subnormal_scale_without_a_tensor_scale(backend):
    q, _ = operand(torch.full((1, 16), 7, dtype=torch.uint8), torch.ones(1, 1, dtype=torch.uint8))
    assert backend.dequantize(q).tolist() == [[0.01171875] * 16]


@on_every_vendor
def test_scale_padding_is_written(backend, monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: empty(*args, **kwargs).fill_(0x7F))
    scales = backend.quantize(filled(6, 5, 80), tensor_scale=1).scales
    assert (len(scales), (scales == 0x38).sum(), (scales == 0).sum()) == (1024, 25, 999)


@on_every_vendor
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_spoils_only_its_block(backend, bad):
    x = varied(8, 64)
    alone = backend.quantize(x[:5])
    x[5:] = bad
    q = backend.quantize(x)
    assert torch.equal(q.codes[:5], alone.codes)
    assert torch.equal(backend.dequantize(q)[:5], backend.dequantize(alone))
    assert (q.scale_bytes()[5:] == 0x7F).all()
    assert not q.codes[5:].any()

    x = filled(6, 1, 32)
    x[0, 3] = bad
    q = backend.quantize(x, tensor_scale=1)
    assert (q.scale_bytes().tolist(), q.codes.tolist()) == ([[0x7F, 0x38]], [[0] * 8 + [0x77] * 8])


@on_every_vendor
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-42])
def test_zeros_and_tiny_values_stay_finite(backend, rule, value):
    x = torch.full((4, 64), value)
    assert_right_bytes(backend, x, rule)
    assert (backend.dequantize(backend.quantize(x, rule)).abs() <= 2 * value).all()


@on_every_vendor
@pytest.mark.parametrize("rule", RULES)
def test_a_scale_saturates(backend, rule):
    q = backend.quantize(filled(6000, 1, 16), rule, 1)
    assert (q.scale_bytes().tolist(), backend.dequantize(q).tolist()) == ([[0x7E]], [[2688] * 16])


@on_every_vendor
@pytest.mark.parametrize("rule", RULES)
def test_ties_go_to_even(backend, rule):
    ties, rounded = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], [0, 1, 1, 2, 2, 4, 4, 6]])
    q = backend.quantize(torch.cat([ties, -ties]).bfloat16(), rule, 1)
    assert torch.equal(backend.dequantize(q), torch.cat([rounded, -rounded]))


@on_every_vendor
@pytest.mark.parametrize(("rule", "seven"), [("floor", (127, 6)), ("ceil", (128, 8))])
def test_mx_rules_part_at_seven_and_keep_a_nan(backend, rule, seven):
    x = filled(1, 3, 64)
    x[0, 0], x[1, 0], x[2, 3] = 5.5, 7, torch.nan
    q = bs.quantize(backend.place(x), "mxfp4", rule, emulate=backend.emulate).cpu()
    assert q.scale_bytes().tolist() == [[127, 125], [seven[0], 125], [0xFF, 125]]
    values = bs.dequantize(q)
    assert values[:2, 0].tolist() == [6, seven[1]]
    assert (values[:, 32:] == 1).all()


@on_every_vendor
def test_a_neighbouring_buffer_is_not_read(backend):
    x = torch.cat([filled(6, 4, 64), filled(96, 4, 64)], 1)[:, :64]
    assert (backend.quantize(x, tensor_scale=1).scale_bytes() == 0x38).all()


@on_every_vendor
def test_no_two_threads_write_one_byte(backend):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    q = backend.quantize(torch.cat([values, -values]).bfloat16().repeat(130, 37), tensor_scale=1)
    assert q.codes.numpy().tobytes() == bytes.fromhex("1032547698badcfe") * 130 * 37


@on_every_vendor
@pytest.mark.parametrize(("shape", "codes"), [((0, 64), (0, 32)), ((3, 0), (3, 0)), ((2, 0, 20), (2, 0, 16))])
def test_nothing_to_do(backend, shape, codes):
    q = backend.quantize(filled(6, *shape))
    assert (q.codes.shape, q.scales.numel(), backend.dequantize(q).shape) == (codes, 0, shape)


@also_emulated
def test_the_result_shares_nothing_with_its_arguments(backend):
    x, scale = filled(6, 2, 16).to(backend.device).requires_grad_(), torch.ones((), device=backend.device)
    q = bs.quantize(x, bs.NVFP4, tensor_scale=scale)
    scale.zero_()
    assert torch.equal(backend.dequantize(q), torch.full((2, 16), 6.0))
    assert (x == 6).all()


@also_emulated
@pytest.mark.parametrize("bad", [0, -1.0, torch.inf, torch.nan, 1e-40, torch.tensor([1.0, 0.0])], ids=str)
def test_a_bad_tensor_scale_is_refused_by_name(backend, bad):
    with pytest.raises(ValueError, match="tensor_scale must be finite"):
        backend.quantize(filled(6, 2, 16), tensor_scale=bad)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: bs.quantize(x.double(), "nvfp4"), TypeError, r"not torch\.float64.*\.float\(\)"),
        (lambda x: bs.quantize(x.int(), "nvfp4"), TypeError, r"not torch\.int32"),
        (lambda x: bs.quantize(x.numpy(), "nvfp4"), TypeError, "torch.as_tensor"),
        (lambda x: bs.quantize(x.to_sparse(), "nvfp4"), TypeError, "dense"),
        (lambda x: bs.quantize(bs.quantize(x, "nvfp4"), "nvfp4"), TypeError, "dequantize it first"),
        (lambda x: bs.quantize(x[0, 0], "nvfp4"), ValueError, "needs an axis"),
        (lambda x: bs.quantize(x, "nvfp4", "floor"), ValueError, "'floor'.*nearest, ceil"),
        (lambda x: bs.dequantize(x), TypeError, "takes a QuantizedTensor"),
        (lambda x: bs.dequantize(bs.quantize(x, "nvfp4"), torch.int8), TypeError, r"not torch\.int8"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(131073, 16384), (8388609, 64)], ids=str)
def test_offsets_past_32_bits_and_more_than_65535_tiles(shape):
    x = torch.full(shape, 6, dtype=torch.bfloat16, device="cuda")
    x[-1] = 96
    q = bs.quantize(x, "nvfp4", tensor_scale=1)
    scales = q.scale_bytes()
    assert (scales[:-1] == 0x38).all()
    assert (scales[-1] == 0x58).all()
    assert torch.equal(bs.dequantize(q, torch.bfloat16), x)
    assert bs.quantize(x, "nvfp4").tensor_scale.item() == np.float32(96) / np.float32(2688)


@pytest.mark.gpu
def test_a_graph_on_a_side_stream_sees_new_values():
    """A wait on the host, or a launch on another stream, would break the capture."""
    x = filled(6, 130, 64).cuda()

    def run():
        computed = bs.quantize(x, "nvfp4")
        return bs.quantize(x, "nvfp4", tensor_scale=1), bs.dequantize(computed)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        q, values = run()
    for value, scale in ((12, 0x40), (3, 0x30)):
        x.fill_(value)
        graph.replay()
        assert q.device == x.device
        assert (q.scale_bytes() == scale).all()
        torch.testing.assert_close(values, x.float())


@pytest.mark.gpu
def test_a_bad_tensor_scale_on_the_gpu_gives_nan_scales():
    scale = torch.tensor([1, 0, -1, torch.inf, torch.nan], device="cuda")
    q = bs.quantize(filled(6, 5, 16).cuda(), "nvfp4", tensor_scale=scale)
    assert q.scale_bytes().flatten().tolist() == [0x38, 0x7F, 0x7F, 0x7F, 0x7F]
