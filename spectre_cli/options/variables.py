"""Warnings for SPECTRE_ variables that nothing would read."""

import re
from collections.abc import Iterator

from spectre_cli.options.flags import setting_named
from spectre_runtime.deploy.settings import DrafterSettings, UpSettings, variables
from spectre_runtime.setting_types import declarations, suggestion

PREFIX = "SPECTRE_"
_OF_COMMAND = {
    "up": {*declarations(UpSettings), "profile"},
    "drafter": {*declarations(DrafterSettings)},
}
_OTHERS = {"url", "home", "link_secret", "draft_listen"} | {
    f"{server}_api_key" for server in ("baseline", "native", "drafter")
}
# Our own for workers, and what Kubernetes sets for each service whose name starts with spectre.
_NOT_THE_USERS = re.compile(r"worker_\w+|(\w+_)?(service_(host|port)|port_\d+_(tcp|udp|sctp))\w*")


def unread_variables(command: str | None) -> Iterator[str]:
    known = _OTHERS.union(*_OF_COMMAND.values())
    for name in variables():
        key = name[len(PREFIX) :].lower()
        if _NOT_THE_USERS.fullmatch(key):
            continue
        if key not in known or not name.isupper():
            meant = declared.name if (declared := setting_named(UpSettings, key)) else key
            hint = suggestion(meant, map(str.upper, known), cutoff=0.6)
            hint = hint.replace("mean ", f"mean {PREFIX}")
            yield f"{name} is no setting of spectre's, and is ignored.{hint}"
        elif command in _OF_COMMAND and key not in _OTHERS | _OF_COMMAND[command]:
            yield f"{name} is no setting of `spectre {command}`, and is ignored."
