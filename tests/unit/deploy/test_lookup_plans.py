"""Lookup's switch and the default --max-gamma, from the command line to the workers' specs."""

import msgspec
import pytest

from spectre_cli.options.settings import resolve_drafter, resolve_up
from spectre_cli.reports.plan import speculation_lines
from spectre_runtime.deploy.placement.assumed import assumed_node
from spectre_runtime.deploy.planning.planner import plan_drafter, plan_up
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.errors import SpectreError
from spectre_runtime.worker_spec import SPEC_VARIABLE, TargetSpec
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, SMOLLM2_135M, gpu_node, node


def spec(made):
    return msgspec.json.decode(made.front.command.variables[SPEC_VARIABLE], type=TargetSpec)


def lines(made):
    return "\n".join(speculation_lines(made))


def test_lookup_is_on_unless_a_profile_a_variable_or_a_flag_says_otherwise(tmp_path, monkeypatch):
    def is_on(flags, profile=None):
        return resolve_up(flags, profile).settings.tuning().lookup

    profile = tmp_path / "mine.toml"
    profile.write_text("lookup = false\n")
    assert is_on({})
    assert not is_on({}, str(profile))
    monkeypatch.setenv("SPECTRE_LOOKUP", "off")
    assert not is_on({})
    assert is_on({"lookup": True}, str(profile))


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "on, in at most 48 MiB"),
        ({"lookup": False}, "lookup     off"),
        ({"mode": "hybrid"}, "not used in mode hybrid"),
        ({"drafts": (), "no_draft": True}, "the only draft source"),
    ],
)
def test_the_plan_says_whether_lookup_drafts(plan, settings, said):
    made = plan(node(), SMOLLM2_135M, **{"drafts": [SMOLLM2_135M]} | settings)
    assert said in lines(made)
    assert spec(made).tuning.lookup == settings.get("lookup", True)
    assert spec(made).max_gamma == 16


def test_a_gpu_with_room_gets_16_within_sglangs_reserve(plan):
    wide, narrow = plan(gpu_node(2, 141)), plan(gpu_node(2, 141), max_gamma=8)
    assert (spec(wide).max_gamma, spec(narrow).max_gamma) == (16, 8)
    assert wide.front.placement.kv_tokens == narrow.front.placement.kv_tokens
    assert "short" not in lines(wide) + lines(narrow)


@pytest.mark.parametrize("gpus", ["1xA100", "2xL40S"])  # 16 would cost KV, or graphs
def test_a_tight_gpu_gets_8_unless_the_user_chose(plan, gpus):
    tight = assumed_node(gpus, UpSettings(target="any"))
    assert spec(plan(tight)).max_gamma == 8
    assert "GPU memory is short" in lines(plan(tight))
    assert spec(plan(tight, max_gamma=16)).max_gamma == 16
    assert spec(plan(tight, gamma=12)).max_gamma >= 12


def test_models_that_fit_only_with_8_start_by_default(plan):
    full = assumed_node("4x4090", UpSettings(target="any"))
    assert spec(plan(full)).max_gamma == 8
    with pytest.raises(SpectreError, match="lower --max-gamma"):
        plan(full, max_gamma=16)


@pytest.mark.parametrize("machine", [node(memory_gib=512), gpu_node(1), gpu_node(2, 141)])
def test_the_default_finds_the_costs_saved_when_it_was_8(model, port, machine):
    pair = {"target": model(QWEN3_32B), "draft": (model(QWEN3_06B),), "port": port}
    default, eight, sixteen = (
        plan_up(UpSettings(**pair, max_gamma=n), machine).plan.setup_key for n in (None, 8, 16)
    )
    assert default == eight != sixteen


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_gpu_plan_shows_the_kv_size_that_the_user_set(plan, gpus):
    flag = "--max-total-tokens"
    made = plan(gpu_node(gpus), target_args=(flag, "5000"), draft_args=(flag, "3000"))
    assert [worker.placement.kv_tokens for worker in made.workers] == [5000, 3000]
    assert "KV for 5,000 tokens" in made.front.placement.describe()
    assert made.warnings == ()
    assert "room for" in plan(gpu_node(gpus), target_args=(flag, "900000")).warnings[0]


def test_a_drafter_takes_a_hang_timeout(model, port):
    flags = {
        "model": model(SMOLLM2_135M),
        "port": port,
        "listen": f"ipc:///tmp/spectre-{port}.sock",
    }
    settings = resolve_drafter(flags | {"hang_timeout": "7"}, None).settings
    assert plan_drafter(settings, node()).plan.hang_timeout == 7
