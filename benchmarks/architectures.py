"""Small instances of many architectures, built from their configs, each with a function that makes batches."""

import functools

import torch
import transformers
from diffusion_models import TRANSFORMERS
from text_batches import VOCABULARY, collated, ids, language

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 2}
WIDE = GROUPED | {"head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
VISION |= {"image_size": 52, "patch_size": 4}
TWO_STACKS = {"vocab_size": VOCABULARY, "d_model": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TWO_STACKS |= {"decoder_start_token_id": 1}
BART = TWO_STACKS | {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}


def translation(rows, length):
    return language(rows, length) | {"labels": language(rows, length // 2 + 7)["labels"]}


def speech(rows, length):
    return {"input_features": torch.randn(rows, 8, 362), "labels": language(rows, length // 2 + 7)["labels"]}


def pictures(rows, length):
    """These models take one size of picture."""
    return {"pixel_values": torch.randn(rows, 3, 52, 52)}


def classified(rows, length):
    return pictures(rows, length) | {"labels": torch.randint(2, (rows,))}


def captioned(rows, length):
    tokens = ids(rows, length + 169)
    tokens[:, 7 : 7 + 169] = 3
    return collated(tokens) | pictures(rows, length)


def from_config(name, batch, **config):
    kind = getattr(transformers, name)
    return lambda: (kind(kind.config_class(**config)), batch)


def causal(family, base=GROUPED, **config):
    return from_config(f"{family}ForCausalLM", language, **base | config)


masked_lm = functools.partial(from_config, batch=language, **TEXT)

ARCHITECTURES = {
    "Llama": causal("Llama"),
    "Mistral": causal("Mistral", sliding_window=40),
    "Qwen2": causal("Qwen2"),
    "Qwen3": causal("Qwen3", WIDE),
    "Gemma": causal("Gemma", WIDE),
    "Gemma 2": causal("Gemma2", WIDE, sliding_window=40, attn_implementation="eager"),
    "Gemma 3": causal("Gemma3", WIDE, sliding_window=40),
    "Phi": causal("Phi"),
    "Phi-3": causal("Phi3"),
    "OLMo 2": causal("Olmo2"),
    "Granite": causal("Granite"),
    "Cohere": causal("Cohere"),
    "StableLM": causal("StableLm"),
    "StarCoder2": causal("Starcoder2"),
    "SmolLM3": causal("SmolLM3"),
    "GLM": causal("Glm", WIDE),
    "GPT-NeoX": causal("GPTNeoX", TEXT),
    "GPT-J": causal("GPTJ", TEXT, rotary_dim=4),
    "GPT-2": from_config("GPT2LMHeadModel", language, **TEXT),
    "OPT": causal("OPT", TEXT, ffn_dim=48, word_embed_proj_dim=32),
    "BLOOM": causal("Bloom", TEXT),
    "Falcon": causal("Falcon", TEXT),
    "Mixtral": causal("Mixtral", num_local_experts=4, output_router_logits=True),
    "Qwen3-MoE": causal("Qwen3Moe", WIDE | EXPERTS, num_experts=4),
    "OLMoE": causal("Olmoe", num_experts=4, num_experts_per_tok=2),
    "DeepSeek-V3": causal(
        "DeepseekV3",
        TEXT | EXPERTS,
        **{"num_key_value_heads": 4, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    ),
    "gpt-oss": causal("GptOss", WIDE, num_local_experts=4, num_experts_per_tok=2, sliding_window=40),
    "LFM2": causal("Lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"], block_multiple_of=16),
    "Bamba": causal(
        "Bamba",
        **{"num_hidden_layers": 2, "attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 16},
        **{"mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "BERT": masked_lm("BertForMaskedLM"),
    "RoBERTa": masked_lm("RobertaForMaskedLM"),
    "ELECTRA": masked_lm("ElectraForMaskedLM", embedding_size=16),
    "ModernBERT": masked_lm(
        "ModernBertForMaskedLM", num_hidden_layers=2, local_attention=32, cls_token_id=1, sep_token_id=2
    ),
    "T5": from_config(
        "T5ForConditionalGeneration", translation, **TWO_STACKS, d_kv=8, d_ff=48, num_layers=1, num_heads=4
    ),
    "BART": from_config("BartForConditionalGeneration", translation, **BART),
    "Whisper": from_config(
        "WhisperForConditionalGeneration", speech, **BART | {"num_mel_bins": 8, "max_source_positions": 181}
    ),
    "ViT": from_config("ViTForImageClassification", classified, **VISION),
    "DINOv2": from_config("Dinov2Model", pictures, **VISION),
    "SigLIP": from_config("SiglipVisionModel", pictures, **VISION),
    "LLaVA": from_config(
        "LlavaForConditionalGeneration",
        captioned,
        **{"text_config": GROUPED | {"model_type": "llama"}, "image_token_index": 3, "vision_feature_layer": -1},
        vision_config=VISION | {"model_type": "clip_vision_model"},
    ),
    **{name: TRANSFORMERS[name] for name in ("Wan 2.1", "Flux", "SD3", "DiT")},
}
