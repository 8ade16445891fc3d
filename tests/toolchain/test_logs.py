import logging
import os

import pytest
import tilelang.language as T
import torch

import tl_blockscaled as bs
from tl_blockscaled.macros import QuantizedMatrix
from tl_blockscaled.ops import compiled
from tl_blockscaled.toolchain import ARCHS, lower, lowering
from tl_blockscaled.toolchain.logs import dropping_from_stderr


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tilelang"), "handlers", [caplog.handler])
    return caplog


def trace(mistake):
    @T.prim_func
    def kernel(X: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            mistake()


def misuse():
    QuantizedMatrix("nvfp4", (8, 0), "sm_120a")


def test_a_refusal_while_tracing_is_the_exception_alone(log):
    with pytest.raises(ValueError, match="k must be a positive int") as caught:
        trace(misuse)
    assert log.text == ""
    assert "kernel" in [entry.name for entry in caught.traceback]


def test_debugging_brings_tilelangs_listing_back(log):
    with log.at_level(logging.DEBUG, "tilelang"), pytest.raises(ValueError, match="positive"):
        trace(misuse)
    assert "Failed to build prim_func" in log.text


def test_errors_that_are_not_ours_are_left_to_tilelang(log):
    with pytest.raises(ZeroDivisionError):
        trace(lambda: 1 / 0)
    assert "Failed to build prim_func" in log.text


@pytest.mark.parametrize("arch", ARCHS)
def test_lowering_prints_nothing(arch, log, capfd):
    @T.prim_func
    def kernel(X: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            X[T.get_thread_binding()] = 0

    lowering._target_and_context.cache_clear()
    lowering.host_module(kernel, lower(kernel, arch))
    assert (*capfd.readouterr(), log.text) == ("", "", "")


@pytest.mark.parametrize(
    ("a", "w", "options"), [("bf16", "int4", {}), ("nvfp4", "nvfp4", {"epilogue": torch.relu})]
)
def test_a_product_with_16_bit_scales_or_bias_lowers_in_silence(a, w, options, log, capfd, monkeypatch):
    monkeypatch.setattr(compiled, "entries", lambda recipes: recipes)
    monkeypatch.setattr(compiled, "Kernel", lambda recipe: lower(recipe.trace(), "sm_120a"))
    assert bs.compile_gemm(66, 512, a=a, w=w, arch="sm_120a", bias=torch.bfloat16, **options).source
    assert (*capfd.readouterr(), log.text) == ("", "", "")


def test_only_the_named_warning_is_dropped(capfd):
    with dropping_from_stderr("noise"):
        os.write(2, b"first\nsome noise\nsecond\n")
    os.write(2, b"noise afterwards\n")
    assert capfd.readouterr().err == "first\nsecond\nnoise afterwards\n"
