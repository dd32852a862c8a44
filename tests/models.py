"""Tiny random models of each family, written by stock transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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


def save_random_model(folder, family, **changes):
    """Returns the stock model in float32. Its values all fit bfloat16, in which it is saved."""
    config = AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    # Stock initial values are so small or so even that a missing norm or bias would not show.
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.uniform_(*(0.0, 0.5) if name.endswith("bias") else (0.5, 1.5))
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def relative_error(actual, expected):
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def greedy_tokens(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return output[0, len(prompt) :].tolist()
