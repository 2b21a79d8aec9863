"""The column names of published datasets and traces, as `column_key` spells them."""

import functools
import re
from collections.abc import Iterable

# In order of precedence: a row's first one holds its prompt.
PROMPT_COLUMNS = ("messages", "conversations", "prompt", "turns", "conversation", "instruction")
# These rank alike, so a row with two of them is ambiguous.
QUESTION_COLUMNS = ("question", "problem", "query", "text", "prompts")
# A row with one of these has a prompt. An OpenAI batch file holds its request in `body`.
REQUEST_COLUMNS = frozenset(("body", *PROMPT_COLUMNS, *QUESTION_COLUMNS))
ANSWER_COLUMNS = ("answer", "output", "response", "completion", "solution", "reference")
CATEGORY_COLUMNS = ("category", "kind", "logtype")

# With the seconds in a unit, where the name gives one.
TIME_COLUMNS = {
    **dict.fromkeys(("timestamp", "time", "arrival", "arrivaltime", "arrivedat")),
    **dict.fromkeys(("timestamps", "times", "arrivals", "arrivaltimes"), 1.0),
    **dict.fromkeys(("timestampms", "timems", "arrivalms", "arrivaltimems"), 0.001),
}
# Azure's, Mooncake's and BurstGPT's come first.
INPUT_LENGTH_COLUMNS = (
    *("contexttokens", "inputlength", "requesttokens"),
    *("inputtokens", "prompttokens", "inputlen", "promptlen", "numprefilltokens"),
)
OUTPUT_LENGTH_COLUMNS = (
    *("generatedtokens", "outputlength", "responsetokens"),
    *("outputtokens", "completiontokens", "outputlen", "numdecodetokens"),
)
LENGTH_COLUMNS = frozenset(INPUT_LENGTH_COLUMNS + OUTPUT_LENGTH_COLUMNS)
KNOWN_COLUMNS = LENGTH_COLUMNS.union(PROMPT_COLUMNS, QUESTION_COLUMNS)


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one column."""
    return re.sub(r"[\s_()\ufeff-]", "", name).lower()


def quoted_names(names: Iterable[str]) -> str:
    return ", ".join([f'"{name:.40}"' for name in names][:40])
