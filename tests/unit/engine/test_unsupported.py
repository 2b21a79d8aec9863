"""Options and models that speculation cannot serve."""

from types import SimpleNamespace

import pytest

from spectre_runtime.engine.target.unsupported import model_refusal, refusal


@pytest.mark.parametrize("option", ["enable_hisparse", "enable_two_batch_overlap"])
def test_an_option_that_assumes_one_token_a_step_is_refused(option):
    off = {"enable_hisparse": False, "enable_two_batch_overlap": False}
    assert refusal(SimpleNamespace(**off)) is None
    assert f"--{option.replace('_', '-')}" in refusal(SimpleNamespace(**off | {option: True}))


def test_a_model_that_embeds_ngrams_is_refused():
    assert "LongCat" in model_refusal(SimpleNamespace(use_ngram_embedding=True), "LongCat")
