"""The supervisor's run folder, restored whenever it is damaged. Only a start fails for it."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import msgspec

from spectre_runtime.admin_key import KEY_FILE
from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.plan import DeploymentPlan
from spectre_runtime.deploy.supervision.runs import all_runs
from spectre_runtime.deploy.supervision.scratch import require_room
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import RECORD_FILE, DeploymentRecord, MemoryCopy

KEPT_ENDED_RUNS = 8


class RunFolder:
    def __init__(self, plan: DeploymentPlan, admin_key: str | None, report: Report) -> None:
        self._path, self._short_path = plan.folder, Path(plan.short_dir)
        self._files = {KEY_FILE: admin_key.encode()} if admin_key else {}
        self._copy = MemoryCopy(plan.folder)
        self._report = report
        self._unwritable = False

    def create(self, record: DeploymentRecord) -> None:
        """The record stays in memory until the first `update`, when the workers have started."""
        remove_old_runs()
        try:
            self._copy.write(record)
            self._restore()
            require_room(self._path)
        except OSError as error:
            shutil.rmtree(self._path, ignore_errors=True)
            self.close()
            raise SpectreError(
                f"{self._cannot_write(error)} Free some space, or set SPECTRE_HOME to a "
                "writable folder on another disk."
            ) from None

    def update(self, record: DeploymentRecord) -> None:
        with suppress(OSError):  # short of memory or descriptors: the file still gets it
            self._copy.write(record)
        self._files[RECORD_FILE] = msgspec.json.encode(record)
        self.repair()

    def repair(self) -> None:
        try:
            self._restore()
            self._unwritable = False
        except OSError as error:
            if not self._unwritable:
                self._report(f"{self._cannot_write(error)} Serving goes on, but logs may be lost.")
            self._unwritable = True

    def close(self) -> None:
        self._copy.close()
        if self._short_path != self._path:
            shutil.rmtree(self._short_path.parent, ignore_errors=True)

    def _restore(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._short_path.exists():
            parent = self._short_path.parent
            parent.mkdir(mode=0o700, exist_ok=True)
            if parent.lstat().st_uid != os.getuid():  # anyone may create it in /tmp
                raise PermissionError(errno.EACCES, "it belongs to another user", str(parent))
            self._short_path.symlink_to(self._path)
        for name, content in self._files.items():
            _write_if_different(self._path / name, content)

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {error.filename or self._path}: {error.strerror}."


def remove_old_runs() -> None:
    ended = [run for run in all_runs() if run.supervisor() is None]
    # The first of the latest failures stays: in a crash loop it is often the cause of the others.
    streaks = groupby(ended, lambda run: run.record.failed or run.record.phase != "stopping")
    first_failures = [next(runs) for failed, runs in streaks if failed]
    for run in ended[:-KEPT_ENDED_RUNS]:
        if run not in first_failures[-1:]:
            shutil.rmtree(run.folder, ignore_errors=True)


def _write_if_different(path: Path, content: bytes) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(content) + 1) == content:
            return
    partial = path.with_suffix(".partial")
    partial.touch(mode=0o600)
    partial.write_bytes(content)
    partial.replace(path)
