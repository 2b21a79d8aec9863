"""A model that drafts in the target's own process, and whether it fits that target."""

import re
from dataclasses import dataclass

from spectre_runtime.deploy.models.architecture import Architecture
from spectre_runtime.deploy.models.files import Model, open_model, tensor_names
from spectre_runtime.deploy.models.vocabulary import check_pair, read_vocabulary
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import DEFAULT_HEAD_STEPS, HeadAlgorithm, HeadSpec

STANDALONE_STEPS = 7  # a whole model's drafts get worse with depth more slowly than a head's

# Under a prefix of their own, as in Qwen, or in one more layer, as in DeepSeek and GLM.
_MTP_TENSOR = re.compile(r"(^|\.)mtp[._]|\.eh_proj\.")
# For these targets SGLang turns EAGLE into multi-layer EAGLE, which has another worker.
_MULTI_LAYER = ("GigaChat35", "MiMoV2", "Step3p5", "Step3p7")


@dataclass(frozen=True)
class HeadCheckpoint:
    algorithm: HeadAlgorithm
    model: Model
    is_bundled: bool
    asked_steps: int | None

    @property
    def steps(self) -> int:
        usual = STANDALONE_STEPS if self.algorithm == "STANDALONE" else DEFAULT_HEAD_STEPS
        return self.asked_steps or usual

    @property
    def is_mtp(self) -> bool:
        """Whether it is one layer in the checkpoint of a whole model."""
        return self.algorithm != _made_for(self.model.architecture)

    @property
    def layers(self) -> int:
        shape = self.model.architecture  # an exported MTP layer may keep its model's config
        is_one = self.algorithm == "EAGLE" and (self.is_mtp or shape.mtp_layers)
        return 1 if is_one else shape.layers

    def spec(self, max_gamma: int) -> HeadSpec:
        return HeadSpec(
            algorithm=self.algorithm,
            path=str(self.model.folder),
            is_bundled=self.is_bundled,
            steps=min(self.steps, max_gamma - 1),
        )


def open_head(
    target: Model, name: str, algorithm: HeadAlgorithm | None, steps: int | None
) -> HeadCheckpoint:
    model = target if name == target.name else open_model(name, needs_tokenizer=False)
    is_target, made_for = model.folder == target.folder, _made_for(model.architecture)
    algorithm = algorithm or ("EAGLE" if is_target else made_for)
    head = HeadCheckpoint(algorithm, model, is_target and algorithm == "EAGLE", steps)
    if algorithm == "EAGLE" and made_for == "STANDALONE":
        if not holds_mtp(model):
            raise UsageError(
                f"{model.name} holds no MTP head that SGLang can load. Name an EAGLE head or a "
                "small model with --head, and drop --speculative-algorithm."
            )
    elif algorithm != made_for:
        raise UsageError(
            f"{model.name} is a {model.architecture.classes[0]}, which SGLang cannot run as "
            f"{algorithm}. Use --speculative-algorithm {made_for}, or another model."
        )
    if why := _mismatch(target, head):
        raise UsageError(f"{model.name} cannot be the head of {target.name}: {why}.")
    if algorithm == "STANDALONE":
        check_pair(read_vocabulary(target), read_vocabulary(model))
    return head


def holds_mtp(model: Model) -> bool:
    """A config goes on declaring the head after quantisation has dropped its tensors."""
    shape = model.architecture
    if not shape.mtp_class:
        return False
    names = tensor_names(model)
    return any(map(_MTP_TENSOR.search, names)) if names else bool(shape.mtp_layers)


def _made_for(shape: Architecture) -> HeadAlgorithm:
    if "Eagle3" in shape.classes[0]:
        return "EAGLE3"
    return "EAGLE" if re.search("Eagle|NextN|MTP", shape.classes[0]) else "STANDALONE"


def _mismatch(target: Model, head: HeadCheckpoint) -> str | None:
    ours, its = target.architecture, head.model.architecture
    is_standalone = head.algorithm == "STANDALONE"
    remedy = "Use --draft instead" if is_standalone else "Use a head trained for this target"
    if head.algorithm == "EAGLE" and ours.classes[0].startswith(_MULTI_LAYER):
        return "spectre does not support multi-layer EAGLE. Use --head off, or plain SGLang"
    if is_standalone and its.draft_vocabulary:
        return 'SGLang needs "LlamaForCausalLMEagle3" as its architecture. Use a converted copy'
    if is_standalone and (its.state or its.unsupported):
        return f"SGLang cannot roll back its state. {remedy}"
    if its.vocabulary != ours.vocabulary:
        return f"it has {its.vocabulary} token ids, and the target {ours.vocabulary}. {remedy}"
    if not is_standalone and (hidden := its.target_hidden or its.hidden) != ours.hidden:
        return f"it reads hidden states of size {hidden}, not {ours.hidden}. {remedy}"
    if (deepest := max(its.target_layers, default=0)) >= ours.layers:
        return f"it reads layer {deepest}, and the target's last is {ours.layers - 1}. {remedy}"
    return None
