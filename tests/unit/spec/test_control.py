import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.estimators.acceptance import Acceptance, RequestAcceptance
from spectre_runtime.link.protocol.breaker import Breaker
from spectre_runtime.link.protocol.compression import SHORT_PROMPT, hidden_span
from spectre_runtime.link.protocol.priority import Priority, has_time_for_branches
from spectre_runtime.tuning import Tuning


def test_the_breaker_opens_after_c_max_misses_in_a_row_and_probes_after_h_rounds():
    breaker = Breaker(most_misses=3, open_rounds=4)
    for event in (breaker.missed, breaker.missed, breaker.replied, breaker.missed, breaker.missed):
        event()
    assert breaker.state == "closed"
    breaker.missed()
    breaker.replied()
    states = []
    for _ in range(4):
        states.append(breaker.state)
        breaker.end_round()
    assert [*states, breaker.state] == ["open"] * 4 + ["half_open"]
    breaker.missed()
    assert (breaker.state, breaker.rounds_left) == ("open", 8)
    breaker.allow_probe()
    breaker.replied()
    assert (breaker.state, breaker.misses) == ("closed", 0)


def test_native_work_gets_a_turn_after_k_draft_steps():
    priority = Priority(native_every=10)
    priority.drafted(6)
    assert priority.draft_steps_allowed() == 4
    priority.drafted(4)
    assert priority.draft_steps_allowed() == 0
    priority.native_had_its_turn()
    assert priority.draft_steps_allowed() == 10


@pytest.mark.parametrize(
    ("native_requests", "draft_share", "allowed"),
    [(0, 1.0, True), (2, 0.4, True), (2, 0.7, False), (5, 0.1, False)],
)
def test_branches_give_way_to_native_traffic(native_requests, draft_share, allowed):
    assert has_time_for_branches(native_requests, draft_share) == allowed


@pytest.mark.parametrize(
    ("setting", "prompt", "capacity", "critical", "hidden"),
    [
        ("on", 4000, 8000, False, range(200, 3800)),
        ("auto", 4000, 8000, True, range(200, 3800)),
        ("auto", 4000, 8000, False, range(0)),
        ("off", 4000, 8000, True, range(0)),
        ("on", SHORT_PROMPT, 8000, True, range(0)),
        ("auto", 4000, 2000, False, range(500, 3500)),
        ("off", 4000, 2000, False, None),
    ],
)
def test_what_compression_hides(setting, prompt, capacity, critical, hidden):
    assert hidden_span(Tuning(compression=setting), prompt, prompt, capacity, critical) == hidden


def test_settings_are_taken_as_typed():
    changed = Tuning().changed({"mode": " OFF", "gamma": "3", "branches": "off"}, max_gamma=8)
    assert changed == Tuning(mode="off", gamma=3, branches=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gamma": "1"}, "Use 2 to 8"),
        ({"gamma": "four"}, "a whole number"),
        ({"mode": "fast"}, "one of auto"),
        ({"compression_ratio": "nan"}, "above 0"),
        ({"speed": 1}, "no setting 'speed'"),
    ],
)
def test_a_wrong_setting_names_the_remedy(changes, message):
    with pytest.raises(UsageError, match=message):
        Tuning().changed(changes, max_gamma=8)


def test_a_drafter_that_is_skipped_on_easy_text_is_not_judged_on_hard_text_alone():
    asked_always, skipped = Acceptance(), Acceptance()
    for _ in range(100):
        for acceptance in (asked_always, skipped):
            acceptance.score(RequestAcceptance(), [9, 3], matched=1)
        asked_always.score(RequestAcceptance(), [9] * 6, matched=6)
        skipped.credit_skipped(6)
        for acceptance in (asked_always, skipped):
            acceptance.end_round()
    assert skipped.agreement == pytest.approx(asked_always.agreement, abs=0.02)
