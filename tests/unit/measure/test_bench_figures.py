from array import array

import msgspec
import pytest

from spectre_cli.options.bench import BenchOptions
from spectre_cli.options.workload import read_plan
from spectre_cli.reports.bench import print_bench
from spectre_runtime.measure.bench.cells import BenchRun, CellKey, Part, Prices, build_cells
from spectre_runtime.measure.bench.plan import BenchResult
from spectre_runtime.measure.load import Load, Traffic
from spectre_runtime.measure.rounds import round_figures
from spectre_runtime.measure.service import percentiles, summarize
from spectre_runtime.measure.stream import Reply
from spectre_runtime.telemetry.snapshot import Seconds, SourceTotals, Totals

LOAD = Load(requests=1, concurrency=1)


def traffic(tokens):
    reply = Reply(sent=0, first_token=1, last_token=10, ended=10, counted_tokens=tokens)
    return Traffic(None, [], None, LOAD, replies=[reply], seconds=10)


def run(variant, tokens, native_tokens=0, repeat=0):
    native = [traffic(native_tokens)] if native_tokens else []
    key = CellKey(variant, LOAD, 1.0 if native else 0.0)
    return BenchRun(key, Part(repeat, range(1), seed=0), traffic(tokens), native, gained=Totals())


def result_of(cells):
    about = {"target": "m", "drafters": [], "setup_key": None, "devices": [], "dataset": ""}
    settings = {"max_tokens": 1, "temperature": 0, "ignore_eos": True, "seed": 0}
    return BenchResult(time=0, cells=cells, **about, **settings)


def test_percentiles_interpolate():
    times = percentiles([0.0, 100.0])
    assert (times.mean, times.p50, times.p90, times.p99) == (50, 50, 90, 99)
    assert percentiles([3.0]).p99 == 3
    assert percentiles([]) is None


def test_throughput_includes_prefill_and_time_per_token_does_not():
    service = summarize(traffic(tokens=10).replies, seconds=10)
    assert (service.tokens_per_s, service.ttft_ms.p50, service.tpot_ms.p50) == (1, 1000, 1000)


def test_the_tokens_of_a_chunk_share_its_gap():
    reply = Reply(ended=1, chunk_times=array("d", [0, 0.04, 0.14]))
    assert summarize([reply], 1).itl_ms is None
    reply.chunk_counts = array("q", [1, 5, 6])
    service = summarize([reply], 1)
    assert (service.itl_ms.p50, service.itl_ms.mean) == pytest.approx((10, 140 / 5))
    assert service.chunk_gap_ms.p50 == pytest.approx(70)


def test_each_category_is_compared_with_itself_in_off():
    def mixed(variant, **seconds):
        each = run(variant, 0)
        each.traffic.replies = [
            Reply(sent=0, ended=time, counted_tokens=60, category=name)
            for name, time in seconds.items()
        ]
        return each

    runs = [mixed("off", code=6, chat=3), mixed("auto", code=2, chat=3)]
    figures = build_cells(runs, "off", None)[1].categories
    assert {name: (f.request_tokens_per_s, f.over_off) for name, f in figures.items()} == {
        "chat": (20, 1),
        "code": (30, 3),
    }


def test_cache_hits_and_retractions_are_those_of_a_cells_own_runs(capsys):
    runs = [run("off", 10), run("auto", 10), run("auto", 10, repeat=1), run("baseline", 10)]
    runs[1].gained = Totals(prompt_tokens=100, cached_tokens=90, retractions=2)
    runs[2].gained = Totals(prompt_tokens=300, cached_tokens=10, retractions=5)
    runs[3].gained = None
    cells = build_cells(runs, "off", None)
    figures = [(cell.cache_hit_rate, cell.retractions) for cell in cells]
    assert figures == [(None, 0), (0.25, 7), (None, None)]
    print_bench(result_of(cells))
    assert "auto 25% 7" in " ".join(capsys.readouterr().out.split())


def test_repeats_give_a_median_a_spread_and_a_ratio():
    runs = [run("off", 100), *(run("auto", t, repeat=n) for n, t in enumerate((190, 200, 260)))]
    off, auto = build_cells(runs, "off", None)
    assert (auto.tokens_per_s, auto.over_off, off.spread) == (20, 2, None)
    assert auto.spread == pytest.approx(0.35)


def test_modes_alternate_within_a_repeat_and_each_sends_every_prompt_once():
    plan = read_plan(BenchOptions(concurrency="2", num_prompts="5", turns=2))
    assert [(key.variant, list(part.requests)) for key, part in plan.schedule([0.0])] == [
        ("off", [0, 1]),
        ("auto", [0, 1]),
        ("auto", [2, 3, 4]),
        ("off", [2, 3, 4]),
    ]


def test_the_turns_of_a_repeat_count_as_one_run():
    runs = [run("auto", tokens, repeat=n // 2) for n, tokens in enumerate((100, 300, 50, 150))]
    assert build_cells(runs, None, None)[0].repeats == [20, 10]


def test_revenue_counts_both_services_against_off_under_the_same_traffic():
    runs = [run("auto", 200), run("off", 100, 1000), run("auto", 180, 900)]
    *_, auto = build_cells(runs, "off", Prices(target=10, draft=1, devices=2))
    assert auto.over_idle_drafter == pytest.approx(0.9)
    assert auto.revenue.per_device == pytest.approx((18 * 10 + 90) * 3600 / 1e6 / 2)
    assert auto.revenue.over_off == pytest.approx((180 + 90) / (100 + 100))


def test_round_figures_are_means_over_the_stretch_alone():
    before = Totals(accepted=500, drafted=900, seconds=Seconds(verify=70))
    after = Totals(
        rounds={"plain": 0, "serial": 0, "ordinary": 4, "parallel": 6},
        accepted=530,
        drafted=945,
        request_rounds=20,
        drafted_request_rounds=15,
        rollbacks=8,
        branch_hits=2,
        draft_steps=40,
        seconds=Seconds(verify=72, draft=1),
    )
    figures = round_figures(after - before)
    assert (figures.t_target_ms, figures.t_draft_ms, figures.mean_batch) == (200, 25, 2)
    assert (figures.accept_length, figures.tokens_per_round) == (3, 2.5)
    assert (figures.rollback_ratio, figures.branch_hit_rate) == (0.4, 0.25)


def test_a_source_that_first_drafts_during_a_run_is_in_the_json_and_the_table(capsys):
    def totals(**sources):
        return Totals(tokens=100, drafted=50, sources=sources)

    runs = [run("serial", 100), run("auto", 100)]
    runs[0].gained = totals(model=SourceTotals(50, 20))
    before = Totals(sources={"model": SourceTotals(5, 5)})
    runs[1].gained = totals(model=SourceTotals(15, 9), head=SourceTotals(40, 31)) - before
    result = result_of(build_cells(runs, None, None))
    assert msgspec.to_builtins(result)["cells"][1]["speculation"]["sources"] == {
        "model": {"drafted": 10, "accepted": 4},
        "head": {"drafted": 40, "accepted": 31},
    }
    print_bench(result)
    header, serial, auto = capsys.readouterr().out.split("Drafts by source\n")[1].splitlines()[:3]
    assert header.split()[-5:] == ["head:", "accepted", "head:", "of", "output"]
    assert (serial.split()[-2:], auto.split()[-4:]) == (["–", "–"], ["31", "of", "40", "31%"])


def test_a_mean_over_nothing_is_unknown():
    figures = round_figures(Totals())
    assert figures.t_draft_ms is figures.accept_length is figures.rollback_ratio is None
