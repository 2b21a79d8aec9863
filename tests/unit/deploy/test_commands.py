import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pytest
import typer

from spectre_cli.app import app
from spectre_cli.deployment.connect import base_url
from spectre_cli.reports.printing import plain_text
from spectre_runtime.deploy.settings import DrafterSettings, UpSettings
from tests.unit.deploy.described import SMOLLM2_135M

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("up --gamma 1", 2, "from 2 to 16"),
        ("up --gamma 9 --max-gamma 8", 2, "larger --max-gamma"),
        ("up --profile qwen-32b", 2, "Did you mean qwen3-32b?"),
        ("drafter", 2, "--model"),
        ("drafter --model gpt2 --listen tcp://*:5", 2, "unencrypted"),
        ("set gamma", 2, "NAME=VALUE"),
        ("set mode=fast", 2, "cannot be 'fast'"),
        ("status", 1, "No deployment runs"),
        ("status --url ftp://x", 2, "not a URL"),
        ("logs", 1, "No deployment runs"),
    ],
)
def test_a_mistake_gets_one_line(spectre, arguments, code, message):
    got, out, errors = spectre(*arguments.split())
    assert (got, out, errors.count("\n")) == (code, "", 1)
    assert message in errors


def test_a_dry_run_shows_sources_and_commands_and_starts_nothing(
    spectre, model, port, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPECTRE_API_KEY", "hunter2")
    small = model(SMOLLM2_135M)
    call = (
        "up",
        "--target",
        small,
        "--draft",
        small,
        "--port",
        port,
        "--device",
        "cpu",
        "--dry-run",
    )
    code, out, _ = spectre(
        *call, "--max-model-len", 512, "--served-model-name", "[red]\x1b[2J $(x)"
    )
    assert code == 0
    assert re.search(r"context_length +512 +flag", out)
    assert re.search(r'api_key +"<redacted>" +SPECTRE_API_KEY', out)
    assert r"--served-model-name '[red]\x1b[2J $(x)'" in out
    assert "hunter2" not in out
    assert not (tmp_path / "home").exists()
    plan = json.loads(spectre(*call, "--json", "--tensor-parallel-size", 1)[1])
    assert plan["settings"]["tp"] == {"value": 1, "source": "flag"}


def test_a_shown_profile_can_be_saved_and_used(spectre):
    assert tomllib.loads(spectre("profiles", "qwen3-235b")[1])["tp"] == 8


@pytest.mark.parametrize(("command", "kind"), [("up", UpSettings), ("drafter", DrafterSettings)])
def test_every_setting_has_a_flag_a_true_default_and_a_line_in_the_manual(command, kind):
    helps = {
        option.name: option.help for option in typer.main.get_command(app).commands[command].params
    }
    manual = (ROOT / "docs/reference.md").read_text()
    for field in msgspec.structs.fields(kind):
        assert f"`--{field.name.replace('_', '-')}`" in manual
        if type(field.default) in (int, float, str):
            assert helps[field.name].endswith(f"Default: {field.default}.")
        else:
            assert helps[field.name]


def test_help_imports_nothing_heavy():
    call = [sys.executable, "-X", "importtime", "-m", "spectre_cli", "--help"]
    done = subprocess.run(call, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "sglang", "transformers", "textual", "huggingface_hub", "httpx"}


def test_pasted_urls_are_understood():
    assert base_url("localhost:30000") == base_url("http://localhost:30000/v1/")


def test_control_characters_are_spelled_out():
    assert plain_text("γ\x1b]0;x\x07\n\u202e") == r"γ\x1b]0;x\x07\n\u202e"
