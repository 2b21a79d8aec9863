import threading

import pytest

from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.datasets.rows import user_prompt
from spectre_runtime.measure.endpoint import find_endpoint
from spectre_runtime.measure.load import Load, RequestPlan, Traffic
from spectre_runtime.measure.service import summarize
from spectre_runtime.measure.stream import Generation
from tests.unit.measure.scripted_chat_server import ANSWER, chat_server, chunk, usage

PROMPTS = [user_prompt("a"), user_prompt("b")]


def traffic(server, silence_s=10, **load):
    endpoint = find_endpoint(f"{server.url}/v1/")
    return Traffic(endpoint, PROMPTS, Generation(silence_s=silence_s), Load(**load))


def test_tokens_come_from_usage_because_a_chunk_may_hold_several(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    with chat_server() as server:
        (reply,) = traffic(server, requests=1).run().replies
    assert (reply.text, reply.tokens, reply.completed) == ("one two three", 3, True)
    assert reply.sent < reply.first_token < reply.last_token <= reply.ended


def test_exactly_the_asked_number_run_at_once():
    together = threading.Barrier(3, timeout=5)

    def script(body):
        together.wait()
        return ANSWER

    with chat_server(script) as server:
        replies = traffic(server, requests=6, concurrency=3).run().replies
    assert all(reply.completed for reply in replies)
    assert max(sum(b.sent <= a.sent < b.ended for b in replies) for a in replies) == 3


def test_arrivals_follow_the_rate_and_the_seed():
    with chat_server() as server:
        first, second = (traffic(server, requests=2000, rate=50) for _ in range(2))
    arrivals = list(first._arrivals())
    assert arrivals == list(second._arrivals())
    assert arrivals[-1] == pytest.approx(2000 / 50, rel=0.1)


def test_repeated_prompts_never_share_a_cache_entry():
    with chat_server() as server:
        traffic(server, requests=4, concurrency=1).run()
    assert [body["messages"] for body in server.requests] == PROMPTS * 2
    assert len({body["cache_salt"] for body in server.requests}) == 4


@pytest.mark.parametrize(
    ("owner", "extra"), [("llamacpp", {"cache_prompt", "ignore_eos"}), ("someone", set())]
)
def test_a_server_gets_only_fields_that_it_knows(owner, extra):
    with chat_server(owner=owner) as server:
        traffic(server, requests=1).run()
    standard = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
    assert set(server.requests[0]) == standard | extra


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (400, "HTTP 400: the prompt is too long"),
        ([chunk("half")], "ended before"),
        ([chunk("half"), chunk(None, "abort")], "ended before"),
        ([chunk("half"), {"error": {"message": "out of memory"}}], "out of memory"),
        (["<html>"], "not in OpenAI's format"),
        ([[1, 2]], "not in OpenAI's format"),
    ],
)
def test_a_broken_answer_is_a_failure_and_adds_no_tokens(events, cause):
    with chat_server(lambda body: events) as server:
        sent = traffic(server, requests=1).run()
    service = summarize(sent.replies, sent.seconds)
    assert (service.failed, service.output_tokens) == (1, 0)
    with pytest.raises(SpectreError, match=cause):
        sent.require_an_answer()


def test_each_turn_follows_the_answer_to_the_one_before_and_shares_its_cache():
    thought = {"choices": [{"delta": {"reasoning_content": "hm"}}]}
    with chat_server(lambda body: [thought, *ANSWER]) as server:
        sent = traffic(server, requests=2, concurrency=1)
        sent.plans = [RequestPlan(follow_ups=["c", "d"]), RequestPlan()]
        sent.run()
    said = [[message["content"] for message in body["messages"]] for body in server.requests]
    answer = "one two three"
    assert said == [["a"], ["a", answer, "c"], ["a", answer, "c", answer, "d"], ["b"]]
    *conversation, other = (body["cache_salt"] for body in server.requests)
    assert len(set(conversation)) == 1
    assert other not in conversation
    service = summarize(sent.replies, sent.seconds)
    assert (service.completed, service.output_tokens) == (4, 12)


def test_a_failed_turn_ends_its_conversation():
    with chat_server(lambda body: 400 if len(body["messages"]) > 1 else ANSWER) as server:
        sent = traffic(server, requests=1)
        sent.plans = [RequestPlan(follow_ups=["c", "d"])]
        service = summarize(sent.run().replies, sent.seconds)
    assert (len(server.requests), service.completed, service.failed) == (2, 1, 1)


def test_a_replay_keeps_the_trace_s_times_and_lengths_while_earlier_requests_run():
    both = threading.Barrier(2, timeout=5)

    def script(body):
        both.wait()
        return ANSWER

    with chat_server(script) as server:
        sent = traffic(server, requests=2, trace_speed=1.0)
        sent.plans = [RequestPlan(output_tokens=900), RequestPlan(arrival_s=0.1, output_tokens=2)]
        first, second = sent.run().replies
    assert second.sent - first.sent == pytest.approx(0.1)
    assert first.completed
    assert first.first_token > second.sent
    assert sorted((b["max_tokens"], b["ignore_eos"]) for b in server.requests) == [
        (2, True),
        (900, True),
    ]


def test_a_silent_server_times_out():
    release = threading.Event()
    with chat_server(lambda body: release.wait(5) and []) as server:
        (reply,) = traffic(server, silence_s=0.05, requests=1).run().replies
        release.set()
    assert "timed out" in reply.error


def test_traffic_beside_a_run_is_cut_off_with_the_tokens_it_had():
    release = threading.Event()

    def endless(body):
        yield from (chunk("one two"), usage(2))
        release.wait(5)

    def after_the_native_tokens(body):
        for _ in range(1000):
            if release.wait(0.005) or native.replies[0].counted_tokens:
                break
        return ANSWER

    with chat_server(after_the_native_tokens) as target, chat_server(endless) as drafter:
        native = traffic(drafter, requests=10, concurrency=1)
        traffic(target, requests=1).run(beside=[native])
        release.set()
    service = summarize(native.replies, native.seconds)
    assert (service.unfinished, service.completed, service.output_tokens) == (1, 0, 2)
