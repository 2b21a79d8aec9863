"""Room for the few files that SGLang writes as it starts, when their disk is full."""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from spectre_runtime.deploy.planning.command import WorkerCommand

NEEDED_BYTES = 64 * 2**10


def require_room(folder: Path | None) -> None:
    """None is the folder for temporary files. Only a write shows quotas and read-only disks."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(NEEDED_BYTES))


def with_room_to_start(command: WorkerCommand, cleanup: ExitStack) -> WorkerCommand:
    """If need be its files move to a folder in memory, which `cleanup` removes."""
    rendezvous, has_temp = Path(command.rendezvous), False
    with suppress(OSError):
        require_room(None)
        has_temp = True
        require_room(rendezvous.parent)
        return command
    scratch = cleanup.enter_context(
        tempfile.TemporaryDirectory(prefix="spectre-", dir="/dev/shm", ignore_cleanup_errors=True)
    )
    moved = f"{scratch}/{rendezvous.name}"
    variables = {k: v.replace(command.rendezvous, moved) for k, v in command.variables.items()}
    if not has_temp:
        variables["TMPDIR"] = scratch
    return replace(command, rendezvous=moved, variables=variables)
