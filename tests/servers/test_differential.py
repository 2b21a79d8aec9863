"""Every route gives what plain SGLang gives, or is refused by name."""

import pytest
from safetensors.numpy import load_file, save_file

from tests.differential import admin, refused
from tests.differential.mix import run_mix
from tests.differential.requests import TOOLS
from tests.differential.servers import CHUNK, CONTEXT, EOS, SCRIPT_IDS, both_servers
from tests.servers import odd_requests
from tests.servers.harness import at_once, model_accepted
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY

OUR_OWN_ROUTES = ("/spectre/", "/metrics")
PROMPTS = random_prompts(8, below=SHORT_VOCABULARY)


@pytest.fixture(scope="module")
def folder(models):
    return models / "scripted"


@pytest.fixture(scope="module")
def servers(folder):
    with both_servers(folder) as both:
        yield both


@pytest.fixture
def ours(servers):
    """Tests of a boundary inside a run of drafts need the drafter's runs, of a known width."""
    servers[0].set(lookup=False)
    return servers[0]


@pytest.fixture
def plain(servers):
    return servers[1]


def generate(server, prompt, params, **fields):
    body = {"input_ids": prompt, "sampling_params": {"temperature": 0} | params} | fields
    return server.http.post("/generate", json=body).raise_for_status().json()


def test_a_seeded_mix_of_calls_differs_in_nothing_and_leaves_no_route_out(ours, plain):
    ours.set(lookup=True)
    accepted = model_accepted(ours.status().totals)
    outcome = run_mix(ours, plain, stages=len(admin.ON_AN_IDLE_SERVER))
    assert outcome.differences == []
    assert model_accepted(ours.status().totals) > accepted + 100
    assert outcome.succeeded > 0.6 * outcome.calls.total()

    routes = ours.http.get("/openapi.json").json()["paths"]
    with_verdict = {*outcome.calls, *(route for route, *_ in refused.ON_BOTH_SERVERS)}
    assert [r for r in routes if r not in with_verdict and not r.startswith(OUR_OWN_ROUTES)] == []
    ours.await_empty_kv()


def test_calls_that_would_end_a_server_are_refused_by_name(ours):
    everywhere = [(s, *call) for s in (ours, ours.drafter) for call in refused.ON_BOTH_SERVERS]
    for server, route, body, words in everywhere + [(ours, *c) for c in refused.ON_THE_TARGET]:
        reply = server.http.post(route, json=body)
        assert (reply.status_code, words in reply.text) == (400, True), (route, body, reply.text)
    with ours.speculating("serial"):
        assert_greedy(
            ours.http.get("/model_info").json()["model_path"], PROMPTS[0], ours.tokens(PROMPTS[0])
        )


@pytest.mark.parametrize("mode", ["off", "serial", "parallel"])
def test_each_turn_of_a_streaming_session_is_as_with_no_session(ours, plain, mode):
    def turns():
        for length, prompt in enumerate(PROMPTS, 2):
            opening = {"capacity_of_str_len": 1000, "streaming": True}
            session, history = ours.http.post("/open_session", json=opening).json(), []
            params = {"max_new_tokens": length, "ignore_eos": True}
            for turn in (prompt, [40], [50, 60]):
                history += turn
                options = {"return_logprob": True}
                got = generate(ours, turn, params, session_params={"id": session}, **options)
                expected = generate(plain, history, params, **options)
                assert got["output_ids"] == expected["output_ids"]
                assert logprobs(got) == pytest.approx(logprobs(expected), abs=1e-3)
                history += got["output_ids"]
            assert got["meta_info"]["cached_tokens"] == len(history) - length - len(turn) - 1
            ours.http.post("/close_session", json={"session_id": session})

    if mode == "off":
        ours.plainly(turns)
    else:
        with ours.speculating(mode, gamma=4):
            turns()


def test_a_session_goes_on_from_a_stop_inside_a_run(ours):
    session = {"id": ours.http.post("/open_session", json={"capacity_of_str_len": 1000}).json()}
    prompt = [*PROMPTS[0], SCRIPT_IDS["Checking"]]
    with ours.speculating("serial", gamma=8):
        first = generate(ours, prompt, {"stop": "locate"}, session_params=session)
    session["rid"] = first["meta_info"]["id"]
    second = generate(ours, [40], {"max_new_tokens": 1}, session_params=session)
    assert second["meta_info"]["prompt_tokens"] == len(prompt) + len(first["output_ids"]) + 1
    ours.http.post("/close_session", json={"session_id": session["id"]})


def ending(reply):
    meta = reply["meta_info"]
    scored = [entry[1] for entry in meta.get("output_token_logprobs", ())]
    return reply["text"], reply["output_ids"], meta["finish_reason"], scored


@pytest.mark.parametrize(
    ("params", "last"),
    [
        ({}, None),
        ({"stop": ['"locate", "arg']}, '", "arguments": {"'),
        ({"stop": ["Lima", "locate"]}, "locate"),
        ({"stop": ["Lima", '{"city']}, 'city": "Lima'),
        ({"stop": ["Lima"], "stop_token_ids": [SCRIPT_IDS["locate"]]}, "locate"),
        ({"stop": ["locate"], "stop_token_ids": [SCRIPT_IDS['city": "Lima']]}, "locate"),
        ({"stop_token_ids": [SCRIPT_IDS["locate"]], "min_new_tokens": 3}, "locate"),
    ],
    ids=[
        "the end of the sequence",
        "a string of several tokens",
        "the later string listed first",
        "two strings that end in one token",
        "a token before a string",
        "a string before a token",
        "a token just after min_tokens",
    ],
)
def test_an_answer_ends_at_the_first_stop_inside_a_run(ours, plain, params, last):
    prompt = [*PROMPTS[0], SCRIPT_IDS["Checking"]]
    expected = generate(plain, prompt, params, return_logprob=True)
    assert expected["output_ids"][-1] == SCRIPT_IDS.get(last, EOS)
    with ours.speculating("serial", gamma=8):
        assert ending(generate(ours, prompt, params, return_logprob=True)) == ending(expected)


def test_min_tokens_holds_off_a_stop_token_inside_a_run(ours, plain):
    prompt, stop = [*PROMPTS[0], SCRIPT_IDS["Checking"]], SCRIPT_IDS["locate"]
    params = {"stop_token_ids": [stop], "min_new_tokens": 4, "max_new_tokens": 12}
    expected = generate(plain, prompt, params)
    assert stop not in expected["output_ids"][:4]
    with ours.speculating("serial", gamma=8):
        assert ending(generate(ours, prompt, params)) == ending(expected)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_every_short_length_is_exact(ours, plain, mode):
    def ask(server):
        return at_once(lambda count: server.tokens(PROMPTS[1], count), range(1, 20))

    with ours.speculating(mode, gamma=4):
        assert ask(ours) == ask(plain)


def test_requests_at_the_context_limit(ours, plain):
    """The longest prompts leave no room to speculate, and then none to answer."""
    (filler,) = random_prompts(1, CONTEXT, below=SHORT_VOCABULARY)

    def ask(server, length):
        params = {"temperature": 0, "max_new_tokens": CONTEXT - length, "ignore_eos": True}
        body = {"input_ids": filler[:length], "sampling_params": params}
        reply = server.http.post("/generate", json=body)
        return ending(reply.json()) if reply.is_success else reply.status_code

    lengths = [CONTEXT - 60, *range(CONTEXT - 16, CONTEXT + 1)]
    expected = [ask(plain, length) for length in lengths]
    assert expected[-1] == 400 != expected[1]
    with ours.speculating("serial", gamma=4):
        assert [ask(ours, length) for length in lengths] == expected


@pytest.mark.parametrize("only_the_best", [{"min_p": 1.0}, {"top_k": 1}, {"top_p": 1e-6}])
def test_sampling_filters_apply_at_every_position(ours, plain, only_the_best):
    with ours.speculating("serial", gamma=4):
        sampled = ours.tokens(PROMPTS[1], 40, temperature=5, **only_the_best)
    assert sampled == plain.tokens(PROMPTS[1], 40)


def test_three_choices_are_independent(ours):
    with ours.speculating("serial", gamma=4):
        reply = ours.complete(PROMPTS[1], 40, {"ignore_eos": True}, temperature=2, n=3)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3


def test_a_custom_logit_processor_decodes_plainly_beside_speculation(ours, plain, kind):
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    expected = plain.tokens(PROMPTS[1], 40)
    banning = {
        "custom_logit_processor": DisallowedTokensLogitsProcessor.to_str(),
        "custom_params": {"token_ids": [expected[5]]},
    }
    counted = ours.status().totals.plain_requests.get("custom_logit_processor", 0)
    with ours.speculating(kind):
        free, banned = at_once(lambda extra: ours.tokens(PROMPTS[1], 40, **extra), [{}, banning])
    assert free == expected
    assert banned == plain.tokens(PROMPTS[1], 40, logit_bias={str(expected[5]): -100})
    assert ours.status().totals.plain_requests["custom_logit_processor"] == counted + 1


def test_a_chunked_prompt_gets_a_second_turn_from_the_prefix_cache(ours, plain):
    (prompt,) = random_prompts(1, 3 * CHUNK, seed=1, below=SHORT_VOCABULARY)
    params = {"max_new_tokens": 20, "ignore_eos": True}
    with ours.speculating("serial", gamma=4):
        for _ in range(2):
            reply = generate(ours, prompt, params)
            assert ending(reply) == ending(generate(plain, prompt, params))
            prompt += [*reply["output_ids"], 40]
    assert reply["meta_info"]["cached_tokens"] >= 3 * CHUNK + 19


def logprobs(reply):
    return [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]


@pytest.mark.parametrize("gamma", [3, 4, 7, 8])
def test_text_before_a_streamed_tool_call_arrives_whole(ours, gamma):
    options = {"tools": TOOLS, "stream": True, "logit_bias": {str(SCRIPT_IDS["Checking"]): 25}}
    with ours.speculating("serial", gamma=gamma):
        chunks = ours.chat("Hi", 9, {"separate_reasoning": False}, **options)
        deltas = [chunk.choices[0].delta for chunk in chunks]
    calls = [call.function for delta in deltas for call in delta.tool_calls or ()]
    assert "".join(delta.content or "" for delta in deltas) == "Checking that now.\n"
    assert "".join(call.arguments for call in calls) == '{"city": "Lima"}'


def test_a_request_for_no_tokens_gets_no_output_logprob(ours, plain):
    for server in (plain, ours):
        reply = generate(server, PROMPTS[0], {"max_new_tokens": 0}, return_logprob=True)
        assert reply["meta_info"]["output_token_logprobs"] == []


@pytest.mark.parametrize("gamma", [2, 3, 4, 5])
def test_one_token_follows_a_grammars_end_under_ignore_eos(ours, plain, gamma):
    prompt = [*PROMPTS[0], SCRIPT_IDS["locate"]]
    ending = r'", "arguments": \{"city": "Lima"\}\}\n</tool_call>'
    params = {"regex": ending, "ignore_eos": True, "max_new_tokens": 30}
    expected = generate(plain, prompt, params)["output_ids"]
    assert expected[-2] == EOS
    with ours.speculating("serial", gamma=gamma):
        assert generate(ours, prompt, params)["output_ids"] == expected


def test_a_grammar_that_ends_before_min_tokens_fails_that_request_alone(ours):
    params = {"regex": "ab", "min_new_tokens": 9, "temperature": 1, "top_p": 0.9}
    for server in (ours, ours.drafter):
        reply = server.http.post("/generate", json={"text": "Hi", "sampling_params": params})
        assert (reply.status_code, "Grammar" in reply.text) == (500, True)
    with ours.speculating("serial"):
        ours.tokens(PROMPTS[0])


def test_reasoning_tokens_end_with_the_answer(ours):
    prompt = [*PROMPTS[0], SCRIPT_IDS["Checking"]]
    with ours.speculating("serial", gamma=8):
        reply = generate(ours, prompt, {"max_new_tokens": 4}, require_reasoning=True)
    assert reply["meta_info"]["reasoning_tokens"] == 4


def test_the_cache_can_be_flushed_as_soon_as_a_reply_has_come(ours):
    """Under overlap its request is still in a round then, and a weight update needs that flush."""
    with ours.speculating("serial", gamma=8), ours.slowed(0.05):
        for prompt in PROMPTS:
            ours.tokens(prompt, 6)
            assert ours.http.post("/flush_cache").is_success


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_new_weights_serve_and_unfit_ones_leave_the_old(ours, folder, role):
    server, served = (ours if role == "target" else ours.drafter), folder / role

    def update(path):
        return server.http.post("/update_weights_from_disk", json={"model_path": str(path)})

    other = folder / ("drafter" if role == "target" else "target")
    before = [server.tokens(prompt) for prompt in PROMPTS]
    assert update(other).is_success
    after = [server.tokens(prompt) for prompt in PROMPTS]
    assert after != before
    for prompt, answer in zip(PROMPTS, after, strict=True):
        assert_greedy(other, prompt, answer)
    assert update(served).is_success

    unfit = folder / f"unfit-{role}"
    unfit.mkdir()
    weights = {name: -values for name, values in load_file(served / "model.safetensors").items()}
    save_file(
        weights | {"model.norm.weight": weights["lm_head.weight"]}, unfit / "model.safetensors"
    )
    refusal = update(unfit)
    assert (refusal.status_code, "does not fit" in refusal.text) == (400, True)
    assert [server.tokens(prompt) for prompt in PROMPTS] == before
    with ours.speculating("serial"):
        ours.tokens(PROMPTS[0])


@pytest.mark.parametrize("role", ["target", "drafter"])
def test_odd_values_get_a_refusal_or_the_right_answer(ours, role):
    server = ours if role == "target" else ours.drafter
    with ours.speculating("serial"):
        assert odd_requests.faults(server, odd_requests.odd_calls(server, 250, seed=1)) == []
        ours.tokens(PROMPTS[0])


@pytest.mark.parametrize(("mode", "drafts"), [("serial", 1), ("off", 0)])
def test_a_reply_counts_the_drafts_that_were_verified(ours, mode, drafts):
    ours.set(mode=mode, gamma=2)
    before = ours.status().totals
    meta = generate(ours, PROMPTS[0], {"max_new_tokens": 40, "ignore_eos": True})["meta_info"]
    after = ours.status().totals
    drafted, accepted = meta["spec_num_proposed_drafts"], meta["spec_num_correct_drafts"]
    assert (drafted, accepted) == (after.drafted - before.drafted, after.accepted - before.accepted)
    assert 10 * drafts <= accepted <= drafted <= drafts * meta["spec_verify_ct"]
    assert meta["spec_accept_rate"] == accepted / max(1, drafted)
