"""Every SGLang module on a request's path that asks whether the server speculates has a verdict.

A new release of SGLang that asks in another module fails here, until that one has been read too.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from spectre_runtime.engine.target.unsupported import model_refusal, refusal

SGLANG = Path(find_spec("sglang").origin).parent / "srt"
PATH_OF_A_REQUEST = "beam_search constrained entrypoints managers mem_cache sampling session"
ASKS = re.compile(r"spec_algorithm|speculative_algorithm")
VERDICTS = {
    "hooked, to give plain SGLang's result": """
        managers/schedule_batch managers/scheduler_components/batch_result_processor
        managers/scheduler_components/metrics_reporter mem_cache/allocation_sizing
        mem_cache/allocator/base""",
    "the same for a client, or only adds figures on speculation": """
        managers/mm_utils managers/overlap_utils managers/scheduler managers/tokenizer_manager
        managers/tokenizer_control_mixin managers/tp_worker managers/utils mem_cache/common
        managers/scheduler_components/internal_state managers/scheduler_components/load_inquirer
        managers/scheduler_components/output_streamer mem_cache/kv_cache_builder
        mem_cache/kv_cache_configurator mem_cache/hybrid_cache/hybrid_pool_assembler""",
    "the request is refused by name": "beam_search/coordinator",
    "the option or the model is refused at start": """
        managers/scheduler_components/dp_attn managers/scheduler_components/dynamic_chunk_sizer
        managers/scheduler_pp_mixin mem_cache/deepseek_v4_memory_pool mem_cache/page_interleave""",
}


def test_each_module_that_asks_has_a_verdict():
    asking = {
        str(file.relative_to(SGLANG).with_suffix(""))
        for package in PATH_OF_A_REQUEST.split()
        for file in (SGLANG / package).rglob("*.py")
        if ASKS.search(file.read_text())
    }
    assert asking == {module for modules in VERDICTS.values() for module in modules.split()}


@pytest.mark.parametrize("option", ["enable_hisparse", "enable_two_batch_overlap"])
def test_an_option_that_assumes_one_token_a_step_is_refused(option):
    off = {"enable_hisparse": False, "enable_two_batch_overlap": False}
    assert refusal(SimpleNamespace(**off)) is None
    assert f"--{option.replace('_', '-')}" in refusal(SimpleNamespace(**off | {option: True}))


def test_a_model_that_embeds_ngrams_is_refused():
    assert "LongCat" in model_refusal(SimpleNamespace(use_ngram_embedding=True), "LongCat")
