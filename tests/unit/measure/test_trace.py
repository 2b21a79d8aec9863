"""Traces with the published columns and made-up figures, and the prompts written for them."""

import json
import tracemalloc
from datetime import datetime
from itertools import takewhile

import pyarrow.parquet
import pytest

from spectre_runtime.errors import UsageError
from spectre_runtime.measure.bench.replay import CONTEXT_MARGIN, TraceText, fitted
from spectre_runtime.measure.dataset import builtin_dataset
from spectre_runtime.measure.datasets import data_file, trace
from spectre_runtime.measure.datasets.rows import user_prompt
from spectre_runtime.measure.datasets.trace import TraceRequest, TraceWindow, read_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
OURS = "timestamp,input_tokens,output_tokens\n"
TRACES = {
    "azure-2023.csv": AZURE + "2023-01-31 23:59:59.2500000,700,9\n2023-02-01 00:00:01.2500000,40,3",
    "azure-2024.csv": AZURE + "2024-01-02 00:00:00+00:00,700,9\n2024-01-02 01:00:02.000+01:00,40,3",
    "burstgpt.csv": BURSTGPT + "5,M,700,9,709,API\n6,M,80,0,80,API\n7,M,40,3,43,API\n",
    "mooncake.jsonl": '{"timestamp": 30, "input_length": 700, "output_length": 9}\n'
    '{"timestamp": 2030, "input_length": 40, "output_length": 3}\n',
    "decimal-comma.csv": "time_s;input_tokens;output_tokens\n0,5;700;9\n2,50;40;3\n",
    "day-first.csv": AZURE + "31.01.2023 23:59:59,700,9\n01.02.2023 00:00:01,40,3",
    "unix-ms.txt": OURS + "1700000000000,700,9\n1700000002000,40,3\n",
    "newest-first.csv": "Title\n\nArrival (s);Input tokens;Output tokens\n3;40.0;3\n1;7E+02;9\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", **window):
        (tmp_path / name).write_text(content)
        return read_trace(tmp_path / name, TraceWindow(**window))

    return read


def figures(result):
    return [request[:3] for request in result.requests]


@pytest.mark.parametrize("name", TRACES)
def test_each_trace_gives_seconds_and_lengths(read, name):
    result = read(TRACES[name], name)
    assert figures(result) == [(0, 700, 9), (2, 40, 3)]
    assert result.skipped == (name == "burstgpt.csv")


def test_lengths_may_have_thousands_separators(read):
    assert figures(read(BURSTGPT + '0,M,"1,374",1\xa0109,0,API')) == [(0, 1374, 1109)]


def test_parquet_s_own_times_are_read(tmp_path):
    times = [datetime(2024, 1, 1, 0, 0, second) for second in (1, 3)]
    columns = {"TIMESTAMP": times, "ContextTokens": [700, 40], "GeneratedTokens": [9, 3]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "t")
    assert figures(read_trace(tmp_path / "t", TraceWindow())) == [(0, 700, 9), (2, 40, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OURS + "0,5,5\n", "may be seconds or milliseconds. Pass --trace-time-unit"),
        ("timestamp,input_length,output_length\n0,5,5\n0.5,5,5\n", "line 3: .* may be seconds"),
        (AZURE + "01/02/2024 10:00,5,5\n", "line 2: .* dates such as"),
        (AZURE + "2024-01-02 10:00,5,5\n17,5,5\n", "line 3: .* dates such as"),
        (BURSTGPT + "nan,M,5,5,10,API\n", "line 2: .* numbers such as"),
        (BURSTGPT + "1,M,1.000,5,10,API\n", "\"Request tokens\" is '1.000'"),
        (BURSTGPT + '"1,500",M,5,5,10,API\n', "line 2: .* numbers such as"),
        (BURSTGPT + "1,M,5,-5,0,API\n", "\"Response tokens\" is '-5'"),
        (BURSTGPT + "1,M,5,0,5,API\n", "no request to replay"),
        ("input_tokens,output_tokens\n5,5\n", 'no column such as "timestamp"'),
    ],
)
def test_an_ambiguous_or_bad_trace_is_refused_with_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_a_window_takes_a_part(read):
    content = OURS + "".join(f"{100 + n},{n + 1},{n % 4}\n" for n in range(20))
    part = read(content, time_unit="s", start_s=5, seconds=5)
    assert (figures(part), part.skipped) == ([(0, 6, 1), (1, 7, 2), (2, 8, 3), (4, 10, 1)], 1)
    first = read(content, time_unit="ms", limit=2)
    assert (figures(first), first.goes_on) == ([(0, 2, 1), (0.001, 3, 2)], True)


def test_a_long_trace_is_read_to_its_end_only_if_it_is_out_of_order(read, monkeypatch):
    monkeypatch.setattr(trace, "MAX_REQUESTS", 2)
    ordered = read(OURS + "1,1,1\n2,2,2\n3,3,3\nnever read\n", time_unit="s", limit=2)
    assert figures(ordered) == [(0, 1, 1), (1, 2, 2)]
    backwards = read(OURS + "4,4,4\n3,3,3\n2,2,2\n1,1,1\n", time_unit="s", limit=2)
    assert figures(backwards) == figures(ordered)


@pytest.mark.parametrize(
    ("length", "blocks", "size"), [(1100, 3, 512), (45, 3, 16), (9000, 1, 512)]
)
def test_the_size_of_a_block_follows_from_the_lengths(read, length, blocks, size):
    row = {"timestamp": 0, "input_length": length, "output_length": 1}
    result = read(json.dumps(row | {"hash_ids": list(range(blocks))}), "t.jsonl")
    assert (result.block_tokens(), len(result.requests[0].blocks)) == (size, blocks)


def test_memory_is_in_proportion_to_a_file_of_many_hash_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "CHUNK_CHARS", 2**14)
    lengths = {"timestamp": 0, "input_length": 500 * 512, "output_length": 1}
    # Two requests at a time share their first 100 blocks. All other blocks are distinct.
    ids = [
        [10**6 + 500 * (n // 2 * 2 if k < 100 else n) + k for k in range(500)] for n in range(200)
    ]
    (path := tmp_path / "t").write_text(
        "\n".join(json.dumps(lengths | {"hash_ids": i}) for i in ids)
    )
    tracemalloc.start()
    try:
        shared = read_trace(path, TraceWindow()).shared_prefix()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert shared == pytest.approx(0.1)
    assert peak < 2 * path.stat().st_size


def count(text):
    """A stand-in tokenizer: a token for every four letters of a word."""
    return sum(-(-len(word) // 4) for word in text.split())


TEMPLATE = 20
TEXT = TraceText(builtin_dataset().prompts, lambda texts: list(map(count, texts)), TEMPLATE, 512)


def content(number, length, blocks=()):
    return TEXT.prompt(number, TraceRequest(0, length, 1, blocks))[0]["content"]


@pytest.mark.parametrize("length", [1, 21, 30, 100, 513, 30_000])
@pytest.mark.parametrize("blocks", [(), (1, 2)])
def test_a_prompt_has_the_trace_s_length(length, blocks):
    assert count(content(0, length, blocks)) == max(1, length - TEMPLATE)


def test_text_without_spaces_still_fills_a_prompt():
    text = TraceText([user_prompt("山川" * 1000)], lambda texts: list(map(count, texts)), 0, 512)
    written = text.prompt(0, TraceRequest(0, 300, 1))[0]["content"]
    assert count(written) == 300
    assert written.count("山") > 500


def test_prompts_share_as_many_blocks_as_the_trace_says():
    def shared(one, other):
        pairs = zip(one.split(), other.split(), strict=False)
        return TEMPLATE + sum(count(word) for word, _ in takewhile(lambda p: p[0] == p[1], pairs))

    first = content(0, 1500, (7, 8, 9))
    assert shared(first, content(1, 1300, (7, 8, 10))) == pytest.approx(1024, abs=3)
    assert shared(first, content(2, 1300, (7, 11, 12))) == pytest.approx(512, abs=3)
    assert shared(content(3, 1500), content(4, 1500)) <= TEMPLATE + 3
    assert content(5, 1500, (7, 8, 9)) == first
    assert any(first.endswith(prompt[0]["content"]) for prompt in builtin_dataset().prompts)


@pytest.mark.parametrize(
    ("asked", "sent"),
    [((100, 800), (100, 800)), ((5000, 100), (900, 100)), ((5000, 5000), (500, 500))],
)
def test_a_request_is_cut_to_the_context(asked, sent):
    assert fitted(TraceRequest(0, *asked), 1000 + CONTEXT_MARGIN)[1:3] == sent
