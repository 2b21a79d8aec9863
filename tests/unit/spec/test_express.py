"""Express rounds, with both ends joined in memory."""

from unittest.mock import patch

import pytest

from benchmarks.simulation.hardware import TARGETS, gpu_pair
from benchmarks.simulation.language import VOCABULARY
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import (
    Accepted,
    ExpressDrafts,
    Hello,
    Order,
    Release,
    StandBy,
    Sync,
    Update,
)
from spectre_runtime.telemetry.snapshot import Totals
from spectre_runtime.tuning import Tuning
from tests.unit.link.test_drafter_end import asking, drafter, tell, work

MODEL = TARGETS["32B, TP1"]
STAND_BY = StandBy(2, [7], [5], 3, 0.0, Order().odds)


def rounds_of(tuning, express, batch, rounds=60):
    target = gpu_pair(MODEL, tuning, shared=True, express=express)
    target.throughput(batch, 50, rounds)
    return target


@pytest.mark.parametrize("batch", [1, 5])
def test_they_gain_the_same_tokens_from_the_same_steps(batch):
    usual, express = (rounds_of(Tuning(mode="serial"), on, batch).totals for on in (False, True))
    assert (usual.express_rounds, express.express_rounds) == (0, 79)
    assert express.accepted == usual.accepted > 0
    assert express.rollbacks == pytest.approx(usual.rollbacks, abs=batch)
    assert express.draft_steps == pytest.approx(usual.draft_steps, abs=3)
    assert express.resyncs == express.stale_replies == 0


def test_they_stop_at_unlikely_drafts_as_other_rounds_do():
    totals = rounds_of(Tuning(), True, 1, rounds=300).totals
    assert totals.express_rounds > 350
    assert totals.drafted < 6 * totals.rounds["serial"]
    # A step for drafts that no round verified would mean that the two rules disagree.
    assert totals.draft_steps <= totals.drafted + 16


def with_arrivals(express, batch, prompt=50, shared=False, rounds=40, answer=None):
    """A request is prefilled before every second round."""
    target = gpu_pair(MODEL, Tuning(mode="serial"), shared=shared, express=express)
    target.throughput(batch, 50, 3)
    before = target.totals + Totals()
    for number in range(rounds):
        if number % 2:
            target.admit(prompt, answer or 1000, prefill_s=0.02)
        target.round()
    return target.totals - before


@pytest.mark.parametrize("batch", [1, 128])
def test_a_round_after_a_prefill_is_express_and_drafts_for_the_new_request_too(batch):
    usual, express = (with_arrivals(on, batch, rounds=12) for on in (False, True))
    assert express.express_rounds == 12
    assert express.accepted == usual.accepted > 0
    assert express.resyncs == express.missed_replies == 0


def test_requests_that_end_do_not_stop_them():
    totals = with_arrivals(True, 4, answer=9)
    assert (totals.express_rounds, totals.resyncs) == (40, 0)


def test_a_prompt_that_the_drafter_still_reads_goes_without_and_holds_nobody_up():
    totals = with_arrivals(True, 4, prompt=30_000, rounds=8)
    assert (totals.express_rounds, totals.resyncs) == (8, 0)
    assert 4 * 8 <= totals.drafted_request_rounds < totals.request_rounds


def test_on_a_shared_device_the_target_waits_for_the_drafters_prefill():
    totals = with_arrivals(True, 4, shared=True)
    assert totals.express_rounds == 20
    assert totals.drafted_request_rounds == totals.request_rounds


def test_they_need_neither_a_prepared_pass_nor_a_batch_that_all_speculates():
    target = rounds_of(Tuning(mode="serial"), True, 2, rounds=3)
    target.idle(0.1)
    rounds, before = target.rounds, target.totals.express_rounds
    planned = rounds.prepare([None, *target.running])
    rounds.ask(planned, settle=lambda: None)
    rounds.collect(planned)
    assert target.totals.express_rounds == before + 1
    assert list(map(len, planned.drafts)) == [0, 3, 3]


def test_lookup_is_not_searched_for_every_request_where_it_gains_nothing():
    target = rounds_of(Tuning(mode="serial"), True, 64, rounds=3)
    lookup = target.rounds.sources["lookup"]
    with patch.object(lookup, "propose", wraps=lookup.propose) as propose:
        target.round()
    assert 0 < propose.call_count <= 16


def ready_drafter():
    end, _ = drafter(b"a", express=True)
    tell(end, b"a", asking(1, 7))
    ((_, reply),) = work(end)
    tell(end, b"a", STAND_BY)
    work(end)
    return end, reply.drafts[0].chains[0].tokens


def test_the_sync_that_follows_finds_its_drafts_made():
    end, drafts = ready_drafter()
    (express,) = tell(end, b"a", Accepted(2, [2], [99]))
    (reply,) = tell(end, b"a", Sync(2, [Update(7, 5, [drafts[0], 99], 3)], Order(wait=True)))
    assert [reply.drafts[0].chains[0].tokens] == express.drafts
    assert (reply.drafts[0].base, reply.work.rollbacks) == (7, 1)


def test_a_sync_that_contradicts_the_outcome_starts_the_request_afresh():
    end, drafts = ready_drafter()
    tell(end, b"a", Accepted(2, [2], [99]))
    (reply,) = tell(end, b"a", Sync(2, [Update(7, 5, [drafts[0], 98], 3)], Order(wait=True)))
    assert reply.unknown == [7]


@pytest.mark.parametrize(
    "messages",
    [
        [Accepted(3, [1], [99])],
        [Accepted(2, [5], [99])],
        [Accepted(2, [1, 1], [99, 99])],
        [Accepted(2, [1], [])],
        [Release([7]), Accepted(2, [1], [99])],
    ],
)
def test_an_outcome_that_does_not_fit_is_ignored(messages):
    end, _ = ready_drafter()
    assert [reply for message in messages for reply in tell(end, b"a", message)] == []


@pytest.mark.parametrize("drafts", [[[VOCABULARY]], [[1], [1]], [[1, 2, 3, 4]]])
def test_express_drafts_that_do_not_fit_are_not_verified(drafts):
    target = rounds_of(Tuning(mode="serial"), True, 1, rounds=3)
    link, before = target.network, target.totals.express_rounds
    receive = link.receive

    def tampered(index, frame):
        message = wire.decode_for_target(frame)
        if isinstance(message, ExpressDrafts):
            message.drafts = drafts
        return index, wire.encode(message)

    link.receive = lambda timeout: [tampered(*arrival) for arrival in receive(timeout)]
    drafted = target.totals.drafted
    for _ in range(5):
        target.round()
    assert target.totals.express_rounds == before
    assert (target.totals.drafted - drafted, target.totals.missed_replies) == (15, 0)


def test_a_burst_that_the_floor_cut_short_is_not_continued_during_the_targets_pass():
    end, _ = ready_drafter()
    tell(end, b"a", StandBy(2, [7], [5], 3, 0.9, (0.5,) * 10))
    (express,) = tell(end, b"a", Accepted(2, [1], [99]))
    assert len(express.drafts[0]) == 1
    assert end.step(10, may_branch=True) == 0


def test_a_burst_for_one_target_does_not_go_before_the_drafts_that_another_waits_for():
    end, drafts = ready_drafter()
    tell(end, b"b", Hello("same", VOCABULARY, 0, []))
    tell(end, b"b", asking(1, 1))
    assert tell(end, b"a", Accepted(2, [2], [99])) == []
    tell(end, b"a", Sync(2, [Update(7, 5, [drafts[0], 99], 3)], Order(wait=True)))
    replies = dict(work(end))
    assert [len(replies[target].drafts[0].chains[0].tokens) for target in (b"a", b"b")] == [3, 3]
    assert {sequences for sequences, _ in replies[b"a"].work.steps} == {2}


def test_the_smallest_floor_that_decodes_is_served():
    end, _ = drafter(b"a", express=True)
    tell(end, b"a", asking(1, 7, 8))
    work(end)
    tell(end, b"a", StandBy(2, [7, 8], [5, 5], 3, 5e-324, Order().odds))
    (express,) = tell(end, b"a", Accepted(2, [1, 1], [99, 99]))
    assert list(map(len, express.drafts)) == [3, 3]
