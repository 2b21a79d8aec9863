"""A node with the GPUs that --assume-gpus describes, for planning on a machine without them."""

import os
import re

from spectre_runtime.deploy.placement.node import Gpu, Node
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.units import GIB, MIB
from spectre_runtime.errors import UsageError

MOST_GPUS = 64
LARGEST_GIB = 1024
DRIVER_BYTES = 600 * MIB  # of an idle GPU's memory, which no program gets

# Memory in MiB and compute capability.
KNOWN_GPUS = {
    "H100": (81559, 90),
    "H200": (143771, 90),
    "B200": (183359, 100),
    "A100": (81920, 80),
    "L40S": (46068, 89),
    "4090": (24564, 89),
}
# A size names no generation, so it gets one whose attention backend needs the most memory.
_UNNAMED_CAPABILITY = 80

_FORM = re.compile(r"(\d{1,9}) ?[x×] ?(.+)", re.ASCII | re.IGNORECASE)
_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?G(?:I?B)?", re.ASCII)
_BRAND = re.compile(r"^(?:NVIDIA[ -]?)?(?:RTX[ -]?)?")
_KINDS = f"one of {', '.join(KNOWN_GPUS)}, or a size such as 48GiB"


def assumed_node(text: str, settings: UpSettings) -> Node:
    """Asks nothing of this machine's driver, and ignores CUDA_VISIBLE_DEVICES."""
    count, name, total, capability = _parse(text)
    if settings.device == "cpu":
        raise UsageError("--assume-gpus does not go with --device cpu. Drop one of them.")
    gpus = tuple(
        Gpu(index, "", name, total, total - DRIVER_BYTES, capability) for index in range(count)
    )
    # The real node may well have cores that this machine lacks.
    cpus = {
        *range(os.cpu_count() or 1),
        *(settings.target_cpus or ()),
        *(settings.draft_cpus or ()),
    }
    return Node("assumed", tuple(sorted(cpus)), 0, gpus, assumed=f"{count}x{name}")


def _parse(text: str) -> tuple[int, str, int, int]:
    """The count, the name, the bytes of one GPU and its compute capability."""
    wrong = f"--assume-gpus cannot be {text!r:.80}."
    found = _FORM.fullmatch(" ".join(text.split()))
    if not found:
        raise UsageError(f"{wrong} Give a count, x and a GPU, as in 2xH100. The GPU is {_KINDS}.")
    count, kind = int(found[1]), _BRAND.sub("", found[2].upper())
    if not 1 <= count <= MOST_GPUS:
        raise UsageError(f"{wrong} Use a count from 1 to {MOST_GPUS}.")
    if kind in KNOWN_GPUS:
        mib, capability = KNOWN_GPUS[kind]
        return count, kind, mib * MIB, capability
    if not (size := _SIZE.fullmatch(kind)):
        raise UsageError(f"{wrong} That GPU is not known by name. Use {_KINDS}.")
    gib = float(size[1])  # a card that is sold as 48 GB has 48 GiB
    if not 1 <= gib <= LARGEST_GIB:
        raise UsageError(f"{wrong} Use a size from 1GiB to {LARGEST_GIB}GiB.")
    return count, f"{gib:g}GiB", int(gib * GIB), _UNNAMED_CAPABILITY
