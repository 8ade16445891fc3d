"""The words that compressed-tensors and ModelOpt have for each format, for reading and for writing."""

from dataclasses import dataclass
from typing import Any, Literal

from ..formats import FP8_BLOCK, MXFP8, UE8M0, Format, GroupSize

COMPRESSED_TENSORS, MODELOPT = "compressed-tensors", "modelopt"
GPTQ, AWQ, GPT_OSS, GGUF, COMFYUI, MLX, DEEPSEEK = "gptq", "awq", "gpt-oss", "gguf", "comfyui", "mlx", "fp8"
"""These flavors are only read, or are chosen for the user. The last is `quant_method: fp8`."""

ZeroPoints = Literal["as they are", "less one", "less one in words"]


@dataclass(frozen=True)
class Scheme:
    """How a config says that a layer is quantized. What is no format of ours has a description for a name."""

    weights: str
    group_size: GroupSize = None
    """None where the config does not say."""
    activations: str | None = None
    said_by: str = ""
    """The name of the config's file."""
    others: tuple[str, ...] = ()
    """Formats that the same words may also mean. The tensors tell which."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale, for FP8 in blocks."""
    zero_points: ZeroPoints | None = None
    """How GPTQ's zero points are stored, where the config says. Otherwise they are stored less one."""

    @staticmethod
    def of_fp8_blocks(block: tuple[int, int] | None, activations: str | None) -> "Scheme":
        return Scheme("mxfp8", None, activations, others=("fp8", "fp8_block", "mxfp4"), block=block)

    def activations_for(self, weights: Format) -> str | None:
        """Beside block FP8 that turns out to be MX, mxfp8's blocks only make the activations' runs finer."""
        is_mx = self.block is not None and weights.scale == UE8M0
        return MXFP8.name if is_mx and self.activations == FP8_BLOCK.name else self.activations

    def describes(self, format: Format) -> bool:
        # Integers are read with the group size of their scheme, and their scales' shape is checked then.
        sized = format.has_variants or self.group_size in (None, format.group_size)
        return (self.weights == format.name and sized) or format.name in self.others

    def __str__(self) -> str:
        name = f"FP8 in blocks of {list(self.block)}" if self.block else self.weights
        return name + (f" in groups of {self.group_size}" if isinstance(self.group_size, int) else "")


AWQ_ALGORITHM = "NVFP4_AWQ"
MODELOPT_ALGORITHMS = {
    "NVFP4": ("nvfp4", "nvfp4"),
    "W4A16_NVFP4": ("nvfp4", None),
    AWQ_ALGORITHM: ("nvfp4", "nvfp4"),
    "MXFP4": ("mxfp4", "mxfp4"),
    "W4A16_MXFP4": ("mxfp4", None),
    "W4A8_MXFP4_FP8": ("mxfp4", "fp8"),
    "MXFP8": ("mxfp8", "mxfp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "fp8"),
    "FP8": ("fp8", "fp8"),
}
"""The weights and activations of each algorithm. Of two names for one pair, the first is written."""

PACKINGS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "fp8": "float-quantized",
    "fp8_block": "float-quantized",
    "int4": "pack-quantized",
    "uint4": "pack-quantized",
}
"""compressed-tensors' `format`. It has none for the other element types of 6 and 8 bits."""


def quantization_arguments(format: Format, of_activations: bool) -> dict[str, Any]:
    """A format as compressed-tensors spells it."""
    kind = "int" if format.has_variants else "float"
    arguments: dict[str, Any] = {"num_bits": format.element.bits, "type": kind}
    arguments |= {"symmetric": not format.has_zero_points, "dynamic": of_activations}
    if format == FP8_BLOCK and not of_activations:
        return arguments | {"strategy": "block", "block_structure": [1, format.block_size]}
    if format.per_row:
        return arguments | {"strategy": "token" if of_activations else "channel"}
    arguments |= {"strategy": "group", "group_size": format.block_size}
    if format.has_tensor_scale:
        dynamic = "local" if of_activations else False
        return arguments | {
            "strategy": "tensor_group",
            "scale_dtype": "torch.float8_e4m3fn",
            "dynamic": dynamic,
        }
    return arguments | {"scale_dtype": "torch.uint8"} if format.scale == UE8M0 else arguments
