"""Ends a request at the very token where plain decoding would."""

from collections.abc import Callable
from typing import Any


def check_token_by_token(check: Callable[[Any, int], None], req: Any, accepted: int) -> None:
    """SGLang checks a run as a whole, and so prefers a later stop string to an earlier stop."""
    params = req.sampling_params
    if accepted <= 1 or req.to_finish or not (params.stop_strs or params.stop_regex_strs):
        check(req, accepted)
        return
    run = req.output_ids[-accepted:]
    del req.output_ids[-accepted:]
    grammar = req.grammar  # has taken the whole run already, so it speaks for the last token only
    for taken, token in enumerate(run, 1):
        req.grammar = grammar if taken == accepted else None
        req.output_ids.append(token)
        if not req.finished():
            check(req, 1)
            if req.finished() and req.finished_len is None:
                req.finished_len = len(req.output_ids)
