"""The deployment that users get with no flags, on real weights, against transformers.

SmolLM2-135M drafts for itself, so that runs of accepted drafts are long. The prompts are
model-written.
"""

import json
from functools import cache

import pytest

from tests.servers.harness import at_once, deployment, eventually, model_accepted
from tests.servers.reference import assert_greedy, logits_along
from tests.servers.tiny_models import SMOL

PROMPTS = [
    f"{task} {topic}."
    for topic in ("the moon", "a bicycle")
    for task in ("Explain", "Write a poem about", "List three facts about", "Write code to draw")
]
TOKENS = 20
COUNTING = "Count from 1 to 30: 1, 2, 3,"
APPLES = "Repeat the word apple 40 times: apple apple apple apple"
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


@pytest.fixture(scope="module")
def default():
    # A GPU would round in another way than the reference does.
    pair = ["--target", SMOL, "--draft", SMOL]
    with deployment(*pair, lookup=True, CUDA_VISIBLE_DEVICES="") as running:
        yield running


@pytest.fixture
def up(default):
    default.reset()
    return default


@cache
def assert_right(prompt, answer):
    """The modes give the same answers, so most are checked only once."""
    assert len(answer) == TOKENS
    assert_greedy(SMOL, list(prompt), list(answer))


def assert_right_answers(up, prompts):
    for reply in at_once(lambda prompt: up.chat(prompt, TOKENS, {"ignore_eos": True}), prompts):
        choice = reply.choices[0]
        assert_right(tuple(choice.prompt_token_ids), tuple(choice.response_token_ids))


def reference_logprobs(prompt, answer):
    logprobs = logits_along(SMOL, prompt, answer).log_softmax(-1)
    return logprobs[range(len(answer)), answer].tolist()


def test_as_it_starts_it_shares_the_cores_and_speculates(up):
    before = up.status()
    assert (before.speculation.mode, before.speculation.lookup) == ("auto", True)
    assert [drafter.shares_device for drafter in before.drafters] == [True]
    choice = up.complete(APPLES, TOKENS, {"ignore_eos": True}).choices[0]
    assert_right(tuple(choice.prompt_token_ids), tuple(choice.token_ids))
    assert up.status().totals.sources["lookup"].accepted > before.totals.sources["lookup"].accepted


def test_auto_gives_the_reference_tokens_with_the_drafters_drafts(up):
    accepted = model_accepted(up.status().totals)

    def drafts_are_accepted():
        assert_right_answers(up, PROMPTS[:1])
        return model_accepted(up.status().totals) > accepted

    with up.slowed(0.1):  # so that a drafter as large as its target pays on any processor
        eventually(drafts_are_accepted, "auto asks the drafter", timeout_s=200)
        assert_right_answers(up, PROMPTS[:4])


@pytest.mark.parametrize(
    ("mode", "together"),
    [("serial", 1), ("serial", 8), ("ordinary", 4), ("parallel", 1), ("hybrid", 4)],
)
def test_a_fixed_mode_gives_the_reference_tokens(up, mode, together):
    with up.speculating(mode):
        assert_right_answers(up, PROMPTS[:together])


def test_plain_rounds_give_the_reference_tokens(up):
    up.plainly(lambda: assert_right_answers(up, PROMPTS[:4]))


def test_a_prompt_and_its_answer_get_the_reference_logprobs(up):
    with up.speculating("serial"):
        choice = up.complete(COUNTING, 14, echo=True, logprobs=1).choices[0]
    first, *rest = choice.prompt_token_ids + choice.token_ids
    expected = reference_logprobs([first], rest)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-2)


def test_drafts_use_eight_bits_and_the_drafters_own_users_do_not(up):
    assert "so drafts use them" in up.command.logs("drafter")
    before = up.status().totals
    with up.speculating("serial", lookup=False):
        own, _ = at_once(lambda server: server.complete(COUNTING, 24, logprobs=1), [up.drafter, up])
    after, choice = up.status().totals, own.choices[0]
    expected = reference_logprobs(choice.prompt_token_ids, choice.token_ids)
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    assert after.accepted - before.accepted > 0.7 * (after.drafted - before.drafted)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_penalties_advance_inside_a_run(up, mode):
    """Each request of one batch has its own, and the drafts repeat one word."""
    penalties = [{"frequency_penalty": 0.4, "presence_penalty": 2}, {"repetition_penalty": 1.6}, {}]
    with up.speculating(mode):
        replies = at_once(lambda own: up.complete(APPLES, 24, own), penalties)
    choices = [reply.choices[0] for reply in replies]
    for own, choice in zip(penalties, choices, strict=True):
        assert_greedy(SMOL, choice.prompt_token_ids, choice.token_ids, **own)
    *penalised, free = (choice.token_ids for choice in choices)
    assert free not in penalised


def test_stream_chunks_join_to_the_whole_text(up):
    """Each of these characters takes several tokens, so runs end inside them."""
    prompt = "你好世界 🌍🎉 " * 4
    with up.speculating("serial", lookup=False):
        chunks = list(up.complete(prompt, 30, stream=True, stream_options={"include_usage": True}))
    text = "".join(chunk.choices[0].text for chunk in chunks if chunk.choices)
    assert "🌍" in text
    assert "世界" in text
    assert text == up.complete(prompt, 30).choices[0].text
    assert chunks[-1].usage.completion_tokens == 30


def test_a_tool_call_streams_with_no_parser_flag(up):
    """SmolLM2's template shows no tools, so earlier turns show it what a call looks like."""
    messages = []
    for city in ("Oslo", "Lima", "Rome"):
        call = json.dumps({"name": "get_weather", "arguments": {"city": city}})
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"},
        ]
    messages.append({"role": "user", "content": "Weather in Paris?"})
    with up.speculating("serial", lookup=False):
        choices = [c.choices[0] for c in up.chat(messages, 48, tools=[WEATHER], stream=True)]
    parts = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
    assert [part.name for part in parts if part.name] == ["get_weather"]
    assert json.loads("".join(part.arguments or "" for part in parts)) == {"city": "Paris"}
    assert choices[-1].finish_reason == "tool_calls"
    assert "tool-call parser qwen, reasoning parser none" in up.command.errors
