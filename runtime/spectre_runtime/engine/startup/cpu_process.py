"""What a process that serves on a CPU sets before it imports SGLang's layers."""

import os
import sys
import warnings


def prepare_cpu_process() -> None:
    # SGLang compiles a few small functions on first use, which would stall a round for long.
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    warnings.filterwarnings("ignore", message=".*(CUDA|NVML|Sparse CSR|quantiz).*")
    # SGLang does without these CUDA libraries if they are absent, and they take long to import.
    for name in ("flashinfer", "cutlass"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
