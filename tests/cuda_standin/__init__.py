"""A stand-in for a CUDA device, so that the code written for graphs and events runs on a CPU.

It is an SGLang plugin for tests and benchmarks, and is not part of the wheel. A worker loads it
when `environment()` is added to its own.
"""

from pathlib import Path

FOLDER_VARIABLE = "STANDIN_FOLDER"  # files there switch faults on, and receive what it counts
TIMED_VARIABLE = "STANDIN_TIMED"  # a `timed.Setup` as JSON


def environment(folder):
    here = Path(__file__).parent
    return {
        "PYTHONPATH": f"{here}:{here.parent.parent}",
        "TRITON_INTERPRET": "1",
        FOLDER_VARIABLE: str(folder),
    }


def server_flags(largest_graph, extra=""):
    """For `spectre up`: the attention backend, graphs and scheduler of a GPU, on both servers."""
    graphs = f"--torch-compile-max-bs {largest_graph}"  # which limits graphs on a CPU
    passed_on = f"--attention-backend triton --disable-prefill-cuda-graph {graphs} {extra}"
    return ["--overlap", "--target-args", passed_on, "--draft-args", passed_on]
