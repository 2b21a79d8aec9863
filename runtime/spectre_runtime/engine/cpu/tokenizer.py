"""One tokenizer for a worker's processes. SGLang would load it four times, half a second each."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_model, get_serving
from sglang.srt.utils.hf_transformers_utils import get_tokenizer

_loaded: dict[str, Any] = {}


def served_tokenizer() -> Any:
    """With the arguments that SGLang's own processes use, so that a cache serves them too."""
    serving, model = get_serving(), get_model()
    return get_tokenizer(
        serving.tokenizer_path,
        tokenizer_mode=serving.tokenizer_mode,
        trust_remote_code=model.trust_remote_code,
        revision=model.revision,
        tokenizer_backend=serving.tokenizer_backend,
    )


def load_once(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = repr((args, sorted(kwargs.items())))
    if call not in _loaded:
        _loaded[call] = original(*args, **kwargs)
    return _loaded[call]


def load_before_fork(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not get_serving().skip_tokenizer_init:
        served_tokenizer()
    return original(*args, **kwargs)
