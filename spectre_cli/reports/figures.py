"""Numbers as people read them. What is unknown shows as a dash, never as zero."""

import re
import time

UNKNOWN = "–"


def figure(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:{form}}{unit}"


def milliseconds(value: float | None) -> str:
    return figure(value, ".0f" if value and value >= 100 else ".1f")


def count(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for size, unit in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size * (10 if unit == "k" else 1):
            return f"{value / size:.{1 if value < 100 * size else 0}f}{unit}"
    return f"{value:.0f}"


def rate(value: float | None) -> str:
    return f"{value:.1f}" if value is not None and value < 100 else count(value)


def percent(share: float | None) -> str:
    return figure(share, ".0%")


def latency(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    return f"{ms / 1000:.1f} s" if ms >= 1000 else f"{ms:.{1 if ms < 10 else 0}f} ms"


def duration(seconds: float) -> str:
    """In its two largest units: 45s, 2m30s, 1h, 3d4h."""
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    day, hour = divmod(hours, 24)
    parts = [(day, "d"), (hour, "h"), (minute, "m"), (second, "s")]
    first = next((n for n, (amount, _) in enumerate(parts) if amount), 3)
    return "".join(f"{amount}{unit}" for amount, unit in parts[first : first + 2] if amount) or "0s"


def clock(unix_time: float) -> str:
    try:
        return time.strftime("%H:%M:%S", time.localtime(unix_time))
    except (OverflowError, OSError):
        return UNKNOWN


def plural(number: float, one: str, many: str | None = None) -> str:
    return f"{count(number)} {one if number == 1 else many or one + 's'}"


def model_name(model: str | None) -> str:
    """Without its owner or folder, which take the room of the part that tells models apart."""
    parts = (model or "").rstrip("/").split("/")
    is_hub_id_or_path = len(parts) == 2 or not parts[0]
    shorten = is_hub_id_or_path and re.fullmatch(r"[\w./-]+", model or "")
    return parts[-1] if shorten else model or UNKNOWN
