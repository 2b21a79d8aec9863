"""What a plan does unasked, so that nothing leaks and no kernel gives a wrong token."""

import json
import shlex

import pytest

from spectre_cli.options.settings import resolve_up
from spectre_runtime.deploy.planning.planner import plan_up
from spectre_runtime.errors import UsageError
from tests.unit.deploy.described import (
    SMOLLM2_17B,
    SMOLLM2_135M,
    gpu,
    gpu_node,
    node,
)
from tests.unit.deploy.local_hub import LocalHub
from tests.unit.deploy.published import LLAMA4_SCOUT, QWEN35_27B


def line_of(worker):
    return shlex.join(worker.command.argv)


@pytest.mark.parametrize(
    ("flags", "host"),
    [
        ({}, "127.0.0.1"),
        ({"target": "SmolLM2-1.7B-Instruct"}, "127.0.0.1"),
        ({"target": "SmolLM2-1.7B-Instruct", "draft": ["auto"]}, "127.0.0.1"),
        ({"target": "SmolLM2-1.7B-Instruct", "draft": ["SmolLM2-135M-Instruct"]}, "0.0.0.0"),
        ({"target": "SmolLM2-1.7B-Instruct", "draft_port": 29876}, "0.0.0.0"),
        ({"draft": ["SmolLM2-135M-Instruct"], "draft_host": "127.0.0.2"}, "127.0.0.2"),
    ],
)
def test_a_drafter_listens_on_loopback_unless_the_user_named_it(hub, port, flags, host):
    hub(models := LocalHub())
    models.add("HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOLLM2_17B | {"model_type": "llama"})
    models.add("HuggingFaceTB/SmolLM2-135M-Instruct", SMOLLM2_135M | {"model_type": "llama"})
    settings = resolve_up(flags | {"host": "0.0.0.0", "port": port}).settings
    target, drafter = plan_up(settings, gpu_node(2)).plan.workers
    assert "--host 0.0.0.0 " in line_of(target)
    assert f"--host {host} " in line_of(drafter)


def test_a_generated_admin_key_is_in_no_plan(spectre, model, port):
    pair = {"target": model(SMOLLM2_135M), "no_draft": True, "port": port}

    def launch(**keys):
        return plan_up(resolve_up(pair | keys).settings, node())

    first, second = launch(api_key="k"), launch(api_key="k")
    assert first.secrets.generated_admin_key not in (None, second.secrets.generated_admin_key)
    assert first.secrets.generated_admin_key not in repr(first)
    assert launch().secrets.generated_admin_key is None
    assert launch(api_key="k", admin_api_key="a").secrets.generated_admin_key is None


def test_a_missing_gpu_exits_with_the_code_on_which_a_service_restarts(
    spectre, model, port, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    line = ["--target", model(SMOLLM2_135M), "--no-draft", "--port", port, "--device", "cuda"]
    code, _, errors = spectre("up", *line)
    assert (code, "need a GPU" in errors) == (1, True)


def test_llama_4_verifies_without_graphs_on_flash_attention(plan):
    def planned(capability, *flags):
        gpus = node(*(gpu(index, capability=capability) for index in range(8)))
        return plan(gpus, LLAMA4_SCOUT, (), no_draft=True, context_length=8192, target_args=flags)

    assert "--cuda-graph-backend-decode disabled" in line_of(planned(90).front)
    assert "without CUDA graphs" in json.dumps(planned(90).warnings)
    assert "--cuda-graph-backend-decode" not in line_of(planned(80).front)
    with pytest.raises(UsageError, match="without its attention chunks"):
        planned(90, "--cuda-graph-backend-decode", "full")


def test_recurrent_layers_are_verified_by_tritons_kernel(plan):
    def planned(*flags):
        b200 = node(gpu(0, total_gib=180, capability=100))
        return plan(b200, QWEN35_27B, (), no_draft=True, target_args=flags).front

    line = line_of(planned("--mamba-ssm-dtype", "bfloat16"))
    assert "--linear-attn-verify-backend triton" in line
    with pytest.raises(UsageError, match="Remove --linear-attn-verify-backend"):
        planned("--linear-attn-verify-backend", "flashinfer")
