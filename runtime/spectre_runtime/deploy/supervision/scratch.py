"""Room for the few files that SGLang writes as it starts, when their disk is full."""

import tempfile
from pathlib import Path

from msgspec.structs import replace

from spectre_runtime.deploy.planning.command import WorkerCommand

MEMORY_FOLDER = "/dev/shm"
NEEDED_BYTES = 64 * 2**10


def with_room_to_start(command: WorkerCommand) -> tuple[WorkerCommand, Path | None]:
    """The command to run, and a folder in memory to remove after it, if it needed one."""
    rendezvous = Path(command.rendezvous)
    has_temp = _has_room(None)
    if has_temp and _has_room(rendezvous.parent):
        return command, None
    scratch = Path(tempfile.mkdtemp(prefix="spectre-", dir=MEMORY_FOLDER))
    moved = str(scratch / rendezvous.name)
    variables = {
        name: value.replace(command.rendezvous, moved) for name, value in command.variables.items()
    }
    if not has_temp:
        variables["TMPDIR"] = str(scratch)
    return replace(command, rendezvous=moved, variables=variables), scratch


def _has_room(folder: Path | None) -> bool:
    """None is the folder for temporary files. Only a write shows quotas and read-only disks."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(NEEDED_BYTES))
    except OSError:
        return False
    return True
