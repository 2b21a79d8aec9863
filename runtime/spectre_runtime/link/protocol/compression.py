"""Context compression: the drafter sees only parts of a long prompt."""

from collections.abc import Sequence

from spectre_runtime.tuning import Tuning

SHORT_PROMPT = 1024  # up to this many tokens, a prompt that fits stays whole
_LEAST_KEPT = 256


def hidden_span(
    tuning: Tuning, prompt: int, length: int, capacity: int, wanted: bool
) -> range | None:
    """The middle that the paper's rule hides. None when the request must sit out.

    `length` counts the prompt and the answer so far, and `capacity` is what the drafter can hold.
    """
    fits = length <= capacity
    if tuning.compression == "off":
        return range(0) if fits else None
    kept = max(_LEAST_KEPT, round(prompt * tuning.compression_ratio))
    wanted = wanted or tuning.compression == "on"
    if wanted and prompt > SHORT_PROMPT and length - prompt + kept <= capacity:
        return range(kept // 2, prompt - (kept - kept // 2))
    if fits:
        return range(0)
    # Half the room stays free, so that a growing answer is seldom compressed again.
    end = capacity // 4
    return range(end, length - end) if end else None


def without(tokens: list[int], spans: Sequence[range], end: int | None = None) -> list[int]:
    kept, start = [], 0
    for span in spans:
        kept += tokens[start : span.start]
        start = span.stop
    return kept + tokens[start:end]
