"""Keeps API keys out of SGLang's logs and server-info replies."""

from collections.abc import Callable
from typing import Any


def _without_keys(original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
    settings = original(*args, **kwargs)
    keys = {name: "<hidden>" for name in ("api_key", "admin_api_key") if settings.get(name)}
    return settings | keys


HOOKS = {
    "entrypoints.engine._server_args_for_logging": _without_keys,
    "utils.common.build_server_info": _without_keys,
    "runtime_context.RuntimeContext.resolved_server_args_dict": _without_keys,
}
