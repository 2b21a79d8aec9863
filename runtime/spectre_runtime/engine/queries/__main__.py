"""Runs queries for `ask_engine`. Each line of input is a query's module, then its question."""

import gc
import io
import os
import runpy
import select
import sys

from spectre_runtime.deploy.engine_process import END_OF_ANSWER

gc.disable()  # importing makes millions of objects and no garbage
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # these kernels are slow to import
    sys.modules.update(dict.fromkeys(["flashinfer", "cutlass"]))  # type: ignore[arg-type]
requests, idle_s = sys.stdin.buffer, float(sys.argv.pop())
while select.select([requests], [], [], idle_s)[0] and (request := requests.readline()):
    module, _, question = request.partition(b" ")
    sys.stdin = io.TextIOWrapper(io.BytesIO(question), "utf-8")
    runpy.run_module(module.decode(), run_name="__main__")
    print(END_OF_ANSWER)
os._exit(0)  # unloading torch would take seconds
