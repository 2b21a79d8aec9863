import json
import subprocess
import sys

import pytest

from spectre_cli.options.profile_files import built_in_profiles
from spectre_cli.options.settings import resolve_up
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import SPEC_VARIABLE
from tests.unit.deploy.described import SMOLLM2_135M


@pytest.fixture
def profile(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return str(tmp_path / "mine.toml")

    return write


def test_flags_win_over_the_environment_which_wins_over_the_file(profile, monkeypatch):
    path = profile("port = 1\ngamma = 2\nmode = 'off'")
    monkeypatch.setenv("SPECTRE_PORT", "2")
    monkeypatch.setenv("SPECTRE_GAMMA", "3")
    shown = resolve_up({"port": "3", "gamma": None}, path).shown()
    assert [tuple(shown[key].values()) for key in ("port", "gamma", "mode", "max_gamma")] == [
        (3, "flag"),
        (3, "SPECTRE_GAMMA"),
        ("off", f"profile {path}"),
        (16, "default"),
    ]


def test_a_port_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("SPECTRE_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("SPECTRE_DRAFT_PORT", "tcp://127.0.0.1:81")
    settings = resolve_up({}).settings
    assert (settings.port, settings.draft_port) == (30000, None)


def test_the_default_drafter_goes_only_with_the_default_target():
    assert resolve_up({}).settings.draft == ("HuggingFaceTB/SmolLM2-135M-Instruct",)
    assert resolve_up({"target": "Qwen3-32B"}).settings.draft == ("auto",)
    assert resolve_up({"draft_endpoint": ["localhost:9"]}).settings.draft == ()


@pytest.mark.parametrize("name", built_in_profiles())
def test_built_in_profiles_name_a_pair(name):
    resolved = resolve_up({}, name.upper())
    drafter = "no_draft" if resolved.settings.no_draft else "draft"
    assert resolved.sources["target"] == resolved.sources[drafter] == f"profile {name.upper()}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_is_read_as_people_save_it(profile, encoding):
    text = (
        "\r\nMode\xa0= 'Hybrid'\r\n\r\nMax-Model-Len = '512'\r\ntarget_cpus = '0-2, 5'\r\n"
        "draft_cpus = 3\r\nbranches = 'Off'\r\ntarget_args = \"--a 'b c'\"\r\n"
    )
    got = resolve_up({}, profile(text, encoding)).settings
    assert (got.mode, got.context_length, got.branches) == ("hybrid", 512, False)
    assert (got.target_cpus, got.draft_cpus, got.target_args) == (
        (0, 1, 2, 5),
        (3,),
        ("--a", "b c"),
    )


def test_a_path_in_a_profile_starts_at_its_folder(profile, tmp_path):
    (tmp_path / "key").touch()
    settings = resolve_up({}, profile("link_secret_file = 'key'")).settings
    assert settings.link_secret_file == str(tmp_path / "key")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 3", "no key 'gama'. Did you mean gamma?"),
        ("gamma = 'wide'", "gamma cannot be 'wide'. Use a whole number from 2 to 16"),
        ("port = true", "port cannot be True"),
        ("mode = 'hybird'", "Did you mean hybrid?"),
        ("compression_ratio = nan", "above 0"),
        ("target_gpus = '3-1'", "such as 0,1"),
        ("target_args = '--a \"b'", "quoted as in a shell"),
        ("api_key = 'two words'", "api_key cannot be that."),
        ("[server]\nport = 1", "no [sections]"),
        ("mode = off", "line 1"),
        ("port = 1\nPort = 2", "twice"),
        ("", "sets nothing"),
        ("version = 2", "reads version 1"),
        pytest.param("#" * 70000, "over 65536 bytes", id="huge"),
    ],
)
def test_a_mistake_names_the_file_and_the_remedy(profile, text, message):
    path = profile(text)
    with pytest.raises(UsageError) as caught:
        resolve_up({}, path)
    assert path in str(caught.value)
    assert message in str(caught.value)


# The command, with one more field in the target's spec and no other change.
WITH_A_NEW_SETTING = """
import os, shlex, sys
from typing import Annotated
from spectre_runtime import worker_spec
from spectre_runtime.setting_types import SPECULATION, Count, Setting

class TargetSpec(worker_spec.TargetSpec, frozen=True, kw_only=True, tag="target"):
    tree_width: Annotated[Count, Setting(SPECULATION, "N", "Branches of a tree")] = 2

worker_spec.TargetSpec = TargetSpec
from spectre_cli.app import app

for line in sys.argv[1:]:
    variable, *words = shlex.split(line)
    os.environ["SPECTRE_TREE_WIDTH"] = variable
    app(words, standalone_mode=False)
    print("===")
"""


def test_one_field_gives_a_flag_its_help_a_variable_a_profile_key_and_reaches_the_worker(
    model, profile, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "200")
    up = f"up {model(SMOLLM2_135M)} --no-draft --dry-run --json --assume-gpus 1xH100"
    path = profile("tree_width = 5")
    lines = [f"'' {up}", f"'' {up} --tree-width 3", f"4 {up}", f"'' {up} --profile {path}"]
    call = [sys.executable, "-c", WITH_A_NEW_SETTING, *lines, "'' up --help"]
    done = subprocess.run(call, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    *results, help_text, _ = done.stdout.split("===")
    workers = [json.loads(result)["plan"]["workers"][0] for result in results]
    specs = [json.loads(worker["command"]["variables"][SPEC_VARIABLE]) for worker in workers]
    assert [spec["tree_width"] for spec in specs] == [2, 3, 4, 5]
    assert "Branches of a tree. Default: 2." in help_text
