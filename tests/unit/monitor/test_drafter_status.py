"""A drafter's own figures, and each way to read them."""

import json
import time

import pytest
from typer.testing import CliRunner

from spectre_cli.app import app
from spectre_cli.tui.app import MonitorApp
from spectre_cli.tui.layout import PANELS
from spectre_cli.tui.lines import width_of
from spectre_cli.tui.view import Controls
from spectre_runtime.client import Client
from spectre_runtime.errors import UsageError
from spectre_runtime.link.protocol.drafter_end import MAX_TARGETS, TARGET_EXPIRY_S
from spectre_runtime.link.protocol.messages import TargetIdentity
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot
from spectre_runtime.telemetry.recording import Recording
from tests.monitor_screen import shows
from tests.unit.monitor.drafter_run import LOAD, Served, busy_snapshot
from tests.unit.monitor.real_run import LARGE, SMALL, changed, frame, screen
from tests.unit.monitor.test_dashboard import ListFeed, drive
from tests.unit.monitor.test_metrics import scrape


def spectre(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_work_is_counted_for_the_target_that_asked():
    served = Served()
    served.draft(b"named", 1, 2)
    named, older = served.stats.snapshot().targets
    assert (named.model, named.host, named.replica) == ("Qwen/Qwen3-32B", "node-7", 1)
    assert (named.requests, named.context_tokens, named.totals.prefill_tokens) == (2, 10, 10)
    assert named.totals.steps > 0 and named.time_share > 0
    assert (older.model, older.requests, older.totals.steps) == (None, 0, 0)


def test_a_request_without_room_counts_as_refused():
    served = Served(kv_cap=7)
    served.draft(b"older", 1, 2)
    assert [target.totals.refusals > 0 for target in served.stats.snapshot().targets] == [0, 1]


def test_the_cost_to_native_traffic_is_unknown_until_it_has_had_a_step():
    served = Served()
    assert served.stats.snapshot().native_cost.slowdown is None
    served.native_step(0.010, delay=0.0)
    served.native_step(0.010, delay=0.010)
    now = served.stats.snapshot()
    assert (now.native_cost.delay_ms, now.native_cost.slowdown) == pytest.approx((5, 1.5))
    assert (now.totals.native_steps, now.totals.native_delay_seconds) == (2, 0.010)


def test_a_target_falls_silent_and_is_then_forgotten():
    served = Served()
    served.end.peers[b"named"].heard -= TARGET_EXPIRY_S + 1
    assert [target.connected for target in served.stats.snapshot().targets] == [False, True]
    served.end.expire(time.monotonic())
    served.stats.record_load(LOAD)
    now = served.stats.snapshot()
    assert [target.number for target in now.targets] == [2]
    assert now.events[-1].text == "target 1 (Qwen/Qwen3-32B on node-7) is gone"


def test_metrics_name_each_target_and_the_cost():
    now = busy_snapshot()
    values = scrape(now)
    assert values["spectre_served_requests", "1"] == 2
    assert values["spectre_served_steps_total", "2"] == now.targets[1].totals.steps > 0
    assert values["spectre_native_step_delay_seconds",] == pytest.approx(0.005)
    assert values["spectre_native_slowdown_ratio",] == pytest.approx(1.25)


def test_status_monitor_and_recording_take_a_drafters_url(target, tmp_path):
    target.snapshot = busy_snapshot()
    status = json.loads(spectre("status", "--url", target.url, "--json"))
    assert (status["role"], status["link"]) == ("drafter", "tcp://0.0.0.0:30100")
    assert [each["requests"] for each in status["targets"]] == [2, 1]
    text = spectre("status", "--url", target.url)
    assert "http://node-7:30000 replica 1" in text and "1.25× as long" in text
    live = spectre("monitor", "--url", target.url, "--once", "--record", tmp_path / "run")
    assert "2 targets  drafting 25%  native slowdown 1.25×" in live
    assert [type(each) for each in Recording(tmp_path / "run")] == [DrafterSnapshot]
    assert spectre("monitor", "--replay", tmp_path / "run").split("\n")[2:] == live.split("\n")[2:]
    with pytest.raises(UsageError, match="is a drafter"):
        Client(target.url).status()


@pytest.mark.parametrize("size", [(60, 22), SMALL, (100, 40), LARGE])
@pytest.mark.parametrize("count", [0, 2, MAX_TARGETS])
def test_every_frame_fills_the_terminal_exactly(size, count):
    first = busy_snapshot()
    targets = [changed(first.targets[n % 2], number=n + 1) for n in range(count)]
    shown = [changed(first, targets=targets, time=first.time + n) for n in range(3)]
    for zoom in (None, *PANELS["drafter"]):
        assert list(map(width_of, frame(shown, size, zoom=zoom))) == [size[0]] * size[1]
    assert ("more" in screen(shown, size)) == (count == MAX_TARGETS)
    assert screen(shown, size, ascii_only=True).count("?") == 1  # the key for help


def test_a_targets_name_cannot_steer_a_terminal(target):
    target.snapshot = now = busy_snapshot(TargetIdentity("\x1b[2J[red]", "\x07", "a\nb"))
    shown = spectre("status", "--url", target.url) + screen([now], LARGE)
    assert "\\x1b[2J[red]" in shown and not {"\x1b", "\x07"} & set(shown)
    assert all(event.text.isprintable() for event in now.events)  # they are logged too


def test_the_dashboard_has_its_own_help_and_changes_nothing():
    modes = []
    monitor = MonitorApp(ListFeed([busy_snapshot()]), Controls(), modes.append)

    async def steps(pilot):
        assert "m mode" not in await shows(monitor, "4 Cost to native traffic")
        await pilot.press("m")
        await shows(monitor, "This is a drafter")
        await pilot.press("9", "1")
        await shows(monitor, lambda shown: "1 Targets" in shown and "2 Drafting" not in shown)
        await pilot.press("h")
        await shows(monitor, "holds up a native step")

    drive(monitor, SMALL, steps)
