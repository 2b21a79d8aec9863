"""Plain SGLang, SGLang's own speculation and each of spectre's modes, in one table.

The servers run one after the other, on the same GPUs and under the same load. From the checkout:

    python -m benchmarks.against_standalone
    python -m benchmarks.against_standalone --draft-gpu 1 --standalone-drafts 3,5
    python -m benchmarks.against_standalone --sglang-args='--attention-backend flashinfer'
    python -m benchmarks.against_standalone --head EAGLE3 AngelSlim/Qwen3-32B_eagle3
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path

import httpx
from msgspec.structs import replace

from spectre_cli.options.measure import number_list, stop_like_ctrl_c
from spectre_cli.options.settings import resolve_up
from spectre_cli.reports.printing import say, stderr
from spectre_runtime.deploy.models.files import fetch_weights, open_model
from spectre_runtime.deploy.placement.demand import Placement
from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.deploy.planning.command import Secrets, WorkerCommand
from spectre_runtime.deploy.planning.pair import place_pair, read_pair
from spectre_runtime.deploy.planning.planner import plain_command
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.sglang_args.refusals import check_arguments
from spectre_runtime.deploy.supervision.diagnosis import diagnose, useful_lines
from spectre_runtime.deploy.supervision.logs import Log
from spectre_runtime.deploy.supervision.readiness import is_ready
from spectre_runtime.deploy.supervision.worker import Worker
from spectre_runtime.errors import SpectreError
from spectre_runtime.measure.bench.answers import compare_answers
from spectre_runtime.measure.dataset import Dataset, read_dataset
from spectre_runtime.measure.endpoint import Endpoint, find_endpoint
from spectre_runtime.measure.load import MAX_IN_FLIGHT, Load, Traffic
from spectre_runtime.measure.service import summarize
from spectre_runtime.measure.stream import Generation
from spectre_runtime.tuning import GAMMA_LIMIT
from spectre_runtime.worker_spec import SPEC_VARIABLE
from tests.servers.harness import START_TIMEOUT_S, Deployment, deployment, free_port, plain_server

MODES = ("off", "auto", "serial", "ordinary", "parallel", "hybrid")
WARM_UP_TOKENS = 64
STATUS_EVERY_S = 0.5
FAILURES = (SpectreError, AssertionError, httpx.HTTPError)  # the harness reports by assertion

Flags = dict[str, object]  # of `spectre up`, by their settings' names
progress = partial(say, to=stderr)


@dataclass(frozen=True)
class Workload:
    dataset: Dataset
    concurrencies: list[int]
    waves: int
    max_tokens: int

    def warm_up(self, endpoint: Endpoint, concurrency: int) -> None:
        self._send(endpoint, concurrency, 1, min(WARM_UP_TOKENS, self.max_tokens))

    def run(self, endpoint: Endpoint, concurrency: int) -> Traffic:
        return self._send(endpoint, concurrency, self.waves, self.max_tokens)

    def _send(self, endpoint: Endpoint, concurrency: int, waves: int, tokens: int) -> Traffic:
        # Answers of one length give every system the same work.
        generation = Generation(max_tokens=tokens, ignore_eos=True)
        load = Load(requests=concurrency * waves, concurrency=concurrency)
        traffic = Traffic(endpoint, self.dataset.prompts, generation, load).run()
        if errors := [reply.error for reply in traffic.replies if reply.error]:
            raise SpectreError(f"{len(errors)} of {load.requests} requests failed: {errors[0]}")
        return traffic


@dataclass
class Cell:
    traffic: Traffic
    claimed: float | None = None  # status's speedup, averaged over the run

    @property
    def tokens_per_s(self) -> float:
        return summarize(self.traffic.replies, self.traffic.seconds).tokens_per_s

    @property
    def peak_kv_tokens(self) -> int:
        service = summarize(self.traffic.replies, self.traffic.seconds)
        each = (service.prompt_tokens + service.output_tokens) // service.completed
        return each * self.traffic.load.concurrency


@dataclass
class Row:
    system: str
    cells: dict[int, Cell] = field(default_factory=dict)  # by concurrency
    kv_tokens: int | None = None
    missing: str = "not run"  # shown in place of each cell that was not measured
    notes: list[str] = field(default_factory=list)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.against_standalone",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def option(name: str, default: object, text: str, **more: object) -> None:
        shown = f" Default: {default}." if default else ""
        parser.add_argument(name, default=default, help=text + shown, **more)

    option("--target", "Qwen/Qwen3-32B", "The target model.")
    option("--draft", "Qwen/Qwen3-0.6B", "The draft model.")
    option("--concurrency", "1,8,64", "Requests at once, a column for each.")
    option("--waves", 4, "A column's requests, as a multiple of its concurrency.", type=count)
    option("--max-tokens", 256, "The length of every answer.", type=count)
    option(
        "--dataset", None, "As for `spectre bench`; first turns only. Default: built in.", type=Path
    )
    option("--standalone-drafts", "3", "Drafts in a round of STANDALONE and of the head.")
    option(
        "--head",
        None,
        "A head, for SGLang and for spectre.",
        nargs=2,
        metavar=("ALGORITHM", "MODEL"),
    )
    option("--gamma", 4, "Tokens verified in spectre's fixed modes: the drafts and one.")
    option("--sglang-args", "", "SGLang's flags for every server. Write --sglang-args='...'.")
    option("--device", "cuda", "STANDALONE cannot run on a CPU.", choices=("cuda", "cpu"))
    option("--target-gpus", "0", "Several make the target tensor-parallel.")
    option("--draft-gpu", None, "The GPU of spectre's drafter. Default: the target's first.")
    # SGLang's own choice would leave the default pair short of KV on an 80 GB GPU.
    option("--baseline-mem-fraction", 0.9, "--mem-fraction-static of plain SGLang and STANDALONE.")
    return parser.parse_args()


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def spectre_flags(arguments: argparse.Namespace, most_requests: int) -> Flags:
    flags = {
        "target": arguments.target,
        "draft": arguments.draft,
        "device": arguments.device,
        "host": "127.0.0.1",
        "gamma": arguments.gamma,
        # Left to itself, SGLang runs at most 48 requests when it speculates.
        "target_args": f"--max-running-requests {most_requests} {arguments.sglang_args}",
        "draft_args": arguments.sglang_args,
    }
    if arguments.device == "cuda":
        first = resolve_up({"target_gpus": arguments.target_gpus}).settings.target_gpus[0]
        flags |= {"target_gpus": arguments.target_gpus, "draft_gpus": arguments.draft_gpu or first}
    return flags


def speculative_arguments(algorithm: str, model: object, drafts: int) -> list[str]:
    return [
        *("--speculative-algorithm", algorithm),
        *("--speculative-draft-model-path", str(model)),
        *("--speculative-num-steps", str(drafts)),
        *("--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(drafts + 1)),
    ]


def launcher_command(settings: UpSettings, home: Path, extra: Sequence[str]) -> WorkerCommand:
    """SGLang's own launcher, in a target's environment but without spectre's choice of flags."""
    argv = [
        *(sys.executable, "-m", "sglang.launch_server"),
        *("--model-path", str(open_model(settings.target).folder)),
        *("--host", settings.host, "--port", str(settings.port)),
        *("--tp-size", str(len(settings.target_gpus))),
        *("--mem-fraction-static", str(settings.mem_fraction_static)),
        *settings.target_args,
        *extra,
    ]
    command = plain_command(replace(settings, mem_fraction_static=None), home)
    # Without this variable spectre's plugin hooks nothing.
    variables = {name: value for name, value in command.variables.items() if name != SPEC_VARIABLE}
    return replace(command, argv=tuple(argv), variables=variables)


@contextmanager
def sglang_server(settings: UpSettings, extra: Sequence[str] = ()) -> Iterator[str]:
    settings = replace(settings, port=free_port())
    url = f"http://{settings.host}:{settings.port}"
    with tempfile.TemporaryDirectory(prefix="spectre-") as home:
        command = launcher_command(settings, Path(home), extra)
        worker = Worker(command, Secrets(), Log(Path(home, "sglang.log")))
        try:
            await_start(worker, url)
            yield url
        finally:
            worker.kill()


def await_start(worker: Worker, url: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    with httpx.Client(trust_env=False) as http:
        while not is_ready(http, url):
            if (exit_code := worker.exit_code) is not None:
                worker.kill()  # which waits for the last of its output
                cause, _ = diagnose(worker.last_words(), exit_code)
                raise SpectreError("\n".join([cause, *useful_lines(worker.last_words())]))
            if time.monotonic() > deadline:
                raise SpectreError(f"It was not ready after {START_TIMEOUT_S} s.")
            time.sleep(0.5)


@contextmanager
def cpu_server(flags: Flags) -> Iterator[str]:
    """On most CPUs SGLang starts only with spectre's CPU platform."""
    with plain_server(flags["target"], target_args=flags["target_args"]) as server:
        yield server.url


@contextmanager
def failure_in(rows: Sequence[Row], missing: str) -> Iterator[None]:
    """A failure ends these rows, and the benchmark goes on."""
    try:
        yield
    except FAILURES as error:
        progress(f"{rows[0].system} {missing}: {error}")
        for row in rows:
            row.missing = missing
        lines = str(error).strip().splitlines() or [type(error).__name__]
        # `spectre up` prints its progress before its error.
        cause = next((line for line in lines if line.startswith("error: ")), lines[0])
        rows[0].notes.append(f"{missing}: {cause.removeprefix('error: '):.400}")


def measure(
    row: Row, workload: Workload, servers: Sequence[Endpoint], run: Callable[[int], Cell]
) -> None:
    """The first server takes the load. The others are its drafters."""
    row.kv_tokens = servers[0].call("/server_info").get("max_total_num_tokens")
    for concurrency in workload.concurrencies:
        workload.warm_up(servers[0], concurrency)
        for server in servers:
            if not server.flush_cache():
                raise SpectreError(f"{server.url} stayed busy, so its cache was not flushed.")
        cell = row.cells[concurrency] = run(concurrency)
        progress(f"{row.system}, {concurrency} at once: {cell.tokens_per_s:.1f} tokens/s")
        if row.kv_tokens and row.kv_tokens < cell.peak_kv_tokens:
            row.notes.append(
                f"{concurrency} at once need about {cell.peak_kv_tokens:,} KV tokens, "
                "more than it has, so requests may have queued."
            )


def measure_baseline(row: Row, workload: Workload, server: Callable) -> None:
    progress(f"Starting {row.system}")
    with failure_in([row], "did not start"), server() as url, failure_in([row], "failed"):
        endpoint = find_endpoint(url)
        measure(row, workload, [endpoint], lambda at_once: Cell(workload.run(endpoint, at_once)))
        for state in endpoint.call("/server_info")["internal_states"]:
            if length := state.get("avg_spec_accept_length"):
                row.notes.append(f"{length:.2f} tokens a round.")


def measure_spectre(rows: dict[str, Row], workload: Workload, flags: Flags) -> None:
    progress("Starting spectre")
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value != ""]
    with failure_in([*rows.values()], "did not start"), deployment(*words, lookup=True) as pair:
        for mode, row in rows.items():
            with failure_in([row], "failed"):
                measure_mode(row, workload, pair, mode)


def measure_mode(row: Row, workload: Workload, pair: Deployment, mode: str) -> None:
    def run(concurrency: int) -> Cell:
        with claims_of(pair) as claims:
            traffic = workload.run(target, concurrency)
        return Cell(traffic, statistics.fmean(claims) if claims else None)

    pair.await_ready()
    pair.set(mode=mode)
    target, before = find_endpoint(pair.url), pair.status().totals
    measure(row, workload, [target, *(find_endpoint(d.url) for d in pair.status().drafters)], run)
    status = pair.status()
    if mode != "off":
        accepted = status.totals.accepted - before.accepted
        rounds = status.totals.request_rounds - before.request_rounds
        row.notes.append(f"{1 + accepted / rounds:.2f} tokens a round.")
    if trips := status.totals.breaker_trips - before.breaker_trips:
        row.notes.append(f"Times that the drafter stopped answering: {trips}.")
    if mode == "auto":
        row.notes += status.speculation.fallbacks
        row.notes += [sentence for drafter in status.drafters for sentence in drafter.fallbacks]


@contextmanager
def claims_of(pair: Deployment) -> Iterator[list[float]]:
    """Status speaks of its last few rounds, and at a run's end those are of a shrinking batch."""
    claims, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(STATUS_EVERY_S):
            if (speedup := pair.status().speculation.speedup) is not None:
                claims.append(speedup)

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield claims
        finally:
            done.set()
        watching.result()


def table(rows: Sequence[Row], concurrencies: Sequence[int]) -> list[str]:
    """The first row is plain SGLang's."""
    plain = rows[0]
    loads = [f"{concurrency} at once" for concurrency in concurrencies]
    header = ["Tokens a second", *loads, "Answers equal to plain", "KV tokens"]
    body = [
        [
            row.system,
            *(speed(row, plain, concurrency) for concurrency in concurrencies),
            "" if row is plain else equal_answers(row, plain),
            f"{row.kv_tokens:,}" if row.kv_tokens else "",
        ]
        for row in rows
    ]
    return [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body)]


def speed(row: Row, plain: Row, concurrency: int) -> str:
    if (cell := row.cells.get(concurrency)) is None:
        return row.missing
    gains = []
    if reference := plain.cells.get(concurrency):
        gains.append(f"{cell.tokens_per_s / reference.tokens_per_s:.2f}×")
    if cell.claimed is not None:
        gains.append(f"status {cell.claimed:.2f}×")
    return f"{cell.tokens_per_s:,.1f}" + (f" ({', '.join(gains)})" if gains else "")


def equal_answers(row: Row, plain: Row) -> str:
    equal = compared = 0
    for concurrency in row.cells.keys() & plain.cells.keys():
        ours, theirs = row.cells[concurrency].traffic, plain.cells[concurrency].traffic
        equal += compare_answers(ours.prompts, theirs.replies, ours.replies, None).equal
        compared += len(ours.replies)
    return f"{equal} of {compared}" if compared else ""


def caption(settings: UpSettings, places: Sequence[Placement], workload: Workload) -> list[str]:
    def hardware(place: Placement) -> str:
        gpus = ", ".join(f"GPU {gpu.index} ({gpu.name})" for gpu in place.gpus)
        return gpus or f"{len(place.cpus)} cores of {this_node().cpu_name}"

    target, drafter = places
    return [
        f"Target: {settings.target} on {hardware(target)}.",
        f"Drafter: {settings.draft[0]}, which spectre runs on {hardware(drafter)}.",
        f"Commit {commit()}, SGLang {metadata.version('sglang')}, "
        f"with `{' '.join(settings.target_args)}`.",
        f"Greedy answers of {workload.max_tokens} tokens to the {workload.dataset.name} prompts. "
        f"Each cell is one run of {workload.waves} × its concurrency in requests, after a warm-up.",
        "Ratios are over plain SGLang, and `status` is the gain that spectre claimed meanwhile.",
        "An answer that differs may have met a near tie: `pytest -m gpu` tells those from faults.",
    ]


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, text=True, timeout=30, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def main() -> int:
    arguments = parse_arguments()
    concurrencies = sorted({*number_list("--concurrency", arguments.concurrency, 1, MAX_IN_FLIGHT)})
    drafts = number_list("--standalone-drafts", arguments.standalone_drafts, 1, GAMMA_LIMIT)
    dataset = read_dataset(arguments.dataset)
    workload = Workload(dataset, concurrencies, arguments.waves, arguments.max_tokens)

    # What would stop spectre is reported now, before the baselines have taken their time.
    flags = spectre_flags(arguments, concurrencies[-1])
    settings = resolve_up(flags).settings
    baseline = resolve_up(flags | {"mem_fraction_static": arguments.baseline_mem_fraction}).settings
    gamma = settings.tuning().gamma
    check_arguments(settings.draft_args, "drafter")
    models, _ = read_pair(settings)
    about = caption(settings, place_pair(this_node(), settings, models), workload)
    for model in models:
        fetch_weights(model, progress)

    on_gpu = settings.device == "cuda"
    plain = Row("Plain SGLang")
    kinds = [("STANDALONE", models[1].folder), *filter(None, [arguments.head])]
    lines = [
        (
            speculative_arguments(algorithm, model, n),
            Row(f"SGLang's `{algorithm}`, γ={n + 1}"),
            Row("spectre `auto` on that line"),
        )
        for algorithm, model in kinds
        for n in drafts
    ]
    ours = {
        mode: Row(f"spectre `{mode}`" + ("" if mode in ("off", "auto") else f", γ={gamma}"))
        for mode in MODES
    }
    rows = [plain, *(row for _, *both in lines for row in both), *ours.values()]
    stop_like_ctrl_c()
    try:
        server = partial(sglang_server, baseline) if on_gpu else partial(cpu_server, flags)
        measure_baseline(plain, workload, server)
        for extra, row, same_line in lines:
            if on_gpu:
                measure_baseline(row, workload, partial(sglang_server, baseline, extra))
            else:
                row.missing = "needs a GPU"
            alone = {name: value for name, value in flags.items() if "draft" not in name}
            alone["target_args"] = f"{flags['target_args']} {shlex.join(extra)}"
            measure_spectre({"auto": same_line}, workload, alone)
        measure_spectre(ours, workload, flags)
    finally:  # an interrupt keeps what has been measured
        notes = [f"- {row.system}: {note}" for row in rows for note in row.notes]
        print(*table(rows, concurrencies), "", *about, "", *notes, sep="\n")
    return int(any(row.missing in ("did not start", "failed") for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SpectreError as error:
        progress(f"error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
