"""A tiny pair that now and then reasons and calls a tool, served by spectre and by plain SGLang."""

import json
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from safetensors.numpy import load_file, save_file

from tests.servers.harness import CORES, ONE_CORE_EACH, deployment, plain_server, started_together
from tests.servers.tiny_heads import add_head
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_pair

# Each of these tokens is followed by the next. The text is model-written.
REASONING = ["<think>", "Pondering", " it quietly", "</think>"]
TOOL_CALL = ["Checking", " that now.\n", "<tool_call>", '\n{"name": "', "locate"]
TOOL_CALL += ['", "arguments": {"', 'city": "Lima', '"}}\n', "</tool_call>"]
SCRIPT = REASONING + TOOL_CALL
VOCABULARY = SHORT_VOCABULARY + len(SCRIPT)
SCRIPT_IDS = dict(zip(SCRIPT, range(SHORT_VOCABULARY, VOCABULARY), strict=True))
EOS = 2
CONTEXT = 512
CHUNK = 64
NAME = "tiny"
WEIGHT = "model.layers.0.mlp.down_proj.weight"
FLAGS = (
    "--tool-call-parser qwen --reasoning-parser qwen3 --enable-streaming-session "
    "--enable-return-hidden-states --enable-custom-logit-processor --enable-response-store "
    f"--chunked-prefill-size {CHUNK}"
)


def scripted_pair(folder):
    pair = tiny_pair(folder, vocabulary=SHORT_VOCABULARY, context=CONTEXT)
    whole = tiny_pair(Path(folder, "whole"), vocabulary=VOCABULARY, context=CONTEXT)
    for model, source in zip(pair, whole, strict=True):
        (model / "config.json").write_text((source / "config.json").read_text())
        save_file(_scripted(load_file(source / "model.safetensors")), model / "model.safetensors")
        tokenizer = json.loads((model / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= SCRIPT_IDS
        plain = tokenizer["added_tokens"][0] | {"special": False}
        tokenizer["added_tokens"] += [
            plain | {"id": i, "content": t} for t, i in SCRIPT_IDS.items()
        ]
        (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    return pair


def _scripted(weights):
    embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for token, following in pairwise([*SCRIPT_IDS.values(), EOS]):
        embeddings[token] = 10 * head[following]
    for likelier in (SCRIPT_IDS[REASONING[0]], SCRIPT_IDS[TOOL_CALL[0]]):
        head[likelier] *= 1.7
    return weights


def _write_changed_weights(target):
    weights = load_file(target / "model.safetensors")
    for name in (WEIGHT, "lm_head.weight", "model.norm.weight"):
        weights[name] = weights[name] * 2
    target.with_name("changed").mkdir()
    save_file(weights, target.with_name("changed") / "model.safetensors")


@contextmanager
def both_servers(folder, *flags, passed_on=FLAGS, head=False):
    """spectre under the overlap scheduler, as on a GPU, and SGLang with its stock layers."""
    target, drafter = scripted_pair(folder)
    _write_changed_weights(target)
    drafting = ["--draft", drafter, *ONE_CORE_EACH]
    if head:
        drafting = [*add_head(target, "EAGLE").flags, "--device", "cpu", "--target-cpus", CORES[-1]]
    line = ["--target", target, *drafting, "--served-model-name", NAME, "--overlap"]
    line += ["--target-args", passed_on, *flags]
    ours = deployment(*line, lookup=True, HF_HUB_OFFLINE="1")
    plain = plain_server(
        str(target),
        target_args=passed_on,
        served_model_name=NAME,
        cpu_kernel="stock",
        target_cpus=str(CORES[0]),
    )
    with started_together(ours, plain) as both:
        yield both
