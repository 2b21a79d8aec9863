"""What a target holds beside plain SGLang, which GPUs it takes for that, and the advice given."""

import json
import re
import shlex

import pytest

from spectre_runtime.worker_spec import SPEC_VARIABLE
from tests.unit.deploy import published as p
from tests.unit.deploy.described import SMOLLM2_17B, SMOLLM2_135M, gpu_node, node

QWEN, NAMED = "--target Qwen3-32B", "--target Qwen3-32B --draft Qwen3-0.6B"
FP8_HEAD = "--speculative-draft-kv-cache-dtype fp8_e4m3"
PLAIN_ON_H200 = 265_000  # as test_sglang_sizing.py has it from SGLang


@pytest.fixture(autouse=True)
def without_sglangs_parser(monkeypatch):
    monkeypatch.setattr("spectre_runtime.deploy.planning.planner._inspected", lambda it, *_: it)


def places(result):
    return [worker["placement"] for worker in result["plan"]["workers"]]


def drafts_share(result):
    spec = result["plan"]["workers"][1]["command"]["variables"][SPEC_VARIABLE]
    return json.loads(spec)["draft_kv_share"]


@pytest.mark.parametrize(
    ("line", "share", "has_head"),
    [
        (QWEN, 0.9, False),
        (NAMED, 0.9, False),
        ("--profile qwen3-32b", 0.9, False),
        (f"{QWEN} {FP8_HEAD}", 0.8, True),
        (f"{QWEN} --head me/eagle3", 0.95, True),
        (f"{QWEN} --no-draft", 1, False),
    ],
)
def test_qwen3_32b_on_one_h200_keeps_most_of_plain_sglangs_kv(
    dry_run, published, line, share, has_head
):
    published.add("me/eagle3", p.EAGLE3_32B)
    result = dry_run(line, "1xH200")
    capacity = result["capacity"]
    assert capacity["plain_kv_tokens"] == pytest.approx(PLAIN_ON_H200, abs=1000)
    assert capacity["kv_tokens"] >= share * capacity["plain_kv_tokens"]
    assert (bool(result["plan"]["head"]), places(result)[0]["arguments"]) == (has_head, [])


def test_qwen3_5_on_one_h200_runs_nearly_plain_sglangs_requests(dry_run):
    capacity = dry_run("--target Qwen3.5-27B --no-draft", "1xH200")["capacity"]
    assert capacity["requests"] >= 0.95 * capacity["plain_requests"] > 50


def test_a_private_drafter_keeps_one_context_and_all_of_it_is_for_drafts(dry_run):
    result = dry_run(NAMED, "1xH200")
    assert (places(result)[1]["kv_tokens"], drafts_share(result)) == (40960, 1)


@pytest.mark.parametrize(
    "flag",
    ["--draft-host 127.0.0.1", "--draft-port 31999", "--draft-kv-share 0.5", "--native-every 3"],
)
def test_a_drafter_that_is_set_up_for_clients_keeps_room_for_them(dry_run, flag):
    result = dry_run(f"{NAMED} {flag}", "1xH200")
    assert (places(result)[1]["kv_tokens"], drafts_share(result)) == (131072, 0.5)


def test_a_drafter_on_a_gpu_of_its_own_keeps_half_for_clients(dry_run):
    assert drafts_share(dry_run(NAMED, "2xH200")) == 0.5


@pytest.mark.parametrize("draft", ["", "--draft Llama-3.2-1B-Instruct"])
def test_llama_70b_on_four_h100s_holds_a_whole_context(dry_run, draft):
    result = dry_run(f"--target Llama-3.3-70B-Instruct {draft}", "4xH100")
    assert places(result)[0]["tp"] == 4
    assert result["capacity"]["kv_tokens"] > 2 * 131072


@pytest.mark.parametrize(
    ("more", "gpus", "tp", "shared"),
    [
        ("", "2xH100", 2, True),
        ("", "8xH100", 2, False),
        ("", "8xH200", 1, False),
        ("--max-total-tokens 20000", "2xH100", 1, False),
        ("--context-length 512", "2xH100", 1, False),
    ],
)
def test_the_target_takes_gpus_until_its_kv_is_ample(dry_run, more, gpus, tp, shared):
    target = places(dry_run(f"{NAMED} {more}", gpus))[0]
    assert (target["tp"], target["shared"]) == (tp, shared)


@pytest.mark.parametrize(
    ("line", "gpus", "expected"),
    [
        (NAMED, "1xH200", {"--no-draft", "--draft-args", "--chunked-prefill-size"}),
        (QWEN, "1xH100", {"--no-draft"}),
        (f"{QWEN} --head Qwen3-0.6B", "1xH200", {"--head", "--chunked-prefill-size"}),
        ("--target Llama-3.3-70B-Instruct --tp 2", "4xH100", {"--tp"}),
        (NAMED, "2xH200", set()),
    ],
)
def test_advice_gives_what_it_promises(dry_run, line, gpus, expected):
    result, text = dry_run(line, gpus), dry_run(line, gpus, as_json=False)
    assert "plain SGLang has {plain_kv_tokens:,} and".format(**result["capacity"]) in text
    assert {re.match(r"[\w-]+", each["flags"])[0] for each in result["advice"]} == expected
    for advice in result["advice"]:
        kept = re.sub(rf"{advice['without']} \S+", "", line) if advice["without"] else line
        followed = dry_run(f"{kept} {advice['flags']}", gpus)["capacity"]["kv_tokens"]
        assert followed == advice["kv_tokens"] > result["capacity"]["kv_tokens"]
        assert re.search(f"{advice['flags']}( in place of --draft)? gives {followed:,} tok", text)


@pytest.mark.parametrize(
    ("line", "gpus", "remedy", "followed"),
    [
        ("--no-draft --context-length 40000", "1x72GiB", "lower --context-length", "--no-draft"),
        ("--no-draft --tp 1", "2xL40S", "--tp 1 leaves GPUs unused", "--no-draft"),
        ("--no-draft --mem-fraction-static 0.7", "1xH100", "0.7 is a limit", "--no-draft"),
        ("--draft Qwen3-32B", "1xH100", "in place of --draft", "--no-draft"),
        ("--head Qwen3-VL-32B-Instruct", "1xH100", "--head off", "--head off"),
    ],
)
def test_a_refusal_names_the_remedy_that_works(spectre, dry_run, line, gpus, remedy, followed):
    code, _, errors = spectre(
        "up", *shlex.split(f"{QWEN} {line}"), "--dry-run", "--assume-gpus", gpus
    )
    assert (code, remedy in " ".join(errors.split())) == (1, True), errors
    assert ("--draft-endpoint" in errors) == line.startswith("--draft ")
    assert dry_run(f"{QWEN} {followed}", gpus)["capacity"]["kv_tokens"] > 4096


def test_a_tight_plans_advice_leaves_memory_free(plan):
    tight = plan(gpu_node(4, 24))
    tokens = int(re.search(r"--max-total-tokens below (\d+)", tight.warnings[0])[1]) - 1000
    followed = plan(gpu_node(4, 24), target_args=("--max-total-tokens", str(tokens)))
    assert followed.front.placement.kv_tokens == tokens < tight.front.placement.kv_tokens
    assert followed.workers[1].placement.kv_tokens == tight.workers[1].placement.kv_tokens


def test_the_users_state_slots_limit_both_and_cost_no_width(dry_run):
    line = "--target Qwen3.5-27B --no-draft --max-running-requests 8 --max-mamba-cache-size 9"
    result = dry_run(line, "1xH200")
    assert (result["capacity"]["requests"], result["capacity"]["plain_requests"]) == (1, 1)
    assert result["plan"]["max_gamma"] == 16


def test_on_a_cpu_plain_sglang_has_the_same_pool(plan):
    capacity = plan(node(), SMOLLM2_17B, [SMOLLM2_135M]).front.placement.capacity
    assert (capacity.kv_tokens, capacity.plain_kv_tokens) == (8468, 8468)
    assert capacity.requests == capacity.plain_requests == 2048
