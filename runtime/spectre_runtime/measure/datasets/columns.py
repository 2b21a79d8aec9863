"""The column names of published datasets and traces, as `column_key` spells them."""

import functools
import re

# In order of precedence: a row's first one holds its prompt.
PROMPT_COLUMNS = ("messages", "conversations", "prompt", "turns", "conversation", "instruction")
# These rank alike, so a row with two of them is ambiguous.
QUESTION_COLUMNS = ("question", "problem", "query", "text", "prompts")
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

KNOWN_COLUMNS = frozenset(
    PROMPT_COLUMNS + QUESTION_COLUMNS + INPUT_LENGTH_COLUMNS + OUTPUT_LENGTH_COLUMNS
)


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """`Request tokens`, `request_tokens` and `RequestTokens` are one column."""
    return re.sub(r"[\s_()\ufeff-]", "", name).lower()
