import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from spectre_cli.tui import app, launch, live
from tests.unit.monitor.real_run import changed, snapshots


@pytest.fixture(autouse=True)
def same_terminal_everywhere(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        for name in ("NO_COLOR", "SPECTRE_URL", "SPECTRE_API_KEY"):
            patch.delenv(name, raising=False)
        time.tzset()
        yield
    time.tzset()


class StandInTarget(ThreadingHTTPServer):
    """Serves the real run's last snapshot. A `status` other than 200 makes it fail."""

    status = 200
    key = None
    snapshot = None  # another one to serve

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.changes = []


class Routes(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(changed(self.server.snapshot or snapshots()[-1], time=time.time()))

    def do_POST(self):
        changes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.changes.append(changes)
        self.answer(changes)

    def answer(self, body):
        key = self.server.key
        refused = key and self.headers["Authorization"] != f"Bearer {key}"
        status = 401 if refused else self.server.status
        self.send_response(status)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(body) if status == 200 else b"no")

    def log_message(self, *_):
        pass


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setattr(live, "POLL_S", 0.05)
    monkeypatch.setattr(app, "TICK_S", 0.05)
    monkeypatch.setattr(launch, "CHECK_S", 0.01)
    with StandInTarget() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
