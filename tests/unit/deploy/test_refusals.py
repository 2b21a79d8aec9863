"""What SGLang would refuse, or crash on, only after the weights had loaded."""

from fnmatch import filter as matching

import pytest

from spectre_runtime.deploy.sglang_args.flags import options
from spectre_runtime.deploy.sglang_args.refusals import REFUSALS, check_arguments
from spectre_runtime.errors import UsageError
from tests.unit.deploy.described import (
    BLOCK_FP8,
    QWEN3_30B,
    QWEN3_32B,
    QWEN3_235B,
    SMOLLM2_135M,
    gpu,
    gpu_node,
    node,
)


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


def test_every_refusal_names_flags_that_sglang_has():
    names = {option.name for option in options().values()}
    for pattern in (pattern for refusal in REFUSALS for pattern in refusal.flags.split()):
        assert matching(names, pattern.partition("=")[0].removesuffix("!")), pattern


def test_all_that_is_wrong_with_both_servers_flags_is_named_at_once(plan):
    target = "--pp-size 2 --enable-mixed-chunk --enable-hicache --page-size big --max-num-seqs 8"
    with pytest.raises(UsageError) as caught:
        plan(node(), "./absent", target_args=tuple(target.split()), draft_args=("--enable-lora",))
    lines = str(caught.value).splitlines()
    named = ["--max-num-seqs", "--page-size", "--pp-size", "mixed", "hierarchical", "--enable-lora"]
    assert [flag in line for flag, line in zip(named, lines, strict=True)] == [True] * 6


@pytest.mark.parametrize("flag", ["--enable-hierarchical-cache", "--enable-return-routed-experts"])
def test_flags_that_need_cuda_are_refused_on_a_cpu_alone(plan, flag):
    small = {"target": SMOLLM2_135M, "drafts": [SMOLLM2_135M], "target_args": (flag,)}
    with pytest.raises(UsageError, match=f"needs a GPU.* Remove {flag}"):
        plan(node(), **small)
    assert flag in plan(gpu_node(1), **small).front.command.argv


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
    ],
)
def test_targets_are_refused_by_name(plan, config, name):
    with pytest.raises(UsageError, match=name):
        plan(gpu_node(2), QWEN3_32B | config)


def test_other_rope_scaling_passes(plan):
    assert plan(gpu_node(2), QWEN3_32B | {"rope_scaling": {"rope_type": "yarn", "factor": 4}})


def test_experts_go_whole_to_fewer_ranks_where_a_size_would_cut_their_blocks(plan):
    per_tensor = {"quantization_config": {"quant_method": "fp8"}}
    usual, blocks = (plan(gpu_node(8, 48), QWEN3_235B | q).front for q in (per_tensor, BLOCK_FP8))
    assert (usual.placement.tp, usual.placement.ep, "--ep-size" in usual.command.argv) == (8, 1, 0)
    assert "TP 8, EP 2" in blocks.placement.describe()
    assert "--ep-size 2" in " ".join(blocks.command.argv)


@pytest.mark.parametrize("asked", [{"tp": 4}, {"target_gpus": (0, 1, 2, 3)}])
def test_a_size_that_cuts_them_is_refused_by_name_if_the_user_rules_that_out(plan, asked):
    assert plan(gpu_node(4), QWEN3_30B | BLOCK_FP8, **asked).front.placement.ep == 2
    with pytest.raises(UsageError, match=r"block-FP8.*768.*--tp of 1,2"):
        plan(gpu_node(4), QWEN3_30B | BLOCK_FP8, target_args=("--ep-size", "1"), **asked)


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
