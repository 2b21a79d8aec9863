"""What an operator who comes from SGLang expects: its command line, metrics and keys."""

import json
import re
from pathlib import Path

import httpx
import psutil
import pytest

from spectre_runtime.client import Client, auth_headers
from spectre_runtime.errors import UsageError
from tests.servers.harness import ONE_CORE_EACH, command, has_speculated
from tests.servers.tiny_models import tiny_model

KEY, ADMIN_KEY = "users-secret", "admins-secret"
DASHBOARD = Path(__file__).parents[2] / "docs/prometheus/grafana.json"


def test_the_dashboards_latency_histograms_are_on_by_default(tiny):
    with tiny.speculating("ordinary"):
        list(tiny.complete("One, two,", 40, {"ignore_eos": True}, stream=True))
    metrics = tiny.http.get("/metrics").text
    names = set(re.findall(r"sglang:\w+_bucket", DASHBOARD.read_text()))
    assert len(names) == 3
    for name in names:
        counts = re.findall(rf'^{name}{{.*le="\+Inf".*}} (\S+)$', metrics, re.MULTILINE)
        assert sum(map(float, counts)) > 0, name


@pytest.mark.extended
class TestAnSglangCommandLineWithBothKeys:
    @pytest.fixture(scope="class")
    @staticmethod
    def up(tmp_path_factory):
        model = tiny_model(tmp_path_factory.mktemp("model"))
        config = json.loads((model / "config.json").read_text())
        config |= {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
        (model / "config.json").write_text(json.dumps(config | {"sliding_window": 4096}))
        line = ["--model-path", model, "--tp-size", 1, "--max-running-requests", 7]
        keys = ["--api-key", KEY, "--target-args", f"--admin-api-key {ADMIN_KEY}"]
        with command("up", *line, *keys, "--draft", model, *ONE_CORE_EACH) as running:
            running.status = running.await_ready()
            yield running

    @staticmethod
    def call(method, url, key):
        return httpx.request(method, url, headers=auth_headers(key), trust_env=False, timeout=30)

    def test_its_flags_hold_and_it_has_speculated_under_a_long_window(self, up):
        assert self.call("GET", f"{up.url}/server_info", KEY).json()["max_running_requests"] == 7
        assert has_speculated(up.status)

    def test_only_the_admin_key_changes_things(self, up):
        with pytest.raises(UsageError, match="--admin-api-key"):
            Client(up.url, KEY).set({"mode": "off"})
        assert Client(up.url, KEY).tuning().mode == "auto"
        assert Client(up.url, admin_api_key=ADMIN_KEY).set({"mode": "off"}).mode == "off"
        for url in (up.url, up.status["drafters"][0]["url"]):
            flushes = (
                self.call("POST", f"{url}/flush_cache?timeout=9", k) for k in (KEY, ADMIN_KEY)
            )
            assert [reply.status_code for reply in flushes] == [401, 200]

    def test_neither_key_leaks(self, up):
        supervisor = psutil.Process(up.process.pid)
        urls = (up.url, up.status["drafters"][0]["url"])
        places = {
            **{u: self.call("GET", f"{u}/server_info", KEY).raise_for_status().text for u in urls},
            **{p.pid: " ".join(p.cmdline()) for p in (supervisor, *supervisor.children(True))},
            **{f: f.read_text(errors="replace") for f in up.home.rglob("*") if f.is_file()},
        }
        assert "--admin-api-key ***" in places[supervisor.pid]
        assert [place for place, text in places.items() if KEY in text or ADMIN_KEY in text] == []
