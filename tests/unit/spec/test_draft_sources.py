"""The pool of sources in the simulation, on recorded answers and made-up costs."""

import json
from functools import partial
from math import inf

import pytest

from benchmarks.simulation.hardware import TARGETS, cpu_pair, gpu_pair
from benchmarks.simulation.language import MadeUpDrafter, next_token, plain_answer
from benchmarks.simulation.network import TOKENIZER, Drafter
from benchmarks.simulation.replay import RECORDING, RecordedLanguage, decode_rate
from spectre_runtime.link.protocol.breaker import Breaker
from spectre_runtime.link.protocol.latency import DraftLatency
from spectre_runtime.link.protocol.target_end import TargetEnd
from spectre_runtime.spec import assembly
from spectre_runtime.spec.planner.plan import Estimate, Forecast
from spectre_runtime.spec.sources.base import DraftSource, Proposal
from spectre_runtime.tuning import Tuning

ANSWERS = json.loads(RECORDING.read_text())
EDITS = ANSWERS["edits"]


def replayed(device, rows=EDITS, at_once=1, frozen=False, **options):
    tuning = Tuning(**options.pop("tuning", {}))
    options |= {"language": RecordedLanguage(rows), "max_gamma": 16}
    on_gpu = device == "gpu"
    target = (
        gpu_pair(TARGETS["32B, TP1"], tuning, **options) if on_gpu else cpu_pair(tuning, **options)
    )
    if frozen:
        target.network.drafters[0].frozen_until = inf
    rate = decode_rate(target, rows, at_once)
    for request in target.finished:
        row = next(row for row in rows if row["prompt"] == request.tokens[: request.prompt_len])
        assert request.tokens[request.prompt_len :][: len(row["answer"])] == row["answer"]
    sources, totals = target.totals.sources.values(), target.totals
    assert sum(each.accepted for each in sources) == totals.accepted
    assert sum(each.drafted for each in sources) == totals.drafted
    return rate, totals


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_lookup_speeds_edits_up_and_spares_the_drafter(device):
    without, alone = replayed(device, shared=True, tuning={"lookup": False})
    rate, totals = replayed(device, shared=True)
    assert alone.sources["lookup"].drafted == 0
    assert min(source.accepted for source in totals.sources.values()) > 50
    assert totals.lookup_rounds > 5
    assert totals.draft_steps < 0.9 * alone.draft_steps
    assert rate > 1.05 * without


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("out", [{"drafts": False}, {"frozen": True}], ids=["absent", "frozen"])
def test_lookup_goes_on_with_no_drafter(device, out):
    plain, _ = replayed(device, tuning={"mode": "off"})
    rate, totals = replayed(device, **out)
    assert totals.sources["model"].accepted == 0
    assert rate > 1.5 * plain


def test_lookup_costs_a_gpu_nothing_where_little_repeats():
    options = {"rows": ANSWERS["mixed"], "at_once": 8, "drafts": False}
    assert (
        replayed("gpu", **options)[0]
        >= 0.99 * replayed("gpu", **options, tuning={"mode": "off"})[0]
    )


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_lookup_fills_the_rows_that_a_parallel_round_rolled_back(device):
    def share_with_drafts(lookup):
        _, totals = replayed(device, at_once=3, tuning={"mode": "parallel", "lookup": lookup})
        return totals.drafted_request_rounds / totals.request_rounds

    assert share_with_drafts(True) > share_with_drafts(False) + 0.08


@pytest.mark.parametrize("mode", ["hybrid", "off"])
def test_two_modes_never_look_up(mode):
    assert replayed("cpu", tuning={"mode": mode})[1].sources["lookup"].drafted == 0


class Instant(DraftSource):
    """It is always right, and costs nothing."""

    name = "toy"
    is_on = True

    def is_instant(self, tuning):
        return self.is_on

    def propose(self, request, most):
        most *= self.is_on
        return Proposal(plain_answer(request.tokens, most)[:most], [0.99] * most)


class Leading(Instant):
    """It must be asked, and states what its rounds would give."""

    def __init__(self, seconds):
        self.seconds = seconds

    def is_instant(self, tuning):
        return False

    def estimate(self, batch):
        forecast = Forecast("serial", 6, 6 * batch.size, self.seconds, 0.0)
        return Estimate("serial", 6, "toy", forecast, needs_tokens=True)


def pair_with(source, monkeypatch, make=cpu_pair):
    registered = assembly.draft_sources
    monkeypatch.setattr(assembly, "draft_sources", lambda *args: [*registered(*args), source])
    return make(Tuning(lookup=False), shared=True)


def test_an_instant_source_spares_the_drafter_while_it_is_on(monkeypatch):
    source = Instant()
    target = pair_with(source, monkeypatch)
    request = target.admit(20, 400)
    for _ in range(10):  # the drafter is asked until its steps have been timed
        target.round()
    steps = target.totals.draft_steps
    for _ in range(10):
        target.round()
    earned = target.totals.sources["toy"].accepted
    assert earned >= 80
    assert target.totals.draft_steps == steps
    source.is_on = False
    while target.running:
        target.round()
    assert target.totals.sources["toy"].accepted == earned
    assert target.totals.sources["model"].accepted > 100
    assert request.tokens[-1] == next_token(request.tokens[:-1])


@pytest.mark.parametrize("make", [cpu_pair, partial(gpu_pair, TARGETS["32B, TP1"])])
@pytest.mark.parametrize(("seconds", "lead"), [(0.001, "toy"), (100.0, "model")])
def test_the_source_with_the_best_estimate_leads(monkeypatch, make, seconds, lead):
    target = pair_with(Leading(seconds), monkeypatch, make)
    request = target.admit(20, 200)
    while target.running:
        target.round()
    assert [name for name, each in target.totals.sources.items() if each.accepted] == [lead]
    assert request.tokens[20:220] == plain_answer(request.tokens[:20], 200)[:200]


def test_a_drafter_joins_and_takes_over_from_one_that_leaves():
    target = cpu_pair(Tuning(mode="serial", lookup=False))
    pool, request = target.rounds.drafters, target.admit(20, 400)
    target.round()
    target.network.drafters.append(Drafter(MadeUpDrafter(0.8, lambda *_: 0.01)))
    end = TargetEnd("new", TOKENIZER, 50_000, Breaker(3, 32), DraftLatency({}), target.rounds.stats)
    assert pool.join(end) == 1
    target.round()
    pool.leave(0)
    accepted = target.totals.accepted
    for _ in range(20):
        target.round()
    assert list(end.requests) == [request.id]
    assert target.totals.accepted > accepted + 15
    assert (target.totals.missed_replies, list(pool.by_id)) == (0, [1])
