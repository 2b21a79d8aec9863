"""Two data-parallel replicas of a target with one drafter, and two targets behind the router."""

import os
import signal
import time

import psutil
import pytest

from spectre_runtime.client import Client, UnreachableError
from tests.servers.harness import CORES, at_once, deployment, eventually
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.router import generate, router
from tests.servers.tiny_models import tiny_pair

pytestmark = pytest.mark.extended

PROMPTS = random_prompts(4)


@pytest.fixture(scope="module")
def replicas(tiny_target, tiny_drafter):
    pair = ["--target", tiny_target, "--draft", tiny_drafter, "--device", "cpu"]
    pair += ["--enable-lora", "--max-lora-rank", 4, "--lora-target-modules", "o_proj"]
    with deployment(*pair, "--dp-size", 2, "--draft-cpus", CORES[-1]) as running:
        yield running


def tokens_from(replicas, rank):
    return lambda prompt: replicas.tokens(prompt, 30, routed_dp_rank=rank)


def accepted(replicas):
    return [replica.accepted for replica in replicas.status().replicas]


def assert_both_speculate(replicas):
    replicas.await_ready()
    replicas.set(mode="ordinary")
    before = accepted(replicas)
    first, second = at_once(lambda rank: at_once(tokens_from(replicas, rank), PROMPTS), (0, 1))
    assert all(map(int.__gt__, accepted(replicas), before))
    assert first == second
    return first


def process_of(replicas, title):
    family = psutil.Process(replicas.status().target.pid).children(recursive=True)
    (found,) = [process for process in family if title in " ".join(process.cmdline())]
    return found


def test_a_route_that_replicas_lack_says_so(replicas):
    reply = replicas.http.post("/destroy_weights_update_group", json={})
    assert (reply.status_code, "replicas" in reply.text) == (400, True), reply.text
    reply = replicas.http.post("/load_lora_adapter", json={"lora_name": "a", "lora_path": "/a"})
    assert (reply.status_code, "replicas" in reply.text) == (400, True), reply.text


def test_both_replicas_accept_the_drafters_drafts_and_answer_as_the_model_does(replicas):
    for prompt, answer in zip(PROMPTS, assert_both_speculate(replicas), strict=True):
        assert_greedy(replicas.model, prompt, answer)
    status = replicas.status()
    assert status.totals.accepted == sum(replica.accepted for replica in status.replicas)
    assert 0 < status.target.between_tokens.p50_ms <= status.target.first_token.p99_ms
    (drafter,) = status.drafters
    served = Client(drafter.url).any_status().targets
    assert sorted(target.replica for target in served if target.totals.steps) == [0, 1]
    replicas.await_empty_kv()


def test_requests_are_spread_and_a_setting_reaches_both(replicas):
    replicas.set(mode="off")
    before = replicas.status()
    at_once(replicas.tokens, PROMPTS)
    after = replicas.status()
    assert after.totals.drafted == before.totals.drafted
    assert all(
        new.tokens > old.tokens for new, old in zip(after.replicas, before.replicas, strict=True)
    )
    assert 'spectre_replica_up{replica="1"} 1.0' in replicas.http.get("/metrics").text


def test_a_drafter_is_detached_from_both_and_attached_to_both(replicas):
    replicas.set(mode="ordinary")
    (drafter,) = replicas.status().drafters
    replicas.client.detach(drafter.endpoint)
    before = accepted(replicas)
    alone = at_once(replicas.tokens, PROMPTS)
    assert (replicas.status().drafters, accepted(replicas)) == ([], before)
    assert "no drafter" in replicas.status().speculation.limit
    replicas.client.attach(drafter.url)
    assert "no drafter" not in (replicas.status().speculation.limit or "")
    assert [answer[:24] for answer in assert_both_speculate(replicas)] == alone


def test_a_frozen_replica_is_named_fails_the_probe_and_blocks_changes(replicas):
    replicas.set(mode="ordinary")
    frozen = process_of(replicas, "scheduler_DP1").pid
    os.kill(frozen, signal.SIGSTOP)
    try:
        status = replicas.status()
        assert (status.state, status.replicas[1].state) == ("degraded", "silent")
        assert len(tokens_from(replicas, 0)(PROMPTS[0])) == 30
        with pytest.raises(UnreachableError):
            replicas.set(mode="off")
        eventually(lambda: replicas.http.get("/ready").is_error, "its heartbeat is missed")
    finally:
        os.kill(frozen, signal.SIGCONT)
    replicas.await_ready()
    assert replicas.client.tuning().mode == "ordinary"


def test_the_controller_sleeps_while_idle(replicas):
    controller = process_of(replicas, "data_parallel_controller")
    states = [time.sleep(0.01) or controller.status() for _ in range(21)]
    assert states.count(psutil.STATUS_SLEEPING) > states.count(psutil.STATUS_RUNNING)


def test_two_targets_speculate_behind_sglangs_router(replicas, tiny, tmp_path):
    """Both serve the same model, and each has a drafter of its own."""
    with (
        router([tiny.url, replicas.url], tmp_path / "router.log") as routed,
        tiny.speculating("ordinary"),
        replicas.speculating("ordinary"),
    ):
        answers = at_once(lambda prompt: generate(routed, prompt), PROMPTS)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy(tiny.model, prompt, answer)


@pytest.mark.skipif(len(CORES) < 2, reason="each rank needs a core")
def test_replicas_of_two_ranks_each_under_the_overlap_scheduler(models):
    target, drafter = tiny_pair(models / "replicas", "qwen2")
    pair = ["--target", target, "--draft", drafter, "--device", "cpu", "--overlap"]
    with deployment(*pair, "--dp", 2, "--tp", 2) as running:
        for prompt, answer in zip(PROMPTS, assert_both_speculate(running), strict=True):
            assert_greedy(target, prompt, answer)
