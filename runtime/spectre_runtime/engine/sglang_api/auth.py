"""The levels at which SGLang guards a route."""

from collections.abc import Callable
from typing import Any

from sglang.srt.utils import auth

Endpoint = Callable[..., Any]

ADMIN_FORCE: object = auth.AuthLevel.ADMIN_FORCE
auth_level: Callable[[object], Callable[[Endpoint], Endpoint]] = auth.auth_level
