"""Tiny heads on a CUDA device, beside SGLang's own worker on the same line: `pytest -m gpu`."""

import pytest

from benchmarks.against_standalone import sglang_server
from spectre_cli.options.settings import resolve_up
from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.measure.bench.answers import TOLERANCES
from tests.servers import oracle
from tests.servers.harness import Server, deployment, plain_server
from tests.servers.reference import random_prompts
from tests.servers.tiny_heads import tiny_head
from tests.servers.tiny_models import SHORT_VOCABULARY

PROMPTS = random_prompts(7, below=SHORT_VOCABULARY)
GREEDY = {"temperature": 0, "max_new_tokens": 64, "ignore_eos": True}
THREE_STEPS = (
    "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not this_node().gpus, reason="no GPU"),
]


def tokens_a_round(server):
    metas = [reply["meta_info"] for reply in oracle.generate(server, PROMPTS, GREEDY)]
    return sum(m["completion_tokens"] for m in metas) / sum(m["spec_verify_ct"] for m in metas)


@pytest.mark.parametrize(
    "backend", ["", "--attention-backend flashinfer"], ids=["default", "flashinfer"]
)
@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3", "NEXTN"])
def test_a_head_keeps_the_answers_and_earns_what_it_does_in_sglang(tmp_path, algorithm, backend):
    head = tiny_head(tmp_path, algorithm, head_size=128)
    line = f"{' '.join(map(str, head.flags))} {THREE_STEPS} {backend}"
    oracle_flags = f"--enable-custom-logit-processor {backend}"
    with plain_server(
        str(head.target), device="cuda", overlap=False, target_args=oracle_flags
    ) as plain:
        expected = [oracle.ask(plain, p, GREEDY, TOLERANCES["bfloat16"]) for p in PROMPTS]
    baseline = {"target": str(head.target), "target_gpus": "0", "mem_fraction_static": 0.5}
    with sglang_server(resolve_up(baseline).settings, line.split()) as url:
        earned = tokens_a_round(Server(url))
    with deployment("--target", head.target, "--device", "cuda", *line.split()) as up:
        for settings in ({"mode": "off"}, {"mode": "auto", "lookup": True}, {"mode": "serial"}):
            up.set(**{"gamma": 4, "lookup": False} | settings)
            answers = [reply["output_ids"] for reply in oracle.generate(up, PROMPTS, GREEDY)]
            oracle.assert_answers(answers, expected, 1.0)
        assert tokens_a_round(up) > max(1.0, 0.95 * earned)
        assert up.status().speculation.graphs
