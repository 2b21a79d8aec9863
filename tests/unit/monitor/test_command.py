import json
import os
import pty
import re
import select
import subprocess
import sys
from itertools import islice

import pytest
from typer.testing import CliRunner

from spectre_cli.app import app
from spectre_cli.tui.launch import follow
from spectre_cli.tui.live import LiveFeed
from spectre_runtime.client import Client, UnreachableError
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.telemetry.recording import Recording, RecordingWriter
from tests.unit.monitor.real_run import RUN, snapshots


def monitor(*arguments):
    return CliRunner().invoke(app, ["monitor", *map(str, arguments)], catch_exceptions=False)


def test_once_prints_a_frame_and_records_no_key(target, tmp_path):
    target.key, saved = "open-sesame", tmp_path / "new.jsonl"
    result = monitor("--url", target.url, "--api-key", target.key, "--once", "--record", saved)
    assert result.stdout.startswith(" HEALTHY ")
    assert len(list(Recording(saved))) == 1
    assert target.key not in saved.read_text() + result.output


def test_json_is_a_line_for_each_snapshot_or_the_last_alone():
    times = [
        json.loads(line)["time"]
        for line in monitor("--replay", RUN, "--json").stdout.split("\n")[:-1]
    ]
    assert times == [snapshot.time for snapshot in snapshots()]
    assert json.loads(monitor("--replay", RUN, "--json", "--once").stdout)["time"] == times[-1]


def test_a_cut_recording_is_shown_and_the_cut_is_told(tmp_path):
    cut = tmp_path / "cut.jsonl"
    cut.write_bytes(RUN.read_bytes()[:-20])
    result = monitor("--replay", cut, "--once")
    assert result.exit_code == 0 and "1 Throughput" in result.stdout
    assert "ends early" in result.stderr


def test_record_overwrites_nothing_and_a_failure_leaves_nothing(target, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        monitor("--url", target.url, "--record", precious)
    target.status = 503
    with pytest.raises(UnreachableError):
        monitor("--url", target.url, "--once", "--record", tmp_path / "new.jsonl")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--replay", RUN, "--record", "new.jsonl"], "Use one of them"),
        (["--replay", RUN, "--speed", "nan"], "--speed cannot be nan"),
        (["--speed", "2"], "Add --replay"),
        (["--replay", RUN.parent], "Is a directory"),
    ],
)
def test_a_wrong_call_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        monitor(*arguments)


def test_following_a_server_fails_when_its_recording_does(target, tmp_path):
    writer = RecordingWriter(tmp_path / "small.jsonl", max_bytes=100)
    with LiveFeed(Client(target.url), writer) as feed, pytest.raises(SpectreError, match="limit"):
        list(islice(follow(feed), 20))


def test_no_color_in_a_real_terminal():
    ours, theirs = pty.openpty()
    variables = {"NO_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    command = [sys.executable, "-m", "spectre_cli", "monitor"]
    process = subprocess.Popen(
        [*command, "--replay", RUN],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | variables,
    )
    try:
        drawn = b""
        while b"quit" not in drawn:
            assert select.select([ours], [], [], 60)[0], drawn
            drawn += os.read(ours, 1 << 16)
        os.write(ours, b"q")
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    codes = {int(n) for run in re.findall(rb"\x1b\[([\d;]+)m", drawn) for n in run.split(b";")}
    assert 1 in codes  # bold
    assert codes <= {0, 1, 7, 39, 49}  # reset, bold, reverse and the terminal's own colours
