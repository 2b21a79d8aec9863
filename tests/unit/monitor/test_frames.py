"""What a frame says, for snapshots that differ from the real run's in one way."""

import pytest
from rich.cells import cell_len

from spectre_cli.reports import figures
from spectre_cli.tui.charts import ChartLine, bars, line_chart
from spectre_cli.tui.layout import PANELS
from spectre_cli.tui.palette import GOOD
from spectre_cli.tui.view import Controls, View
from spectre_runtime.telemetry.snapshot import (
    DeviceLoad,
    Drafter,
    Event,
    Snapshot,
    Speculation,
    Target,
)
from tests.unit.monitor.real_run import LARGE, SMALL, changed, history_of, screen, snapshots

UNKNOWN = Snapshot(
    state="starting",
    time=0,
    target=Target(model="m"),
    speculation=Speculation(mode="auto", gamma=4),
    drafters=[Drafter(endpoint="tcp://127.0.0.1:5555")],
    devices=[DeviceLoad(kind="gpu", name="GPU-1")],
)


def last(**changes):
    return changed(snapshots()[-1], **changes)


def crowded():
    gpus = [
        DeviceLoad(kind="gpu", name=f"GPU {n} H200", roles=["target"], load=0.9, power_w=612.0)
        for n in range(9)
    ]
    drafters = [changed(last().drafters[0], model=f"小模型-{n}") for n in range(5)]
    drafters[4] = changed(drafters[4], breaker="open", misses=3, retry_in_rounds=17)
    widest = {"acceptance_by_position": [0.5] * 15, "r_star": 7.0}
    return last(devices=gpus, drafters=drafters, speculation=widest)


def words(lines):
    return ["".join(segment.text for segment in line) for line in lines]


@pytest.mark.parametrize(
    "size", [(1, 1), (40, 10), (60, 22), SMALL, (90, 28), (160, 38), (251, 71)]
)
def test_a_frame_fills_its_terminal_exactly(size):
    zooms = [None, *PANELS["target"]] if size in ((60, 22), (160, 38)) else [None]
    for shown in ([], [UNKNOWN], [crowded()], snapshots()[-3:]):
        for zoom in zooms:
            lines = screen(shown, size, zoom=zoom).split("\n")
            assert [cell_len(line) for line in lines] == [size[0]] * size[1], zoom


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"speculation": {"speedup": 1.6}}, "HEALTHY"),
        ({"speculation": {"speedup": 0.8, "mode": "serial"}}, "SLOWER"),
        ({"speculation": {"speedup": 0.8, "mode": "off"}}, "HEALTHY"),
        ({"target": {"running": 0, "queued": 0, "tokens_per_s": 0.0}}, "IDLE"),
        ({"state": "degraded"}, "DEGRADED"),
        ({"drafters": [Drafter(endpoint="e", connected=True, breaker="half_open")]}, "DEGRADED"),
        ({"state": "stopping"}, "STOPPING"),
    ],
)
def test_the_verdict(changes, word):
    assert screen([last(**changes)]).split()[0] == word


def test_the_first_line_answers_the_question_at_80_columns():
    now = last(
        target={"tokens_per_s": 2345.6},
        speculation={"speedup": 1.0, "limit": "batch too large to speculate"},
    )
    first = screen([now]).split("\n")[0]
    assert "HEALTHY  2346 tok/s  est. speed-up 1.00×  batch too large to speculate" in first


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_markup_and_escape_codes_stay_text(size):
    odd = "[b]x[/b]\x1b[2J\n"
    now = last(
        target={"model": odd},
        drafters=[changed(last().drafters[0], model=odd)],
        speculation={"reason": odd, "limit": odd},
        events=[Event(0, "link", odd)],
    )
    shown = screen([now], size)
    assert shown.count(r"[b]x[/b]\x1b[2J\n") == 5
    assert "\x1b" not in shown


def test_unknown_values_are_dashes_and_not_zeros():
    shown = " ".join(screen([UNKNOWN], LARGE).split())
    for label in ("tok/s now", "1st token", "queued", "T_D draft", "r* break-even", "link"):
        assert f"{label} –" in shown


def test_ascii_has_a_stand_in_for_everything_drawn():
    shown = screen(snapshots(), LARGE, ascii_only=True)
    assert shown.isascii()
    assert shown.count("?") == 1  # the help key


def test_a_drafter_in_trouble_is_not_crowded_out():
    shown = screen([crowded()])
    assert "breaker OPEN · 3 misses · retry in 17 rounds" in shown
    assert "and 3 more" in shown
    assert screen([crowded()], LARGE).count("612W") == 9


def test_an_outage_is_a_hole_in_the_charts():
    times = [*range(1, 21), *range(41, 61)]
    shown = [last(time=float(time), target={"tokens_per_s": 5.0}) for time in times]
    view = View(shown[-1], history_of(shown), Controls())
    assert view.series("tokens_per_s", 6) == [5, 5, None, None, 5, 5]
    finer_than_polls = view.series("tokens_per_s", 120)
    assert finer_than_polls[1:40] == [5] * 39 and finer_than_polls[40:81] == [None] * 41


def test_charts_put_values_at_their_heights():
    assert words(bars([None, 0, 0.01, 5, 7.5, 99], 10, 2, GOOD)) == ["    ▄█", " ·▁███"]
    rising = [ChartLine([0, 0, 1, 1], GOOD)]
    assert words(line_chart(rising, 1, 1, ascii_only=False)) == ["⣀⡏"]


def test_figures():
    assert [figures.count(n) for n in (9999, 32768, 2_500_000)] == ["9999", "32.8k", "2.5M"]
    assert [figures.duration(s) for s in (0, 225, 3600, 90061)] == ["0s", "3m45s", "1h", "1d1h"]
    assert [figures.model_name(m) for m in ("Qwen/Qwen3-32B", "/models/mine/")] == [
        "Qwen3-32B",
        "mine",
    ]
