"""The Textual app on the real run. `UPDATE_SCREENS=1 pytest` saves the screens anew."""

import asyncio
import os
from pathlib import Path

import pytest

from spectre_cli.tui import live
from spectre_cli.tui.app import MonitorApp
from spectre_cli.tui.live import LiveFeed
from spectre_cli.tui.view import Controls, FeedState
from spectre_runtime.client import Client
from spectre_runtime.errors import UsageError
from tests.monitor_screen import on_screen, shows
from tests.unit.monitor.real_run import LARGE, SMALL, snapshots, until

SCREENS = Path(__file__).with_name("screens")


class ListFeed:
    def __init__(self, waiting):
        self.waiting = list(waiting)

    def take(self, paused=False):
        taken, self.waiting = self.waiting, []
        return taken

    def state(self):
        return FeedState("run.jsonl")


def drive(app, size, steps):
    async def run():
        async with app.run_test(size=size) as pilot:
            await steps(pilot)

    asyncio.run(run())


def assert_saved(name, app):
    saved = SCREENS / f"{name}_{app.size.width}x{app.size.height}.txt"
    if os.environ.get("UPDATE_SCREENS"):
        saved.write_text(on_screen(app), encoding="utf-8")
    assert on_screen(app) == saved.read_text(encoding="utf-8")


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_screens_and_keys(size):
    to_the_trip = until(lambda snapshot: snapshot.drafters[0].breaker == "open")
    feed, modes = ListFeed(to_the_trip), []
    app = MonitorApp(feed, Controls(), modes.append)

    async def steps(pilot):
        await shows(app, "breaker OPEN")
        assert_saved("breaker_open", app)

        await pilot.press("p")
        paused = await shows(app, "PAUSED")
        feed.waiting = list(snapshots()[len(to_the_trip) :])
        app.catch_up()
        assert on_screen(app) == paused
        await pilot.press("p")
        await shows(app, "breaker closed")
        assert_saved("healthy", app)

        await pilot.press("w", "3")
        zoomed = await shows(app, "-5m")
        assert "3 Rollback" in zoomed and "1 Throughput" not in zoomed
        await pilot.press("escape", "W", "question_mark")
        await shows(app, "esc closes")
        assert_saved("help", app)

        await pilot.press("escape", "m")
        await shows(app, "enter applies")
        assert_saved("mode", app)
        await pilot.press("end", "enter")
        await shows(app, "The mode is now off.")
        assert modes == ["off"]
        await pilot.press("q")

    drive(app, size, steps)
    assert app.return_code == 0


def test_read_only_and_ascii_hold_in_dialogs_and_after_a_resize():
    app = MonitorApp(ListFeed(snapshots()), Controls(ascii_only=True))

    async def steps(pilot):
        await pilot.press("m")
        assert "enter applies" not in await shows(app, "cannot change the mode")
        await pilot.press("h")
        await pilot.resize_terminal(*LARGE)
        shown = await shows(app, "8 Speed-up")
        assert "esc closes" in shown and shown.isascii()

    drive(app, SMALL, steps)


def test_without_colour_the_choice_shows_and_a_refused_mode_stays_in_the_dialog(monkeypatch):
    def refuse(mode):
        raise UsageError(f"No {mode} today.")

    monkeypatch.setenv("NO_COLOR", "1")
    app = MonitorApp(ListFeed(snapshots()[-1:]), Controls(), refuse)

    async def steps(pilot):
        await pilot.press("m", "end", "enter")
        assert "enter applies" in await shows(app, "No off today.")
        drawn = [each for strip in app.screen._compositor.render_strips() for each in strip]
        marked = "".join(each.text for each in drawn if each.style and each.style.underline)
        assert marked.split() == ["off", "plain", "decoding"]

    drive(app, SMALL, steps)


def test_it_waits_for_a_server_marks_stale_figures_and_reconnects(target, monkeypatch):
    target.status = 503
    with LiveFeed(Client(target.url)) as feed:
        app = MonitorApp(feed, Controls())

        async def steps(pilot):
            assert "WAITING" in await shows(app, "is silent")
            target.status = 200
            await shows(app, "HEALTHY")
            monkeypatch.setattr(live, "STALE_AFTER_S", 0.2)
            target.status = 503
            stale = await shows(app, lambda shown: "STALE" in shown and "is silent" in shown)
            assert "1 Throughput" in stale
            target.status = 200
            await shows(app, "HEALTHY")

        drive(app, SMALL, steps)


def test_a_wrong_key_ends_the_monitor_instead_of_waiting(target):
    target.key = "right"
    with LiveFeed(Client(target.url, "wrong")) as feed:
        run = MonitorApp(feed, Controls()).run_async(headless=True)
        error = asyncio.run(asyncio.wait_for(run, 20))
    assert "refused the API key" in str(error)
