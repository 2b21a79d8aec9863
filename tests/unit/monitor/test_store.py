import json
import math

import msgspec
import pytest

from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.saved_costs import store
from spectre_runtime.telemetry.saved_costs.measurements import Costs, SweepPoint

COSTS = Costs(verify_ms={1: 200.0, 4: 240.0}, draft_ms={1: 20.0}, agreement=0.8)
TIMES = {"round_ms": 201.0, "t_target_ms": 200.0, "wait_ms": 0.0, "prefill_ms_per_token": 9.0}
SWEEP = [
    SweepPoint(context=0, prompt_tokens=40, batch=1, gamma=1, rounds=6, verified_tokens=1, **TIMES)
]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECTRE_HOME", str(tmp_path))


def edit(key, **changes):
    path = store.store_path(key)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_costs_come_back_for_the_same_setup_only(tmp_path):
    store.save_costs("a/b", COSTS)
    assert store.load_costs("a/b") == COSTS
    assert store.load_costs("other") is None
    assert [path.name for path in (tmp_path / "measurements").iterdir()] == ["a%2Fb.json"]


def test_without_a_home_files_go_to_the_xdg_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("SPECTRE_HOME")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.store_path("key") == tmp_path / "spectre/measurements/key.json"


def test_saving_costs_keeps_the_sweep():
    store.save_profile("key", COSTS, SWEEP)
    store.save_costs("key", Costs(verify_ms={1: 5.0}))
    assert store.load("key").sweep == SWEEP
    assert store.load_costs("key").verify_ms == {1: 5.0}


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"version": 1}'])
def test_a_damaged_file_is_ignored_then_replaced(content):
    store.save_costs("key", COSTS)
    store.store_path("key").write_bytes(content)
    assert store.load_costs("key") is None
    store.save_costs("key", COSTS)
    assert store.load_costs("key") == COSTS


@pytest.mark.parametrize("costs", [{"verify_ms": {}}, {"verify_ms": {"1": 0}}])
def test_impossible_costs_are_ignored(costs):
    store.save_costs("key", COSTS)
    edit("key", costs=costs)
    assert store.load_costs("key") is None


def test_a_newer_file_is_ignored_and_kept():
    store.save_costs("key", COSTS)
    edit("key", version=store.STORE_VERSION + 1)
    newer = store.store_path("key").read_bytes()
    store.save_costs("key", COSTS)
    assert store.load_costs("key") is None
    assert store.store_path("key").read_bytes() == newer


def test_an_unwritable_store_fails_a_profile_but_not_a_start(tmp_path, caplog):
    (tmp_path / "measurements").write_text("a file in the folder's place")
    store.save_costs("key", COSTS)
    assert "Cannot save" in caplog.text
    with pytest.raises(SpectreError, match="SPECTRE_HOME"):
        store.save_profile("key", COSTS, SWEEP)


@pytest.mark.parametrize(
    "costs",
    [
        *({"verify_ms": {"1": ms}} for ms in (5e-324, 1e-9, -1, 1e308, math.nan, math.inf)),
        *({"verify_ms": {"1": 9}, "draft_ms": {"1": ms}} for ms in (5e-324, -1, 1e308, math.nan)),
        {"verify_ms": {"1": 9, str(10**18): 9}},
        {"verify_ms": {"1": 258, "4": 30}},
        {"verify_ms": {"1": 30, "2": 258}},
        {"verify_ms": {"1": 9}, "agreement": math.nan},
    ],
    ids=lambda costs: json.dumps(costs)[:60],
)
def test_absurd_costs_are_neither_read_nor_saved(costs, caplog):
    store.save_costs("key", COSTS)
    store.save_costs("key", msgspec.convert(costs, Costs, str_keys=True))
    assert "not saved" in caplog.text
    assert store.load_costs("key") == COSTS
    edit("key", costs=costs)
    assert store.load_costs("key") is None


def test_a_pass_that_loses_its_graph_may_cost_many_times_more():
    costs = Costs(verify_ms={1: 1.0, 2: 1.0, 256: 2.5, 384: 40.0})
    store.save_costs("key", costs)
    assert store.load_costs("key") == costs
