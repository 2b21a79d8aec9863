"""Percentiles, cache hits and retractions, from their samples to the screen."""

import random

import numpy as np
import pytest

from spectre_cli.reports.status import show_status
from spectre_runtime.telemetry.latency import RecentLatencies
from spectre_runtime.telemetry.replicas import merge
from spectre_runtime.telemetry.snapshot import Latency
from tests.unit.monitor.real_run import LARGE, SMALL, changed, screen, snapshots

OLD = snapshots()[-1]  # recorded before there were percentiles


def summary_of(*groups):
    recent = RecentLatencies()
    for seconds, times in groups:
        recent.add(seconds, times, now=0)
    return recent.summary(now=1)


def serving(seconds_later, **totals):
    times = {"first_token": Latency(120, 3400), "between_tokens": Latency(8.5, 250)}
    return changed(OLD, time=OLD.time + seconds_later, target=times, totals=totals)


def test_percentiles_are_within_three_percent_of_the_samples():
    generator = random.Random(0)
    samples = [generator.lognormvariate(-3, 1.5) for _ in range(5000)]
    summary = summary_of(*((sample, 1) for sample in samples))
    exact = 1000 * np.percentile(samples, (50, 99), method="inverted_cdf")
    assert [summary.p50_ms, summary.p99_ms] == pytest.approx(exact, rel=0.03)


def test_a_slow_spell_is_forgotten_after_a_minute():
    recent = RecentLatencies()
    recent.add(9.0, 10, now=0)
    recent.add(0.1, 10, now=30)
    assert recent.summary(59).p99_ms == pytest.approx(9000, rel=0.03)
    assert recent.summary(61).p99_ms == pytest.approx(100, rel=0.03)
    assert recent.summary(91) == Latency()


def test_replicas_are_pooled_and_not_averaged():
    busy, slow = summary_of((0.01, 970)), summary_of((2.0, 30))
    parts = [changed(OLD, target={"first_token": times}) for times in (busy, slow, Latency())]
    whole = merge(parts, [False] * 3).target.first_token
    assert (whole.p50_ms, whole.p99_ms) == pytest.approx((10, 2000), rel=0.03)


@pytest.mark.parametrize("size", [(60, 24), SMALL, LARGE])
def test_the_monitor_shows_percentiles_and_its_windows_hits_and_retractions(size):
    before = serving(0, prompt_tokens=1000, cached_tokens=900, retractions=40)
    after = serving(1, prompt_tokens=1200, cached_tokens=950, retractions=43)
    shown = " ".join(screen([before, after], size).split())
    assert "p50 p99" in shown
    assert "1st token 120 ms 3.4 s" in shown
    assert "per token 8.5 ms 250 ms" in shown
    assert "cached 25% retracted 3" in shown


def test_an_old_recording_shows_its_means_and_no_counts():
    shown = " ".join(screen(snapshots()).split())
    assert "p99" not in shown
    assert "1st token 1.2 s" in shown
    assert "cached – retracted –" in shown


def test_status_shows_them_too(capsys):
    show_status(serving(0, prompt_tokens=1000, cached_tokens=900, retractions=40))
    shown = " ".join(capsys.readouterr().out.split())
    assert "first token: p50 120 ms p99 3.4 s" in shown
    assert "between tokens: p50 8.5 ms p99 250 ms" in shown
    assert "90% of 1,000 prompt tokens cached 40 retractions" in shown
