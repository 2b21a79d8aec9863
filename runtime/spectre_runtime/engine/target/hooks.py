"""The target's hooks: what it needs of SGLang beyond the interface of a speculative worker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from spectre_runtime.engine.sglang_api.batch_types import (
    BatchResult,
    SamplingBatchInfo,
    ScheduleBatch,
)
from spectre_runtime.engine.sglang_api.config import get_spec
from spectre_runtime.engine.sglang_api.graphs import graph_batch_sizes
from spectre_runtime.engine.sglang_api.request_types import Req
from spectre_runtime.engine.sglang_api.runner_types import GraphRunner, ModelRunner
from spectre_runtime.engine.sglang_api.scheduler_types import MetricsReporter, Scheduler
from spectre_runtime.engine.sglang_api.seams import Hooks, Seam
from spectre_runtime.engine.sglang_api.speculative import (
    register_algorithm,
    replace_is_prefill_only,
)
from spectre_runtime.engine.startup.arguments import ALGORITHM
from spectre_runtime.engine.target import reserved_kv
from spectre_runtime.engine.target.algorithm import ChainVerifyInput, SpectreAlgorithm
from spectre_runtime.engine.target.late_drafts import load_then_call_back
from spectre_runtime.engine.target.reply_counts import count_drafts
from spectre_runtime.engine.target.scheduler_bridge import SchedulerBridge
from spectre_runtime.engine.target.stops import (
    check_token_by_token,
    continue_from_the_stop,
    keep_token_after_grammar,
)
from spectre_runtime.engine.target.streams import split_stream
from spectre_runtime.engine.target.worker import SpeculativeWorker

_bridge: SchedulerBridge | None = None  # a process has one scheduler


def register() -> None:
    register_algorithm(ALGORITHM, SpectreAlgorithm, SpeculativeWorker)
    # SGLang denies this under speculation, for drafters that read a prefill's hidden states.
    replace_is_prefill_only(lambda req: req.sampling_params.max_new_tokens == 0)


def _start(original: Callable[..., None], scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:
    global _bridge
    original(scheduler, *args, **kwargs)
    scheduler.draft_worker.start(scheduler)
    _bridge = scheduler.draft_worker.bridge


def _idle(original: Callable[..., None], scheduler: Scheduler) -> None:
    if _bridge:
        _bridge.idle()
    original(scheduler)


def _release(original: Callable[..., None], req: Req, *args: Any, **kwargs: Any) -> None:
    """Finish, abort and retraction all come through here."""
    original(req, *args, **kwargs)
    if _bridge:
        _bridge.release(req)


def _check_finish(original: Callable[..., None], req: Req, new_accepted_len: int = 1) -> None:
    check_token_by_token(original, req, new_accepted_len)
    if _bridge and req.output_ids:
        _bridge.record_output(req, new_accepted_len)


def _needs_current_tokens(original: Callable[..., bool], batch: ScheduleBatch) -> bool:
    """Makes the overlap scheduler finish a round before the next, as it does for grammars."""
    return original(batch) or batch.sampling_info.has_custom_logit_processor


def _process_result(
    original: Callable[..., None], scheduler: Scheduler, batch: ScheduleBatch, result: BatchResult
) -> None:
    if _bridge and (copied := getattr(result, "copy_done", None)) is not None:
        _bridge.await_device(copied)
    count_drafts(batch, result)
    original(scheduler, batch, result)


def _log_true_accept_rate(
    original: Callable[..., None], reporter: MetricsReporter, *args: Any, **kwargs: Any
) -> None:
    """SGLang divides accepted drafts by what rounds of the widest width would have verified."""
    if _bridge and reporter.forward_ct_decode % reporter.decode_log_interval == 0:
        max_drafts = reporter.spec_num_forward_ct * (get_spec().speculative_num_draft_tokens - 1)
        reporter.spec_num_correct_drafts = max_drafts * _bridge.accept_rate_since_last_asked()
    original(reporter, *args, **kwargs)


def _logits_rows_for_every_width(original: Callable[..., int], runner: ModelRunner) -> int:
    """A narrower width's largest graph may hold more tokens than the widest's."""
    widths = range(1, get_spec().speculative_num_draft_tokens)
    rows = (width * max(graph_batch_sizes(runner, width)) for width in widths)
    return max(original(runner), *rows)


def _copy_without_penalizers(_: Callable[..., Any], info: SamplingBatchInfo) -> SamplingBatchInfo:
    copy = replace(info, penalizer_orchestrator=None)
    copy.has_penalties = info.penalizer_orchestrator.is_required
    return copy


def _captured_input(
    _: Callable[..., Any], graphs: GraphRunner, num_tokens: int
) -> ChainVerifyInput:
    return ChainVerifyInput(graphs.captured_req_width)


def _warmup_input(
    _: Callable[..., Any],
    spec_algorithm: object,
    custom_mask: object,
    num_tokens_per_req: int,
    is_draft_worker: bool,
) -> ChainVerifyInput:
    return ChainVerifyInput(num_tokens_per_req)


HOOKS: Hooks = {
    Seam.SCHEDULER_INIT: _start,
    Seam.ON_IDLE: _idle,
    Seam.PROCESS_RESULT: _process_result,
    Seam.REPORT_DECODE_STATS: _log_true_accept_rate,
    Seam.MAX_LOGITS_ROWS: _logits_rows_for_every_width,
    Seam.RELEASE_KV: _release,
    Seam.UPDATE_FINISH_STATE: _check_finish,
    Seam.BATCH_NEEDS_SYNC: _needs_current_tokens,
    Seam.COPY_SAMPLING_INFO: _copy_without_penalizers,
    Seam.ACCEPT_GRAMMAR_TOKENS: keep_token_after_grammar,
    Seam.JOIN_SESSION_TURNS: continue_from_the_stop,
    Seam.RESPONSE_STREAM: split_stream,
    Seam.EXTRA_ROW_LENGTH: reserved_kv.widen_request_rows,
    Seam.MAX_NEW_TOKENS_FOR_MEMORY: reserved_kv.fit_answer_to_pool,
    Seam.CACHE_SESSION_TURN: reserved_kv.keep_only_written_kv,
    Seam.GRAPH_LOAD_BATCH: load_then_call_back,
    Seam.GRAPH_SPEC_INPUT: _captured_input,
    Seam.WARMUP_SPEC_INPUT: _warmup_input,
}
