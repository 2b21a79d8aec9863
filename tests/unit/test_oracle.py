"""The comparison behind `pytest -m gpu` excuses near ties and nothing else."""

import pytest

from tests.servers.oracle import MOST_TIES, assert_answers, record, ties_taken

LENGTH, TOLERANCE = 6, 0.25
CLEAR = (2.0, 3.0)
TIE = (0.125, 0.25)  # the third token is within the tolerance too


def oracle(gaps):
    """A model that counts. After token n it ranks n + 1, n + 100 and n + 200, in that order.

    `gaps` says, for some positions, how far the second and the third lie below the first.
    """

    def continue_from(prefix):
        tokens, top_logprobs = [], []
        for position in range(LENGTH):
            last = tokens[-1] if tokens else 0
            second, third = gaps.get(position, CLEAR)
            top_logprobs.append({last + 1: -1.0, last + 100: -1 - second, last + 200: -1 - third})
            tokens.append(prefix[position] if position < len(prefix) else last + 1)
        return tokens, top_logprobs

    return continue_from


def expected(gaps):
    return record(oracle(gaps), TOLERANCE)


@pytest.mark.parametrize(
    ("gaps", "answer", "ties"),
    [
        pytest.param({2: TIE}, [1, 2, 3, 4, 5, 6], 0, id="equal"),
        pytest.param({2: TIE}, [1, 2, 102, 103, 104, 105], 1, id="the runner-up"),
        pytest.param({0: TIE, 5: TIE}, [100, 101, 102, 103, 104, 204], 2, id="first and last"),
        pytest.param({2: (TOLERANCE, 3)}, [1, 2, 102, 103, 104, 105], 1, id="at the tolerance"),
        pytest.param({2: (0.125, 0.125)}, [1, 2, 202, 203, 204, 205], 1, id="joint runner-up"),
    ],
)
def test_right_answers_pass(gaps, answer, ties):
    assert ties_taken(answer, expected(gaps)) == ties


@pytest.mark.parametrize(
    ("gaps", "answer", "complaint"),
    [
        pytest.param({2: TIE}, [1, 2, 202, 203, 204, 205], "token 2 is 202", id="third at a tie"),
        pytest.param({2: TIE}, [1, 2, 77, 78, 79, 80], "token 2 is 77", id="any token at a tie"),
        pytest.param({2: (0.26, 3)}, [1, 2, 102, 103, 104, 105], "token 2 is", id="no tie"),
        pytest.param({1: TIE}, [1, 2, 102, 103, 104, 105], "token 2 is", id="a tie elsewhere"),
        pytest.param({2: TIE}, [1, 2, 102, 103, 104, 9], "token 5 is 9", id="wrong after a tie"),
        pytest.param({2: TIE}, [1, 2, 102, 4, 5, 6], "token 3 is 4", id="the tie is forgotten"),
        pytest.param({}, [1, 2, 3, 4, 5], "5 tokens", id="short"),
        pytest.param({2: TIE}, [1, 2, 102], "3 tokens", id="short after a tie"),
        pytest.param({}, [1, 2, 3, 4, 5, 6, 7], "7 tokens", id="long"),
        pytest.param({}, [], "0 tokens", id="empty"),
    ],
)
def test_wrong_answers_fail(gaps, answer, complaint):
    with pytest.raises(AssertionError, match=complaint):
        ties_taken(answer, expected(gaps))


def test_an_answer_may_not_take_every_tie():
    all_ties = expected(dict.fromkeys(range(LENGTH), TIE))
    with pytest.raises(AssertionError, match=f"taken {MOST_TIES} near ties already"):
        ties_taken([100, 200, 300, 400, 500, 600], all_ties)


def test_the_share_of_excused_answers_is_bounded():
    equal, excused = [1, 2, 3, 4, 5, 6], [1, 2, 102, 103, 104, 105]
    four = [expected({2: TIE})] * 4
    assert_answers([equal, equal, equal, excused], four, 0.25)
    with pytest.raises(AssertionError, match="2 of 4 answers"):
        assert_answers([equal, equal, excused, excused], four, 0.25)


def test_a_wrong_or_missing_answer_fails_the_batch():
    equal, two = [1, 2, 3, 4, 5, 6], [expected({})] * 2
    with pytest.raises(AssertionError, match="answer 1: token 5"):
        assert_answers([equal, [1, 2, 3, 4, 5, 9]], two, 1)
    with pytest.raises(AssertionError, match="1 answers to 2 prompts"):
        assert_answers([equal], two, 1)


def test_an_oracle_that_ignores_the_prefix_is_refused():
    with pytest.raises(AssertionError, match="did not keep to the prefix"):
        record(lambda prefix: oracle({2: TIE})([]), TOLERANCE)


def test_an_oracle_whose_logprobs_contradict_its_tokens_is_refused():
    with pytest.raises(AssertionError, match="not its best"):
        expected({2: (-0.125, 3)})
