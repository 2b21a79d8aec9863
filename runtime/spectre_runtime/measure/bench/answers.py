"""Greedy answers against those of `off`. A difference is excused only at a near tie."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import msgspec

from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.endpoint import Endpoint
from spectre_runtime.measure.stream import Reply, every_turn

# Two units in the last place of a logit between 16 and 32, where the best ones usually lie.
# Logprobs show the gap between logits but not their size.
TOLERANCES = {"float32": 0.001, "float16": 2**-5, "bfloat16": 2**-2}
_DTYPE_ALIASES = {"float": "float32", "half": "float16", "auto": "bfloat16"}
CHECK_TIMEOUT_S = 600.0


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    request: int  # counted from 0 in the order sent
    position: int | None = None  # of the first token that differs; None when text was compared
    logit_gap: float | None = None  # from the best token to the worse of the two; None if unchecked
    tolerance: float | None = None
    excused: bool = False
    chat_turn: int = 0  # in the request's conversation


class Answers(msgspec.Struct, frozen=True):
    equal: int
    differences: list[Difference]


class TieJudge:
    """Asks the target how close two tokens were. Each question costs one prefill."""

    def __init__(self, target: Endpoint, tolerance: float | None = None) -> None:
        self._target, self._given_tolerance = target, tolerance
        self._gaps: dict[tuple[object, ...], float | None] = {}

    @cached_property
    def tolerance(self) -> float:
        if self._given_tolerance is not None:
            return self._given_tolerance
        dtype = self._target.call("/server_info").get("dtype")
        return TOLERANCES.get(_DTYPE_ALIASES.get(dtype, dtype), TOLERANCES["float32"])

    def explain(self, request: int, prompt: Prompt, one: list[int], other: list[int]) -> Difference:
        for position, rivals in enumerate(zip(one, other, strict=False)):
            if rivals[0] != rivals[1]:
                gap = self.gap(prompt, one[:position], rivals)
                return Difference(
                    request=request,
                    position=position,
                    logit_gap=gap,
                    tolerance=self.tolerance,
                    # Logprobs are float32, so a gap of just the tolerance may come out above it.
                    excused=gap is not None and gap <= self.tolerance + 1e-5,
                )
        # No tie explains a stop in another place.
        return Difference(request=request, position=min(len(one), len(other)))

    def gap(self, prompt: Prompt, shared: list[int], rivals: tuple[int, int]) -> float | None:
        question = (str(prompt), tuple(shared), frozenset(rivals))
        if question not in self._gaps:
            with suppress(SpectreError):  # reported as a difference that could not be checked
                self._gaps[question] = self._ask(prompt, shared, rivals)
        return self._gaps.get(question)

    def _ask(self, prompt: Prompt, shared: list[int], rivals: tuple[int, int]) -> float | None:
        request = {
            "input_ids": self._target.tokenize(messages=prompt) + shared,
            "sampling_params": {"max_new_tokens": 1, "temperature": 0},
            "return_logprob": True,
            "token_ids_logprob": list(rivals),
        }
        scores = self._target.call("/generate", request, CHECK_TIMEOUT_S)["meta_info"]
        best = scores["output_token_logprobs"][0][0]
        gap = best - min(entry[0] for entry in scores["output_token_ids_logprobs"][0])
        return gap if math.isfinite(gap) else None


def compare_answers(
    prompts: Sequence[Prompt],
    reference: Sequence[Reply],
    replies: Sequence[Reply],
    judge: TieJudge | None,
    first: int = 0,
) -> Answers:
    """Without a judge, or without token ids, texts are compared and nothing is excused.

    Requests are numbered from `first`. After a difference, a conversation's later turns have
    other prompts, and are not compared.
    """
    equal, differences = 0, []
    for request, (ours, theirs) in enumerate(zip(reference, replies, strict=True), first):
        turns = zip(every_turn([ours]), every_turn([theirs]), strict=False)
        for chat_turn, (expected, actual) in enumerate(turns):
            if not (expected.completed and actual.completed):
                break
            if judge is None or expected.token_ids is None or actual.token_ids is None:
                difference = None if expected.text == actual.text else Difference(request=request)
            elif expected.token_ids == actual.token_ids:
                difference = None
            else:
                prompt = expected.prompt or prompts[(request - first) % len(prompts)]
                difference = judge.explain(request, prompt, expected.token_ids, actual.token_ids)
            if difference:
                differences.append(msgspec.structs.replace(difference, chat_turn=chat_turn))
                break
            equal += 1
    return Answers(equal, differences)
