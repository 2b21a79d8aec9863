"""Kinds of round, and the modes that choose between them, with a drafter that errs."""

import time
from itertools import cycle, islice, product

import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.tuning import MODES
from tests.servers.conftest import TINY_DRAFTER_CONTEXT
from tests.servers.harness import at_once, eventually, token_ids_of
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.renewal import assert_renewal_drafts_as_a_fresh_sequence
from tests.servers.tiny_models import VOCABULARY

PROMPTS = random_prompts(12)


@pytest.fixture(scope="module")
def expected(tiny, tiny_target):
    answers = tiny.plainly(lambda: at_once(lambda prompt: tiny.tokens(prompt, 40), PROMPTS))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy(tiny_target, prompt, answer)
    return answers


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "off"])
def test_rollbacks_change_no_token(tiny, expected, mode):
    before, began = tiny.status().totals, time.time()
    with tiny.speculating(mode, gamma=5):
        assert tiny.tokens(PROMPTS[0], 40) == expected[0]
        assert at_once(lambda prompt: tiny.tokens(prompt, 40), PROMPTS) == expected
    status = tiny.status()
    after, now = status.totals, status.speculation
    assert after.accepted - before.accepted < after.drafted - before.drafted
    assert now.rollback_ratio > 0 and now.t_draft_ms and now.t_target_ms and now.accept_length
    assert now.measured_at > began
    tiny.await_empty_kv()


def test_hybrid_uses_both_kinds_and_reports_the_papers_threshold(tiny):
    before = tiny.status().totals.rounds
    with tiny.speculating("hybrid", gamma=3):
        tiny.tokens(PROMPTS[0], 200)
    status = tiny.status()
    assert all(status.totals.rounds[kind] > before[kind] for kind in ("ordinary", "parallel"))
    now = status.speculation
    repair = (now.gamma - 1) * now.t_draft_ms
    formula = repair * now.accept_length / ((now.t_target_ms + repair) * (now.accept_length - 1))
    assert now.r_star == pytest.approx(formula)


def test_settings_change_with_a_request_in_flight(tiny, tiny_target):
    before, chunks = tiny.status().totals, []
    with tiny.token_stream(PROMPTS[1], 4000) as stream:
        for gamma, mode in product((2, 8), MODES):
            tiny.set(mode=mode, gamma=gamma)
            # Chunks lag behind, so read past all that was decoded under the last setting.
            decoded = tiny.status().totals.tokens - before.tokens
            while len(token_ids_of(chunks)) < decoded:
                chunks.append(next(stream))
            chunks += islice(stream, 3)
    tiny.await_empty_kv()
    assert_greedy(tiny_target, PROMPTS[1], token_ids_of(chunks))
    after = tiny.status().totals
    assert all(after.rounds[kind] > before.rounds[kind] for kind in after.rounds)
    assert after.accepted > before.accepted


def test_the_warm_up_leaves_no_mode_change_in_the_log(tiny):
    first = tiny.command.await_ready()
    assert first["totals"]["accepted"] > 0
    assert [event for event in first["events"] if event["kind"] == "settings"] == []
    assert (first["speculation"]["mode"], first["speculation"]["reason"]) == ("auto", None)
    tiny.set(mode="off")
    tiny.set(mode="auto")
    assert [e.text for e in tiny.status().events if e.kind == "settings"][-1] == "mode=auto"


def test_a_wrong_setting_changes_nothing(tiny):
    before = tiny.client.tuning()
    with pytest.raises(UsageError, match="gamma 99 is out of range"):
        tiny.set(mode="serial", gamma=99)
    assert tiny.http.post("/spectre/settings", content=b"\xff[").status_code == 400
    assert tiny.client.tuning() == before


def test_auto_backs_off_from_a_drafter_that_never_agrees_and_comes_back(tiny):
    tiny.set(mode="auto", gamma=4)
    unguessable = {str(token): 100 for token in range(500, 540)}

    def backs_off():
        tiny.tokens(PROMPTS[0], 200, logit_bias=unguessable)
        return sum(done.gamma == 1 for done in tiny.status().recent_rounds[-100:]) >= 90

    # A plain round that the machine disturbed can make wider ones look cheap for a while.
    eventually(backs_off, "auto decodes plainly")
    assert tiny.status().state == "ready"  # an open breaker would give plain rounds too
    accepted = tiny.status().totals.accepted

    def speculates_again():
        return tiny.status().totals.accepted > accepted + 50

    # Slowed, so that drafting pays on any processor.
    with tiny.slowed(0.03), tiny.token_stream(PROMPTS[2], 1400):
        eventually(speculates_again, "auto speculates again", every_s=0.2)
    tiny.await_empty_kv()


def test_branches_are_ready_after_some_rollbacks(tiny, expected):
    tiny.set(mode="auto", branches=True)
    hits = tiny.status().totals.branch_hits
    cases = cycle(zip(PROMPTS, expected, strict=True))

    def hit():
        prompt, answer = next(cases)
        assert tiny.tokens(prompt, 40) == answer
        status = tiny.status()
        print(status.speculation, status.totals)  # shown on a failure
        return status.totals.branch_hits > hits

    # Not slowed: that adds time between passes, so `auto` would fill each pass with wide drafts.
    eventually(hit, "a rollback finds a branch ready")
    tiny.await_empty_kv()


def test_a_drafter_with_a_padded_vocabulary_changes_no_token(tiny, expected):
    assert len(tiny.drafter.tokens([VOCABULARY + 5, 200], 2)) == 2
    bad_frames = tiny.status().totals.bad_frames
    with tiny.speculating("ordinary"):
        assert tiny.tokens(PROMPTS[0], 40) == expected[0]
    assert tiny.status().totals.bad_frames == bad_frames


@pytest.mark.extended
def test_a_request_outgrows_the_drafters_context(tiny):
    prompt = random_prompts(1, length=TINY_DRAFTER_CONTEXT - 90)[0]
    expected = tiny.plainly(lambda: tiny.tokens(prompt, 130))
    for kind, compression in product(["parallel", "ordinary"], ["auto", "off"]):
        # So narrow that `auto` compresses only when it must: random models then agree no more.
        with tiny.speculating(kind, gamma=2, compression=compression):
            assert tiny.tokens(prompt, 130) == expected, (kind, compression)


def test_compression_shortens_only_long_prompts(tiny):
    def drafter_holds(length):
        stream = tiny.complete(random_prompts(1, length)[0], 400, {"ignore_eos": True}, stream=True)
        with stream:
            next(stream)
            held = eventually(lambda: tiny.status().drafters[0].draft_kv_tokens, "it drafts")
            compressed = tiny.status().drafters[0].compressed_requests
        tiny.await_empty_kv()
        return compressed, held

    tiny.await_empty_kv()
    tiny.set(mode="ordinary", compression="on")
    assert drafter_holds(300)[0] == 0
    compressed, held = drafter_holds(1300)
    assert compressed == 1
    assert held < 1300


def test_new_passages_take_the_place_of_the_old_in_the_drafters_kv(tiny, tiny_drafter):
    assert_renewal_drafts_as_a_fresh_sequence(tiny, tiny_drafter, length=150)
