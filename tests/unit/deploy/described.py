"""Models and machines described by their figures, for planning without either."""

import json

from spectre_runtime.deploy.placement.node import Gpu, Node
from spectre_runtime.deploy.units import GIB


def shape(hidden, layers, heads, kv_heads, inner, **more):
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "torch_dtype": "bfloat16",
        "sliding_window": None,
    } | more


QWEN3_32B = shape(5120, 64, 64, 8, 25600, head_dim=128)
QWEN3_06B = shape(1024, 28, 16, 8, 3072, head_dim=128, tie_word_embeddings=True)
QWEN3_235B = shape(
    4096, 94, 64, 4, 12288, head_dim=128, num_experts=128, moe_intermediate_size=1536
)
QWEN3_30B = shape(2048, 48, 32, 4, 6144, head_dim=128, num_experts=128, moe_intermediate_size=768)
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
SMOLLM2 = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
SMOLLM2_17B = shape(2048, 24, 32, 32, 8192, **SMOLLM2)
SMOLLM2_135M = shape(576, 30, 9, 3, 1536, **SMOLLM2)
VOCABULARY = {"a": 0, "b": 1, "ab": 2}


def model_folder(folder, config, vocabulary=VOCABULARY, added=(), stored_bytes=None):
    """All of a model but its weights."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = {"model": {"vocab": vocabulary}, "added_tokens": list(added)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if stored_bytes:
        index = {"metadata": {"total_size": stored_bytes}, "weight_map": {"w": "1.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return str(folder)


def gpu(index, total_gib=80, used_gib=0.8, uuid=None, capability=90):
    free = int((total_gib - used_gib) * GIB)
    uuid = uuid or f"GPU-{index}{index}aa-bb"
    return Gpu(index, uuid, "Described", total_gib * GIB, free, capability)


def node(*gpus, cores=2, memory_gib=24):
    return Node("Described", tuple(range(cores)), memory_gib * GIB, gpus)


def gpu_node(count, total_gib=80):
    return node(*(gpu(index, total_gib) for index in range(count)))
