"""The supervisor's run folder, put right whenever it is damaged. Only a start fails for it."""

import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from spectre_runtime.admin_key import KEY_FILE
from spectre_runtime.deploy.models.files import Report
from spectre_runtime.deploy.planning.plan import DeploymentPlan
from spectre_runtime.deploy.supervision.runs import (
    CLAIM_FILE,
    TUNING_FILE,
    claim_run_folder,
    linked,
    make_link,
)
from spectre_runtime.errors import SpectreError
from spectre_runtime.telemetry.record import RECORD_FILE, DeploymentRecord, MemoryCopy, write_record

CHECK_EVERY_S = 0.5


class RunFolder:
    _claim: BinaryIO
    _copy: MemoryCopy
    _record: DeploymentRecord

    def __init__(self, plan: DeploymentPlan, admin_key: str | None, report: Report) -> None:
        self._path, self._short_path = plan.folder, Path(plan.short_dir)
        self._files = {TUNING_FILE: msgspec.json.encode(plan.tuning)}
        if admin_key:
            self._files[KEY_FILE] = admin_key.encode()
        self._report = report
        self._check_at = 0.0
        self._unwritable = False

    @contextmanager
    def claimed(self, record: DeploymentRecord) -> Iterator[None]:
        """The record stays in memory until the first `update`, when the workers are known."""
        with ExitStack() as stack:
            self._claim = claim_run_folder(self._path)
            stack.callback(lambda: self._claim.close())  # a repair may have replaced it
            try:
                self._copy = stack.enter_context(closing(MemoryCopy("supervisor")))
                self._hold(record)
                stack.enter_context(linked(self._short_path, self._path))
                self._write_files()
            except OSError as error:
                shutil.rmtree(self._path, ignore_errors=True)
                raise SpectreError(
                    f"{self._cannot_write(error)} Free some space, or set SPECTRE_HOME to a "
                    "folder on another disk."
                ) from None
            yield

    def update(self, record: DeploymentRecord) -> None:
        with suppress(OSError):  # short of memory or descriptors: the file still gets it
            self._hold(record)
        self._check_at = 0.0
        self.repair()

    def repair(self) -> None:
        if time.monotonic() < self._check_at:
            return
        self._check_at = time.monotonic() + CHECK_EVERY_S
        try:
            self._write_what_differs()
        except OSError as error:
            if not self._unwritable:
                self._report(f"{self._cannot_write(error)} Serving goes on, but logs may be lost.")
            self._unwritable = True
        else:
            self._unwritable = False

    def _hold(self, record: DeploymentRecord) -> None:
        self._record = record
        self._copy.write(self._path, record)

    def _write_what_differs(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._short_path.exists():
            make_link(self._short_path, self._path)
        if not (self._path / CLAIM_FILE).exists():
            self._claim.close()
            self._claim = (self._path / CLAIM_FILE).open("wb")
        self._write_files()
        if not _holds(self._path / RECORD_FILE, msgspec.json.encode(self._record)):
            write_record(self._path, self._record)

    def _write_files(self) -> None:
        for name, content in self._files.items():
            if not _holds(self._path / name, content):
                (self._path / name).touch(mode=0o600)
                (self._path / name).write_bytes(content)

    def _cannot_write(self, error: OSError) -> str:
        return f"Cannot write to {error.filename or self._path}: {error.strerror}."


def _holds(path: Path, content: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(content) + 1) == content
    except OSError:
        return False
