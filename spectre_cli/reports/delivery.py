"""Getting a measurement to the user, finished or not."""

from collections.abc import Callable
from pathlib import Path

from spectre_cli.printing import print_json, say, stderr
from spectre_cli.reports.bench import print_bench
from spectre_cli.reports.profile import print_profile
from spectre_cli.reports.progress import TerminalProgress
from spectre_runtime.client import Client
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench import Bench
from spectre_runtime.measure.bench_plan import BenchPlan, BenchResult
from spectre_runtime.measure.dataset import Dataset, read_dataset
from spectre_runtime.measure.profile import Profiler, Sweep
from spectre_runtime.telemetry.store import write_json


def open_dataset(path: Path | None) -> Dataset:
    dataset = read_dataset(path)
    if skipped := dataset.skipped_lines:
        say(
            f"{dataset.name}: skipped {len(skipped)} conversations with no human turn, "
            f"the first at line {skipped[0]}.",
            to=stderr,
        )
    return dataset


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
