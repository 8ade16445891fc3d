"""`quantized_cache` lets transformers' `generate` keep its keys and values in a `KVCache`."""

from typing import Any

from ..backends.attention import check_target
from ..formats import Format
from ..ops.attention_arguments import attention_format
from ..ops.operands import checked_count
from ..runtime import target_of
from ..specs.kv_cache import MOST_KEYS
from .versions import check_version


def quantized_cache(
    model: Any,
    format: str | Format = "nvfp4",
    rule: str | None = None,
    *,
    max_cache_len: int | None = None,
    prefill: str | Format | None = None,
    centre_keys: bool = True,
    emulate: str | None = None,
) -> Any:
    """Gives an empty cache for a transformers decoder, to pass to `generate` or to the model itself.

    It keeps keys and values in `format`, "nvfp4" or "mxfp8", with block scales by `rule`. It grows as needed.
    With `max_cache_len`, at most 2^30, it has that size, and its steps compile whole and replay in a CUDA
    graph.

    `centre_keys` takes the prompt's mean from the keys, which no softmax notices, to round them better.
    New tokens read it by `decode_attention`. Prompts go through PyTorch's attention, or with a `prefill`
    format through `attention`.

    It sets the model's attention implementation to "tl_blockscaled", which with other caches is "sdpa".
    """
    check_version("transformers", "quantized_cache")
    from transformers import Cache, DynamicCache, PreTrainedModel
    from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

    from .attending import NAME
    from .cache_layers import GrowingLayer, Memo, Settings
    from .fixed_layer import Counts, FixedLayer

    format = attention_format(format)
    prefill = None if prefill is None else attention_format(prefill, "prefill")
    settings = Settings(format, format.resolve_rule(rule), prefill, bool(centre_keys), emulate)
    # PEFT and torch.compile wrap a model in a module that is not transformers' own.
    found = (each for each in getattr(model, "modules", tuple)() if isinstance(each, PreTrainedModel))
    if (decoder := next(found, None)) is None:
        raise TypeError(f"model must be a model of transformers, not {type(model).__name__}")
    if max_cache_len is not None:
        max_cache_len = checked_count("max_cache_len", max_cache_len)
        if max_cache_len > MOST_KEYS:
            raise ValueError(f"max_cache_len is at most {MOST_KEYS:,}, not {max_cache_len:,}")
    _check_model(decoder, max_cache_len is not None)
    if prefill is not None and (decoder.device.type == "cuda" or emulate is not None):
        check_target(target_of(decoder.device, emulate), prefill)

    cache, shared = DynamicCache(config=decoder.config), dict[int | None, Any]()
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            if (window := getattr(layer, "sliding_window", None)) not in shared:
                shared[window] = Memo() if max_cache_len is None else Counts(window, max_cache_len)
            kind = GrowingLayer if max_cache_len is None else FixedLayer
            cache.layers[index] = kind(settings, window, shared[window])
        elif isinstance(layer, CacheLayerMixin):
            raise _unserved(decoder, f"keeps a {type(layer).__name__} in its cache")
    if not shared:
        raise _unserved(decoder, "caches no keys and values")
    decoder.set_attn_implementation(NAME)
    if decoder.config.get_text_config(decoder=True)._attn_implementation != NAME:
        raise _unserved(decoder, "does not take an attention function")
    # `generate` compiles no step that has a DynamicCache.
    return cache if max_cache_len is None else Cache(layers=cache.layers)


def _check_model(model: Any, is_fixed: bool) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "cross_attention_layers", None):
        raise _unserved(model, "has an encoder")
    if getattr(config, "attn_logit_softcapping", None) is not None:
        raise _unserved(model, "caps its scores")
    if getattr(config, "kv_lora_rank", None) is not None:
        raise _unserved(model, "has latent attention")
    if is_fixed and getattr(config, "attention_chunk_size", None) is not None:
        raise ValueError(
            f"{type(model).__name__} attends in chunks, which cannot compile; leave max_cache_len out"
        )
    if not model._supports_sdpa:
        raise _unserved(model, "has attention that scaled_dot_product_attention cannot express")


def _unserved(model: Any, reason: str) -> ValueError:
    return ValueError(
        f"{type(model).__name__} {reason}, so a quantized cache cannot serve it; use its usual one"
    )
