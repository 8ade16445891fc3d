"""Tiny random models of transformers' families: each default config, with its sizes shrunk."""

import inspect
from typing import Any

import torch
import transformers

_KINDS = {
    "dense": "llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 olmo2 cohere granite starcoder2 gpt2 "
    "openai-gpt gpt_neo gpt_neox gptj gpt_bigcode opt bloom falcon mpt stablelm bert roberta distilbert "
    "albert deberta deberta-v2 modernbert nomic_bert",
    "MoE": "mixtral qwen2_moe qwen3_moe olmoe phimoe granitemoe glm4_moe deepseek_v2 deepseek_v3 gpt_oss "
    "llama4_text jetmoe ernie4_5_moe hunyuan_v1_moe",
    "vision-language": "llava llava_next paligemma gemma3 idefics3 qwen2_vl mistral3 vipllava internvl",
    "encoder-decoder": "t5 mt5 bart marian pegasus m2m_100 whisper switch_transformers nllb-moe",
    "state-space": "mamba mamba2 falcon_mamba jamba bamba falcon_h1 nemotron_h qwen3_next rwkv "
    "recurrent_gemma",
}
FAMILIES = {family: kind for kind, families in _KINDS.items() for family in families.split()}
"""The kind of each `model_type`."""

_IMAGE_TOKEN, _IMAGE_SIZE, _PATCH_SIZE = 63, 16, 8
_TOKENS = torch.arange(3, 19)[None]
_SIZES = {
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts scale_factor",
    2: "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers depth "
    "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "encoder_sparse_step decoder_sparse_step",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    8: "num_mel_bins max_source_positions chunk_size mamba_chunk_size",
    16: "state_size mamba_d_state ssm_state_size qk_rope_head_dim qk_nope_head_dim rotary_dim",
    32: "head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank time_step_rank mamba_dt_rank "
    "mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim query_pre_attn_scalar",
    64: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim attention_hidden_size "
    "lru_width vocab_size decoder_vocab_size projection_dim pooler_hidden_size out_hidden_size",
    128: "intermediate_size intermediate_size_mlp d_ff n_inner ffn_dim hidden_dim ffn_hidden_size "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size mamba_d_ssm "
    "moe_shared_expert_intermediate_size",
}
"""Each size, with the settings that take it in whichever family has them."""
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()} | {
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
    **dict.fromkeys(("image_token_id", "image_token_index"), _IMAGE_TOKEN),
    "image_size": _IMAGE_SIZE,
    "patch_size": _PATCH_SIZE,
    "vision_feature_layer": -1,
}
_PER_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers", "attention_layers")
"""These lists have an item for each layer. They are left out, so that a config derives them again."""
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "deepseek_v2": {"head_dim": 16},
    "deepseek_v3": {"head_dim": 16, "qk_head_dim": 32},
    "jetmoe": {"num_attention_heads": 4},
    "mamba2": {"num_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "llava_next": {"image_grid_pinpoints": [[_IMAGE_SIZE, _IMAGE_SIZE]]},
    "vipllava": {"vision_feature_layers": [-1]},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
}
_AUTO_MAPPINGS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "CAUSAL_LM")


def tiny_model(family: str, **settings: Any) -> Any:
    config = _shrunk(transformers.CONFIG_MAPPING[family](), settings)
    mappings = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _AUTO_MAPPINGS)
    model_class = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        # As they are initialized, biases are zero and many layers hardly matter.
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.normal_(std=0.02)
            elif parameter.ndim >= 2 and "A_log" not in name:
                parameter.normal_(std=0.08)
    return model


@torch.no_grad()
def logits_of(model: Any) -> torch.Tensor:
    config, generator = model.config, torch.Generator().manual_seed(0)
    inputs = {"input_ids": _TOKENS}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _TOKENS.flip(1)
    if "input_features" in inspect.signature(model.forward).parameters and config.is_encoder_decoder:
        del inputs["input_ids"]
        inputs["input_features"] = torch.randn(1, 8, 16, generator=generator).to(model.dtype)
    if config.model_type in ("llava", "vipllava", "paligemma"):
        patches = (_IMAGE_SIZE // _PATCH_SIZE) ** 2
        inputs["input_ids"] = torch.cat([torch.full((1, patches), _IMAGE_TOKEN), _TOKENS], 1)
        inputs["pixel_values"] = torch.randn(1, 3, _IMAGE_SIZE, _IMAGE_SIZE, generator=generator).to(
            model.dtype
        )
    return model(**inputs).logits


def _shrunk(config: Any, settings: dict[str, Any]) -> Any:
    values = {key: value for key, value in config.to_dict().items() if key not in _PER_LAYER}
    for key, value in values.items():
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            values[key] = _shrunk(part, {}).to_dict()
        elif key in _SETTINGS:
            is_pair = isinstance(value, list | tuple) and key.endswith("_size")
            values[key] = [_SETTINGS[key]] * len(value) if is_pair else _SETTINGS[key]
    return type(config).from_dict(values | _EXCEPTIONS.get(config.model_type, {}) | settings)
