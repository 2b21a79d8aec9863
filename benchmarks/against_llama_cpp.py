"""Measure llama.cpp beside a running spectre deployment, in one run, and print the ratios.

llama-server runs plain, with its draft model or with n-gram drafts, one server at a time, with one
slot for each request at once. It is started for each run and stopped after it. The deployment idles
meanwhile.

Build llama.cpp for this processor, because packaged builds can be several times slower. In its
source folder:

    cmake -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \\
        -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
    cmake --build build --target llama-server -j

Convert the deployment's two models at 16 bits:

    pip install -r requirements/requirements-convert_hf_to_gguf.txt
    hf download HuggingFaceTB/SmolLM2-1.7B-Instruct --local-dir target
    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir draft
    python convert_hf_to_gguf.py target --outtype f16 --outfile target.gguf
    python convert_hf_to_gguf.py draft --outtype f16 --outfile draft.gguf

Then, with `spectre up` running:

    python benchmarks/against_llama_cpp.py build/bin/llama-server target.gguf draft.gguf
"""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx

from spectre_cli.deployment.connect import connect
from spectre_cli.options.bench import BenchOptions
from spectre_cli.options.measure import split_list, stop_like_ctrl_c, writable_output
from spectre_cli.options.workload import read_plan
from spectre_cli.reports.delivery import deliver_bench
from spectre_cli.reports.drawing import print_table
from spectre_cli.reports.figures import figure
from spectre_cli.reports.printing import say, stderr
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.measure.bench.plan import BenchResult
from spectre_runtime.measure.endpoint import Endpoint, find_endpoint
from spectre_runtime.measure.load import Load, warm_up

START_S = 300
STOP_S = 10
BENCH_OPTIONS = ("modes", "concurrency", "num_prompts", "max_tokens", "repeats", "turns", "dataset")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("server", type=Path, help="the llama-server binary")
    add("target", type=Path, help="the target as a GGUF file")
    add("draft", type=Path, help="the draft model as a GGUF file")
    add(
        "--llama",
        default="plain,draft",
        help="what to run: plain, draft (the best flags known for the load), draft:N_MAX:P_MIN, "
        "ngram-simple:N:M, ngram-mod:N:M (match N tokens, draft M), or kinds joined by + "
        "(default: %(default)s)",
    )
    add("--llama-args", type=shlex.split, default=[], help="passed on: --llama-args=--kv-unified")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: every core")
    add("--slot-context", type=int, default=1024, help="tokens in a slot (default: %(default)s)")
    add("--modes", default="auto", help="as in spectre bench, like the options below")
    add("--concurrency", default="1,4,12")
    add("--num-prompts")
    add("--max-tokens", type=int, default=128)
    add("--repeats", type=int, default=1)
    add("--turns", type=int, default=1)
    add("--dataset", type=Path, help="a file, or the set mixed, edits or long")
    add("--output", type=Path)
    add("--url")
    add("--api-key", default=os.environ.get("SPECTRE_API_KEY"))
    arguments = parser.parse_args()
    for name in ("threads", "slot_context", "max_tokens", "repeats", "turns"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    for path in (arguments.server, arguments.target, arguments.draft):
        if not path.is_file():
            parser.error(f"{path} is not a file; --help says how to make it")
    if not os.access(arguments.server, os.X_OK):
        parser.error(f"{arguments.server} is not a program; give llama-server first")
    return arguments


def draft_flags(setting: str, draft: Path, load: Load) -> list[str]:
    if setting == "plain":
        return []
    kinds = dict(_speculation(part, draft, load) for part in setting.split("+"))
    return ["--spec-type", ",".join(kinds), *(flag for flags in kinds.values() for flag in flags)]


def _speculation(setting: str, draft: Path, load: Load) -> tuple[str, list[str]]:
    match setting.split(":"):
        case ["draft"]:
            # Long, confident drafts pay for one request; short ones pay in a batch.
            return _speculation(
                "draft:8:0.5" if load.concurrency == 1 else "draft:3:0", draft, load
            )
        case ["draft", n_max, p_min]:
            limits = ["--spec-draft-n-max", n_max, "--spec-draft-p-min", p_min]
            return "draft-simple", ["--model-draft", str(draft), *limits]
        case ["ngram-simple" as kind, matched, drafted]:
            return kind, [f"--spec-{kind}-size-n", matched, f"--spec-{kind}-size-m", drafted]
        case ["ngram-mod" as kind, matched, drafted]:
            limits = [f"--spec-{kind}-n-min", "1", f"--spec-{kind}-n-max", drafted]
            return kind, [f"--spec-{kind}-n-match", matched, *limits]
    raise UsageError(
        f"--llama cannot be {setting!r}. Use plain, draft, draft:8:0.5 or ngram-simple:4:12."
    )


@contextmanager
def llama_server(arguments: argparse.Namespace, setting: str, load: Load) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        *(str(arguments.server.resolve()), "--model", str(arguments.target)),
        *("--host", "127.0.0.1", "--port", str(port), "--threads", str(arguments.threads)),
        *("--parallel", str(load.concurrency)),
        *("--ctx-size", str(load.concurrency * arguments.slot_context)),
        # No prompt is reused, so saving prompts for later would only cost it time.
        *("--cache-ram", "0"),
        *draft_flags(setting, arguments.draft, load),
        *arguments.llama_args,
    ]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            if not became_ready(server, url):
                log.seek(0)
                last_words = log.read()[-600:].decode(errors="replace")
                raise SpectreError(f"llama-server did not start. Its log ends:\n{last_words}")
            endpoint = find_endpoint(url)
            warm_up(endpoint)
            yield endpoint
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(STOP_S)
            server.kill()
            server.wait(STOP_S)


def became_ready(server: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + START_S
    with httpx.Client(timeout=5, trust_env=False) as http:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if http.get(f"{url}/health").is_success:
                    return True
            time.sleep(0.2)
    return False


def print_ratios(result: BenchResult) -> None:
    rows = []
    for ours in (cell for cell in result.cells if cell.settings):
        theirs = [cell for cell in result.cells if not cell.settings and cell.load == ours.load]
        speeds = {cell.variant: cell.tokens_per_s for cell in theirs}
        speeds["its best"] = max(speeds.values())
        ratios = {
            name: figure(ours.tokens_per_s / speed, unit="×") for name, speed in speeds.items()
        }
        rows.append({"load": ours.load.label, "mode": ours.variant, **ratios})
    print_table("spectre's throughput over llama.cpp's", rows, 2)


def main() -> None:
    arguments = parse_arguments()
    plan = read_plan(BenchOptions(**{name: getattr(arguments, name) for name in BENCH_OPTIONS}))
    settings = split_list("--llama", arguments.llama)
    for setting in settings:  # refuse a wrong one before any run
        draft_flags(setting, arguments.draft, plan.loads[0])
    servers = {f"llama.cpp {each}": partial(llama_server, arguments, each) for each in settings}
    plan = replace(plan, baselines=servers)
    output = writable_output(arguments.output, arguments.dataset)
    client = connect(arguments.url, arguments.api_key)
    stop_like_ctrl_c()
    print_ratios(deliver_bench(client, plan, output, as_json=False))


if __name__ == "__main__":
    try:
        main()
    except SpectreError as error:
        say(f"error: {error}", to=stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
