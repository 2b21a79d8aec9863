"""Tiny random models of each family, built by transformers, which is also their oracle."""

from pathlib import Path

from tests.servers.tiny_models import SHORT_VOCABULARY, add_tokenizer

WINDOW = 12
_NOISE = 0.02  # of each weight's spread, in the drafter

_SHAPE = {
    "vocab_size": SHORT_VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.12,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA = _WINDOWS | {"tie_word_embeddings": True, "query_pre_attn_scalar": 32}
FAMILIES = {
    "qwen3_moe": _EXPERTS,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "hidden_act": "gelu_pytorch_tanh"},
    "gemma3_text": _GEMMA,
    "gemma4_text": {
        "sliding_window": WINDOW,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        # SGLang works these out itself only for a multimodal config.
        "global_head_dim": 32,
        "swa_head_dim": 32,
        "swa_v_head_dim": 32,
        "v_head_dim": 32,
        "swa_num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "vocab_size_per_layer_input": SHORT_VOCABULARY,
        "hidden_size_per_layer_input": 16,
    },
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": _GATED_DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": _GATED_DELTA,
    "llama4_text": {
        "attention_chunk_size": 64,
        "num_hidden_layers": 4,
        "num_local_experts": 2,
        "intermediate_size_mlp": 64,
    },
}


def family_pair(folder, family, **shape):
    """A target, and a drafter that mostly agrees with it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **_SHAPE | FAMILIES[family] | shape)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    if config.tie_word_embeddings:  # or the model only repeats its last token
        model.get_input_embeddings().weight.mul_(0.1)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, so that a wrong state shows for long
            weight.fill_(-3)
        elif name.endswith(("sinks", "bias")):
            weight.normal_(0, 1.0 if name.endswith("sinks") else 0.1)
    folders = [Path(folder, family, role) for role in ("target", "drafter")]
    for saved in folders:
        model.save_pretrained(saved)
        add_tokenizer(saved, SHORT_VOCABULARY)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.std(correction=0) * _NOISE)
    return folders
