import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer

from spectre_cli.app import app
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.worker_spec import ADMIN_API_KEY_VARIABLE
from tests.unit.deploy.described import gpu_node


@pytest.fixture
def guarded():
    """A server that is read with the key `user` and changed with `admin`, and the keys it saw."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append(self.headers.get("Authorization", "").removeprefix("Bearer "))
            needed = "user" if self.command == "GET" else "admin"
            self.send_response(200 if seen[-1] == needed else 401)
            self.end_headers()
            reply = {"data": [{"id": "m"}]} if "models" in self.path else {"mode": "off"}
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_every_command_with_a_key_takes_the_admin_key():
    for name, command in typer.main.get_command(app).commands.items():
        options = {option.name for option in command.params}
        assert ("api_key" in options) == ("admin_api_key" in options), name


def test_a_change_presents_the_admin_key_and_a_read_does_not(spectre, guarded):
    url, seen = guarded
    code, _, errors = spectre("set", "mode=off", "--url", url, "--api-key", "user")
    assert code == 2
    assert "--admin-api-key" in errors
    assert spectre("set", "mode=off", "--url", url, "--admin-api-key", "admin")[0] == 0
    seen.clear()
    assert spectre("set", "--url", url, "--admin-api-key", "admin")[0] == 2
    assert seen == [""]


def test_a_flush_presents_the_admin_key_but_not_to_a_baseline(guarded, monkeypatch):
    url, seen = guarded
    with pytest.raises(UsageError, match="--admin-api-key"):
        find_endpoint(url, "user").flush_cache()
    monkeypatch.setenv("SPECTRE_ADMIN_API_KEY", "admin")
    with pytest.raises(UsageError):
        find_endpoint(url, "user", key_option="--baseline-api-key").flush_cache()
    assert "admin" not in seen
    assert find_endpoint(url, "user").flush_cache()


def test_a_worker_gets_the_admin_key_in_its_environment_alone(plan, monkeypatch):
    monkeypatch.setenv("SPECTRE_ADMIN_API_KEY", "hunter3")
    made = plan(gpu_node(2), admin_api_key="hunter3")
    assert "hunter3" not in repr(made)
    environment = made.front.command.environment(Secrets(admin_api_key="hunter3"))
    assert [name for name, value in environment.items() if value == "hunter3"] == [
        ADMIN_API_KEY_VARIABLE
    ]


def test_no_key_stays_in_the_process_list():
    script = (
        "from spectre_cli.options.keys import hide_keys_from_process_list as hide; hide();"
        "print(open('/proc/self/cmdline').read())"
    )
    words = ["--api-key=hunter1", "--admin_api_key", "hunter2", "--target-args", "--admin hunter3"]
    words += ["--api", "hunter4"]
    shown = subprocess.check_output([sys.executable, "-c", script, *words], text=True, timeout=60)
    assert "--api-key=*** --admin_api_key *** --target-args --admin *** --api ***" in shown
