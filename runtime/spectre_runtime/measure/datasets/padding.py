"""Prompts lengthened to a given context."""

import itertools
from collections.abc import Sequence

from spectre_runtime.measure.dataset import builtin_dataset
from spectre_runtime.measure.datasets.rows import Prompt
from spectre_runtime.measure.endpoint import Endpoint

_PREFACE = "For the record, these earlier questions need no answer:"


def prompt_length(target: Endpoint, prompt: Prompt) -> int:
    return len(target.call("/tokenize", {"messages": prompt})["tokens"])


def padded(target: Endpoint, prompts: Sequence[Prompt], context: int) -> list[Prompt]:
    """Each prompt under `context` tokens gets background text before its last user message."""
    if context == 0:
        return list(prompts)
    filler = "\n".join(prompt[-1]["content"] for prompt in builtin_dataset().prompts)
    filler_tokens = len(target.call("/tokenize", {"prompt": filler})["tokens"])
    result = []
    for prompt in prompts:
        missing = context - prompt_length(target, _with_background(prompt, ""))
        length = max(0, missing * len(filler) // filler_tokens)
        background = "".join(itertools.islice(itertools.cycle(f"{filler}\n"), length))
        result.append(_with_background(prompt, background) if background else prompt)
    return result


def _with_background(prompt: Prompt, background: str) -> Prompt:
    last = max(index for index, message in enumerate(prompt) if message["role"] == "user")
    lead_in, content = f"{_PREFACE}\n{background}\n\nNow answer this. ", prompt[last]["content"]
    if isinstance(content, str):
        content = lead_in + content
    else:
        content = [{"type": "text", "text": lead_in}, *content]
    return [*prompt[:last], {**prompt[last], "content": content}, *prompt[last + 1 :]]
