"""The vLLM plug-in. vLLM calls `register` in each of its processes, whether or not anyone chooses it."""

import importlib
import warnings
from typing import Any, NoReturn

from ..versions import check_version

NAME = "tl_blockscaled"


def register() -> None:
    """The rest is imported only once it is chosen, so that it cannot break another release of vLLM."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config
        from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
    except ImportError as error:
        warnings.warn(f"--quantization {NAME} is not available with this vLLM: {error}", stacklevel=1)
        return

    @register_quantization_config(NAME)
    class Choice(QuantizationConfig):
        def __new__(cls) -> NoReturn:
            _check_vllm()
            raise ValueError(
                f"--quantization {NAME} serves a quantized checkpoint, and this one is not; write one with "
                "`tl-blockscaled quantize MODEL FOLDER`"
            )

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

        @classmethod
        def override_quantization_method(cls, _: Any, user_quant: str | None, **__: Any) -> str | None:
            if user_quant != NAME:
                return None
            _check_vllm()
            return NAME

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            _check_vllm()
            return importlib.import_module(".config", __name__).ServingConfig.from_config(config)


def _check_vllm() -> None:
    check_version("vllm", f"--quantization {NAME}")
