import msgspec
import pytest

from spectre_cli.tui import history
from spectre_cli.tui.replay import ReplayFeed
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.recording import MAX_LINE_CHARS, Recording, RecordingWriter
from spectre_runtime.telemetry.snapshot import Event, RoundRecord
from tests.unit.monitor.real_run import RUN, changed, history_of, snapshots

LINES = RUN.read_text(encoding="utf-8").splitlines(keepends=True)[:6]
CLEAN = "".join(LINES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def record(path, shown):
    writer = RecordingWriter(path)
    for snapshot in shown:
        writer.write(snapshot)
    writer.close()
    return Recording(path)


def with_rounds(numbers, **changes):
    rounds = [RoundRecord(number, 0.0, "plain", 1, 1, 1) for number in numbers]
    return changed(snapshots()[-1], recent_rounds=rounds, **changes)


def test_rounds_and_events_are_kept_once_and_a_restart_begins_anew(path):
    trip = Event(5.0, "breaker", "opened")
    earlier = Event(4.0, "restart", "told late, by the supervisor")
    shown = [
        with_rounds([1, 2], started=1.0, events=[trip]),
        with_rounds([1, 2, 3], started=1.0, events=[earlier, trip]),
        with_rounds([1], started=9.0, events=[]),
    ]
    played = list(record(path, shown))
    assert [[each.number for each in s.recent_rounds] for s in played] == [[1, 2], [3], [1]]
    assert [s.events for s in played] == [[trip], [earlier], []]
    kept = history_of(played)
    assert kept.events[-1].text == "the target started again"
    assert [each.number for each in kept.rounds] == [1]


def test_history_adds_up_to_the_counters_of_the_real_run():
    first, *_, last = snapshots()
    work = [point.gains for point in history_of(snapshots()).points]
    assert (
        sum(each.get("tokens", 0) for each in work) == last.totals.tokens - first.totals.tokens > 0
    )
    assert last.totals.accepted > first.totals.accepted
    for kind, total in last.totals.rounds.items():
        assert sum(each.get(kind, 0) for each in work) == total - first.totals.rounds[kind]


def test_history_is_bounded_and_covers_the_longest_window():
    kept = history_of(
        with_rounds([n], time=float(n), events=[Event(n, "link", "x")]) for n in range(4000)
    )
    assert len(kept.points) == history.KEPT_POINTS
    assert kept.points[-1].time - kept.points[0].time >= 3600
    assert (len(kept.rounds), len(kept.events)) == (history.KEPT_ROUNDS, history.KEPT_EVENTS)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        ("\n" + CLEAN.replace("\n", "\n \n")).encode(),
        CLEAN.rstrip().encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "no last newline"],
)
def test_a_file_as_people_save_it_plays_the_same(path, saved):
    path.write_bytes(saved)
    recording = Recording(path)
    assert tuple(recording) == snapshots()[:5]
    assert recording.flaw is None


@pytest.mark.parametrize(
    ("ending", "flaw"),
    [
        (LINES[3][:100], "line 4 is cut short"),
        ("{}\n" + LINES[4], "line 4 is damaged"),
        ("x" * (MAX_LINE_CHARS + 1), "line 4 is over the limit"),
    ],
    ids=["cut", "damaged", "huge"],
)
def test_a_flawed_recording_plays_up_to_the_flaw(path, ending, flaw):
    path.write_text("".join(LINES[:3]) + ending, encoding="utf-8")
    recording = Recording(path)
    assert tuple(recording) == snapshots()[:2]
    assert recording.flaw.startswith(flaw)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a spectre recording"),
        (b"\x89PNG\r\n\x1a\n\xff", "not a spectre recording"),
        (b"\xff\xfe\x00", "not a spectre recording"),
        (msgspec.json.encode(snapshots()[0]), "not a spectre recording"),
        (b'{"format":"spectre-recording","version":2}\n', "version 2"),
        ((LINES[0] + LINES[1][:50]).encode(), "no whole snapshot: line 2 is cut short"),
    ],
    ids=["empty", "picture", "half a character", "status", "newer", "cut at once"],
)
def test_a_wrong_file_is_refused(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UsageError, match=message):
        Recording(path)


def test_recording_stops_at_its_limit_and_still_plays(path):
    five = path.with_name("five.jsonl")  # today's snapshots have more fields than the saved ones
    writer = RecordingWriter(five)
    for snapshot in snapshots()[:5]:
        writer.write(snapshot)
    writer.close()
    writer = RecordingWriter(path, max_bytes=five.stat().st_size + 500)
    with pytest.raises(SpectreError, match="at its limit"):
        for snapshot in snapshots():
            writer.write(snapshot)
    writer.close()
    assert tuple(Recording(path)) == snapshots()[:5]


def test_a_replay_keeps_pace_pauses_and_shortens_an_outage(path):
    recording = record(path, [with_rounds([], time=time) for time in (0.0, 2.0, 4.0, 900.0)])
    now = [0.0]
    feed = ReplayFeed(recording, speed=2, clock=lambda: now[0])

    def after(seconds, paused=False):
        now[0] += seconds
        return [snapshot.time for snapshot in feed.take(paused)]

    assert [after(0), after(0.5), after(60, paused=True), after(1.5)] == [[0], [], [], [2, 4]]
    assert after(3) == [] and feed.state().silent_s == 6
    assert after(2) == [900] and feed.state().activity == "replay ended"
    assert after(60) == [] and feed.state().silent_s is None
