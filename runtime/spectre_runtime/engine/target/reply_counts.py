"""A reply's count of drafts. SGLang's own assumes that every round had the widest width.

The true count travels to the HTTP process as `spec_num_cap_tokens`, which chains have no use for.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.utils import GenerationBatchResult

from spectre_runtime.engine.seams import Hooks, Seam


def count_drafts(batch: ScheduleBatch, result: GenerationBatchResult) -> None:
    """For the requests whose accepted drafts SGLang is about to count."""
    for req, drafts in zip(batch.reqs, getattr(result, "spectre_drafts", ()), strict=False):
        if drafts and not (req.is_retracted or req.finished()):
            req.spec_num_cap_tokens += len(drafts)


def _report_true_counts(
    original: Callable[..., None], manager: object, meta: dict[str, Any], output: Any, row: int
) -> None:
    original(manager, meta, output, row)
    meta.pop("spec_cap_length", None)
    if "spec_num_proposed_drafts" in meta:
        meta["spec_num_proposed_drafts"] = drafted = output.spec_num_cap_tokens[row]
        meta["spec_accept_rate"] = meta["spec_num_correct_drafts"] / max(1, drafted)


HOOKS: Hooks = {Seam.SPECULATION_FIGURES: _report_true_counts}
