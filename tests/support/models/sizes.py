"""The sizes that `tiny_models` gives to the fields of a config."""

VOCABULARY = 128
WIDTH = 32
HEADS = 2
HEAD_SIZE = 16
WINDOW = 6  # shorter than the sweep's rows, so that it cuts keys
EXPERTS = 2  # Each token takes them all, so that rounding cannot send it to another.


def _each(size, names):
    return dict.fromkeys(names.split(), size)


SIZES = {}
SIZES |= _each(
    VOCABULARY,
    """
        vocab_size unpadded_vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size
        text_vocab_size entity_vocab_size t2u_vocab_size char_vocab_size unit_hifi_gan_vocab_size output_vocab_size
        input_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size
    """,
)
SIZES |= _each(
    WIDTH,
    """
        hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim hidden_dim
        intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_ff dff
        ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dim_ff intermediate_size_mlp moe_hidden_size
        dense_intermediate_size moe_shared_expert_intermediate_size shared_experts_intermediate_size
        expert_ffn_hidden_size prefix_dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        share_expert_dim projection_dim projection_size pooler_hidden_size prediction_head_size output_hidden_size
        out_hidden_size encoder_hidden_size decoder_hidden_size cross_attention_hidden_size text_hidden_size
        vision_hidden_size projector_hidden_size input_embedding_size output_embedding_size entity_emb_size
        lru_width d_latents ple_embed_dim feed_forward_size mlp_dim output_dim true_hidden_size intra_bottleneck_size
        speech_encoder_intermediate_size t2u_encoder_ffn_dim t2u_decoder_ffn_dim upsample_initial_channel
    """,
)
SIZES |= _each(
    HEADS,
    """
        num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_key_value_heads num_kv_heads swa_num_attention_heads swa_num_key_value_heads num_sliding_attention_heads
        linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads indexer_n_heads index_num_heads
        num_encoder_attention_heads num_decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads
        encoder_num_key_value_heads decoder_num_key_value_heads num_self_attention_heads num_cross_attention_heads
        speech_encoder_attention_heads t2u_encoder_attention_heads t2u_decoder_attention_heads num_query_groups
        num_global_key_value_heads
    """,
)
SIZES |= _each(
    HEAD_SIZE,
    """
        head_dim d_kv d_head dim_head kv_channels attention_head_size swa_head_dim global_head_dim v_head_dim
        qk_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim
        kv_lora_rank q_lora_rank o_lora_rank query_pre_attn_scalar hidden_size_per_layer_input
        mamba_d_state ssm_state_size state_size mamba_d_head mamba_head_dim mamba_headdim
    """,
)
SIZES |= _each(HEAD_SIZE // 2, "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_chunk_size chunk_size")
SIZES |= _each(
    WINDOW, "sliding_window sliding_window_size attention_chunk_size local_attention attention_window_size local_radius"
)
SIZES |= _each(
    EXPERTS,
    """
        num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok num_experts_per_token
        top_k_experts moe_k moe_topk moe_top_k zero_expert_num
    """,
)
SIZES |= _each(4, "mamba_n_heads mamba_num_heads")
SIZES |= _each(
    1,
    """
        n_group topk_group n_groups mamba_n_groups num_expert_group depth speech_encoder_layers t2u_encoder_layers
        t2u_decoder_layers num_self_attends_per_block
    """,
)
SIZES |= _each(2, "encoder_layers decoder_layers num_encoder_layers num_decoder_layers")

SIZES |= _each(
    WIDTH,
    """
        condition_dim codebook_dim adapter_in_dim adapter_out_dim adapter_input_size audio_hidden_size base_channels
        latent_channels upsample_groups hidden_size_global backbone_hidden_size cross_hidden_size downsample_hidden_size
    """,
)
SIZES |= _each(2, "num_filters indexer_compress_ratio")
SIZES |= _each(1, "indexer_kv_heads n_shared_experts")
SIZES |= _each(16, "indexer_budget")

# Fields that get their size even where the default is None.
FILLED = """
    vocab_size head_dim num_key_value_heads num_experts n_routed_experts num_experts_per_tok top_k_experts
    moe_intermediate_size n_shared_experts indexer_n_heads indexer_kv_heads indexer_head_dim indexer_budget
    indexer_compress_ratio
"""


def _rotary(*sections, **more):
    """Multimodal rotary embedding splits half of the rotated head among its axes."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_BERT = {"model_type": "bert", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}
_BERT |= {"num_attention_heads": HEADS, "num_hidden_layers": 1}
_IN_PLACE_OF_TIMM = {"vision_config": _BERT | {"model_type": "siglip_vision_model"}}
_IMAGE_WORDS = {"vocabulary_map": {"<image>": 100, "<|extra_200|>": 101}}
_ONE_STAGE = {"depths": [1, 1], "downsampling_ratios": [2]}

# What a model type needs besides, or instead. An entry serves wherever the type is a sub-config too.
SPECIAL = {
    "align_vision_model": {"width_coefficient": 0.1, "depth_coefficient": 0.1},
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 96},
    "apertus1p5_vision_tokenizer": {"codebook_size": 32},
    "wavtokenizer_encoder": {"codebook_size": 32},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"use_cache": False, "patch_in_forward": False},
    "bros": {"hidden_size": 64},
    "chameleon": _IMAGE_WORDS,
    "clvp_encoder": {"hidden_size": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rotary(2, 2, 4)["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH, "moe_num_experts": 2, "moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "dia_decoder": {"num_channels": 1, "cross_head_dim": HEAD_SIZE},
    "dia": {"delay_pattern": [0]},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    "dots3_note_text": {"swa_qk_nope_head_dim": 8, "swa_qk_rope_head_dim": 8, "swa_v_head_dim": HEAD_SIZE}
    | {"swa_head_dim": HEAD_SIZE, "swa_num_attention_heads": HEADS, "swa_num_key_value_heads": HEADS},
    "emu3": _IMAGE_WORDS,
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True}},
    "ernie4_5_vl_moe_text": _rotary(3, 3, 2) | {"moe_intermediate_size": [WIDTH, WIDTH]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "fast_vlm": _IN_PLACE_OF_TIMM,
    "florence_vision": {"embed_dim": [WIDTH] * 4, "num_heads": [HEADS] * 4, "num_groups": [HEADS] * 4},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": WIDTH, "intermediate_size": WIDTH // 4}},
    "funnel": {"block_sizes": [1, 1]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": WIDTH},
    "glm4v_moe_text": _rotary(1, 1, 2, partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_nope_head_dim": HEAD_SIZE},
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [0]},
    "clip_text_model": {"eos_token_id": 2},  # It then pools at the highest token, and not at the first.
    "clip_vision_model": {"hidden_size": 64},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "hy_v4_vl_text": _rotary(1, 1, 2),
    "hunyuan_vl_text": _rotary(2, 2, 2, 2),
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2}
    | {"loop_num_passes": 2},
    "inkling_vision": {"patch_size": 2, "n_layers": 2},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_hidden_layers": 3, "index_layers": [1], "kv_source_layers": [0, 1, 1]}
    | {"layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"]},
    "layoutlmv3": {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 48},
    "longcat_flash": {"head_dim": HEAD_SIZE // 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "minimax_m3_vl_text": {"num_hidden_layers": 2, "layer_types": ["full_attention", "indexed_attention"]}
    | {"mlp_layer_types": ["dense", "sparse"], "index_n_heads": 1, "index_block_size": 4, "index_topk_blocks": 3},
    "molmo3_text": {"num_hidden_layers": 2, "rope_scaling_layers": [0]},
    "molmo2_text": {"num_hidden_layers": 2, "rope_scaling_layers": [0]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "perception_lm": {"vision_config": _IN_PLACE_OF_TIMM["vision_config"] | {"model_args": {"embed_dim": WIDTH}}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 100},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 100},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "lsh"], "hash_seed": 0},
    "resnet": {"hidden_sizes": [WIDTH] * 4},
    "step3p5": {"sliding_window": WINDOW},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "vibevoice_acoustic_tokenizer": _ONE_STAGE,
    "vibevoice_acoustic_tokenizer_encoder": _ONE_STAGE,
    "xlstm": {"num_blocks": 2, "qk_dim_factor": 1.0, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
    | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH},
    "zaya": {"num_experts_per_tok": 1},
}
SPECIAL |= _each(
    _rotary(2, 2, 4),
    "glm4v_text glm_image_text glm_ocr_text paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text",
)
SPECIAL |= _each(
    {"global_head_dim": 2 * HEAD_SIZE}, "diffusion_gemma_text embedding_gemma2_text gemma4_text gemma4_unified_text"
)
