"""The check of the installed SGLang, on the real one with gaps planted in it."""

import subprocess
import sys

import msgspec

from spectre_runtime.deploy.doctor.checks import ENGINE_CHECK, EngineReport, judge_engine
from spectre_runtime.deploy.placement.node import this_node

# In a process of its own, so that no other test meets the gaps.
PLANT_AND_CHECK = f"""
import gc, os, runpy, sys
gc.disable()
sys.modules.update(dict.fromkeys(["flashinfer", "cutlass"]))
from sglang.srt.managers import scheduler, tokenizer_manager
from sglang.srt.speculative.spec_utils import GrammarTree

del scheduler.Scheduler.on_idle
del GrammarTree.from_host
del tokenizer_manager._INCREMENTAL_STREAMING_META_INFO_KEYS
sys.modules["sglang.launch_server"] = None
runpy.run_module("{ENGINE_CHECK}", run_name="__main__")
sys.stdout.flush()
os._exit(0)
"""
GAPS = [
    "sglang.launch_server",
    "sglang.srt.managers.scheduler.Scheduler.on_idle",
    "sglang.srt.managers.tokenizer_manager._INCREMENTAL_STREAMING_META_INFO_KEYS",
    "sglang.srt.speculative.spec_utils.GrammarTree.from_host",
]


def test_doctor_lists_every_planted_gap_and_nothing_else():
    command = [sys.executable, "-c", PLANT_AND_CHECK]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    report = msgspec.json.decode(done.stdout.splitlines()[-1], type=EngineReport)
    assert report.hooks == GAPS
    finding = next(judge_engine(report, this_node()))
    assert finding.verdict == "failed"
    assert finding.text.splitlines()[1:-1] == GAPS
