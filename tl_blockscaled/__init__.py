"""Block-scaled quantizers and GEMMs, written in TileLang."""

from . import layouts
from .checkpoints import CheckpointError, load, load_model, open_checkpoint, save
from .formats import (
    FP8,
    FP8_BLOCK,
    INT4,
    MXFP4,
    MXFP6_E2M3,
    MXFP6_E3M2,
    MXFP8,
    MXFP8_E5M2,
    NVFP4,
    UINT4,
    Format,
    Quantizer,
)
from .fusion import fuse_model
from .gates import clamped_swiglu, swiglu
from .integrations import BlockScaledConfig, dequantize_model, quantized_cache
from .interop import from_scaled_mm, from_torchao, to_scaled_mm, to_torchao
from .nn import (
    ColumnParallelLinear,
    Experts,
    Linear,
    ParallelExperts,
    RowParallelLinear,
    TrainingLinear,
    convert_for_inference,
    convert_for_training,
    quantize_calibrated,
    quantize_model,
)
from .ops.attention import attention
from .ops.autotune import autotune
from .ops.chain import chained_linear
from .ops.compiled import Gemm, compile_gemm
from .ops.decode_attention import decode_attention
from .ops.explain import explain
from .ops.fused_quantize import hadamard_quantize, quantize_per_token, rms_norm_quantize, silu_mul_quantize
from .ops.joining import interleave, stack
from .ops.kv_cache import KVCache
from .ops.linear import gated_linear, grouped_linear, linear
from .ops.moe import moe
from .ops.prepare import prepare
from .ops.quantize import dequantize, quantize
from .ops.quantize_both import quantize_both
from .tensor import QuantizedTensor, cat

__all__ = [
    "FP8",
    "FP8_BLOCK",
    "INT4",
    "MXFP4",
    "MXFP6_E2M3",
    "MXFP6_E3M2",
    "MXFP8",
    "MXFP8_E5M2",
    "NVFP4",
    "UINT4",
    "BlockScaledConfig",
    "CheckpointError",
    "ColumnParallelLinear",
    "Experts",
    "Format",
    "Gemm",
    "KVCache",
    "Linear",
    "ParallelExperts",
    "QuantizedTensor",
    "Quantizer",
    "RowParallelLinear",
    "TrainingLinear",
    "attention",
    "autotune",
    "cat",
    "chained_linear",
    "clamped_swiglu",
    "compile_gemm",
    "convert_for_inference",
    "convert_for_training",
    "decode_attention",
    "dequantize",
    "dequantize_model",
    "explain",
    "from_scaled_mm",
    "from_torchao",
    "fuse_model",
    "gated_linear",
    "grouped_linear",
    "hadamard_quantize",
    "interleave",
    "layouts",
    "linear",
    "load",
    "load_model",
    "moe",
    "open_checkpoint",
    "prepare",
    "quantize",
    "quantize_both",
    "quantize_calibrated",
    "quantize_model",
    "quantize_per_token",
    "quantized_cache",
    "rms_norm_quantize",
    "save",
    "silu_mul_quantize",
    "stack",
    "swiglu",
    "to_scaled_mm",
    "to_torchao",
]
