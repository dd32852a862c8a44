"""Tiny random models of each family, written by stock transformers."""

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForPreTraining

_COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
FAMILIES = {
    "mixtral": _EXPERTS | {"head_dim": 64, "sliding_window": 6},
    "granitemoe": _EXPERTS
    | {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "tie_word_embeddings": True,
    },
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 96, "use_sliding_window": True, "sliding_window": 5},
    "qwen3_moe": _QWEN | {"head_dim": 64, "mlp_only_layers": [0], "norm_topk_prob": True},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 64},
    "llama": {},
}
_GROUPED = {key: value for key, value in _DEEPSEEK.items() if not key.endswith(("_dim", "_rank"))}
_DELTA_NET = _QWEN | {
    "shared_expert_intermediate_size": 96,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN4 = _DELTA_NET | {
    "norm_topk_prob": False,
    "hc_count": 2,
    "hc_lowrank": 32,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 512,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 12,  # of uneven sizes, and shard_10 sorts before shard_2
}
_SPARSE_ATTENTION = _DEEPSEEK | {"q_lora_rank": 64, "index_n_heads": 2, "index_head_dim": 32}
QWEN4_FAMILIES = [name for name in ("qwen4_moe_text", "qwen4_exp_text") if name in CONFIG_MAPPING]
ALL_FAMILIES = FAMILIES | {
    "gpt_oss": _EXPERTS | {"head_dim": 32, "sliding_window": 6},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "flex_olmo": {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True},
    "minimax": _EXPERTS | {"block_size": 8},
    "minimax_m2": _EXPERTS | {"head_dim": 32},
    "qwen3_next": _DELTA_NET | {"norm_topk_prob": False},
    "qwen3_5_moe_text": _DELTA_NET,
    **dict.fromkeys(QWEN4_FAMILIES, _QWEN4),
    "glm4_moe": _GROUPED,
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 64},
    "deepseek_v32": _SPARSE_ATTENTION,
    "glm_moe_dsa": _SPARSE_ATTENTION,
    "dots1": _GROUPED,
    "mistral4": _DEEPSEEK | {"q_lora_rank": 64},
    "lfm2_moe": _QWEN
    | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}
    | {"routed_scaling_factor": 1.5},
    "nemotron_h": _GROUPED
    | {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "moe", "attention", "moe"],
        "moe_shared_expert_intermediate_size": 96,
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 8,
    },
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "swiglu_limit": 1.0,  # low enough for the shared expert to reach it too
        "head_dim": 64,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "sliding_window": 6,
    },
}


OTHER_FAMILIES = {  # with no row in the table of MoE blocks
    "gemma4_text": _QWEN
    | {"enable_moe_block": True, "top_k_experts": 2, "head_dim": 32, "global_head_dim": 64}
    | {"layer_types": ["sliding_attention", "full_attention"]}
    | {"hidden_size_per_layer_input": 0, "sliding_window": 8, "final_logit_softcapping": 3.0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "granitemoehybrid": _EXPERTS
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 64, "mamba_n_heads": 8}
    | {"mamba_d_state": 16, "mamba_chunk_size": 8},
}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
DENSE_FAMILIES = {
    "mistral": {"sliding_window": 6},
    "qwen2": _LATE_WINDOW,
    "qwen3": _LATE_WINDOW | {"head_dim": 32},
    "qwen3_5_text": {key: each for key, each in _DELTA_NET.items() if "expert" not in key},
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(
        family,
        **_COMMON | (ALL_FAMILIES | OTHER_FAMILIES | DENSE_FAMILIES).get(family, {}) | changes,
    )


def save_random_model(folder, family, *, expert_gain=1, **changes):
    """Returns the stock model in float32. Its values all fit bfloat16, in which it is saved."""
    config = tiny_config(family, **changes)
    auto = AutoModelForPreTraining if family == "mistral4" else AutoModelForCausalLM
    model = auto.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    # Stock initial values are so small or so even that a missing norm or bias would not show.
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() and tensor.ndim == 1:  # the constants of a hash
            continue
        if name.endswith(("_decay", "slope_rate")):  # MiniMax's, which must agree with each other
            continue
        if not tensor.is_floating_point():  # a table of experts by token
            scores = torch.rand(len(tensor), config.num_local_experts)
            tensor.copy_(scores.topk(tensor.shape[1]).indices)
        elif tensor.ndim > 1:
            gain = expert_gain if "gate_up_proj" in name else 1
            tensor.normal_(std=gain * tensor.shape[-1] ** -0.5)
        else:
            tensor.uniform_(*(0.0, 0.5) if name.endswith("bias") else (0.5, 1.5))
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, experts_implementation="eager", use_kernels=False)


def relative_error(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def greedy_tokens(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()
