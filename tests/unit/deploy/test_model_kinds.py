"""Which models are taken for servable, from their config.json alone."""

import pytest
from huggingface_hub import constants

from spectre_runtime.deploy import engine_process
from spectre_runtime.deploy.engine_process import ask_engine
from spectre_runtime.deploy.models import architecture
from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, gpu_node

NODE = gpu_node(2)


@pytest.mark.parametrize("window", [40960, 262144])
def test_a_window_that_holds_the_whole_context_is_full_attention(plan, window):
    drafter = plan(NODE, drafts=[QWEN3_06B | {"sliding_window": window}]).workers[1]
    without_one = plan(NODE, drafts=[QWEN3_06B]).workers[1]
    assert drafter.placement.arguments == without_one.placement.arguments


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("BertModel", "no decoder"),
        ("Qwen3Model", "no decoder"),
        ("BertForMaskedLM", "no decoder"),
        ("Qwen3ForSequenceClassification", "no decoder"),
        ("Qwen2ForRewardModel", "no decoder"),
        ("NoSuchForCausalLM", "neither SGLang nor transformers"),
    ],
)
def test_other_classes_are_refused_by_name(plan, name, why):
    with pytest.raises(UsageError, match=f"is a {name}, which .*{why}"):
        plan(NODE, QWEN3_32B | {"architectures": [name]})


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["GPT2LMHeadModel"]},
        {"architectures": ["ChatGLMModel"]},  # SGLang's alone, and named like an encoder
        {"architectures": ["HeliumForCausalLM"]},  # transformers' alone
        {"architectures": ["MineForCausalLM"], "auto_map": {"AutoModel": "mine.Mine"}},
    ],
)
def test_a_class_that_sglang_can_load_passes(plan, config):
    assert plan(NODE, QWEN3_32B | config).workers


def test_a_text_config_gets_transformers_defaults(model):
    config = {
        "architectures": ["LlavaForConditionalGeneration"],
        "model_type": "llava",
        "text_config": {
            "model_type": "llama",
            "max_position_embeddings": 4096,
            "vocab_size": 32064,
        },
    }
    shape = open_model(model(config)).architecture
    assert (shape.hidden, shape.layers, shape.heads, shape.kv_heads) == (4096, 32, 32, 32)
    assert (shape.mlp_size, shape.context, shape.vocabulary) == (11008, 4096, 32064)


def test_sglang_is_asked_once_for_a_config_and_again_if_the_answer_is_damaged(
    model, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(architecture, "ask_engine", lambda *q: asked.append(q) or ask_engine(*q))
    first = open_model(model(QWEN3_32B)).architecture
    assert (open_model(model(QWEN3_32B)).architecture, len(asked)) == (first, 1)
    next((tmp_path / "assets").rglob("*.json")).write_text("{")
    assert (open_model(model(QWEN3_32B)).architecture, len(asked)) == (first, 2)


def test_a_query_that_fails_names_its_error(monkeypatch):
    monkeypatch.setattr(engine_process, "_idle", {})
    with pytest.raises(SpectreError, match=r"No module named no_such_query\n.*pip install"):
        ask_engine("no_such_query", None, int)


def test_a_query_has_a_deadline(monkeypatch, tmp_path):
    (tmp_path / "stuck.py").write_text("import signal; signal.pause()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(engine_process, "_idle", {})
    monkeypatch.setattr(engine_process, "TIMEOUT_S", 0.5)
    with pytest.raises(SpectreError, match="took over"):
        ask_engine("stuck", None, int)
