"""A GPU's code path on the stand-in for CUDA: SGLang's graph runners, Triton, overlap and pages."""

from contextlib import contextmanager

import pytest

from benchmarks.host_time import decode_for, timed_deployment
from tests import cuda_standin
from tests.cuda_standin.watching import STALE, records
from tests.servers.harness import ONE_CORE_EACH, deployment, side_by_side
from tests.servers.reference import greedy, random_prompts
from tests.servers.renewal import assert_renewal_drafts_as_a_fresh_sequence
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

LARGEST_GRAPH = 4
PROMPTS = random_prompts(5, length=5, below=SHORT_VOCABULARY)
BACKEND = "--page-size 4 --max-running-requests 12 --triton-attention-num-kv-splits 1"
TOKENS = 12
# Never both in one request: SGLang applies them in an order that differs from process to process.
PENALTIES = [{"frequency_penalty": 1.5}, {"repetition_penalty": 1.3}]


def answers(server, prompts, tokens=TOKENS, salt=None, extras=None):
    """In one request, so that they form one batch. `extras` are each prompt's own parameters."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    if extras:
        sampling = [sampling | extra for extra in extras]
    body = {"input_ids": prompts, "sampling_params": sampling, "cache_salt": salt}
    reply = server.http.post("/generate", json=body)
    return [answer["output_ids"] for answer in reply.raise_for_status().json()]


@pytest.fixture(scope="module")
def pair(models):
    # The interpreter's time grows with the heads and layers.
    shape = {"heads": 2, "layers": 1, "vocabulary": SHORT_VOCABULARY, "context": 128}
    return tiny_pair(models / "graphs", "qwen3", **shape)


@pytest.fixture(scope="module")
def expected(pair):
    return [greedy(pair[0], prompt, TOKENS) for prompt in PROMPTS]


@contextmanager
def on_standin(pair, folder, *flags):
    servers = cuda_standin.server_flags(LARGEST_GRAPH, BACKEND)
    models = ["--target", pair[0], "--draft", pair[1]]
    with deployment(*models, *servers, *flags, **cuda_standin.environment(folder)) as up:
        up.folder = folder
        yield up


@pytest.fixture(scope="module")
def started(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    with on_standin(pair, folder, "--max-gamma", 5, *ONE_CORE_EACH) as up:
        yield up


@pytest.fixture
def gpu(started):
    started.reset()
    return started


@contextmanager
def watching(gpu):
    """The target's rounds and the drafter's bursts from meanwhile, once the body has ended."""
    seen = {"target": [], "drafter": []}
    before = {role: len(records(gpu.folder, role)) for role in seen}
    yield seen["target"], seen["drafter"]
    for role, found in seen.items():
        found += records(gpu.folder, role)[before[role] :]


def assert_one_replay_and_one_wait(rounds):
    assert rounds
    assert {(done["replays"], done["eager"]) for done in rounds} == {(1, 0)}
    assert max(done["waits"] for done in rounds) == 1


def test_every_fast_path_passes_its_check(gpu):
    status = gpu.status()
    assert status.speculation.graphs
    assert status.speculation.widths == [1, 2, 3, 4, 5]
    assert status.speculation.fallbacks == status.drafters[0].fallbacks == []
    assert "capturing CUDA graphs for width 1 (5 of 5)" in gpu.command.errors


def test_plain_rounds_replay_decode_graphs_and_wait_only_where_sglang_does(gpu, expected):
    gpu.set(mode="off")
    with watching(gpu) as (rounds, bursts):
        assert answers(gpu, PROMPTS[:3]) == expected[:3]
    assert_one_replay_and_one_wait(rounds)
    assert {done["mode"] for done in rounds} == {"DECODE"}
    assert not bursts


@pytest.mark.parametrize(
    ("mode", "gamma", "batch"),
    [("serial", 2, 3), ("ordinary", 3, 3), ("parallel", 4, 3), ("serial", 5, 1), ("serial", 4, 2)],
)
def test_every_width_gives_the_reference_tokens(gpu, expected, mode, gamma, batch):
    with watching(gpu) as (rounds, bursts), gpu.speculating(mode, gamma=gamma):
        assert answers(gpu, PROMPTS[:batch]) == expected[:batch]
    assert (batch, gamma) in {(done["batch"], done["width"]) for done in rounds}
    assert_one_replay_and_one_wait(rounds)
    assert {(burst["waits"], burst["eager"]) for burst in bursts} == {(1, 0)}
    assert all(burst["replays"] >= burst["steps"] for burst in bursts)
    assert max(burst["steps"] for burst in bursts) >= gamma - 1
    gpu.await_empty_kv()


def test_express_rounds_draft_what_usual_ones_do(gpu, expected):
    """Drafts cannot change an answer, so a mistake in them shows only in what is accepted."""

    def accepted(mode):
        before = gpu.status().totals
        with gpu.speculating(mode, gamma=3):
            assert answers(gpu, PROMPTS[3:]) == expected[3:]
        after = gpu.status().totals
        return after.accepted - before.accepted, after.express_rounds - before.express_rounds

    usual, none = accepted("ordinary")
    with watching(gpu) as (_, bursts):
        express, some = accepted("serial")
    assert (none, some > 1) == (0, True)
    assert usual <= express <= usual + 4  # an express round also drafts past an answer's end
    assert {b["replays"] for b in bursts if b["kind"] == "express"} == {2}


def test_express_rounds_follow_a_prefill_and_take_as_many_requests_as_the_graphs(gpu, expected):
    """Two rows for each request no longer fit one step, so the last drafts go in a step before."""

    def gained(mode):
        before = gpu.status().totals
        with gpu.speculating(mode, gamma=3):
            assert answers(gpu, PROMPTS[:LARGEST_GRAPH]) == expected[:LARGEST_GRAPH]
        gpu.await_empty_kv()
        return gpu.status().totals - before

    usual = gained("ordinary")
    with watching(gpu) as (rounds, bursts):
        express = gained("serial")
    assert express.express_rounds >= express.rounds["serial"] - 1  # in the last, all have ended
    assert (express.prepared_rounds, express.resyncs) == (sum(express.rounds.values()), 0)
    assert usual.accepted <= express.accepted
    assert (LARGEST_GRAPH, 3) in {
        (b["batch"], b["replays"]) for b in bursts if b["kind"] == "express"
    }
    assert_one_replay_and_one_wait(rounds)


@pytest.mark.extended
def test_rounds_of_128_requests_are_express_with_or_without_a_graph(tmp_path):
    with timed_deployment(tmp_path) as server:
        for gamma, has_graph in ((4, True), (6, False)):
            before = server.status().totals
            with server.speculating("serial", gamma=gamma):
                decode_for(server, 0.5, 128, 32)
            gained = server.status().totals - before
            assert gained.express_rounds > 0.7 * gained.rounds["serial"]
            assert (gained.prepared_rounds > 0.7 * gained.rounds["serial"]) == has_graph


@pytest.mark.extended
def test_a_batch_beyond_the_graphs_still_drafts_with_them(gpu, expected):
    with watching(gpu) as (rounds, bursts), gpu.speculating("serial", gamma=2):
        assert answers(gpu, PROMPTS, 5) == [answer[:5] for answer in expected]
    assert any(done["batch"] > LARGEST_GRAPH and done["eager"] for done in rounds)
    assert max(burst["batch"] for burst in bursts) == LARGEST_GRAPH


@pytest.mark.parametrize("mode", ["off", "serial"])
def test_penalties_add_no_wait(gpu, pair, mode):
    extras = [own | {"min_new_tokens": 6} for own in PENALTIES]
    gpu.set(mode=mode, gamma=3)
    with watching(gpu) as (rounds, _):
        found = answers(gpu, PROMPTS[:2], extras=extras)
    assert found == [greedy(pair[0], PROMPTS[n], TOKENS, **own) for n, own in enumerate(PENALTIES)]
    assert_one_replay_and_one_wait(rounds)
    assert {done["width"] for done in rounds} >= {1 if mode == "off" else 3}


def test_bursts_follow_the_sample_and_add_no_wait(gpu):
    """At this temperature no token is likely, so only shared noise can make the two agree."""
    before, sampled = gpu.status().totals, {"temperature": 50, "top_p": 0.95}
    with watching(gpu) as (rounds, bursts), gpu.speculating("serial", gamma=3):
        answers(gpu, PROMPTS[:2], extras=[sampled, sampled])
    after = gpu.status().totals
    assert after.accepted - before.accepted > 0.5 * (after.drafted - before.drafted)
    assert_one_replay_and_one_wait(rounds)
    assert {(b["kind"], b["waits"]) for b in bursts} == {("usual", 1), ("express", 1)}


def test_the_drafters_own_answers_survive_its_bursts(gpu, expected):
    alone = answers(gpu.drafter, PROMPTS[2:3], 6)
    gpu.drafter.flush_cache()
    rollbacks = gpu.status().totals.rollbacks
    with gpu.speculating("serial", gamma=3):
        jobs = [lambda: answers(gpu, PROMPTS[:1]), lambda: answers(gpu.drafter, PROMPTS[2:3], 6)]
        assert side_by_side(*jobs) == [expected[:1], alone]
    assert gpu.status().totals.rollbacks > rollbacks
    assert answers(gpu.drafter, PROMPTS[2:3], 6) == alone  # now from its prefix cache


def test_lookup_drafts_fill_rolled_back_rows_of_passes_prepared_ahead(gpu, expected):
    gpu.set(mode="parallel", gamma=4, lookup=True)
    (first,) = answers(gpu, PROMPTS[:1], 2 * TOKENS, "one client")
    before = gpu.status().totals.sources["lookup"].accepted
    with watching(gpu) as (rounds, _):
        assert answers(gpu, PROMPTS[:1], 2 * TOKENS, "one client") == [first]
    assert first[:TOKENS] == expected[0]
    assert gpu.status().totals.sources["lookup"].accepted > before
    assert {(done["replays"], done["eager"]) for done in rounds} == {(1, 0)}


@pytest.mark.extended
def test_new_passages_take_the_place_of_the_old_in_pages_of_kv(gpu, pair):
    assert_renewal_drafts_as_a_fresh_sequence(gpu, pair[1], length=14)


@pytest.mark.extended
def test_a_stale_buffer_changes_the_tokens(gpu, expected):
    """So the tests above can fail."""
    (gpu.folder / STALE).touch()
    try:
        with gpu.speculating("serial", gamma=4):
            assert answers(gpu, PROMPTS[:2]) != expected[:2]
    finally:
        (gpu.folder / STALE).unlink()
        gpu.flush_cache()


@pytest.fixture
def with_stale_buffers(pair, tmp_path):
    (tmp_path / STALE).touch()
    with on_standin(pair, tmp_path, "--max-gamma", 3, *ONE_CORE_EACH) as up:
        yield up


@pytest.mark.extended
def test_a_start_falls_back_from_stale_buffers_and_says_so(with_stale_buffers, expected):
    up = with_stale_buffers
    status = up.status()
    notes = [*status.speculation.fallbacks, *status.drafters[0].fallbacks]
    assert len(notes) == 3
    for note in notes:
        assert "disagrees with ordinary decoding" in note
        assert note in " ".join(up.command.errors.split())
    with watching(up) as (rounds, bursts), up.speculating("serial", gamma=3):
        assert answers(up, PROMPTS[:3]) == expected[:3]
    assert {done["replays"] for done in rounds} == {1}
    assert not bursts
    with watching(up) as (rounds, _):
        assert up.plainly(lambda: answers(up, PROMPTS[:3])) == expected[:3]
    assert {(done["mode"], done["replays"]) for done in rounds} == {("TARGET_VERIFY", 1)}
