import pytest

from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench.answers import TieJudge, compare_answers
from spectre_runtime.measure.datasets.rows import user_prompt
from spectre_runtime.measure.stream import Reply


class ScoredTarget:
    def __init__(self, dtype, logprobs):
        self.dtype, self.logprobs, self.scored = dtype, logprobs, []

    def tokenize(self, messages):
        return [100, 101]

    def call(self, route, body=None, timeout_s=None):
        if route != "/generate":
            return {"dtype": self.dtype}
        if self.logprobs is None:
            raise SpectreError("no logprobs here")
        self.scored.append(body["input_ids"])
        rivals = [[self.logprobs[token], token] for token in body["token_ids_logprob"]]
        best = [[max(self.logprobs.values())]]
        return {"meta_info": {"output_token_logprobs": best, "output_token_ids_logprobs": [rivals]}}


def compare(target, expected, *others):
    def reply(ids):
        return Reply(ended=1.0, token_ids=ids, pieces=["the same text"])

    reference = [reply(expected)] * len(others)
    return compare_answers([user_prompt("q")], reference, [*map(reply, others)], TieJudge(target))


@pytest.mark.parametrize(
    ("dtype", "logprobs", "excused"),
    [
        ("float32", {2: -1.0, 9: -1.0005}, True),
        ("float32", {2: -1.0, 9: -1.125}, False),
        ("bfloat16", {2: -1.0, 9: -1.125}, True),
        ("bfloat16", {2: -1.0, 9: -1.375}, False),
        ("float32", {2: -3.0, 9: -3.0, 5: -1.0}, False),  # a tie, but not for the best place
        ("float32", {2: -1.0, 5: -1.0, 9: -3.0}, False),  # a tie, but another token was given
        ("float32", None, False),
    ],
)
def test_only_a_shown_near_tie_is_excused(dtype, logprobs, excused):
    (difference,) = compare(ScoredTarget(dtype, logprobs), [1, 2, 3], [1, 9, 4]).differences
    assert (difference.position, difference.excused) == (1, excused)


def test_a_conversation_is_compared_up_to_its_first_difference():
    def conversation(*turns):
        reply = None
        for ids in reversed(turns):
            reply = Reply(ended=1.0, token_ids=ids, next_turn=reply, prompt=user_prompt("q"))
        return [reply]

    judge = TieJudge(ScoredTarget("float32", {2: -1.0, 9: -2.0}))
    answers = compare_answers([], conversation([1], [2], [3]), conversation([1], [9], [4]), judge)
    assert (answers.equal, [each.chat_turn for each in answers.differences]) == (1, [1])


def test_the_target_scores_the_shared_prefix_once():
    target = ScoredTarget("float32", {2: -1.0, 9: -2.0})
    answers = compare(target, [1, 2], [1, 9], [1, 2], [1, 9])
    assert (answers.equal, [d.request for d in answers.differences]) == (1, [0, 2])
    assert target.scored == [[100, 101, 1]]


def test_an_answer_that_runs_on_is_never_excused():
    (difference,) = compare(ScoredTarget("bfloat16", {}), [1, 2], [1, 2, 3]).differences
    assert (difference.position, difference.excused) == (2, False)
