"""Each parser in SGLang's registries reads a stream the same, wherever the rounds end.

The samples are model-written, in the formats that the parsers' code describes.
"""

# ruff: noqa: RUF001  (some tags are written with full-width bars)

import re
from contextlib import suppress
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.beam import BEAM_RESPONSE_TEMPLATE
from sglang.srt.parser.reasoning_parser import ReasoningParser
from transformers import AutoTokenizer

from spectre_runtime.engine.http.streams import ANY_TEXT, PROSE, StreamSplitter, token_text
from tests.differential.requests import TOOLS
from tests.servers.tiny_models import SMOL

BEFORE = "Checking that now.\n"
JSON = '{"city": "Lima"}'
PAIR = "<arg_key>city</arg_key><arg_value>Lima</arg_value>"
M3 = "]<]minimax[>["
CALLS = [
    f"<tool_call>locate\n{PAIR}\n</tool_call>",
    f"<iquest_tool_call>locate{PAIR}</iquest_tool_call>",
    f"<tool_calls>\n<tool_call>locate<tool_sep>{PAIR}</tool_call>\n</tool_calls>",
    "<tool_call>\n<function=locate>\n<parameter=city>Lima</parameter>\n</function>\n</tool_call>",
    '<function name="locate"><param name="city">Lima</param></function>',
    '[locate(city="Lima")]',
    '<|tool_call_start|>[locate(city="Lima")]<|tool_call_end|>',
    '<|tool_call>call:locate{city:<|"|>Lima<|"|>}<tool_call|>',
    f'<|function_call|>{{"name": "locate", "arguments": {JSON}}}',
    f'<ifm|tool_calls><ifm|tool_call>{{"name": "locate", "arguments": {JSON}}}</ifm|tool_call>',
    '<minimax:tool_call>\n<invoke name="locate">\n<parameter name="city">Lima</parameter>\n'
    "</invoke>\n</minimax:tool_call>",
    f'{M3}<tool_call>{M3}<invoke name="locate">{M3}<city>Lima{M3}</city>{M3}</invoke>'
    f"{M3}</tool_call>",
    '<｜GCML｜tool_calls><｜GCML｜invoke name="locate">'
    '<｜GCML｜parameter name="city" string="true">Lima'
    "</｜GCML｜parameter></｜GCML｜invoke></｜GCML｜tool_calls>",
    "<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜>"
    '<steptml:invoke name="locate">'
    '<steptml:parameter name="city">Lima</steptml:parameter></steptml:invoke><｜tool_call_end｜>'
    "<｜tool_calls_end｜>",
    '<|open|>tools<|sep|><|open|>call tool="locate" index="1"<|sep|><|open|>argument key="city" '
    'type="string"<|sep|>Lima<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>',
    "<|start|>assistant<|channel|>commentary to=functions.locate<|constrain|>json<|message|>"
    f"{JSON}<|call|>",
    ' to=locate<|channel|>analysis <|constrain|>xml<|message|><rfl:parameter name="city">\nLima\n'
    "</rfl:parameter><|call|>",
    '<|eom|><|start|>assistant to=locate<|message|><atem:function_calls><atem:invoke name="locate">'
    '<atem:parameter name="city">Lima</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    "<|eot|>",
]
# Where a parser takes its format from the tokenizer.
TEMPLATED = SimpleNamespace(response_template=BEAM_RESPONSE_TEMPLATE)


def tokens_of(text):
    """A tag is one token, as in the vocabularies that these formats come with."""
    return re.findall(r"<[^<> ]*>| ?\w+|.", text, re.DOTALL)


def rounds(tokens, length, first):
    """The pieces of text, with no splitting, that rounds of this length send."""
    ends = [0, *range(first, len(tokens), length), len(tokens)]
    return ["".join(tokens[start:end]) for start, end in pairwise(ends)]


def split(tokens, length, first, joinable=None):
    splitter, pieces = StreamSplitter(tokens.__getitem__, False, joinable), []
    for end in [*range(first, len(tokens), length), len(tokens)]:
        meta = {"finish_reason": {} if end == len(tokens) else None}
        chunk = {"text": "".join(tokens[:end]), "output_ids": list(range(end)), "meta_info": meta}
        pieces += splitter.split(chunk)
    return [new[len(old) :] for old, new in pairwise(["", *(piece["text"] for piece in pieces)])]


def every_cut(cut, tokens, **options):
    return [cut(tokens, n, first, **options) for n in (2, 4, 7, 8) for first in range(1, n + 1)]


def tool_parser(name):
    tokenizer = TEMPLATED if name == "response_template" else None
    return FunctionCallParser([Tool(**tool) for tool in TOOLS], name, tokenizer)


def read_calls(name, pieces):
    parser = tool_parser(name)
    results = [*map(parser.parse_stream_chunk, pieces), parser.parse_stream_end()]
    calls = [call for _, calls in results for call in calls]
    return (
        "".join(text for text, _ in results),
        "".join(call.name or "" for call in calls),
        "".join(call.parameters for call in calls),
    )


def sample_call(name):
    candidates = list(CALLS)
    with suppress(NotImplementedError, ValueError):
        frame = tool_parser(name).detector.structure_info()("locate")
        candidates.insert(0, frame.begin + JSON + frame.end)
    for candidate in candidates:
        tokens = tokens_of(BEFORE + candidate)
        _, called, arguments = read_calls(name, tokens)
        if called == "locate" and "Lima" in arguments:
            return tokens
    return pytest.fail(f"No verdict on {name}: add a call in its format to CALLS.")


@pytest.mark.parametrize("name", FunctionCallParser.ToolCallParserEnum)
def test_a_tool_parser_reads_runs_as_it_reads_single_tokens(name):
    tokens = sample_call(name)
    expected = read_calls(name, tokens)
    for pieces in every_cut(split, tokens):
        assert read_calls(name, pieces) == expected


def test_unsplit_runs_lose_the_text_before_a_call():
    tokens = sample_call("qwen")
    assert read_calls("qwen", tokens)[0] == BEFORE
    assert any(read_calls("qwen", pieces)[0] != BEFORE for pieces in every_cut(rounds, tokens))


@pytest.mark.parametrize("name", ReasoningParser.DetectorMap)
def test_a_reasoning_parser_reads_runs_as_it_reads_single_tokens(name):
    def parser():
        return ReasoningParser(name, tokenizer=TEMPLATED if name == "response_template" else None)

    def read(pieces):
        reader = parser()
        results = [*map(reader.parse_stream_chunk, pieces), reader.parse_stream_end()]
        return ["".join(filter(None, texts)) for texts in zip(*results, strict=True)]

    opening, closing = parser().detector.think_start_token, parser().detector.think_end_token
    answer = "<|channel|>final<|message|>" if "analysis" in opening else "\n\n"
    tokens = tokens_of(f"{opening}\nIt is, I think, by the sea.\n{closing}{answer}It is in Peru.")
    expected = read(tokens)
    assert "by the sea" in "".join(expected)
    for pieces in every_cut(split, tokens, joinable=PROSE):
        assert read(pieces) == expected


@pytest.mark.parametrize("incremental", [False, True])
def test_pieces_carry_their_own_tokens_text_and_counts(incremental):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokens = tokenizer.encode("Hi 你好<|im_start|> 🌍<b> there")
    splitter = StreamSplitter(partial(token_text, tokenizer, False), incremental, None)
    meta = {"finish_reason": {"type": "length"}, "completion_tokens": len(tokens)}
    meta |= {"output_token_logprobs": tokens, "output_token_logprobs_length": len(tokens)}
    text = tokenizer.decode(tokens)
    pieces = splitter.split({"text": text, "output_ids": tokens, "meta_info": meta})

    texts = [piece["text"] for piece in pieces]
    if not incremental:
        texts = [new.removeprefix(old) for old, new in pairwise(["", *texts])]
    assert "".join(texts) == text
    assert {"Hi", "<|im_start|>", "<", "b", " there"} <= set(texts)
    metas = [piece["meta_info"] for piece in pieces]
    assert [m["completion_tokens"] for m in metas] == list(range(1, len(tokens) + 1))
    assert [bool(m["finish_reason"]) for m in metas] == [False] * (len(tokens) - 1) + [True]
    if incremental:
        assert [m["output_token_logprobs"] for m in metas] == [[token] for token in tokens]


def test_with_no_parser_only_an_answers_last_token_is_cut_off():
    assert split(list("abcdefg"), 4, 3, ANY_TEXT) == ["abc", "def", "g"]


def test_a_broken_character_goes_with_the_next_token_as_in_plain_decoding():
    spelling = {1: "row", 2: "", 3: "<think>"}

    def chunk(text, tokens):
        return {"text": text, "output_ids": tokens, "meta_info": {"finish_reason": None}}

    in_one_run = StreamSplitter(spelling.get, True, PROSE).split(
        chunk("row\ufffd<think>", [1, 2, 3])
    )
    assert [piece["text"] for piece in in_one_run] == ["row", "", "\ufffd<think>"]
    # After a run that ends with it, SGLang has held the word before it back too.
    held_back = StreamSplitter(spelling.get, True, PROSE).split(chunk("row\ufffd<think>", [3]))
    assert [piece["text"] for piece in held_back] == ["row", "\ufffd<think>"]
