"""LoRA adapters in a plan."""

import json

import pytest

from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.errors import UsageError
from tests.unit.deploy.described import QWEN3_06B, QWEN3_30B, gpu_node, node

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TOKEN_BYTES = 64 * 8 * 128 * 4  # of Qwen3-32B's KV


@pytest.fixture
def adapter(tmp_path):
    def make(name="adapter", **config):
        (folder := tmp_path / name).mkdir()
        config = {"r": 16, "target_modules": ATTENTION} | config
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return str(folder)

    return make


def test_their_pool_comes_out_of_the_kv(plan, adapter):
    def tokens(*arguments):
        return plan(gpu_node(2, 141), target_args=arguments).front.placement.kv_tokens

    as_json = json.dumps({"lora_name": "b", "lora_path": adapter("b", r=64), "pinned": True})
    inputs_and_outputs = 3 * 5120 + 8192 + 2 * 1024 + 8192 + 5120
    pool = 8 * 64 * 64 * inputs_and_outputs * 2
    with_two = tokens("--lora-paths", f"a={adapter()}", as_json)
    assert tokens() - with_two == pytest.approx(pool / TOKEN_BYTES, abs=1)
    empty = ("--enable-lora", "--max-lora-rank", "64", "--lora-target-modules")
    assert tokens(*empty, *ATTENTION) == with_two > tokens(*empty, "all")
    assert tokens(*empty, *ATTENTION, "--max-loras-per-batch", "2") > with_two


def test_a_cpu_gets_the_torch_backend_and_the_drafter_no_adapter(plan, adapter):
    flags = {"target_args": ("--lora-paths", adapter())}
    target, drafter = (
        SglangFlags(w.command.argv) for w in plan(node(), QWEN3_06B, **flags).workers
    )
    assert target.text("--lora-backend") == "torch_native"
    assert not drafter.has("--lora-backend", "--lora-paths")
    assert "--lora-backend" not in plan(gpu_node(2), **flags).front.command.argv


@pytest.mark.parametrize(
    ("config", "arguments", "gpus", "message"),
    [
        ({}, "--lora-paths a=./absent", 2, "holds no adapter_config.json"),
        ({}, "--lora-paths {{}}", 2, "Give NAME=PATH"),
        ({}, "--enable-lora --max-lora-rank 8", 2, "needs adapters in --lora-paths"),
        ({}, "--lora-paths {} --max-lora-rank 8", 2, "has rank 16"),
        ({"r": "16"}, "--lora-paths {}", 2, "no `r`"),
        ({"use_dora": True}, "--lora-paths {}", 2, "DoRA"),
        ({}, "--lora-paths {} --lora-backend torch_native", 2, "no CUDA graphs"),
        ({}, "--lora-paths {} --lora-backend csgmv", 0, "needs a GPU"),
        ({"target_modules": "all-linear"}, "--lora-paths {}", 0, "experts .* need a GPU"),
    ],
)
def test_what_cannot_work_is_refused(plan, adapter, config, arguments, gpus, message):
    words = arguments.format(adapter(**config)).split()
    with pytest.raises(UsageError, match=message):
        plan(gpu_node(gpus), QWEN3_30B, target_args=tuple(words))
