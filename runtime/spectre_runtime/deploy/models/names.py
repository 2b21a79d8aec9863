"""From what people call a model to its id on the hub."""

import re

from spectre_runtime.errors import UsageError

PUBLISHERS = {
    "qwen": "Qwen",
    "qwq": "Qwen",
    "deepseek": "deepseek-ai",
    "smollm": "HuggingFaceTB",
    "llama": "meta-llama",
    "meta-llama": "meta-llama",
    "mistral": "mistralai",
    "mixtral": "mistralai",
    "phi": "microsoft",
    "gpt2": "openai-community",
}

_PART = r"\w[\w.-]{0,95}"


def hub_id(name: str) -> str:
    name = name.removeprefix("https://huggingface.co/").rstrip("/")
    if not re.fullmatch(rf"{_PART}(/{_PART})?", name, re.ASCII):
        raise UsageError(
            f"There is no folder {name}, and it is not a hub id. "
            "Give a model's folder, or an id such as Qwen/Qwen3-32B."
        )
    if "/" in name:
        return name
    for family, publisher in PUBLISHERS.items():
        if name.lower().startswith(family):
            return f"{publisher}/{name}"
    raise UsageError(
        f"Unknown model {name!r}: it is no folder, and not of a family known by its short name "
        f"({', '.join(PUBLISHERS)}). Give its full hub id, as PUBLISHER/{name}."
    )
