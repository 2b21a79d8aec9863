"""Small text files, as editors on any system save them."""

from pathlib import Path

from spectre_runtime.encoding import text_encoding
from spectre_runtime.errors import UsageError


def read_text_file(path: Path, what: str, limit_bytes: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {what} {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit_bytes:
        raise UsageError(
            f"{path} is over {limit_bytes} bytes, the limit for {what}. Check the path."
        )
    try:
        text = data.decode(text_encoding(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text. Save {what} as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
