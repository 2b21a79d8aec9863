"""Sizes and lists of devices, as people read them."""

from collections.abc import Iterable

MIB = 2**20
GIB = 2**30


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def commas(numbers: Iterable[object]) -> str:
    return ",".join(map(str, numbers))
