"""What compression keeps, when `auto` uses it, and how the drafter prefills long prompts."""

from itertools import pairwise
from random import Random

import pytest

from benchmarks.simulation.hardware import TARGETS, cpu_pair, gpu_pair
from benchmarks.simulation.language import plain_answer
from spectre_runtime.estimators.costs import ContextDraftCosts
from spectre_runtime.link.protocol.compression import hidden_span, without
from spectre_runtime.link.protocol.passages import Passages
from spectre_runtime.link.protocol.request import RemoteRequest
from spectre_runtime.request import Request
from spectre_runtime.spec.planner.plan import Forecast
from spectre_runtime.spec.sources.remote.compression import CompressionPlanner
from spectre_runtime.tuning import Tuning

LARGE = TARGETS["32B, TP1"]


def text(length, seed=0):
    random = Random(seed)
    return [int(random.paretovariate(0.3)) % 5000 for _ in range(length)]


def kept_of(prompt, capacity=1 << 20, **settings):
    tuning = Tuning(**settings)
    middle = hidden_span(tuning, len(prompt), len(prompt), capacity, wanted=True)
    request = RemoteRequest(Request(1, list(prompt), len(prompt), 1 << 20), 0.0)
    request.hide(tuning, middle)
    spans = request.hidden_spans
    assert all(one.stop < other.start for one, other in pairwise(spans))
    assert len(middle) <= sum(map(len, spans)) < len(middle) + 16
    return without(prompt, spans)


def sent(target):
    """For each running request, whether its drafter holds it compressed."""
    requests = target.rounds.drafters.ends[0].requests
    return [requests[request.id].num_hidden > 0 for request in target.running]


def admit(target, *lengths, answer=2000):
    for length in lengths:
        target.admit(length, answer, LARGE.seconds(1, length, 0))


def run(target, rounds):
    for _ in range(rounds):
        target.round()


@pytest.mark.parametrize("place", [1500, 4003, 6900])
def test_the_passage_that_the_question_names_is_kept(place):
    passage, question = list(range(9000, 9060)), [7, 9002, 9003, 1, 9010, 2]
    document = text(8000)
    document[place:place] = passage
    prompt = document + question
    kept = kept_of(prompt)
    assert set(passage) < set(kept)
    assert (kept[:40], kept[-80:]) == (prompt[:40], prompt[-80:])
    assert 9059 not in kept_of(prompt, compression_keeps="ends")


def test_the_passages_follow_the_answer_and_then_stay():
    tokens, passage = text(8000), list(range(9000, 9060))
    tokens[4000:4060] = passage
    passages = Passages(tokens, range(400, 7600))
    before = without(tokens, passages.hidden_spans, 8000)
    tokens += passage[:8]
    assert passages.follow()
    after = without(tokens, passages.hidden_spans, 8000)
    assert 9059 not in before and set(passage) < set(after) and len(before) == len(after)
    tokens += passage[8:16]
    assert not passages.follow()


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel"])
def test_the_drafter_takes_in_new_passages_and_no_round_goes_without_drafts(mode):
    def serve(keeps):
        tuning = Tuning(mode=mode, compression="on", compression_keeps=keeps, lookup=False)
        target = gpu_pair(LARGE, tuning)
        prompt = text(4000)
        answer = plain_answer(prompt, 200)
        prompt[1000:1010], prompt[3000:3010] = answer[20:30], answer[150:160]
        target.admit_prompt(prompt, 200, prefill_s=0.1)
        model, seen = target.network.drafters[0].model, set()
        model.prefill_chunk, model.kept = 128, 1.0
        while target.running:
            target.round()
            for stream in next(
                iter(target.network.drafters[0].end.peers.values())
            ).streams.values():
                held, committed = stream.main.cache, stream.main.committed
                assert held.tokens[: held.length] == (committed + stream.main.drafts)[: held.length]
                seen |= set(held.tokens[:400]) & {answer[29], answer[159]}
        target.idle(1.0)
        assert not model.sequences
        return len(seen), target.totals

    (found, renewed), (_, usual) = serve("passages"), serve("ends")
    assert found == 2
    assert renewed.accepted >= 0.95 * usual.accepted > 0
    assert renewed.express_rounds == usual.express_rounds


def test_the_papers_rule_keeps_half_from_each_end():
    prompt = text(4000)
    assert kept_of(prompt, compression_keeps="ends") == prompt[:200] + prompt[-200:]


@pytest.mark.parametrize("capacity", [4, 30, 90, 300, 1 << 20])
@pytest.mark.parametrize("ratio", [0.001, 0.5, 0.99, 1.0])
@pytest.mark.parametrize("prompt", [text(1025), [0] * 3000, [(1 << 31) - 1, 5] * 700, text(100)])
def test_any_prompt_is_cut_to_fit(prompt, ratio, capacity):
    assert 0 < len(kept_of(prompt, capacity, compression_ratio=ratio)) <= capacity


def test_a_first_burst_is_compressed_before_any_round_is_timed():
    target = gpu_pair(LARGE, Tuning(lookup=False))
    admit(target, *[8192] * 24)
    assert sent(target) == [True] * 24


def test_only_prompts_whose_reading_costs_more_than_the_loss_are_compressed():
    planner = CompressionPlanner()
    requests = [RemoteRequest(Request(n, [], n, 1 << 20), 0.0) for n in (1500, 3000, 40_000)]
    for request in requests:
        planner.open(request)

    def forecast():
        tokens = sum(2.7 if request.wants_compression else 3.0 for request in requests)
        read = sum(request.prompt_len for request in requests if not request.wants_compression)
        return Forecast("serial", 4, tokens, 0.02, 1e-7 * read)

    planner.review(0, 3, forecast, lambda _: 0.0)
    assert [request.wants_compression for request in requests] == [False, False, True]


def test_a_running_request_is_compressed_as_the_batch_grows_and_restored_if_that_loses_too_much():
    target = gpu_pair(LARGE, Tuning(lookup=False))
    target.network.drafters[0].model.kept = 0.4
    admit(target, 4096)
    run(target, 20)
    assert sent(target) == [False]
    admit(target, *[4096] * 15)
    assert all(sent(target))
    run(target, 150)
    assert not any(sent(target))
    assert target.rounds.remote.conditions.agreement > 0.65
    assert target.totals.missed_replies == 0
    for request in target.running:
        assert request.tokens[4096:] == plain_answer(
            request.tokens[:4096], len(request.tokens) - 4096
        )


def test_a_request_that_is_about_to_end_is_not_sent_anew():
    target = gpu_pair(LARGE, Tuning(lookup=False))
    admit(target, 4096, answer=6)
    admit(target, *[4096] * 15)
    assert sent(target) == [False] + [True] * 15


def test_a_prompt_for_which_the_drafter_has_no_room_comes_back_compressed():
    target = cpu_pair(Tuning(mode="serial"))
    model = target.network.drafters[0].model
    model.kv_cap, model.seconds = 3000, lambda *_: 0.01
    target.admit(4000, 200)
    run(target, 50)
    assert (sent(target), target.totals.refusals) == ([True], 1)
    assert target.totals.accepted > 0


def test_timings_correct_the_cost_of_reading_that_a_drafter_states():
    costs = ContextDraftCosts({})
    costs.stated_kv_read = 9e-8
    for context in [8000, 800] * 8:
        costs.context, seconds = context, 0.002 + 32 * context * 3e-8
        costs.correct_kv_read(32, seconds)
        costs.observe(32, seconds)
    assert costs.kv_read == pytest.approx(3e-8, rel=0.1)


@pytest.mark.parametrize("mode", ["serial", "ordinary"])
@pytest.mark.parametrize("length", [1500, 30_000])
def test_no_round_waits_for_a_long_prompt(mode, length):
    target = gpu_pair(LARGE, Tuning(mode=mode, compression="off", lookup=False))
    model, seconds = target.network.drafters[0].model, target.totals.seconds
    model.seconds = lambda tokens, _: 0.002 + 6e-6 * tokens
    admit(target, *[100] * 4)
    run(target, 10)
    # It reaches the drafter with a round, as after a move from another drafter.
    target.rounds.tuning, tuning = Tuning(mode="off"), target.rounds.tuning
    request = target.admit(length, 2000)
    target.rounds.tuning = tuning
    for _ in range(40):
        before = seconds.wait
        target.round()
        assert seconds.wait - before < 3 * 0.002 + 0.0015  # three steps and the link
    assert target.rounds.drafters.ends[0].requests[request.id].is_prefilled
