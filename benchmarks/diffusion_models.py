"""Small transformers and video VAEs from diffusers, each with a function that makes batches of about a length."""

import math

import diffusers
import torch

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
LATENT = HEADS | {"in_channels": 4, "out_channels": 4}
FLUX = HEADS | {"in_channels": 4, "num_single_layers": 1, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)}
CAPTIONED = LATENT | {"cross_attention_dim": 32, "caption_channels": 16}


def model(name, config, *parts):
    """Each of `parts` gives, for some arguments, a tensor, a shape, or a list that is passed as it is."""

    def batch(rows, length):
        found = {"timestep": torch.randint(1000, (rows,)), "return_dict": False}
        for part in parts:
            found |= part(rows, length)
        return {key: torch.randn(x) if isinstance(x, tuple) else x for key, x in found.items()}

    return lambda: (getattr(diffusers, name)(**config), batch)


def side(length):
    """Of a square picture with that many patches of 2 by 2."""
    return 2 * (math.isqrt(length) + 1)


def picture(rows, length):
    return {"hidden_states": (rows, 4, side(length), side(length))}


def video(rows, length):
    return {"hidden_states": (rows, 4, math.isqrt(length // 7), 14, 2 * math.isqrt(length // 7))}


def frames_first(rows, length):
    _, channels, frames, *size = video(rows, length)["hidden_states"]
    return {"hidden_states": (rows, frames, channels, *size)}


def patches(rows, length):
    positions = {"img_ids": (length, 3), "txt_ids": (7, 3)}
    return {"hidden_states": (rows, length, 4), "timestep": torch.rand(rows)} | positions


def text(rows, length):
    return {"encoder_hidden_states": (rows, 7, 16)}


def padded_text(rows, length):
    return text(rows, length) | {"encoder_attention_mask": (torch.arange(7) < 7 - torch.arange(rows)[:, None]).long()}


def pooled(rows, length):
    return {"pooled_projections": (rows, 8)}


def sizes(rows, length):
    return {name: torch.full([rows, 2], 8.0) for name in ("original_size", "target_size", "crop_coords")}


def flat_video(rows, length):
    return {"hidden_states": (rows, length // 50 * 50, 4), "num_frames": length // 50, "height": 5, "width": 10}


def flat_picture(rows, length):
    shapes = [[(1, length // 20, 20)]] * rows
    return {"hidden_states": (rows, length // 20 * 20, 16), "img_shapes": shapes, "timestep": torch.rand(rows)}


TRANSFORMERS = {
    "Wan 2.1": model(
        "WanTransformer3DModel",
        LATENT | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 48, "rope_max_seq_len": 32},
        video,
        text,
    ),
    "Flux": model("FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 8}, patches, text, pooled),
    "SD3": model(
        "SD3Transformer2DModel",
        LATENT | {"joint_attention_dim": 16, "pooled_projection_dim": 8, "caption_projection_dim": 32},
        *(picture, text, pooled),
    ),
    "DiT": model("DiTTransformer2DModel", LATENT, picture, lambda rows, _: {"class_labels": torch.randint(9, (rows,))}),
    "Chroma": model(
        "ChromaTransformer2DModel",
        FLUX | {"approximator_num_channels": 8, "approximator_hidden_dim": 16, "approximator_layers": 1},
        *(patches, text),
    ),
    "PixArt": model("PixArtTransformer2DModel", CAPTIONED | {"sample_size": 32}, picture, padded_text),
    "Sana": model(
        "SanaTransformer2DModel",
        CAPTIONED | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "patch_size": 2},
        *(picture, padded_text),
    ),
    "AuraFlow": model(
        "AuraFlowTransformer2DModel",
        {"num_attention_heads": 2, "attention_head_dim": 16, "num_mmdit_layers": 1, "num_single_dit_layers": 1}
        | {"joint_attention_dim": 16, "caption_projection_dim": 32, "pos_embed_max_size": 1600},
        *(picture, text),
    ),
    "CogView3+": model(
        "CogView3PlusTransformer2DModel",
        LATENT | {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 2, "pos_embed_max_size": 40},
        *(picture, text, sizes),
    ),
    "CogView4": model(
        "CogView4Transformer2DModel",
        LATENT | {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 4},
        *(picture, text, sizes),
    ),
    "Qwen-Image": model(
        "QwenImageTransformer2DModel",
        LATENT | {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": (4, 6, 6)},
        *(flat_picture, text),
    ),
    "CogVideoX": model(
        "CogVideoXTransformer3DModel",
        LATENT
        | {"time_embed_dim": 8, "text_embed_dim": 16, "max_text_seq_length": 7, "sample_frames": 9}
        | {"sample_width": 8, "sample_height": 8, "use_rotary_positional_embeddings": True},
        *(frames_first, text),
    ),
    "HunyuanVideo": model(
        "HunyuanVideoTransformer3DModel",
        LATENT
        | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 16, "pooled_projection_dim": 8}
        | {"guidance_embeds": False, "rope_axes_dim": (4, 6, 6)},
        *(video, padded_text, pooled),
    ),
    "LTX-Video": model("LTXVideoTransformer3DModel", CAPTIONED, flat_video, padded_text),
    "Mochi": model(
        "MochiTransformer3DModel",
        HEADS
        | {"num_layers": 2, "in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16, "time_embed_dim": 4},
        *(video, padded_text),
    ),
    "Latte": model(
        "LatteTransformer3DModel",
        CAPTIONED | {"sample_size": 32, "patch_size": 2, "norm_type": "ada_norm_single", "video_length": 3},
        lambda rows, length: {"hidden_states": (rows, 4, 3, side(length // 3), side(length // 3))},
        text,
    ),
}


class Decoder(torch.nn.Module):
    def __init__(self, vae):
        super().__init__()
        self.vae = vae

    def forward(self, latents):
        return self.vae.decode(latents).sample


def wan_decoder():
    vae = diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True])
    vae.encoder = vae.quant_conv = torch.nn.Identity()
    return Decoder(vae), lambda rows, length: {"latents": torch.randn(rows, 4, 2, math.isqrt(length), 8)}


VAES = {"Wan's VAE decoder": wan_decoder}
