"""Starting, stopping and dying. Device masks, which need no server, are in tests/unit/deploy."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from spectre_runtime.client import Client, UnreachableError, auth_headers
from spectre_runtime.deploy.supervision.readiness import is_ready
from spectre_runtime.deploy.supervision.worker import OUTPUT_BUFFER_BYTES, await_end
from tests.servers.harness import (
    CORES,
    ONE_CORE_EACH,
    START_TIMEOUT_S,
    command,
    eventually,
    free_port,
    has_speculated,
    model_accepted,
)
from tests.servers.tiny_models import tiny_model

KEY = "key-that-must-not-leak"
SECRET = "secret-that-must-not-leak"
IDLE_S = 5
HANG_TIMEOUT_S = 8
DRAIN_TIMEOUT_S = 8
TARGET_CORE = ["--device", "cpu", "--target-cpus", CORES[0]]
DRAFTER_CORE = ["--device", "cpu", "--draft-cpus", CORES[-1]]


def spectre(environment, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "spectre_cli", *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        timeout=START_TIMEOUT_S,
    )


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def part(pid, name):
    return next(process for process in family(pid) if name in process.name())


def scheduler(pid):
    return part(pid, "sched")


def live_folder(up):
    return max((up.home / "runs").iterdir())


def speculates(up):
    before = model_accepted(up.client.status().totals)
    up.http.post("/v1/completions", json=completion(16)).raise_for_status()
    return model_accepted(up.client.status().totals) > before


def await_whole(up):
    def whole():
        status = up.client.status()
        return status.state == "ready" and is_ready(up.http, status.drafters[0].url)

    eventually(whole, "both workers are ready", 200, every_s=0.2)


def completion(tokens, **more):
    return {"model": "any", "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, **more}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pair(model):
    return ["--target", model, "--draft", model, "--mode", "ordinary", *ONE_CORE_EACH]


class TestDetachedInAnAwkwardEnvironment:
    """One deployment. A test may damage or stop it, and the next finds it ready again."""

    @pytest.fixture(scope="class")
    @staticmethod
    def detached(pair, tmp_path_factory):
        home = tmp_path_factory.mktemp("home") / ("too long for a socket " * 5).strip()
        closed, port = f"http://127.0.0.1:{free_port()}", free_port()
        environment = {k: v for k, v in os.environ.items() if k.lower() != "no_proxy"} | {
            "SPECTRE_HOME": str(home),
            "HTTP_PROXY": closed,
            "http_proxy": closed,
            "SPECTRE_PORT": "tcp://127.0.0.1:80",
            "SGLANG_PORT": "tcp://127.0.0.1:80",
        }
        flags = ["--port", port, "--api-key", KEY, "--hang-timeout", HANG_TIMEOUT_S]
        flags += ["--drain-timeout", DRAIN_TIMEOUT_S]
        start = ["up", *pair, *flags, "--detach", "--json"]
        try:
            started = spectre(environment, *start)
            assert started.returncode == 0, started.stderr
            url = f"http://127.0.0.1:{port}"
            headers = auth_headers(KEY) | {"Connection": "close"}  # or `down` would wait for it
            with (
                closing(Client(url, KEY)) as client,
                pytest.MonkeyPatch.context() as patch,
                httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http,
            ):
                patch.setenv("SPECTRE_HOME", str(home))  # where the client finds the admin key
                yield SimpleNamespace(
                    start=start,
                    started=started,
                    home=home,
                    port=port,
                    client=client,
                    http=http,
                    run=lambda *arguments: spectre(environment, *arguments),
                )
        finally:
            spectre(environment, "down", "--timeout", 5)

    @pytest.fixture
    def up(self, detached):
        try:
            detached.client.status()
        except UnreachableError:
            detached.run("down", "--timeout", 5)
            detached.run(*detached.start)
        await_whole(detached)
        detached.client.set({"lookup": False})
        detached.supervisor = psutil.Process(detached.client.status().target.pid).ppid()
        return detached

    def test_it_is_ready_only_after_speculating(self, up):
        status = json.loads(up.started.stdout)
        assert status["state"] == "ready"
        assert has_speculated(status)
        assert status["speculation"]["r_star"] > 0
        assert os.getpgid(pid := up.client.status().target.pid) == pid
        assert list((up.home / "measurements").glob(f"{status['setup_key']}.json"))

    def test_every_process_rests_while_idle(self, up):
        def used(process):
            return sum(process.cpu_times()[:2])

        time.sleep(1)
        before = {process: used(process) for process in family(up.supervisor)}
        time.sleep(IDLE_S)
        shares = {p.name() + str(p.pid): (used(p) - was) / IDLE_S for p, was in before.items()}
        assert max(shares.values()) < 0.02, shares

    def test_the_key_guards_both_apis_and_every_control(self, up):
        target, drafter = up.client.url, up.client.status().drafters[0].url
        with httpx.Client(trust_env=False, timeout=30) as keyless:
            replies = [
                *(
                    keyless.post(f"{u}/v1/completions", json=completion(1))
                    for u in (target, drafter)
                ),
                *(keyless.get(f"{target}/spectre/{r}") for r in ("status", "settings", "costs")),
                keyless.post(f"{target}/spectre/settings", json={"mode": "off"}),
            ]
        assert {reply.status_code for reply in replies} == {401}
        assert "--api-key" in up.run("status").stderr
        assert "gamma=3" in up.run("set", "gamma=3", "--api-key", KEY).stdout

    def test_a_clients_key_changes_nothing_of_ours(self, up):
        paths = up.http.get("/openapi.json").json()["paths"]
        changing = [
            path for path in paths if path.startswith("/spectre/") and "post" in paths[path]
        ]
        assert {"/spectre/settings", "/spectre/attach", "/spectre/detach"} <= {*changing}
        assert {up.http.post(path, json={}).status_code for path in changing} == {401}
        assert up.http.post("/flush_cache?timeout=9").is_success  # as in plain SGLang

        key_file = live_folder(up) / "admin.key"
        assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
        key = key_file.read_text()
        assert up.http.post("/spectre/settings", json={}, headers=auth_headers(key)).is_success
        assert key not in up.http.get("/server_info").text + up.started.stdout + up.started.stderr
        link = up.client.status().endpoints[0]
        by_name = ["--api-key", KEY, "--url", f"localhost:{up.port}"]
        assert "attached already" in up.run("attach", link, *by_name).stdout

    def test_each_server_has_both_kinds_of_metrics(self, up):
        for url in (up.client.url, up.client.status().drafters[0].url):
            text = up.http.get(f"{url}/metrics").text
            assert "\nspectre_up 1" in text
            assert "\nsglang:" in text

    def test_the_key_does_not_leak(self, up):
        recording = up.home / "recording"
        assert up.run("monitor", "--once", "--record", recording, "--api-key", KEY).returncode == 0
        urls = (up.client.url, up.client.status().drafters[0].url)
        places = {
            "start": up.started.stdout + up.started.stderr,
            "status": up.run("status", "--json", "--api-key", KEY).stdout,
            **{url: up.http.get(f"{url}/server_info").raise_for_status().text for url in urls},
            **{p.pid: " ".join(p.cmdline()) for p in family(up.supervisor)},
            **{f: f.read_text(errors="replace") for f in up.home.rglob("*") if f.is_file()},
        }
        assert places["status"]
        assert places[recording]
        assert [place for place, text in places.items() if KEY in text] == []

    def test_sockets_are_local_and_private(self, up):
        connections = [c for process in family(up.supervisor) for c in process.net_connections()]
        assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        link = Path(up.client.status().drafters[0].endpoint.removeprefix("ipc://"))
        assert (
            stat.S_IMODE(link.stat().st_mode) == stat.S_IMODE(link.parent.stat().st_mode) == 0o700
        )

    def test_logs_show_requests_and_no_probes(self, up):
        up.http.post("/generate", json={"text": "Hi", "sampling_params": {"max_new_tokens": 1}})
        text = up.run("logs", "target", "-n", 1000).stdout
        assert "POST /generate" in text
        assert not any(
            noise in text for noise in ("GET /ready", "GET /spectre", "\\x1b", "Traceback")
        )

    def test_it_serves_on_while_the_supervisor_is_stopped(self, up):
        supervisor = psutil.Process(up.supervisor)
        supervisor.suspend()
        try:
            for _ in range(2 * OUTPUT_BUFFER_BYTES // 30_000):  # each path is logged
                assert up.http.get("/" + "x" * 30_000, timeout=20).status_code == 404
            assert speculates(up)
        finally:
            supervisor.resume()

    def test_it_serves_on_and_answers_when_its_folder_is_deleted(self, up):
        before, folder = up.client.status(), live_folder(up)
        folder.rename(up.home / "deleted")
        assert speculates(up)
        eventually((folder / "deployment.json").exists, "the record is back", 10)
        after = json.loads(up.run("status", "--json", "--api-key", KEY).stdout)
        assert (after["state"], after["target"]["pid"]) == ("ready", before.target.pid)
        for link in (up.home / "deleted").glob("drafter.sock*"):  # other tests look at these
            link.rename(folder / link.name)

    @pytest.mark.extended
    def test_the_next_start_reuses_the_costs(self, up):
        assert up.run("down").returncode == 0
        (stored,) = (up.home / "measurements").iterdir()
        timed = json.loads(stored.read_text())["costs"]["verify_ms"]
        again = up.run(*up.start)
        assert again.returncode == 0, again.stderr
        assert has_speculated(json.loads(again.stdout))
        assert up.client.costs().verify_ms == {int(size): ms for size, ms in timed.items()}

    @pytest.mark.extended
    def test_a_drafter_is_restarted_when_its_scheduler_stops_or_its_detokenizer_dies(self, up):
        def restart_after(fault, name):
            drafter, since = up.client.status().drafters[0], time.time()
            remains = family(drafter.pid)
            fault(part(drafter.pid, name))
            eventually(lambda: up.client.status().state == "degraded", "it is not ready", 10)
            assert await_end(remains, HANG_TIMEOUT_S + 5)
            assert up.http.post("/v1/completions", json=completion(2)).is_success
            eventually(lambda: up.client.status().drafters[0].pid not in (drafter.pid, None), "new")
            events = up.client.status().events
            return next(e.text for e in events if e.kind == "restart" and e.time > since)

        assert "its scheduler was silent" in restart_after(psutil.Process.suspend, "sched")
        await_whole(up)
        assert speculates(up)
        assert "detokenizer" in restart_after(psutil.Process.kill, "detok")

    @pytest.mark.extended
    def test_down_lets_a_short_request_finish_and_reports_the_one_that_it_cuts(self, up):
        def stream(tokens):
            return up.http.stream("POST", "/v1/completions", json=completion(tokens, stream=True))

        def last_event(stream):
            *_, last, done = filter(None, stream.iter_lines())
            assert done == "data: [DONE]"
            return json.loads(last.removeprefix("data: "))

        processes, record = family(up.supervisor), live_folder(up) / "deployment.json"
        frozen = scheduler(up.client.status().target.pid)
        up.http.post("/slow_down", json={"forward_sleep_time": 0.1})
        with ThreadPoolExecutor() as pool, stream(1999) as long, stream(24) as short:
            frozen.suspend()  # so that both are still in flight when the stop begins
            stopping = pool.submit(up.run, "down")
            eventually(lambda: "stopping" in record.read_text(), "it is stopping")
            frozen.resume()
            assert last_event(short)["choices"][0]["finish_reason"] == "length"
            assert last_event(long)["error"]["code"] == 503
        down = stopping.result()
        assert (down.returncode, "It cut 1 request " in down.stdout) == (0, True)
        assert await_end(processes, 0)
        log = up.run("logs", "supervisor").stdout
        assert "Cut 1 of the target's requests" in log
        assert "Stopped" in log


def drafting_at(link, model):
    return ["up", "--target", model, "--draft-endpoint", link, "--mode", "ordinary", *TARGET_CORE]


@pytest.fixture
def lone_target(model):
    absent = drafting_at(f"tcp://127.0.0.1:{free_port()}", model)
    with command(*absent, "--drafter-wait", 0, "--hang-timeout", 5) as running:
        yield running


@pytest.mark.extended
def test_a_lone_target_may_be_slow_but_exits_when_its_detokenizer_hangs(lone_target):
    up = lone_target
    with httpx.Client(base_url=up.url, trust_env=False, timeout=60) as http:
        status = up.await_ready()
        assert status["state"] == "degraded"
        processes = family(up.process.pid)
        with ThreadPoolExecutor() as pool:
            http.post("/slow_down", json={"forward_sleep_time": 6})
            prefill = pool.submit(http.post, "/v1/completions", json=completion(1))
            while not wait([prefill], 0.2).done:
                assert http.get("/ready").is_success
        assert prefill.result().is_success
        assert prefill.result().elapsed.total_seconds() > 6

        part(status["target"]["pid"], "detok").suspend()
        eventually(lambda: http.get("/ready").status_code == 503, "it is not ready", 5)
        assert up.process.wait(30) == 1
        assert "error: The target hangs: its detokenizer was silent for 5 s" in up.errors
        assert await_end(processes, 0)


@pytest.mark.extended
def test_deaths_of_two_commands_joined_by_tcp(model):
    link = f"tcp://127.0.0.1:{free_port()}"
    listening = ["drafter", "--model", model, "--listen", link, *DRAFTER_CORE]
    joining = [*drafting_at(link, model), "--drafter-wait", START_TIMEOUT_S]
    with (
        command(*listening, SPECTRE_LINK_SECRET=SECRET) as drafter,
        command(*joining, SPECTRE_LINK_SECRET=SECRET) as joined,
    ):
        drafter.await_ready()
        status = joined.await_ready()
        assert has_speculated(status)

        processes = family(drafter.process.pid)
        assert scheduler(drafter.process.pid) in processes
        drafter.process.kill()
        assert await_end(processes, 10), "a worker survived its killed supervisor"

        processes = family(joined.process.pid)
        scheduler(status["target"]["pid"]).kill()
        assert joined.process.wait(60) == 1
        (cause,) = (line for line in joined.errors.splitlines() if line.startswith("error"))
        assert "scheduler" in cause
        assert await_end(processes, 0)
        assert SECRET not in joined.errors + joined.logs()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.parametrize("detach", [[], ["--detach"]], ids=["foreground", "detaching"])
def test_a_start_that_is_interrupted_leaves_nothing(pair, how, detach):
    with command("up", *pair, *detach, "--api-key", KEY) as up:
        eventually(lambda: list(up.home.rglob("deployment.json")), "the workers are started")
        if how == signal.SIGINT and not detach:
            status = spectre(up.environment, "status", "--json")
            assert json.loads(status.stdout)["state"] == "starting"
        processes = family(up.process.pid)
        lines = [" ".join(process.cmdline()) for process in processes]
        assert sum("engine.server" in line for line in lines) >= 2
        assert not any(KEY in line for line in lines)
        up.process.send_signal(how)
        assert await_end(processes, 10)
        assert "Traceback" not in up.errors


def test_a_taken_port_is_refused_before_anything_starts(pair, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        refused = spectre(os.environ | {"SPECTRE_HOME": str(tmp_path)}, "up", *pair, "--port", port)
    assert refused.returncode == 2
    assert f"Port {port} is already in use" in refused.stderr
    assert list(tmp_path.iterdir()) == []
