"""Opens a config with SGLang's `ModelConfig`, and refuses the models that spectre cannot serve."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import sglang
import transformers
from sglang.srt.configs.model_config import ModelConfig
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from spectre_runtime.deploy.models.architecture import Question, no_rollback
from spectre_runtime.deploy.models.layers import GATED_DELTA, KDA, MAMBA2
from spectre_runtime.errors import UsageError

MOST_LAYERS = 4096

STATE_KINDS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), GATED_DELTA),
    "nemotron_h": MAMBA2,
    "kimi_linear": KDA,
}
# In a config's type, keys or layers. SGLang knows only the recurrent models that it implements.
_RECURRENT = re.compile(r"mamba|rwkv|^ssm_|^linear_(att|conv)|^conv$")
_NO_GENERATION = re.compile(
    r"(For(MaskedLM|PreTraining|QuestionAnswering|CTC|\w*Classification\w*)"
    r"|RewardModel|EmbeddingModel|^Contriever)$"
)
# SGLang 0.5.23 lets these speculate only with algorithms of its own.
_OWN_SPECULATION_ONLY = {"DeepseekV4": "DeepSeek-V4", "IQuestQ1": "IQuest-Q1"}
_OTHER_HEADS = {
    "DFlash": "DFLASH",
    "DSpark": "DSPARK",
    "Gemma4(Unified)?Assistant": "FROZEN_KV_MTP",
}


class _Attributes(dict[str, Any]):
    """A JSON object whose keys are attributes too, as a model's own config class makes them."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]


class _StoredModelConfig(ModelConfig):
    """Takes the checkpoint's quantisation as it is, whether or not this machine could run it."""

    def _verify_quantization(self) -> None:
        self.hf_quant_config = self._parse_quant_hf_config() or {}
        self.quantization = self.hf_quant_config.get("quant_method")


def read_model_config(question: Question) -> ModelConfig:
    config = {"model_type": "unnamed"} | json.loads(question.files["config.json"])
    _check_class(config, question.has_external_models)
    _check_layers(config)
    if config["model_type"] not in transformers.CONFIG_MAPPING:
        _register_plain_class(config["model_type"])
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (question.files | {"config.json": json.dumps(config)}).items():
            Path(folder, name).write_text(text)
        return _StoredModelConfig(folder, trust_remote_code=False)


def _register_plain_class(name: str) -> None:
    """It stands in for a config class that comes with the model, whose code planning never runs."""

    class PlainConfig(transformers.PretrainedConfig):
        model_type = name

        def __init__(self, **keys: Any) -> None:
            nested = json.loads(json.dumps(keys), object_hook=_Attributes)
            # Set first, since the base class completes the RoPE parameters from them.
            self.__dict__.update({"rope_parameters": None} | nested)
            super().__init__(**nested)

    transformers.AutoConfig.register(name, PlainConfig)


def _check_class(config: dict[str, Any], has_external_models: bool) -> None:
    first = config["architectures"][0]
    if algorithm := next((a for c, a in _OTHER_HEADS.items() if re.search(c, first)), None):
        raise UsageError(
            f"is a head for {algorithm}, which spectre does not support. "
            "Use an EAGLE, EAGLE-3 or MTP head, or serve with plain SGLang."
        )
    is_backbone = first in MODEL_MAPPING_NAMES.values() and first.endswith("Model")
    if config.get("is_encoder_decoder") or _NO_GENERATION.search(first) or is_backbone:
        raise UsageError(
            f"is a {first}, which is no decoder that generates text. "
            "Use a causal language model, or serve this one with plain SGLang."
        )
    brings_code = config.get("auto_map") or has_external_models
    if not brings_code and not any(map(_is_implemented, config["architectures"])):
        raise UsageError(
            f"is a {first}, which neither SGLang nor transformers implements. "
            "Check `architectures` in its config.json, or use a model that SGLang serves."
        )
    family = next((f for c, f in _OWN_SPECULATION_ONLY.items() if first.startswith(c)), None)
    experts = str((config.get("quantization_config") or {}).get("moe_quant_algo")).upper()
    if first.startswith("MiniMaxM3") and experts == "NVFP4":
        family = "MiniMax-M3 with NVFP4 experts"
    if family:
        raise UsageError(
            f"is {family}, for which SGLang allows only its own speculative algorithms. "
            "Serve it with plain SGLang."
        )


def _is_implemented(name: str) -> bool:
    """SGLang's registry would leave out each class whose kernels do not import on this machine."""
    definition = re.compile(rb"^class %s\b" % re.escape(name).encode(), re.MULTILINE)
    sources = map(Path.read_bytes, Path(sglang.__file__).with_name("srt").glob("models/**/*.py"))
    return name in transformers.__all__ or any(map(definition.search, sources))


def _check_layers(config: dict[str, Any]) -> None:
    """Ahead of the config's class, which builds lists with an entry for each layer."""
    text = config | (config.get("text_config") or {})
    if (text.get("num_hidden_layers") or 0) > MOST_LAYERS:
        raise ValueError(f"it has over {MOST_LAYERS} layers")
    family = text["model_type"].removesuffix("_text")
    words = [family, *text, *(text.get("layer_types") or ())]
    if family not in STATE_KINDS and any(map(_RECURRENT.search, words)):
        raise unknown_state(family)


def unknown_state(family: str) -> UsageError:
    return UsageError(no_rollback(f"Mamba or linear-attention layers of type {family}"))
