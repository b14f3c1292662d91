"""Small instances of many architectures, built from their configs, each with a batch."""

import functools

import diffusers
import torch
import transformers

LENGTH, VOCABULARY = 181, 96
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


def ids(length=LENGTH):
    return torch.randint(4, VOCABULARY, (2, length))


def padding(length=LENGTH):
    return (torch.arange(length) < torch.tensor([[length], [length - 40]])).long()


def language():
    tokens = ids()
    return {"input_ids": tokens, "labels": tokens, "attention_mask": padding()}


def translation():
    return {"input_ids": ids(), "attention_mask": padding(), "labels": ids(97)}


def pictures():
    return {"pixel_values": torch.randn(2, 3, 52, 52)}


def captioned():
    tokens = ids(LENGTH + 60)
    tokens[:, 7 : 7 + 169] = 3
    return {"input_ids": tokens, "labels": tokens, **pictures()}


def from_config(name, batch, **config):
    kind = getattr(transformers, name)
    return lambda: (kind(kind.config_class(**config)), batch())


def causal(family, base=GROUPED, **config):
    return from_config(f"{family}ForCausalLM", language, **base | config)


def diffusion(name, config, **shapes):
    def build():
        batch = {key: torch.randn(shape) if isinstance(shape, tuple) else shape for key, shape in shapes.items()}
        return getattr(diffusers, name)(**config), batch | {"return_dict": False}

    return build


masked_lm = functools.partial(from_config, batch=language, **TEXT)
STEP = torch.tensor([3, 500])
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1}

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
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(2, 8, 2 * LENGTH), "labels": ids(53)},
        **BART | {"num_mel_bins": 8, "max_source_positions": LENGTH},
    ),
    "ViT": from_config("ViTForImageClassification", lambda: pictures() | {"labels": torch.tensor([0, 1])}, **VISION),
    "DINOv2": from_config("Dinov2Model", pictures, **VISION),
    "SigLIP": from_config("SiglipVisionModel", pictures, **VISION),
    "LLaVA": from_config(
        "LlavaForConditionalGeneration",
        captioned,
        **{"text_config": GROUPED | {"model_type": "llama"}, "image_token_index": 3, "vision_feature_layer": -1},
        vision_config=VISION | {"model_type": "clip_vision_model"},
    ),
    "Wan 2.1": diffusion(
        "WanTransformer3DModel",
        HEADS
        | {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 32},
        **{"hidden_states": (2, 4, 5, 14, 22), "timestep": STEP, "encoder_hidden_states": (2, 7, 16)},
    ),
    "Flux": diffusion(
        "FluxTransformer2DModel",
        HEADS
        | {
            "in_channels": 4,
            "num_single_layers": 1,
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
            "axes_dims_rope": (4, 4, 4),
        },
        **{"hidden_states": (2, LENGTH, 4), "encoder_hidden_states": (2, 7, 16), "pooled_projections": (2, 8)},
        **{"timestep": STEP / 1000, "img_ids": (LENGTH, 3), "txt_ids": (7, 3)},
    ),
    "SD3": diffusion(
        "SD3Transformer2DModel",
        HEADS
        | {
            "sample_size": 26,
            "in_channels": 4,
            "out_channels": 4,
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
        }
        | {"caption_projection_dim": 24, "pos_embed_max_size": 16},
        **{
            "hidden_states": (2, 4, 26, 26),
            "encoder_hidden_states": (2, 7, 16),
            "pooled_projections": (2, 8),
            "timestep": STEP,
        },
    ),
    "DiT": diffusion(
        "DiTTransformer2DModel",
        HEADS | {"sample_size": 26, "in_channels": 4, "out_channels": 4},
        **{"hidden_states": (2, 4, 26, 26), "timestep": STEP, "class_labels": torch.tensor([1, 2])},
    ),
}
