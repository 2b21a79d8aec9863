"""What lookup adds where the drafter cannot help, one request at a time.

With the default deployment running, from the checkout: python -m benchmarks.lookup
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from spectre_cli.deployment.connect import connect
from spectre_runtime.client import Client
from spectre_runtime.link.protocol.compression import SHORT_PROMPT
from spectre_runtime.measure.dataset import read_dataset
from tests.servers.harness import Server, eventually

CUE_CHARACTERS = 40  # of a passage, after which the model copies on
QUOTED_TOKENS = 48


def texts_of(dataset: str) -> list[str]:
    return [prompt[-1]["content"] for prompt in read_dataset(Path(dataset)).prompts]


def quote_from_the_middle(client: Client) -> None:
    """The edits' passages lie in the middle of a long prompt, which compression hides."""
    server, answers = Server(client.status().target.url), []
    passages = [text.partition("\n\n")[2] for text in texts_of("edits")]
    filler = texts_of("mixed")
    document = "\n\n".join([*filler[:12], *passages, *filler[12:], "An exact copy from above:"])
    cues = [passage[: passage.index(" ", CUE_CHARACTERS)] for passage in passages]
    for lookup in (False, True):
        client.set({"mode": "auto", "compression": "on", "lookup": lookup})
        server.flush_cache()
        before = client.status().totals
        replies = [server.complete(f"{document}\n\n{cue}", QUOTED_TOKENS) for cue in cues]
        after = client.status().totals
        assert replies[0].usage.prompt_tokens > SHORT_PROMPT, "the prompt was not compressed"
        answers.append([reply.choices[0].text for reply in replies])
        rounds = sum(after.rounds.values()) - sum(before.rounds.values())
        print(f"lookup={lookup}: {(after.tokens - before.tokens) / rounds:.2f} tokens a round")
    client.set({"compression": "auto"})
    copies = sum(cue + answer in document for cue, answer in zip(cues, answers[0], strict=True))
    print(f"{copies} of {len(cues)} answers are exact copies")
    print("the answers are", "equal" if answers[0] == answers[1] else "DIFFERENT", flush=True)


def edits_with_a_frozen_drafter(client: Client) -> None:
    group = client.status().drafters[0].pid
    assert group is not None, "the drafter must run on this machine"
    supervisor = psutil.Process(group).parent()
    supervisor.suspend()  # or it would replace the drafter
    os.killpg(group, signal.SIGSTOP)
    try:
        eventually(lambda: client.status().state == "degraded", "the breaker opens")
        bench = ["bench", "--dataset", "edits", "--num-prompts", "6", "--turns", "6"]
        subprocess.run([sys.executable, "-m", "spectre_cli", *bench], check=True, timeout=1800)
    finally:
        os.killpg(group, signal.SIGCONT)
        supervisor.resume()


if __name__ == "__main__":
    deployment = connect(None, None)
    quote_from_the_middle(deployment)
    edits_with_a_frozen_drafter(deployment)
