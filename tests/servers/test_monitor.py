"""The dashboard and /metrics, against real servers."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from spectre_cli.tui import live
from spectre_cli.tui.app import MonitorApp
from spectre_cli.tui.live import LiveFeed
from spectre_cli.tui.view import Controls
from spectre_runtime.client import Client
from spectre_runtime.telemetry.recording import Recording, RecordingWriter
from tests.monitor_screen import shows
from tests.servers.harness import at_once, eventually, meanwhile
from tests.servers.reference import random_prompts

PROMPTS = random_prompts(4)
PRIVATE = "my private words"
PATIENCE_S = 90


def user_of(server):
    """Sends one request after another."""
    return meanwhile(lambda: server.tokens(PROMPTS[0], 60))


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_the_screen_shows_a_mode_switch_native_load_and_the_breaker(tiny, monkeypatch):
    monkeypatch.setattr(live, "POLL_S", 0.25)
    client = Client(tiny.url)

    async def watch(app):
        async def sees(pattern):
            return await shows(app, re.compile(pattern).search, PATIENCE_S)

        async with app.run_test(size=(80, 24)) as pilot:
            await sees(r"latest .*OOO\n")
            await pilot.press("m", "down", "enter")
            await sees(r"latest .*PPP\n")
            await sees(r"mode parallel[\s\S]*settings mode=parallel")

            with user_of(tiny.drafter):
                await sees(r"native 1 running · \d+ queued · (?!0\.0 )[\d.]+ tok/s")

            with tiny.frozen_drafter():
                await sees(r"DEGRADED[\s\S]*latest .*--\n[\s\S]*breaker (HALF )?OPEN")
            await sees(r"(HEALTHY|SLOWER)[\s\S]*latest .*PPP\n[\s\S]*breaker closed")
            await pilot.press("7")
            await sees(r"\d breaker .*clos[\s\S]*\d breaker .*open")

    with tiny.speculating("ordinary"), user_of(tiny), LiveFeed(client) as feed:
        asyncio.run(watch(MonitorApp(feed, Controls(), lambda mode: client.set({"mode": mode}))))
    tiny.await_ready()


def test_metrics_and_a_recording_count_the_tokens_that_clients_received(tiny, tmp_path):
    saved = tmp_path / "run.jsonl"
    tiny.await_empty_kv()
    before = scrape(tiny)
    with tiny.speculating("hybrid"), LiveFeed(Client(tiny.url), RecordingWriter(saved)) as feed:
        eventually(feed.take, "the first snapshot is recorded")
        # Lengths that end inside a round, so that a surplus of verified tokens would show.
        answers = at_once(lambda n: tiny.tokens(PROMPTS[n], 21 + n), range(4))
        answers.append(tiny.tokens(PRIVATE, 10))
        stopped = tiny.complete(PROMPTS[0], 21, {"stop_token_ids": [answers[0][10]]})
        answers.append(stopped.choices[0].token_ids)
        assert tiny.http.get("/health").is_success  # its token reaches no client
        tiny.await_empty_kv()
        ended = tiny.status().time
        eventually(lambda: any(each.time > ended for each in feed.take()), "the end is recorded")
    after, received = scrape(tiny), sum(map(len, answers))
    first, *_, last = Recording(saved)

    assert after["spectre_tokens_total"] - before["spectre_tokens_total"] == received
    assert after["spectre_requests_total"] - before["spectre_requests_total"] == len(answers)
    assert after["spectre_accepted_tokens_total"] == last.totals.accepted
    assert last.totals.tokens - first.totals.tokens == received
    assert PRIVATE not in saved.read_text(encoding="utf-8")
    assert {role for device in last.devices for role in device.roles} == {"target", "drafter"}
    assert all(device.memory_used for device in last.devices)


def test_status_has_the_waits_cache_hits_and_retractions_that_clients_saw(tiny):
    prompt, pause_s = random_prompts(1, 80, seed=7)[0], 0.5

    def ask(count, **fields):
        sampling = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, **fields}
        return tiny.http.post("/generate", json=body).raise_for_status().json()["meta_info"]

    tiny.flush_cache()
    before = tiny.status().totals
    with tiny.speculating("serial"), ThreadPoolExecutor() as pool:
        with tiny.slowed(0.05):
            running = pool.submit(ask, 100, received_time=1e300)
            eventually(lambda: tiny.status().totals.tokens > before.tokens, "an answer begins")
            tiny.http.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
        # These wait in the HTTP process, where the scheduler cannot see them.
        held = pool.submit(at_once, ask, [4] * 16)
        time.sleep(2 * pause_s)
        tiny.http.post("/continue_generation", json={}).raise_for_status()
        replies = [running.result(), *held.result()]
    now = tiny.status()
    gained, first, between = now.totals - before, now.target.first_token, now.target.between_tokens

    assert gained.retractions == sum(reply["num_retractions"] for reply in replies) == 1
    assert gained.cached_tokens == sum(reply["cached_tokens"] for reply in replies) > 0
    assert gained.prompt_tokens == sum(reply["prompt_tokens"] for reply in replies)
    assert gained.tokens == sum(reply["completion_tokens"] for reply in replies)
    assert 0 < between.p50_ms <= between.p99_ms
    assert max(first.p50_ms, between.p50_ms, 1000 * pause_s) <= first.p99_ms
