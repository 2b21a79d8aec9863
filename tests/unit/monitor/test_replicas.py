"""Several replicas' consoles, asked as one. Their snapshots are moments of the real run."""

import tempfile
from pathlib import Path

import msgspec
import pytest

from spectre_runtime.consoles import Consoles, read_local_status
from spectre_runtime.link.transport import control
from spectre_runtime.telemetry.replicas import merge
from spectre_runtime.telemetry.snapshot import Event, RoundRecord, Totals
from tests.unit.monitor.real_run import changed, history_of, screen, snapshots, until
from tests.unit.monitor.test_metrics import scrape

WELL = snapshots()[-1]
TRIPPED = until(lambda snapshot: snapshot.drafters[0].breaker == "open")[-1]


def merged(*parts):
    return merge(parts, [False] * len(parts))


def test_counts_are_summed_and_timings_averaged():
    both, parts = merged(WELL, TRIPPED), (WELL, TRIPPED)
    assert both.totals.tokens == sum(part.totals.tokens for part in parts)
    assert both.totals.rounds["parallel"] == sum(part.totals.rounds["parallel"] for part in parts)
    assert both.totals.seconds.verify == sum(part.totals.seconds.verify for part in parts)
    assert both.target.kv_capacity == 2 * WELL.target.kv_capacity
    timings = [part.speculation.t_target_ms for part in parts]
    assert both.speculation.t_target_ms == pytest.approx(sum(timings) / 2)
    assert scrape(both)["spectre_replica_tokens_total", "1"] == TRIPPED.totals.tokens


def test_a_shared_drafter_is_listed_once_with_its_worst_link_and_its_own_load():
    (drafter,) = (both := merged(WELL, TRIPPED)).drafters
    assert (both.state, drafter.breaker) == ("degraded", "open")
    assert drafter.requests == WELL.drafters[0].requests + TRIPPED.drafters[0].requests
    assert drafter.kv_capacity == WELL.drafters[0].kv_capacity
    assert not merged(WELL, changed(WELL, drafters=[])).drafters[0].connected


def test_a_monitor_sees_each_round_of_each_replica_once():
    def after(*times):
        rounds = [RoundRecord(n, time, "plain", 1, 1, 1) for n, time in enumerate(times, 1)]
        return changed(WELL, recent_rounds=rounds, totals=Totals(rounds={"plain": len(times)}))

    polls = [merged(after(1, 3), after(2)), merged(after(1, 3, 6), after(2, 4, 5))]
    assert [each.time for each in history_of(polls).rounds] == [1, 2, 3, 4, 5, 6]


def test_events_name_their_replica_except_those_of_settings():
    part = changed(WELL, events=[Event(1.0, "settings", "mode=off"), Event(2.0, "link", "lost")])
    texts = [event.text for event in merged(part, part).events]
    assert texts == ["mode=off", "replica 0: lost", "replica 1: lost"]


class Scheduler:
    def __init__(self):
        self.changes, self.is_silent = [], False

    def answer(self, topic, body):
        if topic == "set":
            self.changes.append(body)
        return b"" if self.is_silent else msgspec.json.encode(WELL if topic == "status" else {})


@pytest.fixture
def replicas():
    with tempfile.TemporaryDirectory() as folder:
        schedulers = [Scheduler(), Scheduler()]
        for number, scheduler in enumerate(schedulers):
            control.serve(control.console_name(folder, number), scheduler.answer)
        yield folder, schedulers


def test_a_change_reaches_all_replicas_or_none(replicas):
    folder, schedulers = replicas
    consoles = Consoles(folder, 2)
    assert consoles.ask("set", b"first") == b"{}"
    schedulers[0].is_silent = True
    assert consoles.ask("set", b"second") is None
    assert consoles.ask("settings") == b"{}"
    assert [scheduler.changes for scheduler in schedulers] == [[b"first"]] * 2


def test_a_silent_replica_is_named_and_no_counter_falls(replicas):
    folder, schedulers = replicas
    consoles = Consoles(folder, 2)
    before = consoles.status()
    schedulers[1].is_silent = True
    after = consoles.status()
    assert (before.state, after.state, after.totals) == ("ready", "degraded", before.totals)
    assert after.target.kv_capacity == WELL.target.kv_capacity
    assert "replica 1 is silent" in screen([after])
    schedulers[0].is_silent = True
    assert consoles.status() is None


def test_consoles_are_found_in_a_folder_too_deep_for_a_sockets_address(replicas, tmp_path):
    deep = tmp_path / ("long" * 40)
    deep.symlink_to(replicas[0])
    assert len(read_local_status(deep).replicas) == 2
    assert read_local_status(Path(tmp_path, "gone")) is None
