import json
import re
import socket
from pathlib import Path

import pynvml
import pytest

from spectre_runtime.deploy.placement.assumed import assumed_node
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.units import GIB
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B

ROOT = Path(__file__).parents[3]
SETTINGS = UpSettings(target="unused")


@pytest.fixture
def pair(model, monkeypatch):
    """The pair's configs, on a machine with no tools whose driver must not be asked."""
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: pytest.fail("NVML was asked"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", "/absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return "--target", model(QWEN3_32B), "--draft", model(QWEN3_06B)


@pytest.mark.parametrize(
    ("text", "name", "gib"),
    [
        ("2xH100", "2xH100", 79.6),
        ("1Xh200", "1xH200", 140.4),
        ("8xb200", "8xB200", 179.1),
        (" 4 × A100 ", "4xA100", 80),
        ("2xl40s", "2xL40S", 45),
        ("4x4090", "4x4090", 24),
        ("4xRTX 4090", "4x4090", 24),
        ("3x48GiB", "3x48GiB", 48),
        ("1x22.5gb", "1x22.5GiB", 22.5),
    ],
)
def test_names_and_sizes_are_understood(text, name, gib):
    node = assumed_node(text, SETTINGS)
    assert (node.assumed, len(node.gpus)) == (name, int(name[0]))
    assert node.gpus[-1].total / GIB == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "as in 2xH100"),
        ("H100", "as in 2xH100"),
        ("2x", "as in 2xH100"),
        ("-1xH100", "as in 2xH100"),
        ("0xH100", "count from 1"),
        ("9999xH100", "count from 1"),
        ("2xH1000", "H100, H200, B200, A100, L40S, 4090, or a size"),
        ("2x48", "not known by name"),
        ("2x0GiB", "size from 1GiB"),
    ],
)
@pytest.mark.parametrize("command", [("up", "--dry-run"), ("doctor", "--quick")])
def test_a_wrong_description_gets_one_line(spectre, command, text, message):
    code, out, errors = spectre(*command, f"--assume-gpus={text}")
    assert (code, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ((), "Add --dry-run"),
        (("--detach",), "Add --dry-run"),
        (("--dry-run", "--device", "cpu"), "cpu"),
    ],
)
def test_it_starts_nothing(spectre, pair, more, message):
    code, out, errors = spectre("up", *pair, "--assume-gpus", "2xH100", *more)
    assert (code, out) == (2, "")
    assert message in errors


def test_a_dry_run_needs_nothing_of_this_machine(spectre, pair, port, tmp_path):
    call = ("up", *pair, "--dry-run", "--assume-gpus", "2xh100", "--port", port)
    with socket.create_server(("127.0.0.1", port)):
        code, out, _ = spectre(*call, "--target-cpus", "900-903")
        plan = json.loads(spectre(*call, "--json")[1])["plan"]
    assert code == 0
    assert "Placement, on assumed GPUs (2xH100)" in out
    assert "taskset -c 900,901,902,903" in out
    assert plan["assumed_gpus"] == "2xH100"
    masks = [w["command"]["variables"]["CUDA_VISIBLE_DEVICES"] for w in plan["workers"]]
    assert masks == ["0,1", "1"]
    assert plan["workers"][1]["url"].endswith(f":{port + 1}")
    assert not (tmp_path / "home").exists()


def test_a_pair_that_would_not_fit_says_that_the_gpus_are_assumed(spectre, pair):
    code, _, errors = spectre("up", *pair, "--dry-run", "--assume-gpus", "1x4090")
    assert code == 1
    assert "do not fit" in errors
    assert "assumed: 1x4090" in errors


def findings(spectre, *arguments):
    code, out, _ = spectre("doctor", "--quick", "--json", *arguments)
    return code, [(f["verdict"], f["check"], f["text"]) for f in json.loads(out)["findings"]]


def test_doctor_judges_the_assumed_gpus(spectre, pair):
    code, found = findings(spectre, *pair, "--assume-gpus", "1xH100")
    assert (code, {verdict for verdict, _, _ in found}) == (0, {"ok"})
    assert any(check == "gpu" and "Assumed: 1xH100" in text for _, check, text in found)
    assert findings(spectre, *pair, "--assume-gpus", "1x48GiB")[0] == 1


def test_doctor_names_a_flag_that_would_be_refused(spectre, pair):
    code, found = findings(
        spectre, *pair, "--assume-gpus", "2xH100", "--target-args=--enable-mixed-chunk"
    )
    ((_, check, text),) = (finding for finding in found if finding[0] == "failed")
    assert (code, check) == (1, "arguments")
    assert "mixed chunks" in text


def test_the_manuals_table_is_what_placement_gives(plan):
    rows = re.findall(r"^\| `(\d+x\w+)` \|(.+)\|$", (ROOT / "docs/serving.md").read_text(), re.M)
    assert len(rows) > 5
    for gpus, row in rows:
        target, drafter = (w.placement for w in plan(assumed_node(gpus, SETTINGS)).workers)
        places = [",".join(gpu.label for gpu in place.gpus) for place in (target, drafter)]
        tokens = target.kv_tokens, target.capacity.plain_kv_tokens
        expected = [*places, *(f"{round(each, -3):,}" for each in tokens)]
        assert [cell.strip() for cell in row.split("|")][:4] == expected, gpus
