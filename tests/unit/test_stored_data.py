"""What a release stored opens whole. Each folder in tests/stored was written by that commit."""

import json
import shutil
import tomllib
from pathlib import Path

import msgspec
import pytest

from spectre_cli.options.settings import resolve_up
from spectre_cli.reports.bench import print_bench
from spectre_cli.reports.profile import print_profile
from spectre_runtime.measure.bench.plan import BenchResult
from spectre_runtime.measure.profile.run import ProfileResult
from spectre_runtime.telemetry.recording import Recording
from spectre_runtime.telemetry.saved_costs import store

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["2413565", "0b48361"])
def release(request):
    return STORED / request.param


def assert_holds(opened, written, path="$"):
    """Today's types may have more fields, but no written value is lost or changed."""
    if isinstance(written, dict):
        assert written.keys() <= opened.keys(), path
        for key, value in written.items():
            assert_holds(opened[key], value, f"{path}.{key}")
    elif isinstance(written, list):
        for number, both in enumerate(zip(opened, written, strict=True)):
            assert_holds(*both, f"{path}[{number}]")
    else:
        assert opened == written, path


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def opened_whole(file, shape):
    opened = msgspec.json.decode(file.read_bytes(), type=shape)
    assert_holds(as_json(opened), json.loads(file.read_bytes()))
    return opened


def test_a_recording(release):
    _header, *lines = map(json.loads, (release / "recording.jsonl").read_bytes().splitlines())
    assert lines[0]["recent_rounds"]
    assert_holds(as_json(list(Recording(release / "recording.jsonl"))), lines)


def test_a_bench_result(release, capsys):
    print_bench(result := opened_whole(release / "bench.json", BenchResult))
    assert f"{result.cells[1].tokens_per_s:.2f}" in capsys.readouterr().out


def test_a_profile_result(release, capsys):
    print_profile(result := opened_whole(release / "profile.json", ProfileResult))
    assert f"{result.predictions[0].best.tokens_per_s:.2f}" in capsys.readouterr().out


def test_saved_costs(release, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECTRE_HOME", str(tmp_path))
    saved = json.loads((release / "costs.json").read_bytes())
    assert saved["sweep"]
    (path := store.store_path(saved["setup_key"])).parent.mkdir()
    shutil.copy(release / "costs.json", path)
    assert_holds(as_json(store.load(saved["setup_key"])), saved)


@pytest.mark.parametrize("file", sorted(STORED.glob("*/profiles/*.toml")), ids=lambda f: f.stem)
def test_every_value_of_a_toml_profile_is_used(file):
    written = tomllib.loads(file.read_text())
    del written["version"], written["description"]
    settings = as_json(resolve_up({}, str(file)).settings)
    for key, value in written.items():
        assert settings[key] in (value, [value]), key
