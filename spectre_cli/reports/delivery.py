"""Getting a measurement to the user, finished or not."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec

from spectre_cli.reports.bench import print_bench
from spectre_cli.reports.printing import print_json, say, stderr
from spectre_cli.reports.profile import print_profile
from spectre_cli.reports.progress import TerminalProgress
from spectre_cli.reports.workload import print_preview, remark_on_dataset
from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench.plan import BenchPlan, BenchResult
from spectre_runtime.measure.bench.preview import Preview
from spectre_runtime.measure.bench.run import Bench
from spectre_runtime.measure.dataset import Dataset, Selection, read_dataset
from spectre_runtime.measure.load import MAX_REQUESTS
from spectre_runtime.measure.profile.run import Profiler, Sweep
from spectre_runtime.telemetry.saved_costs.store import write_json


def open_dataset(path: Path | None, selection: Selection | None = None) -> Dataset:
    dataset = read_dataset(path, selection or Selection(limit=MAX_REQUESTS))
    remark_on_dataset(dataset)
    return dataset


def deliver_preview(preview: Preview, as_json: bool) -> None:
    if as_json:
        # Unlike msgspec, json can write the lone surrogates that some datasets hold.
        print(json.dumps(msgspec.to_builtins(preview), indent=2, default=str))
    else:
        print_preview(preview)


def saving_to(output: Path | None) -> Callable[[object], None]:
    def save(result: object) -> None:
        try:
            if output:
                write_json(output, result)
        except OSError as error:  # the run goes on, and still prints its result
            say(f"Cannot write {output} ({error.strerror}).", "yellow", to=stderr)

    return save


def deliver_bench(
    client: Client, plan: BenchPlan, output: Path | None, as_json: bool
) -> BenchResult:
    progress = TerminalProgress()
    bench = Bench(client, plan, progress)
    try:
        bench.run(saving_to(output))
    finally:
        progress.clear()
        if bench.result.cells:
            (print_json if as_json else print_bench)(bench.result)
    cells = bench.result.cells
    if failed := sum(c.service.failed + (c.native.failed if c.native else 0) for c in cells):
        raise SpectreError(f"{failed} requests failed. The result gives each cell's first error.")
    # Another server's answers may differ for reasons of its own.
    compared = [cell.answers for cell in cells if cell.settings and cell.answers]
    if wrong := sum(not each.excused for answers in compared for each in answers.differences):
        raise SpectreError(
            f"Answers that differ from plain decoding's by more than a near tie: {wrong}. "
            "Serve with `spectre set mode=off` until the cause is found."
        )
    return bench.result


def deliver_profile(
    client: Client, dataset: Dataset, sweep: Sweep, output: Path | None, as_json: bool
) -> None:
    progress = TerminalProgress()
    profiler = Profiler(client, dataset, sweep, progress)
    try:
        profiler.run(saving_to(output))
    finally:
        progress.clear()
        if profiler.result.sweep:
            saving_to(output)(profiler.result)
            (print_json if as_json else print_profile)(profiler.result)
