"""The types of a request on its way to the scheduler, and how the scheduler fails one."""

from http import HTTPStatus
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers import io_struct, schedule_batch, schedule_policy
from sglang.srt.sampling import sampling_params

from spectre_runtime.engine.sglang_api.request_types import Req

GenerateRequest: type = io_struct.GenerateReqInput  # one or many prompts, as the client sent them
TokenizedRequest: type = io_struct.TokenizedGenerateReqInput  # one, as the scheduler gets it
SamplingParams: type = sampling_params.SamplingParams
SessionParams: type = io_struct.SessionParams
END_ADMISSION: object = schedule_policy.AddReqResult.OTHER  # for this prefill


def pickles_requests() -> bool:
    """Otherwise they travel as MessagePack, which holds them to their declared types."""
    return envs.SGLANG_USE_PICKLE_IPC.get()


def fail_running_request(req: Req, message: str) -> None:
    req.to_finish = _bad_request(message)


def refuse_request(scheduler: Any, request: Any, message: str) -> None:
    """Of one that has not entered the queue."""
    abort = io_struct.AbortReq(rid=request.rid, finished_reason=_bad_request(message).to_json())
    scheduler.send_abort_output(abort, request)


def _bad_request(message: str) -> Any:
    return schedule_batch.FINISH_ABORT(message, HTTPStatus.BAD_REQUEST, "BadRequestError")
