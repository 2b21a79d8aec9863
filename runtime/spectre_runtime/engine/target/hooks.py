"""The target's hooks: what it needs of SGLang beyond the interface of a speculative worker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.metrics_reporter import SchedulerMetricsReporter
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner.base_cuda_graph_runner import get_batch_sizes_to_capture
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.runtime_context import get_spec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from spectre_runtime.engine.passes.graphs import without_speculation
from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.arguments import ALGORITHM
from spectre_runtime.engine.target.algorithm import ChainVerifyInput, SpectreAlgorithm, hidden_mode
from spectre_runtime.engine.target.reply_counts import count_drafts
from spectre_runtime.engine.target.scheduler_bridge import SchedulerBridge
from spectre_runtime.engine.target.stops import check_token_by_token
from spectre_runtime.engine.target.worker import SpeculativeWorker

_bridge: SchedulerBridge | None = None  # a process has one scheduler


def register() -> None:
    declare = SpeculativeAlgorithm.register(
        ALGORITHM, supports_overlap=True, spec_class=SpectreAlgorithm
    )
    declare(lambda _: SpeculativeWorker)
    # SGLang denies this under speculation, for drafters that read a prefill's hidden states.
    Req.is_prefill_only = property(lambda req: req.sampling_params.max_new_tokens == 0)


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


def _retract(original: Callable[..., None], req: Req) -> None:
    original(req)
    if _bridge:
        _bridge.retracted()


def _check_finish(original: Callable[..., None], req: Req, new_accepted_len: int = 1) -> None:
    check_token_by_token(original, req, new_accepted_len)


def _stream_output(
    original: Callable[..., None], streamer: object, reqs: list[Req], *args: Any, **kwargs: Any
) -> None:
    if _bridge:
        _bridge.record_output(reqs)
    original(streamer, reqs, *args, **kwargs)


def _needs_current_tokens(original: Callable[..., bool], batch: ScheduleBatch) -> bool:
    """Makes the overlap scheduler finish a round before the next, as it does for grammars."""
    return original(batch) or batch.sampling_info.has_custom_logit_processor


def _process_result(
    original: Callable[..., None],
    scheduler: Scheduler,
    batch: ScheduleBatch,
    result: GenerationBatchResult,
) -> None:
    if _bridge and (copied := getattr(result, "copy_done", None)) is not None:
        _bridge.await_device(copied)
    count_drafts(batch, result)
    original(scheduler, batch, result)


def _log_true_accept_rate(
    original: Callable[..., None], reporter: SchedulerMetricsReporter, *args: Any, **kwargs: Any
) -> None:
    """SGLang divides accepted drafts by what rounds of the widest width would have verified."""
    if _bridge and reporter.forward_ct_decode % reporter.decode_log_interval == 0:
        max_drafts = reporter.spec_num_forward_ct * (get_spec().speculative_num_draft_tokens - 1)
        reporter.spec_num_correct_drafts = max_drafts * _bridge.accept_rate_since_last_asked()
    original(reporter, *args, **kwargs)


def _logits_rows_for_every_width(original: Callable[..., int], runner: ModelRunner) -> int:
    """A narrower width's largest graph may hold more tokens than the widest's."""
    with without_speculation(runner):
        plain = max(get_batch_sizes_to_capture(runner)[0])
    widths = range(1, get_spec().speculative_num_draft_tokens)
    rows = (width * max(get_batch_sizes_to_capture(runner, width)[0]) for width in widths)
    return max(original(runner), plain, *rows)


def _copy_without_penalizers(_: Callable[..., Any], info: SamplingBatchInfo) -> SamplingBatchInfo:
    copy = replace(info, penalizer_orchestrator=None)
    copy.has_penalties = info.penalizer_orchestrator.is_required
    return copy


def _captured_input(
    _: Callable[..., Any], graphs: DecodeCudaGraphRunner, num_tokens: int
) -> ChainVerifyInput | None:
    if graphs.capture_forward_mode.is_target_verify():
        return ChainVerifyInput(graphs.captured_req_width)
    graphs.capture_hidden_mode = max(graphs.capture_hidden_mode, hidden_mode())
    return None


def _warmup_input(
    _: Callable[..., Any],
    spec_algorithm: SpeculativeAlgorithm,
    custom_mask: object,
    num_tokens_per_req: int,
    is_draft_worker: bool,
) -> ChainVerifyInput | None:
    return None if spec_algorithm.is_none() else ChainVerifyInput(num_tokens_per_req)


HOOKS: Hooks = {
    Seam.SCHEDULER_INIT: _start,
    Seam.ON_IDLE: _idle,
    Seam.PROCESS_RESULT: _process_result,
    Seam.STREAM_OUTPUT: _stream_output,
    Seam.REPORT_DECODE_STATS: _log_true_accept_rate,
    Seam.MAX_LOGITS_ROWS: _logits_rows_for_every_width,
    Seam.RELEASE_KV: _release,
    Seam.RETRACT: _retract,
    Seam.UPDATE_FINISH_STATE: _check_finish,
    Seam.BATCH_NEEDS_SYNC: _needs_current_tokens,
    Seam.COPY_SAMPLING_INFO: _copy_without_penalizers,
    Seam.GRAPH_SPEC_INPUT: _captured_input,
    Seam.WARMUP_SPEC_INPUT: _warmup_input,
}
