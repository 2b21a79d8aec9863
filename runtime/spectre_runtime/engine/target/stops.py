"""Ends a request at the very token where plain decoding would."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import Req

from spectre_runtime.engine.seams import Hooks, Seam


def check_token_by_token(check: Callable[[Req, int], None], req: Req, run_len: int) -> None:
    grammar, abort = req.grammar, None
    if grammar is not None and vars(req).pop("spectre_grammar_just_ended", False):
        req.grammar, abort, req.to_finish = None, req.to_finish, None
    params = req.sampling_params
    if run_len <= 1 or req.to_finish or not (params.stop_strs or params.stop_regex_strs):
        check(req, run_len)
    else:
        _check_each_token(check, req, run_len)
    if grammar is not None:
        req.grammar, req.to_finish = grammar, req.to_finish or abort
    if req.finished_len:  # SGLang has counted the whole run
        req.reasoning_tokens = min(req.reasoning_tokens, req.finished_len)


def _check_each_token(check: Callable[[Req, int], None], req: Req, run_len: int) -> None:
    """SGLang checks a run as a whole, and so prefers a later stop string to an earlier stop."""
    run = req.output_ids[-run_len:]
    del req.output_ids[-run_len:]
    grammar = req.grammar  # it has taken the whole run, so its state holds for the last token only
    for taken, token in enumerate(run, 1):
        req.grammar = grammar if taken == run_len else None
        req.output_ids.append(token)
        if not req.finished():
            check(req, 1)
            if req.finished() and req.finished_len is None:
                req.finished_len = len(req.output_ids)


def _keep_token_after_grammar(
    original: Callable[..., list[int]], processor: object, req: Req, run: int | list[int]
) -> list[int]:
    """Plain decoding notices one token late that a grammar has ended, or refused a token.

    `ignore_eos` shows the first, and `min_tokens` beyond a grammar's longest text the second.
    """
    if isinstance(run, int):
        return original(processor, req, run)
    if req.to_finish or req.grammar.is_terminated():
        return run[:1]
    seen = len(original(processor, req, run))
    if req.to_finish:
        seen += 1  # the refused token
    elif not req.grammar.is_terminated():
        return run
    req.spectre_grammar_just_ended = seen == len(run)  # the next round brings that token
    return run[: seen + 1]


def _continue_from_the_stop(original: Callable[..., Any], last_turn: Req, *args: Any) -> Any:
    """A session's next turn would take in the tokens that a run had past the stop."""
    last_turn.output_ids = last_turn.output_ids_through_stop
    return original(last_turn, *args)


HOOKS: Hooks = {
    Seam.ACCEPT_GRAMMAR_TOKENS: _keep_token_after_grammar,
    Seam.JOIN_SESSION_TURNS: _continue_from_the_stop,
}
