"""What SGLang would refuse, or crash on, only after the weights had loaded."""

import pytest

from spectre_runtime.deploy.planning import plan_drafter
from spectre_runtime.deploy.settings import DrafterSettings
from spectre_runtime.deploy.support import check_arguments
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy.described import (
    BLOCK_FP8,
    QWEN3_06B,
    QWEN3_30B,
    QWEN3_32B,
    QWEN3_235B,
    gpu,
    gpu_node,
    node,
)

MROPE = {"mrope_section": [24, 20, 20], "rope_type": "default"}


@pytest.mark.parametrize(
    ("arguments", "feature"),
    [
        ("--enable-mixed-chunk", "mixed chunks"),
        ("--enable-mixed", "mixed chunks"),
        ("--enable-lmcache", "LMCache"),
        ("--enable-unified-memory", "unified memory"),
        ("--enable-layernorm-sp", "layer norms"),
        ("--dwdp-size 4", "distributed-weight"),
        ("--weight-cache-mode=daemon", "weight cache"),
        ("--attention-backend flex_attention", "FlexAttention"),
        ("--enable-return-aux-hidden-states", "hidden states"),
    ],
)
def test_flags_that_speculation_rules_out_are_refused_for_the_target_alone(arguments, feature):
    with pytest.raises(UsageError, match=f"SGLang refuses .*{feature}.* Remove --"):
        check_arguments(arguments.split(), "target")
    check_arguments(arguments.split(), "drafter")


def test_those_flags_pass_when_switched_off():
    check_arguments(["--weight-cache-mode", "off", "--dwdp-size", "1"], "target")


def test_nvfp4_kv_is_refused_where_sglang_refuses_it(plan):
    nvfp4 = {"target_args": ("--kv-cache-dtype", "nvfp4")}
    with pytest.raises(UsageError, match="NVFP4 KV"):
        plan(node(gpu(0, 180, capability=100)), **nvfp4)
    assert plan(node(gpu(0, 96, capability=120)), **nvfp4).workers


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"architectures": ["DeepseekV4ForCausalLM"], "sliding_window": 128}, "DeepSeek-V4"),
        ({"architectures": ["IQuestQ1ForCausalLM"]}, "IQuest-Q1"),
        (
            {
                "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
                "text_config": {"architectures": None},
                "quantization_config": {"quant_method": "mxfp8", "moe_quant_algo": "nvfp4"},
            },
            "MiniMax-M3",
        ),
        ({"rope_scaling": MROPE}, "M-RoPE"),
        ({"text_config": {"rope_parameters": MROPE}}, "M-RoPE"),
    ],
)
def test_targets_are_refused_by_name(plan, config, name):
    with pytest.raises(UsageError, match=name):
        plan(gpu_node(2), QWEN3_32B | config)


def test_an_mrope_drafter_is_refused_too(plan, model, port):
    small = model(QWEN3_06B | {"rope_scaling": MROPE})
    with pytest.raises(UsageError, match="M-RoPE"):
        plan(gpu_node(2), drafts=[small])
    with pytest.raises(UsageError, match="M-RoPE"):
        plan_drafter(DrafterSettings(model=small, port=port, listen="ipc:///tmp/unused"), node())


def test_other_rope_scaling_passes(plan):
    assert plan(gpu_node(2), QWEN3_32B | {"rope_scaling": {"rope_type": "yarn", "factor": 4}})


def test_a_size_that_cuts_the_experts_blocks_is_not_chosen(plan):
    per_tensor = {"quantization_config": {"quant_method": "fp8"}}
    assert plan(gpu_node(8, 48), QWEN3_235B | per_tensor).front.placement.tp == 8
    with pytest.raises(
        SpectreError, match=r"(?s)each of 4 GPUs.*--tp 8 --target-args '--ep-size 2'"
    ):
        plan(gpu_node(8, 48), QWEN3_235B | BLOCK_FP8)


@pytest.mark.parametrize("asked", [{"tp": 4}, {"target_gpus": (0, 1, 2, 3)}])
def test_it_is_refused_by_name_when_asked_for(plan, asked):
    with pytest.raises(UsageError, match=r"block-FP8.*768.*--tp of 1,2, or --tp 4 .*--ep-size 2"):
        plan(gpu_node(4), QWEN3_30B | BLOCK_FP8, **asked)


@pytest.mark.parametrize("way_out", ["--ep-size 2", "--ep=8", "--moe-a2a-backend deepep"])
def test_expert_parallelism_is_the_way_out(plan, way_out):
    made = plan(gpu_node(8, 48), QWEN3_235B | BLOCK_FP8, target_args=tuple(way_out.split()))
    assert made.front.placement.tp == 8


def test_the_size_is_a_multiple_of_the_expert_parallel_size(plan):
    ep = {"target_args": ("--ep-size", "4")}
    assert plan(gpu_node(8), QWEN3_30B, **ep).front.placement.tp == 4
    with pytest.raises(UsageError, match="size of 4 does not divide 2 ranks"):
        plan(gpu_node(2), QWEN3_30B, **ep)


def test_a_dense_models_blocks_count_too(plan):
    assert plan(gpu_node(16), QWEN3_32B | BLOCK_FP8, tp=8).workers
    with pytest.raises(UsageError, match="MLP layers of size 25600"):
        plan(gpu_node(16), QWEN3_32B | BLOCK_FP8, tp=16)
