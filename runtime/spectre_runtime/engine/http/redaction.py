"""Keeps API keys out of SGLang's logs and server-info replies."""

from collections.abc import Callable
from typing import Any

from spectre_runtime.engine.sglang_api.seams import Hooks, Seam


def _without_keys(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    settings = original(*args, **kwargs)
    keys = {name: "<hidden>" for name in ("api_key", "admin_api_key") if settings.get(name)}
    return settings | keys


HOOKS: Hooks = {
    Seam.LOGGED_SERVER_ARGS: _without_keys,
    Seam.SERVER_INFO: _without_keys,
    Seam.RESOLVED_SERVER_ARGS: _without_keys,
}
