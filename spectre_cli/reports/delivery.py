"""Getting a measurement to the user, finished or not: its progress, its file and its report."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from spectre_cli.reports.bench import print_bench
from spectre_cli.reports.printing import plain_text, print_json, say, stderr
from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench.plan import BenchPlan, BenchResult
from spectre_runtime.measure.bench.run import Bench
from spectre_runtime.measure.profile.run import Profiler
from spectre_runtime.telemetry.saved_costs.store import write_json

REDRAW_S = 0.5


class Delivery:
    """Shows progress on standard error, redrawn only when it changes, so waiting costs no CPU."""

    def __init__(self, output: Path | None, as_json: bool) -> None:
        self._output, self._as_json = output, as_json
        self._label, self._steps, self._done = "", 0, 0
        self._started = self._drawn = 0.0

    def run(self, measurement: Bench | Profiler, print_report: Callable[[Any], None]) -> None:
        self._result = measurement.result
        try:
            measurement.run()
        finally:
            self._draw("")
            self._save()
            if self._result.has_figures:
                (print_json if self._as_json else print_report)(self._result)

    def begin(self, label: str, steps: int) -> None:
        self._label, self._steps, self._done = plain_text(label), steps, 0
        self._started = time.monotonic()
        self._draw(f"{self._label}: 0 of {steps}")
        if not stderr.is_terminal:
            say(f"{self._label} ...", to=stderr)

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() - self._drawn > REDRAW_S:
            self._draw(f"{self._label}: {self._done} of {self._steps}")

    def finish(self, outcome: str) -> None:
        self._draw("")
        self._save()
        say(f"{self._label}: {outcome} ({time.monotonic() - self._started:.0f} s)", to=stderr)

    def _draw(self, line: str) -> None:
        self._drawn, width = time.monotonic(), stderr.width - 1
        if stderr.is_terminal:
            print(f"\r{line:{width}.{width}}", end="\r", file=stderr.file, flush=True)

    def _save(self) -> None:
        try:
            if self._output and self._result.has_figures:
                write_json(self._output, self._result)
        except OSError as error:  # the run goes on, and still prints its result
            say(f"Cannot write {self._output} ({error.strerror}).", "yellow", to=stderr)


def deliver_bench(
    client: Client, plan: BenchPlan, output: Path | None, as_json: bool
) -> BenchResult:
    delivery = Delivery(output, as_json)
    delivery.run(bench := Bench(client, plan, delivery), print_bench)
    cells = bench.result.cells
    if failed := sum(c.service.failed + (c.native.failed if c.native else 0) for c in cells):
        raise SpectreError(f"{failed} requests failed. The result gives each cell's first error.")
    if wrong := sum(not each.excused for cell in cells for each in cell.own_differences):
        raise SpectreError(
            f"Answers that differ from plain decoding's by more than a near tie: {wrong}. "
            "Serve with `spectre set mode=off` until the cause is found."
        )
    return bench.result
