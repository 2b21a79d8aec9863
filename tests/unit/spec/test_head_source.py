"""The planner with a head, in the simulation."""

import json

import pytest

from benchmarks.simulation.hardware import TARGETS, cpu_pair, gpu_head, gpu_pair
from benchmarks.simulation.language import MadeUpHead, plain_answer
from benchmarks.simulation.replay import RECORDING, RecordedLanguage, decode_rate
from spectre_runtime.spec.console import answer
from spectre_runtime.spec.planner.plan import Selection
from spectre_runtime.tuning import Tuning

GPU = TARGETS["32B, TP1"]
EDITS = json.loads(RECORDING.read_text())["edits"]


def on_gpu(head=None, drafts=False, **tuning):
    return gpu_pair(GPU, Tuning(**tuning), drafts=drafts, head=head or gpu_head())


def accepted(target):
    return {name: each.accepted for name, each in target.totals.sources.items()}


def test_its_depth_falls_as_the_batch_grows():
    def depth(batch):
        target = on_gpu(lookup=False)
        target.throughput(batch, 64, 45)
        return target.rounds.latest.depth

    assert depth(1) == 5
    assert 0 < depth(64) < 4
    assert depth(512) == 0


@pytest.mark.parametrize(
    "source", [{"drafts": False, "head": gpu_head()}, {}], ids=["head", "model"]
)
@pytest.mark.parametrize(("batch", "width"), [(4, 3), (6, 2), (7, 1)])
def test_auto_plans_no_pass_beyond_the_state_scratch(source, batch, width):
    target = gpu_pair(GPU, Tuning(lookup=False), state_scratch=12, **source)
    target.throughput(batch, 64, 30)
    assert target.rounds.latest.width == width


def test_with_nothing_to_look_up_the_host_waits_for_no_pass():
    target = on_gpu()
    request = target.admit(20, 300)
    while target.running:
        target.round()
        assert target.rounds.latest.plan.selection is Selection.ON_DEVICE or not request.max_drafts
    assert request.tokens[20:320] == plain_answer(request.tokens[:20], 300)
    assert accepted(target)["head"] > 150


@pytest.mark.parametrize("mode", ["auto", "serial"])
@pytest.mark.parametrize("drafts", [False, True])
def test_no_source_outgrows_the_room_for_a_round(mode, drafts):
    target = on_gpu(drafts=drafts, mode=mode, gamma=6)
    request, widest = target.admit(20, 400), dict.fromkeys([8, 1, 3, 2], 0)
    for room in [*widest] * 20:
        target.round(room)
        done = target.rounds.latest
        widest[room] = max(widest[room], done.width, 1 + done.depth, 1 + len(done.drafts[0]))
    assert (widest[1], widest[2], widest[3]) == (1, 2, 3)
    assert widest[8] > 3
    assert request.tokens[20:] == plain_answer(request.tokens[:20], len(request.tokens) - 20)
    assert target.totals.accepted > 40


def test_a_head_that_is_always_wrong_mostly_sits_out():
    target = on_gpu(gpu_head(errors=1.0), lookup=False)
    target.throughput(8, 64, 600)
    assert target.totals.rounds["plain"] > 3 * target.totals.rounds["serial"] > 0


@pytest.mark.parametrize(("errors", "lead"), [(0.0, "head"), (0.8, "model")])
def test_the_better_of_a_head_and_a_drafter_leads(errors, lead):
    target = on_gpu(gpu_head(errors), drafts=True, lookup=False)
    target.throughput(4, 64, 240)
    assert accepted(target)[lead] > 0.8 * target.totals.accepted


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_lookup_adds_to_a_head_on_edits(device):
    def replayed(lookup):
        options = {"language": RecordedLanguage(EDITS), "max_gamma": 16, "drafts": False}
        tuning = Tuning(lookup=lookup)
        if device == "gpu":
            target = gpu_pair(GPU, tuning, head=gpu_head(0.1), **options)
        else:
            target = cpu_pair(tuning, head=MadeUpHead(lambda _: 0.02, errors=0.1), **options)
        return decode_rate(target, EDITS, 1), target

    (alone, _), (rate, target) = replayed(False), replayed(True)
    assert min(accepted(target)["head"], accepted(target)["lookup"]) > 50
    assert sum(accepted(target).values()) == target.totals.accepted
    assert rate > 1.05 * alone


def test_switching_it_off_takes_effect_at_the_next_round():
    target = on_gpu(lookup=False)
    target.admit(20, 300)
    target.round()
    assert target.rounds.latest.depth
    answer(target.rounds, target.spec, None, "set", b'{"head": false}')
    target.round()
    assert (target.rounds.latest.kind, target.rounds.latest.depth) == ("plain", 0)


def test_a_width_that_has_no_graphs_is_refused():
    target = on_gpu()
    reply = json.loads(answer(target.rounds, target.spec, None, "set", b'{"gamma": 7}'))
    assert "start with --gamma 7" in reply["error"]
    assert target.rounds.tuning.gamma == 4
