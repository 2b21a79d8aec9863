"""On real CUDA devices, with graphs and each usual attention backend: `pytest -m gpu`."""

import pytest

from spectre_runtime.deploy.placement.node import this_node
from tests.servers.harness import at_once, deployment
from tests.servers.tiny_models import SMOL

GPUS = len(this_node().gpus)
TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPTS = [f"Explain {topic} in simple words." for topic in ("tides", "interest", "rust", "echoes")]
SETUPS = {
    "default": (1, []),
    "flashinfer": (1, ["--attention-backend flashinfer"]),
    "triton, paged": (1, ["--attention-backend triton --page-size 16"]),
    "two ranks": (2, []),
}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not GPUS, reason="no GPU"),
]


@pytest.fixture(scope="module", params=SETUPS)
def gpu(request):
    ranks, extras = SETUPS[request.param]
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    passed_on = [
        part for extra in extras for part in ("--target-args", extra, "--draft-args", extra)
    ]
    pair = ["--target", TARGET, "--draft", SMOL, "--device", "cuda", "--tp", ranks]
    with deployment(*pair, *passed_on) as running:
        yield running


def ask(server, **options):
    def one(prompt):
        return server.chat(prompt, 96, logprobs=True, top_logprobs=2, **options).choices[0]

    return at_once(one, PROMPTS)


def assert_equal_up_to_a_near_tie(got, expected):
    """Two units in the last place of a bfloat16 logit between 16 and 32."""
    for ours, theirs in zip(got.logprobs.content, expected.logprobs.content, strict=False):
        if ours.token != theirs.token:
            best, second = theirs.top_logprobs
            assert best.logprob - second.logprob <= 0.25
            return
    assert got.message.content == expected.message.content


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 1.0}], ids=["free", "penalised"])
@pytest.mark.parametrize(("mode", "gamma"), [("serial", 2), ("ordinary", 4), ("parallel", 8)])
def test_answers_equal_plain_decoding(gpu, mode, gamma, options):
    expected = gpu.plainly(lambda: ask(gpu, **options))
    with gpu.speculating(mode, gamma=gamma):
        for got, plain in zip(ask(gpu, **options), expected, strict=True):
            assert_equal_up_to_a_near_tie(got, plain)
    gpu.await_empty_kv()


@pytest.mark.parametrize("mode", ["off", "ordinary"])
def test_rounds_replay_graphs(gpu, mode):
    gpu.set(mode=mode)
    logged = len(gpu.command.logs("target"))
    gpu.tokens(PROMPTS[0], 600)
    rounds = [
        line for line in gpu.command.logs("target")[logged:].splitlines() if "Decode batch" in line
    ]
    assert rounds
    assert all("cuda graph: True" in line for line in rounds)


def test_the_drafters_own_answers_survive_drafting(gpu):
    alone = ask(gpu.drafter)
    with gpu.speculating("ordinary", gamma=4):
        shared, _ = at_once(ask, [gpu.drafter, gpu])
    for got, plain in zip(shared, alone, strict=True):
        assert_equal_up_to_a_near_tie(got, plain)


def test_a_frozen_drafter_fails_no_request(gpu):
    gpu.set(mode="ordinary")
    with gpu.frozen_drafter():
        assert len(gpu.tokens(PROMPTS[0], 200)) == 200
    with gpu.speculating("ordinary"):
        gpu.tokens(PROMPTS[0], 50)
