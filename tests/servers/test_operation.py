"""Starting, stopping and dying. Device masks, which need no server, are in tests/unit/deploy."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from spectre_runtime.client import Client, auth_headers
from spectre_runtime.deploy.supervision.worker import await_end
from tests.servers.harness import (
    CORES,
    ONE_CORE_EACH,
    START_TIMEOUT_S,
    command,
    eventually,
    free_port,
)
from tests.servers.tiny_models import tiny_model

KEY = "key-that-must-not-leak"
SECRET = "secret-that-must-not-leak"
IDLE_S = 10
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


def scheduler(pid):
    return next(process for process in family(pid) if "sched" in process.name())


def completion(tokens, **more):
    return {"model": "any", "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, **more}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pair(model):
    return ["--target", model, "--draft", model, "--mode", "ordinary", *ONE_CORE_EACH]


class TestDetachedInAnAwkwardEnvironment:
    """One deployment, which the last two tests stop and start again."""

    @pytest.fixture(scope="class")
    @staticmethod
    def up(pair, tmp_path_factory):
        home = tmp_path_factory.mktemp("home") / ("too long for a socket " * 5).strip()
        closed, port = f"http://127.0.0.1:{free_port()}", free_port()
        environment = {k: v for k, v in os.environ.items() if k.lower() != "no_proxy"} | {
            "SPECTRE_HOME": str(home),
            "HTTP_PROXY": closed,
            "http_proxy": closed,
            "SPECTRE_PORT": "tcp://127.0.0.1:80",
            "SGLANG_PORT": "tcp://127.0.0.1:80",
        }
        flags = ["--port", port, "--api-key", KEY, "--detach", "--json"]
        start = ["up", *pair, *flags]
        try:
            started = spectre(environment, *start)
            assert started.returncode == 0, started.stderr
            url = f"http://127.0.0.1:{port}"
            headers = auth_headers(KEY)
            with (
                closing(Client(url, KEY)) as client,
                httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http,
            ):
                yield SimpleNamespace(
                    start=start,
                    started=started,
                    home=home,
                    port=port,
                    client=client,
                    http=http,
                    supervisor=psutil.Process(client.status().target.pid).ppid(),
                    run=lambda *arguments: spectre(environment, *arguments),
                )
        finally:
            spectre(environment, "down", "--timeout", 5)

    def test_it_is_ready_only_after_speculating(self, up):
        status = json.loads(up.started.stdout)
        assert status["state"] == "ready"
        assert status["totals"]["accepted"] > 0
        assert status["speculation"]["r_star"] > 0
        assert os.getpgid(status["target"]["pid"]) == status["target"]["pid"]
        assert list((up.home / "measurements").glob(f"{status['setup_key']}.json"))

    def test_every_process_rests_while_idle(self, up):
        def used(process):
            return sum(process.cpu_times()[:2])

        time.sleep(1)
        before = {process: used(process) for process in family(up.supervisor)}
        time.sleep(IDLE_S)
        shares = {p.name() + str(p.pid): (used(p) - was) / IDLE_S for p, was in before.items()}
        assert max(shares.values()) < 0.02, shares

    def test_counters_add_up_to_the_tokens_received(self, up):
        before = up.client.status().totals
        replies = [up.http.post("/v1/completions", json=completion(n)).json() for n in (1, 6, 21)]
        assert sum(reply["usage"]["completion_tokens"] for reply in replies) == 28
        eventually(lambda: up.client.status().totals.tokens == before.tokens + 28, "28 more", 10)
        assert up.client.status().totals.accepted > before.accepted
        assert f"\nspectre_tokens_total {before.tokens + 28}.0\n" in up.http.get("/metrics").text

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
        text = up.run("logs", "target", "-n", 1000).stdout
        assert "POST /generate" in text
        assert not any(
            noise in text for noise in ("GET /ready", "GET /spectre", "\\x1b", "Traceback")
        )

    def test_a_dead_drafter_is_restarted(self, up):
        dead = up.client.status().drafters[0].pid
        remains = family(dead)
        os.kill(dead, signal.SIGKILL)
        eventually(lambda: up.client.status().drafters[0].pid not in (dead, None), "a new drafter")
        assert await_end(remains, 0)
        assert [event for event in up.client.status().events if event.kind == "restart"]

    def test_down_lets_a_request_finish_and_leaves_nothing(self, up):
        processes = family(up.supervisor)
        frozen = scheduler(up.client.status().target.pid)
        (record,) = up.home.rglob("deployment.json")
        with (
            ThreadPoolExecutor() as pool,
            up.http.stream("POST", "/v1/completions", json=completion(300, stream=True)) as stream,
        ):
            frozen.suspend()  # so that the request is still in flight when the stop begins
            down = pool.submit(up.run, "down")
            eventually(lambda: "stopping" in record.read_text(), "it is stopping")
            frozen.resume()
            *_, last, done = filter(None, stream.iter_lines())
            up.http.close()
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert down.result().returncode == 0
        assert await_end(processes, 0)
        assert "Stopped" in up.run("logs", "supervisor").stdout

    def test_a_second_start_reuses_the_costs_and_speculates(self, up):
        (stored,) = (up.home / "measurements").iterdir()
        timed = json.loads(stored.read_text())["costs"]["verify_ms"]
        again = up.run(*up.start)
        assert again.returncode == 0, again.stderr
        assert json.loads(again.stdout)["totals"]["accepted"] > 0
        assert up.client.costs().verify_ms == {int(size): ms for size, ms in timed.items()}


def drafting_at(link, model):
    return ["up", "--target", model, "--draft-endpoint", link, "--mode", "ordinary", *TARGET_CORE]


def test_a_target_serves_without_its_drafter_and_exits_when_it_hangs(model):
    nobody = f"tcp://127.0.0.1:{free_port()}"
    with command(*drafting_at(nobody, model), "--drafter-wait", 0, "--hang-timeout", 6) as up:
        status = up.await_ready()
        assert status["state"] == "degraded"
        processes = family(up.process.pid)
        scheduler(status["target"]["pid"]).suspend()
        assert up.process.wait(60) == 1
        assert "error: The target hangs" in up.errors
        assert await_end(processes, 0)


class TestDeathsOfTwoCommandsJoinedByTcp:
    @pytest.fixture(scope="class")
    @staticmethod
    def running(model):
        link = f"tcp://127.0.0.1:{free_port()}"
        listening = ["drafter", "--model", model, "--listen", link, *DRAFTER_CORE]
        joining = [*drafting_at(link, model), "--drafter-wait", START_TIMEOUT_S]
        with (
            command(*listening, SPECTRE_LINK_SECRET=SECRET) as drafter,
            command(*joining, SPECTRE_LINK_SECRET=SECRET) as joined,
        ):
            yield SimpleNamespace(drafter=drafter, joined=joined)

    def test_no_worker_survives_a_killed_supervisor(self, running):
        running.drafter.await_ready()
        assert running.joined.await_ready()["totals"]["accepted"] > 0
        processes = family(running.drafter.process.pid)
        assert scheduler(running.drafter.process.pid) in processes
        running.drafter.process.kill()
        assert await_end(processes, 10)

    def test_a_dead_scheduler_ends_up_with_its_cause(self, running):
        pid = running.joined.await_ready()["target"]["pid"]
        processes = family(running.joined.process.pid)
        scheduler(pid).kill()
        assert running.joined.process.wait(60) == 1
        (cause,) = (line for line in running.joined.errors.splitlines() if line.startswith("error"))
        assert "scheduler" in cause
        assert await_end(processes, 0)
        assert SECRET not in running.joined.errors + running.joined.logs()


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
