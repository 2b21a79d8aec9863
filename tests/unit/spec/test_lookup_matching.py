from random import Random

import pytest

from spectre_runtime.request import Request
from spectre_runtime.spec.sources.lookup.history import AnswerHistory
from spectre_runtime.spec.sources.lookup.index import NgramIndex
from spectre_runtime.spec.sources.lookup.matcher import Match, Matcher
from spectre_runtime.spec.sources.lookup.odds import MatchOdds, RequestOdds
from spectre_runtime.spec.sources.lookup.source import INDEXED_BESIDE_A_PASS, LookupSource


def text(length, seed=0):
    return Random(seed).sample(range(200_000), length)


def matcher(tokens, index=None, history=None, tenant=None):
    found = Matcher(index or NgramIndex(16, seed=0x9E3779B97F4A7C15), history, tokens, 1, tenant)
    found.index_more(len(tokens))
    return found


def drafts(found, most=4):
    match = found.match()
    return found.after(match, most) if match else []


def test_one_at_a_time_and_all_at_once_fill_the_same_cells():
    tokens, ways = text(60), [NgramIndex(20, seed=0x9E3779B97F4A7C15) for _ in range(2)]
    ways[0].add(7, tokens, 0, 60)
    for position in range(60):
        ways[1].add(7, tokens, position, position + 1)
    for end in range(1, 60):
        assert ways[0].find(7, tokens[:end]) == ways[1].find(7, tokens[:end])
        assert set(ways[0].find(7, tokens[:end])) == {end}


def test_the_longest_match_wins_over_a_later_one():
    tokens = [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 61, 1, 2, 3, 4]
    assert drafts(matcher(tokens), 2) == [50, 51]


def test_a_loop_is_continued_past_the_end_of_the_text():
    assert drafts(matcher([9, 1, 2, 3, 1, 2, 3]), 7) == [1, 2, 3, 1, 2, 3, 1]


def test_a_copy_goes_on_after_a_replaced_token():
    source = text(40)
    source[22] = source[35]  # so that the latest occurrence is the wrong one
    tokens = [*source, *source[:4]]
    found = matcher(tokens)
    found.match()
    tokens += [*source[4:21], 999_999]
    assert drafts(found) == []
    tokens.append(source[22])
    assert drafts(found) == source[23:27]


@pytest.mark.parametrize("seed", range(5))
def test_every_match_is_real_even_in_a_table_full_of_collisions(seed):
    random, index = Random(seed), NgramIndex(6)
    history = AnswerHistory(index, capacity=64)
    for _ in range(6):
        tokens = random.choices(range(4), k=30)
        found = matcher(tokens, index, history)
        for _ in range(20):
            tokens += random.choices(range(4), k=random.randint(1, 3))
            if match := found.match():
                where = history.tokens.tolist() if match.in_history else tokens
                assert match.in_history or match.position < len(tokens)
                assert where[match.position - 1] == tokens[-1]
                assert set(found.after(match, 8)) <= set(range(4))
        history.add(history.scope_of(None), tokens, 30)


def answered(source, number, prompt, answer, tenant=None):
    """What lookup proposes after the answer's first tokens. The request then ends with it all."""
    request = Request(number, prompt + answer[:4], len(prompt), 1000, tenant)
    source.open(request)
    source.work_ahead()
    proposal = source.propose(request, 6)
    request.tokens.extend(answer[4:])
    source.release(request)
    return proposal.tokens


def test_an_answer_serves_its_own_tenant_until_a_flush():
    source, answer = LookupSource(), text(20)
    assert answered(source, 1, text(9, 1), answer, ("a", None)) == []
    assert answered(source, 2, text(9, 2), answer, ("b", None)) == []
    assert answered(source, 3, text(9, 3), answer, ("a", "key")) == []
    assert answered(source, 4, text(9, 4), answer, ("a", None)) == answer[4:10]
    source.flush()
    assert answered(source, 5, text(9, 5), answer, ("a", None)) == []


def test_a_prompt_never_serves_another_request():
    source, secret = LookupSource(), text(20)
    answered(source, 1, secret, text(9, 1), "a")
    assert answered(source, 2, text(9, 2), secret, "a") == []


def test_requests_of_no_tenant_share_no_answer():
    source, answer = LookupSource(), text(20)
    answered(source, 1, text(9, 1), answer)
    assert answered(source, 2, text(9, 2), answer) == []


def test_a_long_prompt_is_indexed_a_bounded_part_at_a_time(monkeypatch):
    index, indexed = NgramIndex(), []
    add = index.add
    monkeypatch.setattr(index, "add", lambda *a: (indexed.append(a[3] - a[2]), add(*a)))
    source, prompt = LookupSource(index=index), text(100_000)
    request = Request(1, prompt + prompt[500:510], 100_010, 200_000)
    source.open(request)
    for _ in range(25):
        assert source.propose(request, 4).tokens == []
        indexed.clear()
        source.work_ahead()
        assert 0 < sum(indexed) <= INDEXED_BESIDE_A_PASS
    request.tokens.extend([prompt[510]])
    assert source.propose(request, 4).tokens == prompt[511:515]


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_the_chance_of_a_match_follows_its_outcomes(share):
    odds, match, random = MatchOdds(), Match(0, 4, False), Random(0)
    for _ in range(400):
        odds.score(match, random.random() < share, 1, RequestOdds())
    assert odds.gains(match, 1, RequestOdds(), 1.0, 0.0) == [pytest.approx(share, abs=0.06)]
