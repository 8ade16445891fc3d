"""What a transformers model does differently once `BlockScaledConfig` has quantized it."""

import os
from typing import Any

from ..checkpoints.errors import require
from ..checkpoints.savable import AUTO
from ..checkpoints.saving import save
from ..checkpoints.shards import SHARD_BYTES
from ..fusion.overriding import Override
from ..nn.module import QuantizedModule

_NOT_SERVED = {
    "push_to_hub": "call the model's push_to_hub",
    "variant": "name another folder",
    "state_dict": "load that state into the model first",
    "distributed_checkpoint": "leave it out",
}


class QuantizedPretrained(Override):
    """Overrides two methods of a transformers model. Pickled models name it, so it cannot move."""

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """Adds the quantized weights, which are neither parameters nor buffers."""
        layers = (each for each in self.modules() if isinstance(each, QuantizedModule))
        own = super().get_memory_footprint(return_buffers)  # type: ignore[misc]
        return own + sum(w.nbytes for each in layers for w in each._held_weights().values())

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
    ) -> None:
        """Writes compressed-tensors, as `save` does. With adapters it writes only those, as usual."""
        if getattr(self, "_hf_peft_config_loaded", False):
            super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[misc]
            return
        for name, advice in _NOT_SERVED.items():
            if options.get(name):
                raise ValueError(f"a quantized model's save_pretrained does not take {name}; {advice}")
        if is_main_process:
            size = options.get("max_shard_size") or SHARD_BYTES
            if isinstance(size, str):
                size = require("transformers.utils.hub").convert_file_size_to_int(size)
            save(self, save_directory, activations=options.get("activations", AUTO), shard_bytes=size)
            if self.is_remote_code():
                require("transformers.dynamic_module_utils").custom_object_save(
                    self, save_directory, self.config
                )
