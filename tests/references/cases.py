"""The tiny models that the references cover."""

from dataclasses import dataclass, field

VOCABULARY = 67


@dataclass
class Case:
    config: dict  # written to config.json as it is
    mistakes: list = field(default_factory=list)  # changes to the config that must each move the loss
    stored: str = "float32"
    shards: int = 1
    spread: float = 0.3  # of the weights. At 0.3, bf16 training of some is chaotic, in PyTorch too
    longest_row: int = 0  # if set, it has rows of its own, and one in each step is about this long
    fused: bool = True  # whether files hold the experts as `transformers` does in memory
    train: dict = field(default_factory=dict)  # the job's keys for routers


def llama_like(model_type, **keys):
    return {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": 24,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **keys,
    }


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,  # one frequency is kept, one blended and two divided
}
YARN_SCALING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def newer(model_type, class_name, **keys):
    """Two tensor-parallel ranks divide each of these."""
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = llama_like(model_type, **(sizes | {"pad_token_id": 3} | keys))
    config["architectures"] = [f"{class_name}ForCausalLM"]
    if model_type.startswith(("gemma", "lfm")):
        del config["hidden_act"]
    return config


def layer_types(letters):
    names = {"F": "full_attention", "S": "sliding_attention", "L": "linear_attention", "C": "conv"}
    return {"num_hidden_layers": len(letters), "layer_types": [names[letter] for letter in letters]}


def by_layer_type(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def plain_rope(theta):
    return {"rope_type": "default", "rope_theta": theta}


GEMMA = {"head_dim": 8, "sliding_window": 7, "tie_word_embeddings": True}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
MINISTRAL_ROPE = YARN_SCALING | {
    "original_max_position_embeddings": 8,
    "factor": 16.0,
    "rope_theta": 100.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [1.5, 3.0, 7.0]}

# The weight of the balancing loss is large enough for it to show in every gradient norm.
EXPERTS = {"moe_intermediate_size": 6, "num_experts_per_tok": 3, "router_aux_loss_coef": 0.5}
DELTA = {
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "rms_norm_eps": 0.03,
    "shared_expert_intermediate_size": 10,
    "rope_parameters": plain_rope(100.0) | {"partial_rotary_factor": 0.5},
}
SIGMOID = {"moe_intermediate_size": 6, "num_experts_per_tok": 3, "rope_theta": 100.0}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 6, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
DEEPSEEK_ROPE = YARN_SCALING | {"mscale": 1.0, "mscale_all_dim": 0.8}


def mixture(config, mistakes, **keys):
    """In bf16 some choices flip, in PyTorch too. See bf16_error for how far a change of a case may go."""
    return Case(config, mistakes, **({"stored": "bfloat16", "spread": 0.2} | keys))


CASES = {
    "gpt2": Case(
        {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "vocab_size": VOCABULARY,
            "n_positions": 32,
            "n_embd": 24,
            "n_layer": 2,
            "n_head": 3,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "attn_pdrop": 0.0,
            "embd_pdrop": 0.0,
            "resid_pdrop": 0.0,
            "bos_token_id": 2,
            "eos_token_id": 2,
        },
        [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}, {"n_head": 2}],
    ),
    "llama2": Case(
        llama_like(
            "llama",
            num_attention_heads=3,
            pad_token_id=3,
            pretraining_tp=1,
            rope_scaling=None,
            torch_dtype="float16",
        ),
        [{"rope_theta": 500000.0}, {"rope_theta": 5000.0}],
        stored="float16",
    ),
    "llama3": Case(
        llama_like(
            "llama",
            hidden_size=32,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
            eos_token_id=[2, 0],
            rope_theta=100.0,
            rope_scaling=LLAMA3_SCALING,
            torch_dtype="bfloat16",
        ),
        [
            {"rope_theta": 10000.0},
            {"rope_scaling": None},
            {"rope_scaling": LLAMA3_SCALING | {"factor": 32.0}},
            {"rope_scaling": LLAMA3_SCALING | {"high_freq_factor": 2.0}},
        ],
        stored="bfloat16",
        shards=3,
    ),
    "llama_linear": Case(
        llama_like(
            "llama",
            num_attention_heads=3,
            num_key_value_heads=1,
            attention_bias=True,
            mlp_bias=True,
            rope_theta=1000.0,
            rope_scaling={"type": "linear", "factor": 2.0},
            torch_dtype="float32",
        ),
        [{"rope_theta": 10000.0}, {"rope_scaling": None}],
    ),
    "llama_yarn": Case(
        llama_like(
            "llama",
            num_attention_heads=2,
            num_key_value_heads=2,
            rope_theta=100.0,
            rope_scaling=YARN_SCALING,
            torch_dtype="float32",
        ),
        [
            {"rope_theta": 10000.0},
            {"rope_scaling": None},
            {"rope_scaling": YARN_SCALING | {"attention_factor": 1.0}},
            {"rope_scaling": YARN_SCALING | {"truncate": False}},
        ],
    ),
    "mistral": Case(
        llama_like(
            "mistral",
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=10,
            sliding_window=7,
            rope_theta=1000.0,
            torch_dtype="float32",
        ),
        [{"rope_theta": 10000.0}, {"sliding_window": None}, {"sliding_window": 6}, {"sliding_window": 8}],
    ),
    "qwen2": Case(
        llama_like(
            "qwen2",
            num_attention_heads=4,
            num_key_value_heads=2,
            use_sliding_window=True,
            sliding_window=5,
            max_window_layers=1,
            eos_token_id=0,
            rms_norm_eps=1e-6,
            rope_theta=1000.0,
            torch_dtype="float32",
        ),
        [
            {"rope_theta": 10000.0},
            {"use_sliding_window": False},
            {"max_window_layers": 0},
            {"sliding_window": 6},
        ],
    ),
    "qwen3": Case(
        llama_like(
            "qwen3",
            hidden_size=20,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=12,
            tie_word_embeddings=True,
            attention_bias=False,
            use_sliding_window=False,
            sliding_window=None,
            layer_types=["full_attention", "full_attention"],
            rms_norm_eps=1e-6,
            rope_parameters={"rope_type": "default", "rope_theta": 500.0},
            dtype="float32",
        ),
        [{"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}],
    ),
    # Not built in: examples/starcoder2 defines it.
    "starcoder2": Case(
        {
            "model_type": "starcoder2",
            "vocab_size": VOCABULARY,
            "hidden_size": 24,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 128,
            "sliding_window": 7,
            "rope_theta": 500.0,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        [{"rope_theta": 10000.0}, {"sliding_window": 8}],
    ),
    "qwen3_5": Case(
        newer(
            "qwen3_5_text",
            "Qwen3_5",
            **layer_types("LFL"),
            head_dim=8,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_key_head_dim=8,
            rms_norm_eps=3e-3,  # a head's result may be near zero, where a smaller one makes training chaotic
            linear_value_head_dim=6,
            max_position_embeddings=256,
            rope_parameters=plain_rope(100.0) | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
        ),
        [{"rope_parameters": plain_rope(100.0)}],
        stored="bfloat16",
        spread=0.2,
        longest_row=140,
    ),
    "gemma2": Case(
        newer(
            "gemma2",
            "Gemma2",
            **GEMMA,
            query_pre_attn_scalar=5,
            attn_logit_softcapping=3.0,
            final_logit_softcapping=2.5,
        ),
        [{"attn_logit_softcapping": None}, {"final_logit_softcapping": 3.0}, {"sliding_window": 8}],
        stored="bfloat16",
    ),
    "gemma3": Case(
        newer(
            "gemma3_text",
            "Gemma3",
            **GEMMA,
            num_hidden_layers=3,
            sliding_window_pattern=2,
            query_pre_attn_scalar=12,
            rms_norm_eps=3e-3,
            rope_theta=300.0,
            rope_local_base_freq=20.0,
            rope_scaling={"rope_type": "linear", "factor": 4.0},
        ),
        [{"rope_scaling": None}, {"rope_local_base_freq": 300.0}, {"sliding_window": 8}],
        stored="bfloat16",
        spread=0.2,
    ),
    "gemma4": Case(
        newer(
            "gemma4_text",
            "Gemma4",
            **(GEMMA | {"head_dim": 4}),
            **layer_types("SFSSF"),
            **by_layer_type(PROPORTIONAL, plain_rope(20.0)),
            intermediate_size=10,
            global_head_dim=8,
            rms_norm_eps=0.1,  # tames attention without a scale
            num_kv_shared_layers=3,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=6,
            vocab_size_per_layer_input=VOCABULARY + 2,
            final_logit_softcapping=3.0,
        ),
        [by_layer_type(plain_rope(50.0), plain_rope(20.0)), {"sliding_window": 8}],
        stored="bfloat16",
        spread=0.15,
    ),
    "gemma4_k_eq_v": Case(
        newer(
            "gemma4_text",
            "Gemma4",
            **(GEMMA | {"head_dim": 4}),
            **layer_types("SFF"),
            num_key_value_heads=4,
            per_layer_config={str(layer): {"head_dim": 8, "num_key_value_heads": 2} for layer in (1, 2)},
            attention_k_eq_v=True,
            num_kv_shared_layers=1,
            hidden_size_per_layer_input=0,
        ),
        stored="bfloat16",
    ),
    "ministral3": Case(
        newer("ministral3", "Ministral3", head_dim=8, eos_token_id=0, rope_parameters=MINISTRAL_ROPE),
        [{"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.1}}],
        stored="bfloat16",
    ),
    "phi3": Case(
        newer(
            "phi3",
            "Phi3",
            hidden_size=32,
            intermediate_size=14,
            original_max_position_embeddings=20,
            partial_rotary_factor=0.75,
            rope_theta=100.0,
            rope_scaling=LONG_ROPE,
            sliding_window=15,
        ),
        [{"rope_scaling": LONG_ROPE | {key: [1.0, 1.0, 1.0]}} for key in ("short_factor", "long_factor")],
        stored="bfloat16",
    ),
    "lfm2": Case(
        newer(
            "lfm2",
            "Lfm2",
            num_hidden_layers=3,
            full_attn_idxs=[1],
            conv_bias=True,
            block_ff_dim=26,
            block_multiple_of=6,
            rope_theta=100.0,
            tie_embedding=True,
        ),
        [{"rope_theta": 1e6}],
        stored="bfloat16",
    ),
    "olmo2": Case(newer("olmo2", "Olmo2", rope_theta=100.0), [{"rope_theta": 1e4}], stored="bfloat16"),
    "olmo3": Case(
        newer("olmo3", "Olmo3", **layer_types("SF"), head_dim=8, sliding_window=7, rope_scaling=YARN_SCALING),
        [{"rope_scaling": None}, {"sliding_window": 8}],
        stored="bfloat16",
    ),
    "granite": Case(
        newer(
            "granite",
            "Granite",
            embedding_multiplier=3.0,
            residual_multiplier=0.6,
            attention_multiplier=0.3,
            logits_scaling=0.7,
            attention_bias=True,
            tie_word_embeddings=True,
        ),
        [{key: 1.0} for key in ("embedding_multiplier", "residual_multiplier", "attention_multiplier")],
        stored="bfloat16",
    ),
    "smollm3": Case(
        newer(
            "smollm3",
            "SmolLM3",
            eos_token_id=0,
            no_rope_layer_interval=2,
            use_sliding_window=True,
            sliding_window=7,
        ),
        [{"no_rope_layer_interval": 1}, {"use_sliding_window": False}],
        stored="bfloat16",
    ),
    "qwen3_moe": mixture(
        newer("qwen3_moe", "Qwen3Moe", **EXPERTS, num_experts=6, head_dim=8, norm_topk_prob=True),
        [{"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
        fused=False,
    ),
    "qwen2_moe": mixture(
        newer(
            "qwen2_moe",
            "Qwen2Moe",
            **EXPERTS,
            num_experts=5,
            num_hidden_layers=3,
            mlp_only_layers=[1],
            shared_expert_intermediate_size=10,
            use_sliding_window=True,
            sliding_window=7,
            max_window_layers=2,
        ),
        [{"norm_topk_prob": True}, {"max_window_layers": 3}],
        fused=False,
    ),
    "qwen3_5_moe": mixture(
        newer(
            "qwen3_5_moe_text",
            "Qwen3_5Moe",
            **(EXPERTS | {"num_experts_per_tok": 4}),
            **DELTA,
            **layer_types("LF"),
            num_experts=6,
        ),
        [{"num_experts_per_tok": 2}],
    ),
    "qwen3_next": mixture(
        newer(
            "qwen3_next",
            "Qwen3Next",
            **EXPERTS,
            **DELTA,
            **layer_types("LF"),
            num_experts=5,
            decoder_sparse_step=2,
        ),
        [{"norm_topk_prob": False}],
        fused=False,
    ),
    "mixtral": mixture(
        newer("mixtral", "Mixtral", **EXPERTS, num_local_experts=5, intermediate_size=6, sliding_window=7),
        [{"sliding_window": None}, {"rope_theta": 10.0}],
        fused=False,
    ),
    "olmoe": mixture(
        newer("olmoe", "Olmoe", **EXPERTS, num_experts=6, intermediate_size=6),
        [{"norm_topk_prob": True}],
        fused=False,
        shards=2,
    ),
    "gpt_oss": mixture(
        newer(
            "gpt_oss",
            "GptOss",
            **EXPERTS,
            num_local_experts=6,
            intermediate_size=16,  # as in the published models, shapes do not show a transposed down_proj
            head_dim=8,
            sliding_window=7,
            swiglu_limit=1.5,
        ),
        [{"swiglu_limit": 7.0}, {"swiglu_alpha": 1.0}, {"rope_parameters": plain_rope(150000.0)}],
    ),
    "deepseek_v3": mixture(
        newer(
            "deepseek_v3",
            "DeepseekV3",
            **SIGMOID,
            **LATENT,
            rms_norm_eps=0.03,
            first_k_dense_replace=1,
            q_lora_rank=10,
            v_head_dim=8,
            n_routed_experts=8,
            n_group=4,
            topk_group=2,
            n_shared_experts=2,
            routed_scaling_factor=1.5,
            attention_bias=True,
            rope_scaling=DEEPSEEK_ROPE,
        ),
        [{"rope_interleave": False}, {"topk_group": 4}, {"rope_scaling": YARN_SCALING}],
        fused=False,
        train={"router_loss": 0.5},
    ),
    "glm4_moe": mixture(
        newer(
            "glm4_moe",
            "Glm4Moe",
            **SIGMOID,
            head_dim=8,
            n_routed_experts=6,
            use_qk_norm=True,
            attention_bias=True,
            norm_topk_prob=False,
        ),
        [{"norm_topk_prob": True}],
        fused=False,
        train={"router_loss": 0.5, "router_bias_rate": 0.01},
    ),
    "glm4_moe_lite": mixture(
        newer(
            "glm4_moe_lite",
            "Glm4MoeLite",
            **SIGMOID,
            **LATENT,
            q_lora_rank=None,
            v_head_dim=12,
            rope_interleave=False,
            n_routed_experts=5,
        ),
        [{"rope_interleave": True}, {"routed_scaling_factor": 1.0}],
        train={"router_loss": 0.5},
    ),
    "gemma4_moe": mixture(
        newer(
            "gemma4_text",
            "Gemma4",
            **(GEMMA | {"head_dim": 4}),
            **layer_types("SF"),
            global_head_dim=8,
            rms_norm_eps=0.1,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=5,
            top_k_experts=4,
            moe_intermediate_size=6,
        ),
        [{"top_k_experts": 2}],
        spread=0.15,
        train={"router_loss": 0.5},
    ),
}
