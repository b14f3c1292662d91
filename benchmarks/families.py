"""Every family of language models that transformers lists, and some that take pictures, made small by one recipe."""

import functools
import inspect
import re

import torch
import transformers
from text_batches import VOCABULARY, collated, ids, language
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

WIDTH, HEADS, PICTURE, VIDEO = 64, 4, 3, 2
#: The new value of each whole number in a config, by the first pattern that its name matches.
SIZES = {
    r"image_token_(id|index)": PICTURE,
    r"video_token_(id|index)|eos_token_id": VIDEO,
    r"pad_token_id": 0,
    r".*_token_(id|index)|split_ngram_parts|.*_offset|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r".*vocab(_size.*)?|ngram_vocab_size_base": VOCABULARY,
    r"(n_|mamba_n_?|num_expert_)groups?|topk_group|n_shared_experts|num_mem_blocks": 1,
    r".*(per_tok|per_token|moe_k|moe_topk|top_k_experts|_period|o_groups|hc_sinkhorn_iters|heads_per_ngram)": 2,
    r".*(_experts|expert_num)|index(er)?_(n|num)_heads|index_topk_blocks": 4,
    r"index_topk|indexer_budget|.*window(_size|_len)?|attention_chunk_size|local_attention": 96,
    r"index_pool_size": 256,
    r"index_(block_size|num_local_tokens)": 16,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_ssm|attention_hidden_size": 2 * WIDTH,
    r".*(key_value_heads|kv_heads|query_groups|key_heads)": HEADS // 2,
    r".*_heads|n_head|num_attention_heads_per_layer": HEADS,
    r"qk_(no|ro)pe_head_dim|rotary_dim|.*(d_state|state_size)|d_rel": 8,
    r".*(head_?dim|head_size|d_head|dim_head|kv_channels|_rank|lowrank|per_layer_input|pre_attn_scalar)": 16,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_inner|dff|dim_ff|feed_forward_size)": 32,
    r".*(hidden_size|embed_dim|embedding_(size|dim)|proj_dim|projection_dim)|d_model|n_embd|emb_dim|lru_width": WIDTH,
    r"depth|n_layers?|num_blocks|.*(hidden|coder|num|put|recurrent)_layers|num_layers_per_stack": 2,
    r"image_size": 64,
    r"patch_size": 4,
}
LONGEST = r"n_positions|n_ctx|context_length|max_(seq_len|target_positions|position_embeddings)"
#: These keep their ratio to the heads if it is 1.
SHARED_HEADS = r".*(key_value_heads|kv_heads|query_groups|key_heads)"
#: These follow from the others, so the config works them out anew.
DERIVED = (
    "qk_head_dim",
    "per_layer_config",
    "transformers_version",
    "attention_types",
    "hybrid_layer_ids",
    "attention_head_dim",
    "mamba_headdim",
)
#: Lists of layers' numbers.
NUMBERED = r".*(_idxs|_layer_ids|_indices|_indexes)|(index|moe|mlp_only|cross_attention|kv_source)_layers"
MOST_LAYERS = 4
#: Where the default config has no attention layer, or ties its sizes together in a way of its own.
AMENDMENTS = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}},
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {"kv_source_layers": list(range(MOST_LAYERS)), "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 96}
    | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "rwkv": {"attention_hidden_size": WIDTH, "use_cache": False},
    "xlstm": {"qk_dim_factor": 1.0, "use_cache": False},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]},
}


def _resized(name, number):
    if re.fullmatch(LONGEST, name):
        return max(number, 2048)
    found = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    return number if found is None else found if "token_i" in name else min(number, found)


def _kept_layers(fields):
    """The first layer of each kind."""
    count = fields.get("num_hidden_layers")
    lists = [x for x in fields.values() if isinstance(x, list) and len(x) == count and isinstance(x[0], str)]
    numbered = [x for name, x in fields.items() if isinstance(x, list) and re.fullmatch(NUMBERED, name)]
    kinds = [(*(x[layer] for x in lists), *(layer in x for x in numbered)) for layer in range(count or 0)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    return firsts[:MOST_LAYERS] if len(firsts) > 1 else None


def shrunk(fields):
    """A config's fields, with widths of about 64, and as few layers as show each kind."""
    count, kept, small = fields.get("num_hidden_layers"), _kept_layers(fields), {}
    layers = kept or range(min(count or 2, 2))
    for name, x in fields.items():
        if name in DERIVED or not isinstance(name, str):
            continue
        if isinstance(x, dict):
            x = shrunk(x) if name.endswith("config") else _rotary(x)
        elif isinstance(x, list) and re.fullmatch(NUMBERED, name):
            x = sorted({list(layers).index(layer) for layer in x if layer in layers}) or x[:0]
        elif isinstance(x, list):
            x = [x[layer] for layer in layers] if len(x) == count and count > 2 else x
            x = [_resized(name, each) if type(each) is int else each for each in x]
        elif type(x) is int:
            is_unshared = re.fullmatch(SHARED_HEADS, name) and x == fields.get("num_attention_heads")
            x = min(x, HEADS) if is_unshared else _resized(name, x)
        small[name] = x
    if "qk_rope_head_dim" in fields and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if fields.get("head_dim", 0) is None:
        small["head_dim"] = WIDTH // HEADS
    if "expand" in fields and "num_heads" in fields:  # the heads of a state-space model span its expanded width
        small["num_heads"] = fields["expand"] * HEADS
    return small | ({"num_hidden_layers": len(layers)} if count else {})


def _rotary(parameters):
    return parameters | {"mrope_section": [2, 3, 3]} if "mrope_section" in parameters else parameters


def small_config(family):
    config = transformers.AutoConfig.for_model(family)
    return config.from_dict(shrunk(config.to_dict()) | AMENDMENTS.get(family, {}))


def language_model(family):
    """Where a family also takes pictures, this is its language model."""
    kind = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])
    config = small_config(kind.config_class.model_type)
    config.is_decoder = True
    return kind(config), language


@functools.cache
def language_families():
    """One name for each class."""
    return sorted({name: family for family, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}.values())


def is_hybrid_or_sparse(family):
    """By its source: it has a recurrence or a short convolution, or chooses its keys."""
    source = inspect.getsource(inspect.getmodule(getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family])))
    return bool(
        re.search(r"class \w*(Indexer|Mixer|DeltaNet|Lightning\w+|Recurrent\w+|LSTM\w*)\(|causal_conv1d|rwkv_", source)
    )


def vision_language_model(family):
    config = small_config(family)
    text = config.get_text_config()
    rotated = int(text.hidden_size // text.num_attention_heads * text.rope_parameters.get("partial_rotary_factor", 1))
    if "spatial_merge_size" in config.vision_config:
        text.rope_parameters["mrope_section"] = [rotated // 2 - 2 * (rotated // 6), rotated // 6, rotated // 6]
    model = transformers.AutoModelForImageTextToText.from_config(config)
    return model, functools.partial(with_pictures, model)


def with_pictures(model, rows, length):
    """Two pictures and a video, all of different sizes, or else a picture for each row."""
    tower, takes = model.config.vision_config, inspect.signature(model.forward).parameters
    tokens = ids(rows, length)
    if "image_grid_thw" not in takes:
        pictures = {"pixel_values": torch.randn(rows, 3, SIZES["image_size"], SIZES["image_size"])}
        with torch.no_grad():
            count = model.get_image_features(**pictures, return_dict=True).pooler_output[0].shape[-2]
        tokens[:, 7 : 7 + count] = PICTURE
        return collated(tokens) | pictures
    side, patch = 2 * (length // 90), 3 * tower.temporal_patch_size * tower.patch_size**2
    grids, video = torch.tensor([[1, side, 20], [1, 14, side + 2]]), torch.tensor([[1, 8, side]])
    first, second, third = (torch.cat([grids, video]).prod(1) // 4).tolist()
    tokens[0, 5 : 5 + first] = tokens[-1, 200 : 200 + second] = PICTURE
    pictures = {"pixel_values": torch.randn(4 * (first + second), patch), "image_grid_thw": grids}
    if model.config.video_token_id == VIDEO and not hasattr(model.config, "video_start_token_id"):
        tokens[0, 350 : 350 + third] = VIDEO
        pictures |= {"pixel_values_videos": torch.randn(4 * third, patch), "video_grid_thw": video}
    return collated(tokens) | pictures | {"mm_token_type_ids": (tokens == PICTURE) + 2 * (tokens == VIDEO)}
