"""What the warm-up, `bench` and `profile` ask of a target, seen by a stand-in that keeps a log."""

import json
import threading
from http.server import ThreadingHTTPServer

import msgspec
import pytest

from spectre_cli.commands import bench, profile
from spectre_runtime.deploy.planning.command import Secrets
from spectre_runtime.deploy.supervision.readiness import Readiness
from spectre_runtime.measure.profile.run import Profiler
from spectre_runtime.telemetry.saved_costs.measurements import Costs
from spectre_runtime.telemetry.snapshot import Drafter, Snapshot, Speculation, Target, Totals
from spectre_runtime.tuning import Tuning
from tests.unit.deploy.described import SMOLLM2_135M, node
from tests.unit.measure.scripted_chat_server import ANSWER, Handler


class StandInTarget(ThreadingHTTPServer):
    """`log` has "flush" for a flush, and the lookup setting for a request."""

    graphs = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Routes)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tuning, self.totals = Tuning(), Totals()
        self.drafters = [Drafter(endpoint="ipc://drafter", connected=True)]
        self.log, self.requests = [], []

    def script(self, body):
        self.log.append(self.tuning.lookup)
        self.totals.tokens += 3
        self.totals.drafted += 1
        return ANSWER

    def status(self):
        speculation = Speculation(
            mode=self.tuning.mode,
            gamma=4,
            lookup=self.tuning.lookup,
            graphs=self.graphs,
            **dict.fromkeys(("t_draft_ms", "t_target_ms", "accept_length"), 2.0),
        )
        return Snapshot(
            state="ready",
            time=0,
            target=Target(model="m"),
            drafters=self.drafters,
            speculation=speculation,
            totals=self.totals,
        )


class Routes(Handler):
    def do_GET(self):
        self.answer(
            {
                "/v1/models": {"data": [{"id": "m", "owned_by": "sglang", "max_model_len": 4096}]},
                "/spectre/status": self.server.status(),
                "/spectre/settings": self.server.tuning,
                "/spectre/costs": Costs(verify_ms={1: 2.0}),
            }.get(self.path)
        )

    def do_POST(self):
        if self.path.startswith("/flush_cache"):
            self.server.log.append("flush")
            self.answer(None)
        elif self.path == "/spectre/settings":
            changes = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.tuning = self.server.tuning.changed(changes, 16)
            self.answer(self.server.tuning)
        elif self.path == "/spectre/lease":
            self.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        else:
            super().do_POST()

    def answer(self, body, status=200):
        self.start(status)
        self.wfile.write(msgspec.json.encode(body))


@pytest.fixture
def target(monkeypatch):
    for command in (bench, profile):  # pytest keeps its own signal handlers
        monkeypatch.setattr(command, "stop_like_ctrl_c", lambda: None)
    with StandInTarget() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def warm_up(plan, target):
    made = plan(node(), SMOLLM2_135M, drafts=(), no_draft=True)
    front = msgspec.structs.replace(made.front, url=target.url)
    made = msgspec.structs.replace(made, workers=(front,))
    return lambda: Readiness(made, Secrets(), print).reach()


@pytest.mark.parametrize("lookup", [True, False])
def test_the_warm_up_measures_without_lookup_and_flushes(target, warm_up, lookup):
    target.tuning = Tuning(lookup=lookup)
    warm_up()
    assert target.log == [False, False, "flush"]
    assert all(request["cache_salt"] for request in target.requests)
    assert target.tuning == Tuning(lookup=lookup)


def test_with_no_drafter_only_a_gpu_is_warmed_up(target, warm_up):
    target.drafters = []
    warm_up()
    assert target.log == []
    target.graphs = True
    warm_up()
    assert (set(target.log[:-1]), target.log[-1]) == ({True}, "flush")


def test_bench_flushes_before_each_cell(target, spectre, tmp_path):
    (tmp_path / "one.txt").write_text("The only prompt\n")
    workload = ("--dataset", tmp_path / "one.txt", "--num-prompts", 2, "--json")
    modes = ("--modes", "auto,auto:lookup=false")
    code, out, _ = spectre("bench", "--url", target.url, *modes, *workload)
    assert (code, target.log) == (0, [True, "flush", True, True, "flush", False, False])
    assert len({request["cache_salt"] for request in target.requests}) == 5
    assert "Prompts repeat" in json.loads(out)["notes"][0]


def test_profile_sweeps_without_lookup(target, spectre, monkeypatch, tmp_path):
    seen = []

    def measure(self, context, prompts):
        seen.append((target.tuning.lookup, prompts[0][-1]["content"]))
        return "nothing was measured"

    monkeypatch.setattr(Profiler, "_measure", measure)
    (tmp_path / "two.csv").write_text("left,right\nnot this,but this\n")
    dataset = ("--dataset", tmp_path / "two.csv", "--prompt-column", "right")
    spectre("profile", "--url", target.url, "--batch", 1, "--context", 0, *dataset)
    assert seen == [(False, "but this")]


def test_profile_needs_a_drafter(target, spectre):
    target.drafters = []
    code, _, errors = spectre("profile", "--url", target.url)
    assert (code, "spectre bench" in errors) == (2, True)
