"""`spectre bench` and `spectre profile` against real servers."""

import json
import os
import signal
import subprocess
import sys
import time

import msgspec
import pytest

from spectre_cli.reports.bench import print_bench
from spectre_cli.reports.profile import print_profile
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench.answers import TieJudge, compare_answers
from spectre_runtime.measure.bench.plan import BenchResult
from spectre_runtime.measure.datasets.rows import user_prompt
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.measure.load import Load, Traffic
from spectre_runtime.measure.profile.run import ProfileResult
from spectre_runtime.measure.stream import Generation
from spectre_runtime.measure.takeover import leased_settings
from spectre_runtime.spec.planner.formulas import critical_rollback_ratio
from spectre_runtime.telemetry.saved_costs import store
from tests.servers.harness import eventually, meanwhile

PROMPT = user_prompt("Name three rivers, and say where each one flows.")


@pytest.fixture
def spectre(tiny, tmp_path, monkeypatch):
    """Starts a command with --json on the tiny pair. It must leave the settings as they were."""
    monkeypatch.setenv("SPECTRE_HOME", str(tmp_path))
    tiny.await_ready()
    original = tiny.client.tuning()
    settings = tiny.client.set({"mode": "serial", "gamma": 5})
    started = []

    def start(arguments):
        argv = [sys.executable, "-m", "spectre_cli", *arguments.split(), "--url", tiny.url]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*argv, "--json"], cwd=tmp_path, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
    assert tiny.client.tuning() == settings
    tiny.client.set(msgspec.structs.asdict(original))


def result_of(process, shape, exit_code=0):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == exit_code, errors
    assert "Traceback" not in errors
    return msgspec.json.decode(output, type=shape)


def test_bench_compares_modes_and_another_server(spectre, tiny, capsys):
    workload = "--concurrency 2 --num-prompts 4 --turns 2 --max-tokens 6 --ignore-eos --repeats 2"
    command = f"bench --modes off,ordinary:3 {workload} --baseline-url {tiny.drafter.url}/v1"
    result = result_of(spectre(command), BenchResult)
    off, ordinary, baseline = result.cells
    assert result.complete
    for cell in result.cells:
        assert (len(cell.repeats), cell.service.output_tokens) == (2, 48)
    for cell in (off, ordinary):
        assert cell.speculation.tokens == 48
        assert (cell.cache_hit_rate, cell.retractions) == (0, 0)
    assert (off.speculation.drafted, off.speculation.tokens_per_round) == (0, 1)
    assert ordinary.speculation.accepted > 0
    assert 1 < ordinary.speculation.accept_length <= 3
    assert ordinary.over_off == pytest.approx(ordinary.tokens_per_s / off.tokens_per_s)
    excused = [difference for difference in ordinary.answers.differences if difference.excused]
    assert ordinary.answers.equal + len(excused) == 8
    assert baseline.speculation is None
    print_bench(result)
    assert f"{ordinary.tokens_per_s:.2f}" in capsys.readouterr().out


def test_bench_loads_the_drafter_with_a_share_of_its_capacity(spectre, capsys):
    native = "--native-qps 0,50% --native-concurrency 1 --native-max-tokens 2"
    workload = "--modes parallel:3 --num-prompts 1 --max-tokens 48 --ignore-eos"
    command = f"bench {workload} {native} --target-price 2 --draft-price 1"
    result = result_of(spectre(command), BenchResult)
    alone, shared = result.cells
    assert shared.native_qps == pytest.approx(result.native_capacity_qps / 2)
    assert alone.native is None
    assert shared.native.output_tokens > 0
    assert shared.speculation.accepted > 0
    assert shared.revenue.drafter > alone.revenue.drafter == 0
    print_bench(result)
    assert "Revenue" in capsys.readouterr().out


def test_bench_replays_a_trace_with_its_lengths_and_shared_prefixes(
    spectre, tiny, tmp_path, capsys
):
    requests = [(0, 250, 12, [0, 1]), (200, 90, 0, [5]), (1000, 60, 5, [2]), (2000, 200, 9, [0, 3])]
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    rows = [json.dumps(dict(zip(names, request, strict=True))) for request in requests]
    (tmp_path / "trace.jsonl").write_text("\n".join(rows))
    before = tiny.status().totals.prefill_tokens
    command = "bench --modes off,ordinary:3 --trace trace.jsonl --trace-speed 2"
    result = result_of(spectre(command), BenchResult)
    off, ordinary = result.cells
    for service in (off.service, ordinary.service):
        assert (service.completed, service.output_tokens) == (3, 26)
        assert service.prompt_tokens == pytest.approx(510, abs=6)
        assert service.seconds > 1
        assert service.ttft_ms.p99 >= service.ttft_ms.p50 > 0
        assert service.itl_ms.p99 >= service.itl_ms.p50 > 0
    prefilled = (tiny.status().totals.prefill_tokens - before) / 2
    assert off.service.prompt_tokens - prefilled == pytest.approx(128, abs=6)
    assert off.cache_hit_rate == ordinary.cache_hit_rate
    assert 128 <= off.cache_hit_rate * off.service.prompt_tokens < 160  # with the chat template
    assert ordinary.speculation.accepted > 0
    assert ordinary.answers.equal + sum(d.excused for d in ordinary.answers.differences) == 3
    print_bench(result)
    assert "inter-token" in capsys.readouterr().out


@pytest.mark.extended
def test_bench_cuts_a_longbench_document_to_the_context(spectre, tmp_path):
    row = {"input": "Why?", "context": "The mill closed in May. " * 3000, "dataset": "qasper"}
    (tmp_path / "qasper.jsonl").write_text(json.dumps(row))
    command = "bench --modes off --dataset qasper.jsonl --num-prompts 1 --max-tokens 8"
    result = result_of(spectre(command), BenchResult)
    assert 3800 < result.cells[0].service.prompt_tokens < 4096
    assert result.notes == ["1 prompts were cut in the middle to fit the target's 4096 tokens."]


def test_bench_sends_every_turn_and_splits_by_category(spectre, tmp_path, capsys):
    rows = [
        {"category": "writing", "turns": ["Describe a harbour.", "Now in one line."]},
        {"category": "qa", "turns": ["Where is Lima?"]},
    ]
    (tmp_path / "questions.json").write_text(json.dumps(rows))
    workload = "--dataset questions.json --num-prompts 2 --max-tokens 8 --ignore-eos"
    result = result_of(spectre(f"bench --modes off,ordinary:3 {workload}"), BenchResult)
    ordinary = result.cells[1]
    assert {name: c.output_tokens for name, c in ordinary.categories.items()} == {
        "qa": 8,
        "writing": 16,
    }
    assert ordinary.speculation.accepted > 0
    assert (ordinary.speculation.tokens, result.notes) == (24, [])
    assert ordinary.answers.equal >= 2
    assert all(difference.excused for difference in ordinary.answers.differences)
    print_bench(result)
    assert "By category" in capsys.readouterr().out


def test_an_interrupted_bench_keeps_its_finished_runs(spectre, tiny, tmp_path):
    loads = "--concurrency 1,2 --num-prompts 1,10000 --max-tokens 4"
    process = spectre(f"bench --modes off {loads} --output result.json")
    eventually((tmp_path / "result.json").exists, "the first run is written")
    os.kill(process.pid, signal.SIGTERM)
    result = result_of(process, BenchResult, exit_code=130)
    assert (result.complete, len(result.cells)) == (False, 1)
    assert len(json.loads((tmp_path / "result.json").read_text())["cells"]) == 1
    tiny.flush_cache()


def test_a_repeated_prompt_is_prefilled_in_full_and_a_wrong_token_is_not_excused(tiny):
    target = find_endpoint(tiny.url)
    before = tiny.status().totals.prefill_tokens
    load = Load(requests=2, concurrency=1)
    first, second = Traffic(target, [PROMPT], Generation(4, ignore_eos=True), load).run().replies
    assert tiny.status().totals.prefill_tokens - before == 2 * first.prompt_tokens

    judge = TieJudge(target)
    right = first.token_ids[2]
    assert judge.gap(PROMPT, first.token_ids[:2], (right, right)) <= judge.tolerance
    second.token_ids[2] = right ^ 1
    (difference,) = compare_answers([PROMPT], [first], [second], judge).differences
    assert (difference.position, difference.excused) == (2, False)
    assert difference.logit_gap > difference.tolerance


def test_profile_sweeps_predicts_and_saves(spectre, tiny, capsys):
    command = "profile --batch 2 --gamma 3 --context 0,160,100000 --rounds 4"
    result = result_of(spectre(command), ProfileResult)
    assert [(point.context, point.gamma) for point in result.sweep] == [
        (context, gamma) for context in (0, 160) for gamma in (1, 3, None)
    ]
    assert "context 100000" in result.notes[0]
    point = result.sweep[4]
    assert point.prompt_tokens == pytest.approx(160, rel=0.1)
    assert point.accept_length > 1
    assert point.r_star == pytest.approx(
        critical_rollback_ratio(3, point.accept_length, point.t_draft_ms, point.t_target_ms)
    )
    assert [prediction.context for prediction in result.predictions] == [0, 160]
    stored = store.load(tiny.status().setup_key)
    assert (stored.sweep, stored.costs) == (result.sweep, result.costs)
    print_profile(result)
    assert f"{result.predictions[0].best.tokens_per_s:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize("line", ["bench --num-prompts 1 --max-tokens 4", "profile --batch 1"])
def test_a_server_with_other_clients_is_not_measured(spectre, tiny, line):
    with meanwhile(lambda: tiny.tokens("Hi", 50)):
        began = time.time()
        refused = spectre(line)
        errors = refused.communicate(timeout=100)[1]
        assert (refused.returncode, "--force" in errors) == (2, True)
        assert not [e for e in tiny.status().events if e.kind == "settings" and e.time > began]


def test_force_measures_beside_other_clients(spectre, tiny):
    with meanwhile(lambda: tiny.tokens("Hi", 2)):
        line = "bench --force --modes serial --num-prompts 1 --max-tokens 16 --ignore-eos"
        result = result_of(spectre(line), BenchResult)
    assert "The target served other clients during a run." in result.notes


@pytest.mark.extended
def test_the_changes_of_a_killed_bench_lapse_and_the_operators_stay(spectre, tiny):
    running = spectre("bench --modes off --num-prompts 99 --max-tokens 500 --ignore-eos")
    eventually(lambda: tiny.client.tuning().mode == "off", "it has changed the mode")
    tiny.set(compression_ratio=0.3)
    with pytest.raises(SpectreError, match="Another `spectre bench`"), leased_settings(tiny.client):
        pass
    running.kill()
    eventually(lambda: tiny.client.tuning().mode == "serial", "its change has lapsed")
    assert tiny.client.tuning().compression_ratio == 0.3
    tiny.set(compression_ratio=0.1)


def test_bench_fails_when_answers_differ(spectre, tiny):
    (switch := tiny.command.home / "bias").touch()
    try:
        line = "bench --modes off,serial:4 --num-prompts 2 --max-tokens 40 --ignore-eos"
        result = result_of(spectre(line), BenchResult, exit_code=1)
    finally:
        switch.unlink()
    assert result.complete
    assert not all(difference.excused for difference in result.cells[1].answers.differences)
