import re
from types import SimpleNamespace

import psutil
import pytest

from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.placement.cpu import memory_warning
from spectre_runtime.deploy.placement.footprint import footprint
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.deploy.units import GIB
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy.described import (
    QWEN3_06B,
    QWEN3_32B,
    QWEN3_235B,
    SMOLLM2_17B,
    SMOLLM2_135M,
    gpu,
    gpu_node,
    node,
)


def masks(plan):
    """Each worker's GPUs, with a described UUID shortened to its number."""
    entries = (worker.command.variables["CUDA_VISIBLE_DEVICES"] for worker in plan.workers)
    return [re.sub(r"GPU-(\d)\daa-bb", r"\1", entry) for entry in entries]


def flags(worker):
    given = SglangFlags(worker.command.argv).given
    return {flag: " ".join(values) for flag, values in given.items()}


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (gpu_node(1), ["0", "0"]),
        (gpu_node(2), ["0,1", "1"]),
        (gpu_node(8), ["0,1", "2"]),
        (gpu_node(8, 141), ["0", "1"]),
        (gpu_node(4, 24), ["0,1,2,3", "3"]),
        (gpu_node(3, 48), ["0,1", "2"]),
        (node(gpu(0, used_gib=50), gpu(1)), ["1", "0"]),
        (node(gpu(0, used_gib=79), gpu(1)), ["1", "1"]),
        (node(gpu(2, 141), gpu(3)), ["2", "3"]),
        (node(gpu(0, 80, uuid="MIG-aa"), gpu(0, 10, uuid="MIG-bb")), ["MIG-aa", "MIG-bb"]),
    ],
)
def test_qwen3_32b_is_placed(plan, machine, expected):
    made = plan(machine)
    assert masks(made) == expected
    assert flags(made.front)["--tp-size"] == str(expected[0].count(",") + 1)
    assert "--disable-overlap-schedule" not in flags(made.front)


def test_a_shared_gpu_is_divided_by_token_caps_that_fit_together(plan):
    target, drafter = (int(flags(w)["--max-total-tokens"]) for w in plan(gpu_node(1)).workers)
    weights = 2 * (32.76e9 + 0.6e9)
    pools = target * 64 * 8 * 128 * 4 + drafter * 28 * 8 * 128 * 4
    assert (target > 21000, drafter) == (True, 8192)
    # SGLang's floor for a large GPU, and two CUDA contexts.
    assert (79.2 * GIB - weights - pools) / GIB == pytest.approx(10 * 78.7 / 80 + 1, abs=0.05)


def test_a_context_length_is_given_room_or_refused(plan):
    assert plan(gpu_node(1), context_length=22000).front.placement.kv_tokens >= 22000
    with pytest.raises(SpectreError, match="KV for 40,000 tokens"):
        plan(gpu_node(1), context_length=40000)


def test_a_memory_fraction_is_honoured(plan):
    assert (
        flags(plan(gpu_node(3), mem_fraction_static=0.85).front)["--mem-fraction-static"] == "0.85"
    )
    smaller, usual = (plan(gpu_node(1), mem_fraction_static=share) for share in (0.86, None))
    assert smaller.front.placement.kv_tokens < usual.front.placement.kv_tokens


@pytest.mark.parametrize(("count", "drafter_on"), [(8, "7"), (9, "8")])
def test_the_235b_takes_eight_gpus(plan, count, drafter_on):
    assert masks(plan(gpu_node(count), QWEN3_235B)) == ["0,1,2,3,4,5,6,7", drafter_on]


def test_drafters_spread_over_spare_gpus(plan):
    assert masks(plan(gpu_node(3, 141), drafts=[QWEN3_06B] * 3)) == ["0", "1", "2", "1"]


def test_named_gpus_count_within_the_mask(plan):
    machine = node(gpu(4), gpu(5), gpu(6))
    assert masks(plan(machine, target_gpus=(1, 2))) == ["5,6", "4"]
    assert masks(plan(machine, draft_gpus=(0,))) == ["5,6", "4"]


def test_a_pair_that_does_not_fit_says_what_is_needed_and_free(plan):
    with pytest.raises(SpectreError, match=r"(?s)needs 70\.0 GiB.*61\.0 GiB of w.*50\.0 GiB free"):
        plan(node(gpu(0, used_gib=30)))


def test_with_no_gpu_a_large_model_is_refused(plan):
    with pytest.raises(SpectreError, match=r"on the CPU.* has 24\.0 GiB. No GPU is visible"):
        plan(node())


@pytest.mark.parametrize(
    ("machine", "settings", "message"),
    [
        (node(), {"device": "cuda"}, "need a GPU"),
        (gpu_node(2), {"tp": 4}, "needs 4 whole GPUs"),
        (gpu_node(4), {"tp": 3}, "do not split across 3"),
        (gpu_node(2), {"target_gpus": (2,)}, "names GPU 2"),
        (gpu_node(2), {"tp": 2, "target_gpus": (0,)}, "--tp is 2"),
        (gpu_node(3), {"draft_gpus": (1, 2)}, "tensor parallelism for a drafter"),
        (gpu_node(1), {"device": "cpu", "draft_gpus": (0,)}, "--device cpu"),
        (node(), {"target_cpus": (7,)}, "Choose from 0,1"),
        (gpu_node(8), {"context_length": 50000}, "beyond the 40960 tokens"),
        (node(), {"tp": 4}, "a core for each rank"),
    ],
)
def test_impossible_placements_are_refused(plan, machine, settings, message):
    with pytest.raises(SpectreError if "need a GPU" in message else UsageError, match=message):
        plan(machine, **settings)


@pytest.mark.parametrize(
    ("config", "stored", "arguments", "gib"),
    [
        ({}, None, (), 61.0),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, None, (), 18.0),
        ({"quantization_config": {"quant_method": "fp8"}}, None, (), 33.1),
        ({"quantization_config": {"quant_method": "fp8"}}, 32 * GIB, (), 32.0),
        ({}, 61 * GIB, ("--quantization", "fp8"), 33.1),
        ({}, 61 * GIB, ("--quantization", "unquant"), 61.0),
        ({"torch_dtype": "float32"}, 122 * GIB, (), 61.0),
    ],
)
def test_weights_are_sized_as_they_will_load(model, config, stored, arguments, gib):
    opened = open_model(model(QWEN3_32B | config, stored_bytes=stored))
    assert footprint(opened, "cuda", arguments).weights / GIB == pytest.approx(gib, abs=0.1)


def test_offloaded_layers_leave_their_room_to_the_kv(plan):
    def tokens(gigabytes):
        flags = ("--cpu-offload-gb", str(gigabytes), "--chunked-prefill-size", "2048")
        return plan(gpu_node(2, 141), target_args=flags).front.placement.kv_tokens

    assert tokens(40) - tokens(0) == pytest.approx(40 * GIB / (64 * 8 * 128 * 4), abs=1)
    assert tokens(100) == tokens(1000)  # the embeddings stay
    assert masks(plan(gpu_node(1, 48), target_args=("--cpu-offload-gb", "40"))) == ["0", "0"]


def test_an_awq_target_fits_where_the_full_one_does_not(plan):
    awq = QWEN3_32B | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert masks(plan(gpu_node(2, 24), awq)) == ["0,1", "1"]
    assert masks(plan(gpu_node(2, 48), awq)) == ["0", "1"]
    with pytest.raises(SpectreError, match="on each of 2 GPUs"):
        plan(gpu_node(2, 24))


def test_an_fp8_cache_holds_twice_the_tokens(plan):
    usual, fp8 = (plan(gpu_node(2), target_args=a) for a in ((), ("--kv-cache-dtype", "fp8_e5m2")))
    assert fp8.front.placement.kv_tokens == pytest.approx(
        2 * usual.front.placement.kv_tokens, abs=2
    )


def test_on_the_cpu_both_models_get_every_core(plan):
    made = plan(node(), SMOLLM2_17B, [SMOLLM2_135M])
    assert [worker.command.cpus for worker in made.workers] == [(0, 1), (0, 1)]
    assert [flags(worker)["--max-total-tokens"] for worker in made.workers] == ["8468", "21701"]
    assert masks(made) == ["", ""]
    assert "--disable-overlap-schedule" in flags(made.front)


def test_memory_that_others_hold_gets_a_warning(plan, monkeypatch):
    places = [worker.placement for worker in plan(node(), SMOLLM2_17B, [SMOLLM2_135M]).workers]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=14 * GIB))
    assert memory_warning(places) is None
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))
    assert "8.0 GiB is available" in memory_warning(places)


def test_cores_that_the_target_leaves_go_to_the_drafter(plan):
    made = plan(node(cores=6), SMOLLM2_17B, [SMOLLM2_135M], target_cpus=(0, 1, 2, 3), tp=2)
    assert made.workers[1].command.cpus == (4, 5)
    assert made.front.command.variables["SGLANG_CPU_OMP_THREADS_BIND"] == "0,1|2,3"
    assert made.front.command.variables["OMP_NUM_THREADS"] == "2"
