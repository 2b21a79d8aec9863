"""`spectre ps`, and the commands that find a drafter by themselves, on real local sockets."""

import json
import os
import socket
import subprocess
from itertools import count

import msgspec
import pytest

from spectre_runtime.deploy.fleet import local_drafters
from spectre_runtime.link.transport import control
from spectre_runtime.telemetry.drafter.report import DrafterReport, own_home
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, ServedTarget
from spectre_runtime.telemetry.record import WorkerRecord, runs_folder
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot, Speculation, Target
from tests.unit.deploy.test_supervision import record_run

TARGET, BORROWED = "http://127.0.0.1:1", "http://127.0.0.1:2"
_NUMBERS = count()


@pytest.fixture(autouse=True)
def borrow(monkeypatch):
    """Serves a borrowed drafter's status. Other servers on this machine are left alone."""
    names = []
    monkeypatch.setattr(local_drafters, "listening_names", lambda kind: names)

    def serve(home=None, **fields):
        fields = {"model": "small", "url": BORROWED, "borrowed": True, "pid": os.getpid()} | fields
        report = DrafterReport(
            DrafterSnapshot(state="ready", time=0, **fields), None, (), home or own_home()
        )
        name = control.status_name(f"ps-{os.getpid()}", next(_NUMBERS))
        control.serve(name, lambda *_: msgspec.json.encode(report))
        names.append(name)

    return serve


def serve_target(*drafters):
    status = Snapshot(
        state="degraded",
        time=0,
        target=Target(model="m"),
        drafters=list(drafters),
        speculation=Speculation(mode="auto", gamma=4),
    )
    control.serve(control.console_name(runs_folder() / "a"), lambda *_: msgspec.json.encode(status))


def test_with_nothing_running_the_list_is_empty(spectre):
    assert json.loads(spectre("ps", "--json")[1]) == []
    assert "No target or drafter" in spectre("ps")[1]


def test_each_server_is_listed_once_with_those_elsewhere(spectre, borrow):
    here = socket.gethostname()
    ours = ServedTarget(number=1, model="m", url=TARGET, host=here)
    far = [
        ServedTarget(number=2 + n, model="\x1b[2J", url=TARGET, host="far", replica=n)
        for n in (0, 1)
    ]
    borrow(link="tcp://0.0.0.0:3", host=here, targets=[ours, *far])
    borrow(url="http://127.0.0.1:9", borrowed=False)  # of a run in another state folder
    with record_run("a", os.getpid()):
        serve_target(
            Drafter(endpoint="tcp://127.0.0.1:3", url=BORROWED, model="small", connected=True),
            Drafter(endpoint="tcp://10.0.0.7:30100"),
        )
        members, table = json.loads(spectre("ps", "--json")[1]), spectre("ps")[1]
    assert [(m["role"], m["url"], m["state"], m["local"], m["linked_to"]) for m in members] == [
        ("target", TARGET, "degraded", True, [BORROWED]),
        ("target", "http://far:1", "connected", False, [BORROWED]),
        ("drafter", BORROWED, "ready", True, [TARGET, "http://far:1"]),
        ("drafter", None, "disconnected", False, []),
    ]
    assert "drafter (borrowed)" in table and "tcp://10.0.0.7:30100" in table
    assert "\x1b" not in table


def test_a_target_whose_scheduler_does_not_answer_is_silent(spectre, monkeypatch):
    monkeypatch.setattr("spectre_runtime.link.transport.control._ANSWER_S", 0.05)
    with record_run("a", os.getpid()):
        assert [member["state"] for member in json.loads(spectre("ps", "--json")[1])] == ["silent"]


def test_status_asks_for_a_choice_among_the_drafters_of_its_home(spectre, borrow):
    borrow(home="/another", url="http://127.0.0.1:5")
    assert "No deployment runs" in spectre("status")[2] and "127.0.0.1:5" in spectre("ps")[1]
    borrow()
    borrow(url="http://127.0.0.1:4")
    code, _, errors = spectre("status")
    assert code == 2 and BORROWED in errors and "127.0.0.1:4" in errors


@pytest.mark.parametrize("to_file", [True, False])
def test_a_borrowed_servers_log_is_the_file_that_takes_its_errors(
    spectre, borrow, tmp_path, to_file
):
    (log := tmp_path / "sglang.log").write_text("first\nlast\n")
    with (
        log.open("a") as file,
        subprocess.Popen(["sleep", "60"], stderr=file if to_file else subprocess.PIPE) as server,
    ):
        try:
            borrow(pid=server.pid)
            code, out, errors = spectre("logs", "drafter", "-n", 1)
        finally:
            server.kill()
    assert (code, out, "goes to no file" in errors) == ((0, "last\n", 0) if to_file else (1, "", 1))


def test_a_drafter_that_loads_alone_has_a_status_and_is_listed(spectre, port):
    url = f"http://127.0.0.1:{port}"
    worker = WorkerRecord(name="drafter", role="drafter", model="m", url=url, endpoint="ipc:///l")
    with record_run("a", os.getpid(), phase="starting", workers=[worker]):
        status, (member,) = (json.loads(spectre(name, "--json")[1]) for name in ("status", "ps"))
        assert "target     none" in spectre("status")[1]
    for seen in (status, member):
        assert (seen["role"], seen["state"], seen["link"]) == ("drafter", "starting", "ipc:///l")
    assert status["targets"] == []
