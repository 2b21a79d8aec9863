"""Records the default pair's answers, and its drafter's guess at each token, for the simulation.

Run from the checkout: python -m benchmarks.record_answers. It rewrites simulation/answers.json.
"""

import json
from pathlib import Path

from benchmarks.simulation.replay import RECORDING
from spectre_runtime.measure.dataset import RowSelection, read_dataset
from spectre_runtime.measure.datasets.rows import Prompt
from tests.servers.harness import Deployment, at_once, deployment

WORKLOADS = {"edits": (6, 256), "mixed": (12, 128)}  # prompts, and tokens of each answer at most


def record(pair: Deployment, messages: Prompt, most: int) -> dict[str, list]:
    choice = pair.chat(messages, most).choices[0]
    prompt, answer = choice.prompt_token_ids, choice.response_token_ids
    scoring = {"return_logprob": True, "logprob_start_len": len(prompt) - 1, "top_logprobs_num": 1}
    body = {"input_ids": prompt + answer, "sampling_params": {"max_new_tokens": 1}} | scoring
    best = pair.drafter.http.post("/generate", json=body).json()["meta_info"]["input_top_logprobs"]
    guesses = [[token, round(logprob, 2)] for ((logprob, token, _),) in best[1:]]
    return {"prompt": prompt, "answer": answer, "drafter": guesses}


def main() -> None:
    recording = {}
    with deployment() as pair:
        for name, (count, most) in WORKLOADS.items():
            prompts = read_dataset(Path(name), RowSelection(limit=count)).prompts
            recording[name] = at_once(lambda prompt, n=most: record(pair, prompt, n), prompts)
    RECORDING.write_text(json.dumps(recording, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
