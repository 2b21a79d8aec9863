"""The real commands and supervisor, around stand-in workers, while things go wrong."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import psutil
import pytest

from spectre_runtime.deploy.supervision.worker import await_end
from spectre_runtime.telemetry.saved_costs.store import load_costs

HERE = Path(__file__).parent
HANG_TIMEOUT_S = 2
PATIENCE_S = 30


def eventually(condition, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return result


class Start:
    """One `spectre up` or `spectre drafter`."""

    def __init__(self, machine, arguments, prefix):
        self._errors = machine.switches / f"errors-{len(machine.starts)}"
        argv = [*prefix, sys.executable, machine.command, *arguments, "--port", machine.port]
        with self._errors.open("w") as errors:
            self.process = psutil.Popen(
                list(map(str, argv)), env=machine.environment, stdout=errors, stderr=errors
            )

    @property
    def errors(self):
        return self._errors.read_text()

    def says(self, text):
        return eventually(lambda: text in self.errors)

    def ready(self):
        eventually(lambda: "spectre is ready" in self.errors or self.process.poll() is not None)
        assert "spectre is ready" in self.errors, self.errors
        return self

    def exit_code(self):
        eventually(lambda: self.process.poll() is not None)
        return self.process.returncode


class Machine:
    def __init__(self, folder, port):
        self.home, self.switches, self.port = folder / "home", folder, port
        self.command = shutil.copy(HERE / "standin_command.py", folder / "spectre")
        self.environment = os.environ | {
            "STANDIN_SWITCHES": str(folder),
            "STANDIN_WORKER": str(HERE / "standin_worker.py"),
            "STANDIN_HANG_TIMEOUT": "60",
        }
        self.starts = []

    def start(self, *arguments, prefix=(), impatient=False):
        if impatient:
            self.environment["STANDIN_HANG_TIMEOUT"] = str(HANG_TIMEOUT_S)
        model = ["--model", "any"] * (arguments[0] == "drafter")
        self.starts.append(Start(self, [*arguments, *model], prefix))
        return self.starts[-1]

    def reaches(self, step, start):
        eventually((self.switches / f"{step}-{start.process.pid}").exists)

    def processes(self):
        def is_ours(process):
            with suppress(psutil.Error):
                return process.environ().get("STANDIN_SWITCHES") == str(self.switches)

        leaders = list(filter(is_ours, psutil.process_iter()))
        return list({*leaders, *(child for p in leaders for child in p.children(recursive=True))})

    def worker(self, role):
        def is_it(process):
            with suppress(psutil.Error, OSError):
                return os.getpgid(process.pid) == process.pid and process.cmdline()[2:3] == [role]

        return next(filter(is_it, self.processes()), None)

    def part(self, role, name):
        leader = self.worker(role)
        if name == "HTTP server":
            return leader
        return eventually(lambda: [c for c in leader.children() if name in c.cmdline()[0]])[0]

    def answers(self, path="/ready", port=None):
        with suppress(httpx.HTTPError):
            url = f"http://127.0.0.1:{port or self.port}{path}"
            return httpx.get(url, timeout=10, trust_env=False, verify=False).is_success

    def has_a_new_drafter(self, old):
        def listens():
            with suppress(psutil.Error):
                return (new := self.worker("drafter")) and new != old and new.net_connections()

        return eventually(listens)

    @property
    def run_folder(self):
        (folder,) = (self.home / "runs").iterdir()
        return folder


@pytest.fixture
def machine(tmp_path, port):
    machine = Machine(tmp_path, port)
    yield machine
    for process in machine.processes():
        with suppress(psutil.Error):
            process.kill()
    for start in machine.starts:
        start.exit_code()


def test_workers_serve_on_while_the_supervisor_is_stopped_and_are_not_blamed(machine, spectre):
    up = machine.start("up", impatient=True).ready()
    up.process.suspend()
    assert machine.answers("/chatter")
    time.sleep(HANG_TIMEOUT_S + 0.2)
    up.process.resume()
    time.sleep(0.5)
    eventually(lambda: "a line of the log" in spectre("logs", "target")[1])
    assert machine.answers()
    assert "silent" not in up.errors


@pytest.mark.parametrize(
    ("command", "role", "name"),
    [("up", "target", "scheduler_TP1"), ("drafter", "drafter", "HTTP server")],
)
def test_a_stopped_process_ends_the_command_and_is_named(machine, command, role, name):
    start = machine.start(command, impatient=True).ready()
    processes = machine.processes()
    machine.part(role, name).suspend()
    assert start.exit_code() == 1
    assert f"The {role}'s {name} is silent" in start.errors
    assert f"error: The {role} hangs: its {name} was silent for 2 s" in start.errors
    assert await_end(processes, 0)


@pytest.mark.extended
def test_a_drafter_that_loses_a_process_is_restarted_and_then_watched_again(machine):
    up = machine.start("up", "--start-timeout", 4, impatient=True).ready()
    (machine.switches / "loading").touch()
    machine.part("drafter", "detokenizer").kill()
    up.says("The drafter ended: its detokenizer exited. Restarting")
    up.says("The drafter did not load in 4 s. Restarting")
    assert "hangs" not in up.errors
    assert machine.answers()


def test_a_closed_terminal_lets_requests_finish(machine):
    up = machine.start("up").ready()
    with socket.create_connection(("127.0.0.1", machine.port)):
        machine.worker("target").suspend()  # so that it outlasts its SIGTERM
        eventually(lambda: len(machine.worker("target").net_connections()) > 1)
        up.process.send_signal(signal.SIGHUP)
        up.says("Stopping")
        up.process.send_signal(signal.SIGHUP)
        time.sleep(1)
        assert up.process.poll() is None
        machine.worker("target").resume()
    assert up.exit_code() == 0


def test_of_two_starts_on_one_port_one_fails_naming_it(machine):
    (machine.switches / "planning").touch()
    starts = [machine.start("up", "--detach") for _ in range(2)]
    for start in starts:
        machine.reaches("planning", start)
    (machine.switches / "planning").unlink()
    winner, loser = sorted(starts, key=Start.exit_code)
    assert (winner.exit_code(), loser.exit_code()) == (0, 2)
    assert f"Port {machine.port} is already in use" in loser.errors
    assert "starting" not in loser.errors
    assert machine.answers()


def test_another_server_that_takes_the_port_during_loading_is_not_taken_for_ours(machine):
    class Ready(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    (machine.switches / "loading").touch()
    drafter = machine.start("drafter")
    drafter.says("drafter: starting")
    with HTTPServer(("127.0.0.1", machine.port), Ready) as other:
        threading.Thread(target=other.serve_forever, args=(0.05,), daemon=True).start()
        assert drafter.exit_code() == 2
        other.shutdown()
    assert f"Port {machine.port} is already in use" in drafter.errors


@pytest.mark.parametrize("step", ["importing", "planning", "loading"])
def test_down_stops_a_start_at_any_step(machine, spectre, step):
    for switch in {step, "loading"}:
        (machine.switches / switch).touch()
    up = machine.start("up", "--detach")
    up.says("drafter: starting") if step == "loading" else machine.reaches(step, up)
    threading.Timer(0.3, (machine.switches / "importing").unlink, [True]).start()
    code, output, _ = spectre("down", "--json")
    assert (code, json.loads(output)) == (0, {"stopped": [f"http://127.0.0.1:{machine.port}"]})
    assert up.exit_code() == 1
    assert "stopped before it was ready" in up.errors.lower()
    assert machine.processes() == []


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_down_needs_neither_the_folder_nor_a_running_supervisor(machine, spectre, damage):
    up = machine.start("up").ready()
    processes = machine.processes()
    up.process.suspend()
    if damage == "truncated":
        os.truncate(machine.run_folder / "deployment.json", 10)
    else:
        shutil.rmtree(machine.home)
    assert spectre("down")[:2] == (0, "Stopped.\n")
    assert await_end(processes, 0)


def test_a_detached_start_that_fails_shows_the_cause_and_the_log(machine):
    (machine.switches / "loading").touch()
    up = machine.start("up", "--detach")
    up.says("drafter: starting")
    machine.worker("drafter").terminate()
    assert up.exit_code() == 1
    assert "error: The drafter ended: it was ended by a signal" in up.errors
    assert "Its log is" in up.errors


def test_a_target_that_loads_has_a_status(machine, spectre):
    (machine.switches / "loading").touch()
    machine.start("up").says("drafter: starting")
    status = json.loads(spectre("status", "--json")[1])
    assert (status["state"], status["speculation"]["mode"]) == ("starting", "auto")


def test_following_the_logs_ends_with_the_deployment(machine, spectre):
    up = machine.start("up").ready()
    threading.Timer(0.5, up.process.terminate).start()
    code, output, _ = spectre("logs", "supervisor", "-f")
    assert (code, output.split()[-1]) == (0, "Stopped")


def test_down_leaves_another_home_alone(machine, spectre, monkeypatch):
    machine.start("drafter").ready()
    monkeypatch.setenv("SPECTRE_HOME", str(machine.switches / "other"))
    assert json.loads(spectre("down", "--all", "--json")[1]) == {"stopped": []}
    assert machine.answers()


def test_a_deleted_folder_comes_back_and_so_does_a_link_that_broke(machine):
    up = machine.start("up").ready()
    record, drafter = machine.run_folder / "deployment.json", machine.worker("drafter")
    (machine.switches / "disconnected").touch()
    machine.home.rename(machine.switches / "gone")
    eventually(record.exists)
    up.says("its socket was deleted")
    assert machine.has_a_new_drafter(drafter)
    assert (machine.run_folder / "drafter.sock").is_socket()


@pytest.mark.parametrize(("pass_ms", "saved"), [(25, True), (258, False)])
def test_a_start_saves_no_costs_that_its_rounds_contradict(machine, pass_ms, saved):
    (machine.switches / "costs").write_text(json.dumps({"verify_ms": {1: pass_ms}}))
    up = machine.start("up").ready()
    assert (load_costs("key") is not None) == saved
    assert ("258 ms at start-up, and 30 ms in rounds" in up.errors) != saved


@pytest.fixture
def small_disk(machine):
    """A prefix that runs a command with its home on a disk of its own, with so much in use."""
    machine.home.mkdir()

    def prefix(used):
        mount = f'mount -t tmpfs -o size=256k none "$0" && head -c {used} /dev/zero > "$0/used"'
        return ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', machine.home]

    if not shutil.which("unshare") or subprocess.call([*prefix("1k"), "true"], timeout=10):
        pytest.skip("needs a mount namespace")
    return prefix


def test_a_full_disk_at_start_is_one_line(machine, small_disk):
    up = machine.start("up", prefix=small_disk("256k"))
    assert up.exit_code() == 1
    *placement, error = up.errors.splitlines()
    assert len(placement) == 2
    assert error.startswith("error: Cannot write")
    assert "No space left on device" in error


def test_a_drafter_restarts_on_a_full_disk(machine, small_disk):
    up = machine.start("up", prefix=small_disk("1k")).ready()
    home, drafter = Path(f"/proc/{up.process.pid}/root{machine.home}"), machine.worker("drafter")
    for rendezvous in home.rglob("*.rendezvous"):  # or its removal would free some room
        rendezvous.unlink()
    with pytest.raises(OSError, match="No space"):
        (home / "more").write_bytes(bytes(2**20))
    drafter.kill()
    assert machine.has_a_new_drafter(drafter)
    scratch = Path(machine.worker("drafter").environ()["RENDEZVOUS"].removeprefix("file://")).parent
    assert machine.answers("/chatter")
    up.process.terminate()
    assert up.exit_code() == 0
    assert up.errors.count("No space left on device") == 1
    assert not scratch.exists()
