import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from spectre_cli.commands.bench import bench
from spectre_cli.commands.profile import profile
from spectre_cli.options.bench import BenchOptions
from spectre_cli.options.workload import read_plan
from spectre_cli.reports.drawing import print_table
from spectre_runtime.errors import UsageError
from spectre_runtime.measure.load import Load
from spectre_runtime.measure.takeover import check_gamma
from spectre_runtime.telemetry.snapshot import Snapshot, Speculation, Target

app = typer.Typer()
app.command()(bench)
app.command()(profile)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench --modes fast", "mode cannot be 'fast'"),
        ("bench --modes ordinary:1", "gamma 1 is out of range"),
        ("bench --modes auto:3", "chooses its own"),
        ("bench --modes auto:zip=on", "no setting 'zip'"),
        ("bench --modes ,", "1 to 64 values"),
        ("bench --concurrency 1,x", "cannot be 'x'"),
        ("bench --concurrency 513", "from 1 to 512"),
        ("bench --request-rate nan", "cannot be 'nan'"),
        ("bench --concurrency 8 --num-prompts 4", "cannot run 8 at once"),
        ("bench --concurrency 1,2,4 --num-prompts 4,8", "2 values for 3 loads"),
        ("bench --concurrency 4 --num-prompts 7 --turns 2", "raise --num-prompts to 8"),
        ("bench --native-qps -5%", "cannot be '-5%'"),
        ("bench --target-price 1", "needs both"),
        ("bench --output missing/result.json", "folder is missing"),
        ("bench --output .", "not a regular file"),
        ("bench --dataset p.txt --output ./p.txt", "is the dataset"),
        ("bench --dataset absent.txt", "Cannot read"),
        ("bench --trace absent.csv", "Check --trace"),
        ("bench --trace t.csv --output t.csv", "is the trace"),
        ("bench --trace t.csv --concurrency 2", "Use --trace-speed instead of --concurrency"),
        ("bench --trace t.csv --trace-speed 0", "cannot be '0'"),
        ("bench --trace t.csv --trace-time-unit days", "one of s, ms"),
        ("bench --trace-speed 2", "--trace-speed needs --trace"),
        ("bench --dataset mixed --category-column topic", 'Its columns: "kind", "messages"'),
        ("profile --batch 0", "cannot be '0'"),
        ("profile --gamma 1", "from 2 to 16"),
        ("profile --target a --url 127.0.0.1:1", "not both"),
    ],
)
def test_bad_options_are_refused_before_any_server_is_needed(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPECTRE_HOME", str(tmp_path))
    with pytest.raises(UsageError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def dry_run(arguments):
    return CliRunner().invoke(app, f"bench --dry-run {arguments}", catch_exceptions=False).stdout


def test_a_dry_run_shows_the_prompts_and_counts_every_turn(tmp_path):
    rows = [{"category": "c", "turns": [f"\x1b[2J\ud800{n}", "Again."]} for n in range(6)]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    assert json.loads(dry_run(f"--dataset {tmp_path}/p.json --json"))["prompts"] == 6
    preview = json.loads(dry_run(f"--dataset {tmp_path}/p.json --num-prompts 5 --json"))
    assert (preview["prompts"], preview["source"]["prompts"]) == (5, 6)
    assert (preview["loads"][0]["requests"], preview["categories"]) == (10, {"c": 5})
    assert "user: \\x1b[2J\\ud8000\n   then: Again." in dry_run(f"--dataset {tmp_path}/p.json")


@pytest.mark.parametrize("option", ["--trace", "--dataset"])
def test_a_dry_run_shows_a_trace_under_either_option(option, tmp_path):
    (tmp_path / "t.jsonl").write_text(
        '{"timestamp": 0, "input_length": 1000, "output_length": 300, "hash_ids": [0, 1]}\n'
        '{"timestamp": 2500, "input_length": 1048, "output_length": 7, "hash_ids": [0, 2, 3]}\n'
    )
    arguments = f"{option} {tmp_path}/t.jsonl --trace-speed 0.5,2 --max-tokens 200"
    preview = json.loads(dry_run(f"{arguments} --json"))
    assert preview["prompts"] == 2
    assert preview["trace"]["first"] == [[0, 1000, 200], [2.5, 1048, 7]]
    assert preview["trace"]["shared_prefix"] == 0.25
    assert "trace at 0.5×" in dry_run(arguments)


def test_only_a_parquet_file_imports_its_reader():
    program = (
        "import sys, spectre_cli.app\n"
        "assert not {'pyarrow', 'spectre_runtime.measure.dataset'} & set(sys.modules)\n"
        "from spectre_runtime.measure.dataset import builtin_dataset\n"
        "assert builtin_dataset() and 'pyarrow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_a_variant_changes_only_what_it_names():
    assert read_plan(BenchOptions(modes="Ordinary:3:compression=ON")).variants == {
        "ordinary:3:compression=on": {"mode": "ordinary", "gamma": "3", "compression": "on"}
    }


def test_a_gamma_that_the_deployment_lacks_is_refused():
    speculation = Speculation(mode="auto", gamma=1, widths=[1, 2, 3, 8])
    snapshot = Snapshot(state="ready", time=0, target=Target(model="m"), speculation=speculation)
    check_gamma(3, snapshot)
    with pytest.raises(UsageError, match="one of 2, 3, 8"):
        check_gamma(5, snapshot)


def test_a_number_must_be_finite():
    assert "finite" in CliRunner().invoke(app, "bench --dry-run --temperature inf").output


def test_each_load_may_have_its_own_number_of_prompts():
    options = BenchOptions(concurrency="1,4", request_rate="0.5", num_prompts="3,8,5")
    assert read_plan(options).loads == [
        Load(requests=3, concurrency=1),
        Load(requests=8, concurrency=4),
        Load(requests=5, rate=0.5),
    ]


def test_a_table_keeps_text_as_text_and_numbers_whole(capsys):
    row = {"mode": "[red]\x1b[2J", **{f"column {n}": f"12345.{n:03}" for n in range(20)}}
    print_table("Title", [row], labels=1)
    printed = capsys.readouterr().out
    assert "[red]\\x1b[2J" in printed
    assert all(number in printed for number in list(row.values())[1:])
