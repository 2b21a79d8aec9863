"""The greedy answers that plain SGLang allows, recorded so that it can stop before spectre starts.

Rounding may turn a near tie either way. So the oracle also continues from the runner-up of each
near tie, and an answer that takes one is still checked to its last token.
"""

import json
from dataclasses import dataclass

import dill

MOST_TIES = 3  # that one answer may take; each further one multiplies the branches to record
TOP_LOGPROBS = 4  # runners-up can tie exactly, since logits have few bits
ROUNDING = 1e-5  # of a float32 logprob


@dataclass(frozen=True)
class Expected:
    tokens: list[int]
    branches: dict[tuple[int, int], "Expected"]  # by a near tie's position and its runner-up


def record(continue_from, tolerance, prefix=(), ties_left=MOST_TIES):
    """`continue_from(prefix)` gives a whole answer, and each position's best logprobs by token."""
    tokens, top_logprobs = continue_from(list(prefix))
    assert tokens[: len(prefix)] == list(prefix), "the oracle did not keep to the prefix"
    branches = {}
    for position in range(len(prefix), len(tokens)) if ties_left else ():
        for rival in _close_runners_up(tokens[position], top_logprobs[position], tolerance):
            branch = [*tokens[:position], rival]
            branches[position, rival] = record(continue_from, tolerance, branch, ties_left - 1)
    return Expected(tokens, branches)


def _close_runners_up(chosen, logprobs, tolerance):
    assert logprobs.get(chosen) == max(logprobs.values()), "the oracle's token is not its best"
    others = {token: logprob for token, logprob in logprobs.items() if token != chosen}
    second = max(others.values())
    if logprobs[chosen] - second > tolerance + ROUNDING:
        return []
    return [token for token, logprob in others.items() if logprob == second]


def ties_taken(answer, expected):
    """Fails on any other difference."""
    length = len(expected.tokens)
    assert len(answer) == length, f"{len(answer)} tokens, and plain SGLang gave {length}"
    ties = 0
    for position, token in enumerate(answer):
        if token != expected.tokens[position]:
            assert (position, token) in expected.branches, (
                f"token {position} is {token}, and plain SGLang's is {expected.tokens[position]}. "
                + (
                    "It is not the runner-up of a near tie."
                    if ties < MOST_TIES
                    else f"The answer has taken {ties} near ties already."
                )
            )
            expected = expected.branches[position, token]
            ties += 1
    return ties


def assert_answers(answers, expected, excused_share):
    """At most `excused_share` of the answers may differ from the oracle's, at near ties alone."""
    assert len(answers) == len(expected), f"{len(answers)} answers to {len(expected)} prompts"
    excused = 0
    for number, pair in enumerate(zip(answers, expected, strict=True)):
        try:
            excused += ties_taken(*pair) > 0
        except AssertionError as error:
            raise AssertionError(f"answer {number}: {error}") from None
    assert excused <= excused_share * len(answers), (
        f"{excused} of {len(answers)} answers took a near tie, too many for rounding to explain"
    )


def generate(server, input_ids, sampling, **fields):
    """`input_ids` is one prompt, or a list of prompts that then arrive together."""
    body = {"input_ids": input_ids, "sampling_params": sampling, **fields}
    response = server.http.post("/generate", json=body)
    assert response.is_success, response.text
    return response.json()


def ask(oracle, prompt, sampling, tolerance):
    """`oracle` is a plain server that was started with --enable-custom-logit-processor."""

    def continue_from(prefix):
        reply = generate(
            oracle,
            prompt,
            sampling | {"custom_params": {"prefix": prefix}},
            custom_logit_processor=_prefix_forcer() if prefix else None,
            return_logprob=True,
            top_logprobs_num=TOP_LOGPROBS,
        )
        positions = reply["meta_info"]["output_top_logprobs"]
        top_logprobs = [{token: logprob for logprob, token, _ in best} for best in positions]
        return reply["output_ids"], top_logprobs

    return record(continue_from, tolerance)


def _prefix_forcer():
    """Penalties count output tokens alone, so a prefix cannot be added to the prompt."""

    class ForcePrefix:  # local, so that dill sends its code and the server need not import it
        def __call__(self, logits, rows):
            for row, params in enumerate(rows):
                position = len(params["__req__"].output_ids)
                if position < len(params["prefix"]):
                    logits[row, params["prefix"][position]] = logits[row].max() + 1
            return logits

    return json.dumps({"callable": dill.dumps(ForcePrefix, recurse=True).hex()})
