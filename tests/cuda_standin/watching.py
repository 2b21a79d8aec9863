"""Notes the waits and replays of each round and burst, and plants stale buffers on request."""

import json
from pathlib import Path

from tests.cuda_standin.counted import CountedDevice
from tests.cuda_standin.graphs import tensors_in

STALE = "stale"  # the switch
_ENGINE = "spectre_runtime.engine"


def records(folder, role):
    path = Path(folder, f"{role}.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def watched_device(folder, role):
    device, stale = CountedDevice(), Path(folder, STALE)
    eager = 0
    last_round = last_mode = None

    def note(record, since):
        waits, replays, passes = since
        record |= {"waits": device.waits - waits, "replays": device.replays - replays}
        with Path(folder, f"{role}.jsonl").open("a") as file:
            print(json.dumps(record | {"eager": eager - passes}), file=file)

    def counts():
        return device.waits, device.replays, eager

    def run_event_loop(original, scheduler):
        with device:
            original(scheduler)

    def eager_pass(original, *args, **kwargs):
        nonlocal eager
        output = original(*args, **kwargs)
        eager += 1
        device.wrote(tensors_in(output.next_token_logits))
        return output

    def forward(original, runner, forward_batch, *args, **kwargs):
        nonlocal last_mode
        if not runner.is_draft_worker:
            last_mode = forward_batch.forward_mode.name
        return original(runner, forward_batch, *args, **kwargs)

    def batch(original, scheduler, running, *args, **kwargs):
        """A round lasts until the scheduler runs its next batch, so SGLang's waits count too."""
        nonlocal last_round
        decodes = running.forward_mode.is_decode()
        if last_round and decodes:
            note(*last_round)
        since = counts()
        result = original(scheduler, running, *args, **kwargs)
        shape = {"batch": len(running.reqs), "width": result.speculative_num_draft_tokens}
        last_round = (shape | {"mode": last_mode}, since) if decodes else None
        return result

    def burst(kind):
        def run(original, *args, **kwargs):
            since = counts()
            drafts, seconds = original(*args, **kwargs)
            note({"kind": kind, "batch": len(drafts), "steps": len(drafts[0])}, since)
            return drafts, seconds

        return run

    def misdirect_drafts(original, callback):
        return original(callback and (lambda ids: callback(ids.clone() if stale.exists() else ids)))

    def decode_other_tokens(original, verify, running, tokens):
        return original(verify, running, tokens * 0 if stale.exists() else tokens)

    def replace_inputs(original, graphs, *args):
        original(graphs, *args)
        if stale.exists():
            graphs.inputs = graphs.inputs.clone()

    hooks = {
        "sglang.srt.managers.scheduler.Scheduler.run_event_loop": run_event_loop,
        "sglang.srt.model_executor.runner.eager_runner.EagerRunner.execute": eager_pass,
    }
    if role == "target":
        return device, hooks | {
            "sglang.srt.managers.scheduler.Scheduler.run_batch": batch,
            f"{_ENGINE}.target.late_drafts.before_replay": misdirect_drafts,
            "sglang.srt.model_executor.model_runner.ModelRunner.forward": forward,
            f"{_ENGINE}.target.verify.VerifyPass._decode": decode_other_tokens,
        }
    return device, hooks | {
        f"{_ENGINE}.drafter.burst.BurstRunner.run": burst("usual"),
        f"{_ENGINE}.drafter.burst.ExpressBurst.run": burst("express"),
        f"{_ENGINE}.drafter.step_graphs.StepGraphs.__init__": replace_inputs,
    }
