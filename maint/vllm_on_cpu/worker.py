"""As `worker_extension_cls`, `Worker` brings the stand-ins to each of vLLM's processes."""

import tl_blockscaled as bs

from . import stand_ins  # noqa: F401


class Worker:
    def held_weights(self):
        """For each quantized layer, the values that it multiplies by, and their addresses."""
        found = {}
        for name, module in self.get_model().named_modules():
            if (held := getattr(getattr(module, "quant_method", None), "held", None)) is not None:
                weights = [held.weight] if isinstance(held, bs.Linear) else [held.gate_up, held.down]
                addresses = [part.data_ptr() for w in weights for part in w._flatten()[0]]
                found[name] = [bs.dequantize(w).tolist() for w in weights], addresses
        return found
