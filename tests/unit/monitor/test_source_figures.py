"""What each draft source earns, in status, metrics, the monitor and a benchmark's figures."""

import pytest

from spectre_cli.reports.status import show_status
from spectre_runtime.measure.rounds import round_figures
from spectre_runtime.telemetry.snapshot import SourceTotals
from tests.unit.monitor.real_run import LARGE, SMALL, changed, screen, snapshots
from tests.unit.monitor.test_metrics import scrape

OLDER = snapshots()[-1]  # recorded before lookup existed
SOURCES = {"model": SourceTotals(300, 100), "lookup": SourceTotals(400, 300)}
BOTH = changed(
    OLDER,
    speculation={"lookup": True, "mode": "auto"},
    totals={"tokens": 1000, "drafted": 700, "accepted": 400, "sources": SOURCES},
)


def test_status_gives_each_sources_share(capsys):
    show_status(BOTH)
    printed = capsys.readouterr().out
    assert "model:  100 of 300 accepted  10% of all tokens" in printed
    assert "lookup: 300 of 400 accepted  30% of all tokens" in printed


def test_the_drafts_of_a_recording_that_names_no_source_are_the_models(capsys):
    values = scrape(OLDER)
    assert values["spectre_source_accepted_tokens_total", "model"] == OLDER.totals.accepted > 0
    show_status(OLDER)
    assert "lookup" not in capsys.readouterr().out + screen([OLDER], LARGE)


def test_metrics_are_labelled_by_source():
    values = scrape(BOTH)
    assert values["spectre_source_drafted_tokens_total", "lookup"] == 400
    assert values["spectre_source_accepted_tokens_total", "model"] == 100
    assert values["spectre_lookup_enabled",] == 1
    assert scrape(changed(BOTH, speculation={"mode": "hybrid"}))["spectre_lookup_enabled",] == 0


@pytest.mark.parametrize(("size", "figure"), [(SMALL, "75%"), (LARGE, "300 of 400")])
def test_the_monitor_shows_lookups_gain(size, figure):
    assert any("lookup" in line and figure in line for line in screen([BOTH], size).splitlines())


def test_a_target_with_no_drafter_is_healthy():
    alone = changed(BOTH, state="ready", drafters=[], target={"running": 1})
    shown = screen([changed(alone, speculation={"speedup": 1.5})], LARGE)
    assert "HEALTHY" in shown
    assert "no remote drafter" in shown


@pytest.mark.parametrize("has_drafter", [True, False])
def test_a_new_source_shows_by_its_name_alone(has_drafter, capsys):
    model = SOURCES["model"] if has_drafter else SourceTotals()
    now = changed(
        BOTH,
        drafters=BOTH.drafters if has_drafter else [],
        totals={
            "accepted": 800,
            "sources": SOURCES | {"model": model, "toy": SourceTotals(500, 400)},
        },
    )
    show_status(now)
    status = capsys.readouterr().out
    assert "toy:    400 of 500 accepted  40% of all tokens" in status
    assert scrape(now)["spectre_source_drafted_tokens_total", "toy"] == 500
    assert scrape(now)["spectre_source_accepted_tokens_total", "toy"] == 400
    assert "toy 50%" in screen([now], SMALL)
    large = " ".join(screen([now], LARGE).split())
    assert "accepted from toy 400 of 500" in large
    assert ("from model" in large) == ("model:" in status) == has_drafter


def test_a_benchmark_adds_up_each_sources_gains():
    later = changed(BOTH.totals, sources=SOURCES | {"lookup": SourceTotals(410, 307)})
    figures = round_figures((later - BOTH.totals) + (later - BOTH.totals))
    assert figures.sources == {"model": SourceTotals(0, 0), "lookup": SourceTotals(20, 14)}
