"""Sliding windows, experts and recurrent state, as target and as drafter, against transformers."""

import pytest

from tests import cuda_standin
from tests.servers.harness import (
    CORES,
    ONE_CORE_EACH,
    deployment,
    eventually,
    plain_server,
    side_by_side,
    started_together,
    token_ids_of,
)
from tests.servers.reference import assert_greedy, logits_along, random_prompts
from tests.servers.tiny_families import WINDOW, family_pair
from tests.servers.tiny_models import SHORT_VOCABULARY

PROMPTS = random_prompts(4, length=2 * WINDOW, below=SHORT_VOCABULARY)
GAMMA = 4
SCRATCH = len(PROMPTS) * GAMMA
POOLS = "--max-total-tokens 700 --max-running-requests 10"
WINDOW_POOL = "--swa-full-tokens-ratio 0.8 --chunked-prefill-size 128"
TRACKED = "--mamba-track-interval 64"
# Windows with a pool of their own, and states with checkpoints for the prefix cache, as on a GPU.
USUAL = {
    "gpt_oss": ["--overlap", "--target-args", f"{POOLS} {WINDOW_POOL}"],
    "qwen3_next": [
        *("--overlap", "--state-scratch", SCRATCH),
        *("--target-args", f"{POOLS} {TRACKED}", "--draft-args", TRACKED),
    ],
}
EXTENDED = {
    family: ["--target-args", POOLS]
    for family in ("qwen3_moe", "gemma2", "gemma3_text", "gemma4_text", "qwen3_5_text")
}
# The interpreter's time grows with the heads.
STANDIN_SHAPE = {
    "max_position_embeddings": 256,
    "num_attention_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def answers(server, prompts, tokens, **sampling):
    """In one request, so that they form one batch."""
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True, **sampling}
    request = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    return server.http.post("/generate", json=request).raise_for_status().json()


def checked_answers(pair, prompts, tokens, **sampling):
    replies = answers(pair, prompts, tokens, **sampling)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(pair.target_folder, prompt, answer := reply["output_ids"])
        # A slightly wrong state or window seldom changes a token.
        expected = logits_along(pair.target_folder, prompt, answer).log_softmax(1).max(1).values
        logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(expected.tolist(), abs=0.002)
    return replies


def due_rounds(drafter, prompt, answer):
    """The rounds that an answer takes if the drafter's state always fits the committed text."""
    agrees = [
        g == t for g, t in zip(logits_along(drafter, prompt, answer).argmax(1), answer, strict=True)
    ]
    position, rounds = 1, 0
    while position < len(answer):
        run = [*agrees[position : min(position + GAMMA - 1, len(answer) - 1)], False].index(False)
        position, rounds = position + run + 1, rounds + 1
    return rounds


def assert_drafts_are_the_drafters_own(pair, mode, prompts, tokens):
    """Drafts cannot change an answer, so a wrong rollback shows only in what is accepted."""
    prompts = [prompt[: WINDOW + 2] for prompt in prompts]  # no round waits for a longer one
    before = pair.status().totals
    with pair.speculating(mode, gamma=GAMMA):
        replies = checked_answers(pair, prompts, tokens)
    after = pair.status().totals
    assert after.accepted - before.accepted < after.drafted - before.drafted
    due = sum(
        due_rounds(pair.drafter_folder, prompt, reply["output_ids"])
        for prompt, reply in zip(prompts, replies, strict=True)
    )
    # A parallel round does not wait, and on a busy machine any round may lack a reply.
    rounds = sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)
    assert mode == "parallel" or rounds <= due + len(prompts), (rounds, due)


def assert_nothing_leaks(pair):
    """An idle SGLang adds up each of its pools, and exits if one is short."""
    pair.await_empty_kv()
    for server in (pair, pair.drafter):
        server.flush_cache()
    assert "leak" not in pair.command.logs()


def serve(folders, *flags, **environment):
    models = ["--target", folders[0], "--draft", folders[1]]
    with deployment(*models, *ONE_CORE_EACH, *flags, **environment) as running:
        running.target_folder, running.drafter_folder = folders
        yield running


@pytest.fixture(
    scope="module",
    params=[*USUAL, *(pytest.param(family, marks=pytest.mark.extended) for family in EXTENDED)],
)
def pair(request, models):
    flags = (USUAL | EXTENDED)[request.param]
    yield from serve(family_pair(models, request.param), "--max-gamma", 6, *flags)


def test_plain_rounds_give_the_reference_tokens(pair):
    pair.set(mode="off")
    checked_answers(pair, PROMPTS, 4 * WINDOW)


def assert_plain_rounds_fill_the_prefix_cache(pair):
    pair.set(mode="off")
    (prompt,) = random_prompts(1, 58, seed=4, below=SHORT_VOCABULARY)
    (first,) = answers(pair, [prompt], 10)
    (second,) = checked_answers(pair, [prompt + first["output_ids"] + PROMPTS[0][:2]], 3)
    assert second["meta_info"]["cached_tokens"] >= 64


def test_plain_rounds_fill_the_prefix_cache(pair):
    assert_plain_rounds_fill_the_prefix_cache(pair)


@pytest.mark.parametrize(("requests", "width"), [(5, 3), (8, 2), (9, 1)])
def test_a_large_batch_narrows_to_the_state_scratch(pair, requests, width):
    if pair.target_folder.parent.name != "qwen3_next":
        pytest.skip("its scratch has no limit")
    pair.set(mode="serial", gamma=GAMMA)
    prompts = random_prompts(requests, 5, seed=requests, below=SHORT_VOCABULARY)
    before = pair.status().totals
    replies = checked_answers(pair, prompts, 13)
    fewest_rounds = min(reply["meta_info"]["spec_verify_ct"] for reply in replies)
    assert fewest_rounds >= 12 // width
    assert width == 1 or pair.status().totals.accepted > before.accepted


@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel"])
def test_speculation_gives_the_reference_tokens(pair, mode):
    assert_drafts_are_the_drafters_own(pair, mode, PROMPTS, 5 * WINDOW)
    assert_nothing_leaks(pair)


def test_the_drafters_own_requests_get_the_reference_tokens(pair):
    (prompt,) = random_prompts(1, 180, seed=2, below=SHORT_VOCABULARY)
    for _ in range(2):
        (reply,) = answers(pair.drafter, [prompt], 2 * WINDOW)
        assert_greedy(pair.drafter_folder, prompt, reply["output_ids"])
        prompt += reply["output_ids"]
    assert reply["meta_info"]["cached_tokens"] > 180


def test_a_next_turn_starts_from_the_cached_answer(pair):
    prompt = random_prompts(1, 70, seed=1, below=SHORT_VOCABULARY)[0]
    with pair.speculating("serial", gamma=6):
        (first,) = checked_answers(pair, [prompt], 70)
        (second,) = checked_answers(pair, [prompt + first["output_ids"] + PROMPTS[0]], 30)
        assert second["meta_info"]["cached_tokens"] > len(prompt)
        # A stop inside a run leaves a state that has gone past the text.
        for stop in first["output_ids"][20:26]:
            pair.flush_cache()
            (cut,) = answers(pair, [prompt], 70, stop_token_ids=[stop], ignore_eos=False)
            checked_answers(pair, [prompt + cut["output_ids"] + PROMPTS[0][:2]], 6)
    assert_nothing_leaks(pair)


def test_retracted_requests_finish_with_the_reference_tokens(pair):
    prompts = random_prompts(4, seed=3, below=SHORT_VOCABULARY)
    started = pair.status().totals.tokens

    def retract():
        eventually(lambda: pair.status().totals.tokens > started + 100, "they are under way")
        pair.http.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
        pair.http.post("/continue_generation", json={}).raise_for_status()

    with pair.speculating("ordinary", gamma=GAMMA), pair.slowed(0.02):
        replies, _ = side_by_side(lambda: checked_answers(pair, prompts, 100), retract)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert_nothing_leaks(pair)


def test_an_answer_may_fill_the_pool(pair):
    with pair.speculating("serial", gamma=6), pair.slowed(0.1):  # for the drafter's long prefill
        (reply,) = checked_answers(pair, random_prompts(1, 660, below=SHORT_VOCABULARY), 100)
    assert len(reply["output_ids"]) == 700 - 660 - 2  # as in plain SGLang
    assert_nothing_leaks(pair)


@pytest.mark.extended
def test_a_request_speculates_on_after_the_drafter_loses_its_state(pair):
    pair.set(mode="ordinary", gamma=GAMMA)
    resyncs = pair.status().totals.resyncs
    with pair.slowed(0.3):
        stream = pair.token_stream(PROMPTS[0], 150)
        chunks = [next(stream) for _ in range(5)]
        pair.drafter.flush_cache()
        eventually(lambda: pair.status().totals.resyncs > resyncs, "the loss is noticed")
    with pair.speculating("ordinary"):
        chunks += stream
    assert_greedy(pair.target_folder, PROMPTS[0], token_ids_of(chunks))
    assert_nothing_leaks(pair)


@pytest.mark.extended
def test_a_stop_inside_a_run_caches_as_much_as_in_plain_sglang(models):
    """With no overlap there are no checkpoints, and the cache takes a request's own state."""
    target, drafter = family_pair(models / "stops", "qwen3_next")
    ours = deployment("--target", target, "--draft", drafter, *ONE_CORE_EACH)
    plain = plain_server(str(target), target_cpus=str(CORES[-1]))

    def next_turns(server, stop):
        server.target_folder = target
        server.flush_cache()
        cut = answers(server, PROMPTS[:2], 20, stop_token_ids=[stop], ignore_eos=False)
        texts = [prompt + each["output_ids"] for prompt, each in zip(PROMPTS, cut, strict=False)]
        replies = checked_answers(server, [[*text, 5, 6] for text in texts], 4)
        return [reply["meta_info"]["cached_tokens"] for reply in replies]

    with started_together(ours, plain) as (pair, oracle):
        stops = answers(oracle, PROMPTS[1:2], 14)[0]["output_ids"][2:]
        expected = [next_turns(oracle, stop) for stop in stops]
        assert min(cached for _, cached in expected) > len(PROMPTS[1])
        with pair.speculating("serial", gamma=6):
            assert [next_turns(pair, stop) for stop in stops] == expected
        assert_nothing_leaks(pair)


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5_text"])
def gpu(request, models, tmp_path_factory):
    folders = family_pair(models / "standin", request.param, **STANDIN_SHAPE)
    backend = f"--max-running-requests 6 --triton-attention-num-kv-splits 1 {TRACKED}"
    environment = cuda_standin.environment(tmp_path_factory.mktemp("standin"))
    yield from serve(
        folders,
        "--max-gamma",
        GAMMA,
        "--state-scratch",
        2 * GAMMA,
        *cuda_standin.server_flags(4, backend),
        **environment,
    )


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["serial", "ordinary", "parallel"])
def test_graphs_give_the_reference_tokens(gpu, mode):
    before = gpu.status()
    assert before.speculation.graphs
    assert before.speculation.fallbacks == before.drafters[0].fallbacks == []
    assert_drafts_are_the_drafters_own(gpu, mode, PROMPTS[:2], 2 * WINDOW)
    assert mode != "serial" or gpu.status().totals.express_rounds > before.totals.express_rounds
    assert_nothing_leaks(gpu)


@pytest.mark.extended
def test_decode_graphs_give_the_reference_tokens(gpu):
    assert_plain_rounds_fill_the_prefix_cache(gpu)
    checked_answers(gpu, PROMPTS[:3], 3)
