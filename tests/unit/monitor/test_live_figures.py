"""What status, the monitor and the metrics say of a simulated target, from its real snapshots."""

import pytest

from benchmarks.simulation.language import MadeUpDrafter
from benchmarks.simulation.network import Drafter, Network
from benchmarks.simulation.target import Target
from spectre_cli.reports.status import show_status
from spectre_runtime.spec import report
from spectre_runtime.telemetry import snapshot
from spectre_runtime.tuning import MODES, Tuning
from tests.unit.monitor.real_run import LARGE, SMALL, screen
from tests.unit.monitor.test_metrics import scrape


def serving(mode, drafters=1, shared=True, absent=()):
    ends = [Drafter(MadeUpDrafter(0.8, lambda *_: 0.002), shared) for _ in range(drafters)]
    for index in absent:
        ends[index].frozen_until = float("inf")
    target = Target(Network(ends, 1e-4), lambda *_: 0.03, Tuning(mode=mode))
    for _ in range(2):
        target.admit(10, 100_000)
    run(target, 40)
    return target


def run(target, rounds, mode=None):
    if mode:
        target.rounds.tuning = Tuning(mode=mode)
    for _ in range(rounds):
        target.round()


def look(target):
    load = snapshot.Target(model="m", running=len(target.running), ttft_ms=123, tpot_ms=45)
    return report.snapshot(target.rounds, load)


@pytest.fixture
def status(capsys):
    def rows(now):
        show_status(now)
        return {line.split(" ")[0]: line for line in capsys.readouterr().out.splitlines()}

    return rows


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "off"])
def test_every_mode_that_speculates_has_all_five_figures(mode, status):
    now = look(serving(mode))
    ratio = now.speculation.rollback_ratio
    assert 0 < ratio < 1
    measured = status(now)["measured"]
    assert measured.endswith(f"r {ratio:.2f}") and "–" not in measured
    assert f"r {ratio:.2f}" in screen([now])
    assert {
        ("spectre_rollback_ratio",),
        ("spectre_critical_rollback_ratio",),
        ("spectre_accept_length_tokens",),
        ("spectre_draft_step_seconds",),
        ("spectre_verify_step_seconds",),
    } <= set(scrape(now))


def test_r_of_serial_rounds_is_the_share_that_the_drafter_rolled_back():
    target, ratios = serving("serial"), []
    for _ in range(400):
        target.round()
        ratios.append(target.rounds.stats.rollback_ratio.value)
    as_bench_counts = target.totals.rollbacks / target.totals.request_rounds
    assert sum(ratios) / len(ratios) == pytest.approx(as_bench_counts, abs=0.03)


def test_r_moves_on_after_hybrid_gives_way_to_serial_rounds():
    target = serving("hybrid")
    before = look(target).speculation.rollback_ratio
    run(target, 20, "auto")
    now = look(target)
    assert now.speculation.last_round == "serial"
    assert now.speculation.rollback_ratio != before
    assert "favours" not in screen([now], LARGE)


def test_figures_that_no_round_renews_are_marked_as_old(status):
    target = serving("hybrid")
    assert "old" not in status(look(target))["measured"] + screen([look(target)])
    run(target, 1000, "off")
    now = look(target)
    assert status(now)["measured"].endswith("(30s old)")
    for size in (SMALL, LARGE):
        assert screen([now], size).count("30s old") == 2
    assert "favours" not in screen([now], LARGE)
    assert scrape(now)["spectre_speculation_age_seconds",] == pytest.approx(30)


def test_an_idle_target_shows_no_speed_as_live(status):
    target = serving("serial")
    assert "123 ms" in screen([look(target)], LARGE)
    while target.running:
        target.abort(target.running[0])
    target.idle(60)
    assert status(look(target))["speed-up"].endswith("(1m old)")
    assert "123 ms" not in screen([look(target)], LARGE)


def test_no_reason_is_given_for_a_mode_that_is_no_longer_set(status):
    target = serving("serial")
    assert "(mode is serial)" in status(look(target))["mode"]
    run(target, 0, "auto")
    assert "mode is" not in status(look(target))["mode"] + screen([look(target)])


def test_a_drafter_that_never_connected_is_not_shown_with_a_closed_breaker(status):
    now = look(serving("auto", absent=[0]))
    assert status(now)["state"].endswith("degraded: the drafter is not connected")
    assert "✗ not connected" in screen([now])
    assert "breaker closed" not in screen([now])


def test_the_headline_names_the_drafter_that_is_out(status):
    now = look(serving("auto", drafters=2, shared=False, absent=[1]))
    assert now.speculation.limit == "drafter-2 is not answering"
    assert status(now)["state"].endswith("degraded: drafter 2 is not connected")
    assert "drafter 2 is not connected" in screen([now]).split("\n")[0]
