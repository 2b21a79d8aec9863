"""On real CUDA devices, with graphs and each usual attention backend: `pytest -m gpu`.

Token ids are compared with those of plain SGLang, which has run on the same GPUs just before.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

import pytest

from spectre_runtime.deploy.placement.node import this_node
from spectre_runtime.deploy.units import commas
from spectre_runtime.measure.bench.answers import TOLERANCES
from spectre_runtime.tuning import MODES
from tests.servers import oracle
from tests.servers.harness import Deployment, at_once, deployment, eventually, plain_server
from tests.servers.reference import random_prompts
from tests.servers.tiny_families import WINDOW, family_pair
from tests.servers.tiny_models import SMOL

GPUS = len(this_node().gpus)
TARGET, DRAFTER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOL
# In bfloat16 a near tie is eight times as wide, and would excuse most answers.
DTYPE = "float16"
EXCUSED_SHARE = 0.5
FIXED_MODES = [mode for mode in MODES if mode not in ("off", "auto")]

# Model-written. There are 23, a size with no graph of its own, so a full batch is padded.
TOPICS = ["tides", "interest", "rust", "echoes", "vaccines", "rainbows", "yeast"]
TOPICS += ["compilers", "glaciers", "magnets", "inflation"]
PROMPTS = [
    *(f"Explain {topic} in simple words, at length." for topic in TOPICS),
    *(f"Write a numbered list of ten facts about {topic}." for topic in TOPICS),
    "Put this log into prose. " + " ".join(f"Day {n}: {n * 7 % 23} mm of rain." for n in range(40)),
]
GREEDY = {"temperature": 0, "max_new_tokens": 64, "ignore_eos": True}
PENALISED = GREEDY | {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.1}


class Setup(NamedTuple):
    target_gpus: tuple[int, ...] = (0,)
    draft_gpu: int = 0
    flags: str = ""


SETUPS = {
    "default": Setup(),
    "flashinfer": Setup(flags="--attention-backend flashinfer"),
    "triton, paged": Setup(flags="--attention-backend triton --page-size 16"),
    "drafter apart": Setup(draft_gpu=1),
    "two ranks": Setup(target_gpus=(0, 1), draft_gpu=1),
}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(3600),  # a setup's first test starts three servers
    pytest.mark.skipif(not GPUS, reason="no GPU"),
]


class Case(NamedTuple):
    """Requests, and plain SGLang's answers to them."""

    prompts: list[list[int]]
    sampling: dict[str, object]
    expected: list[oracle.Expected]

    def answers(self, server):
        # No logprobs are asked for, since that could take the server off its usual path.
        replies = oracle.generate(server, self.prompts, self.sampling)
        return [reply["output_ids"] for reply in replies]

    def check_together(self, server):
        oracle.assert_answers(self.answers(server), self.expected, EXCUSED_SHARE)

    def check_alone(self, server):
        for number in (0, -1):  # a short prompt and the long one
            reply = oracle.generate(server, self.prompts[number], self.sampling)
            oracle.ties_taken(reply["output_ids"], self.expected[number])


class Reference(NamedTuple):
    kernels: dict[str, object]
    free: Case
    penalised: Case | None = None


def kernels_of(server):
    info = server.http.get("/server_info").json()
    return {name: info[name] for name in ("attention_backend", "page_size", "dtype", "tp_size")}


def reference_of(model, gpus, flags, *samplings):
    def case(sampling):
        tolerance = TOLERANCES[DTYPE]
        expected = at_once(lambda ids: oracle.ask(plain, ids, sampling, tolerance), prompts)
        return Case(prompts, sampling, expected)

    def tokenize(text):
        body = {"messages": [{"role": "user", "content": text}]}
        return plain.http.post("/tokenize", json=body).json()["tokens"]

    # With overlap scheduling, SGLang's penalties lag a token behind.
    with plain_server(
        model,
        device="cuda",
        overlap=False,
        target_gpus=commas(gpus),
        target_args=f"--dtype {DTYPE} --enable-custom-logit-processor {flags}",
    ) as plain:
        prompts = [tokenize(text) for text in PROMPTS]
        return Reference(kernels_of(plain), *map(case, samplings))


class Rig(NamedTuple):
    pair: Deployment
    target: Reference
    drafter: Reference


@pytest.fixture(scope="module", params=SETUPS)
def rig(request):
    """One fixture for the oracles and spectre, so that each has the GPUs to itself."""
    target_gpus, draft_gpu, flags = SETUPS[request.param]
    if (needed := max(*target_gpus, draft_gpu) + 1) > GPUS:
        pytest.skip(f"needs {needed} GPUs")
    target = reference_of(TARGET, target_gpus, flags, GREEDY, PENALISED)
    drafter = reference_of(DRAFTER, [draft_gpu], flags, GREEDY)
    with deployment(
        *("--target", TARGET, "--draft", DRAFTER, "--device", "cuda"),
        *("--target-gpus", commas(target_gpus), "--draft-gpus", draft_gpu),
        *("--target-args", f"--dtype {DTYPE} --decode-log-interval 1 {flags}"),
        *("--draft-args", f"--dtype {DTYPE} {flags}"),
    ) as pair:
        yield Rig(pair, target, drafter)


@pytest.fixture
def pair(rig):
    rig.pair.await_ready()
    rig.pair.flush_cache()
    yield rig.pair
    rig.pair.await_empty_kv()


def draft_widths(pair):
    widths = [width for width in pair.status().speculation.widths if width > 1]
    assert widths
    return widths


@contextmanager
def full_batch_at(pair, width):
    """Fails unless a round of this width holds every prompt meanwhile."""
    before = max((done.number for done in pair.status().recent_rounds), default=0)
    yield
    rounds = [done for done in pair.status().recent_rounds if done.number > before]
    assert (len(PROMPTS), width) in {(done.batch, done.gamma) for done in rounds}


@contextmanager
def in_flight(pair, case):
    """Yields once drafts have been accepted, with the answers still to come, and checks them."""
    accepted = pair.status().totals.accepted
    with ThreadPoolExecutor(1) as pool, pair.slowed(0.1):
        checked = pool.submit(case.check_together, pair)
        eventually(lambda: pair.status().totals.accepted > accepted, "a draft is accepted")
        yield checked
        checked.result()


def test_plain_sglang_ran_the_same_kernels(rig, pair):
    assert kernels_of(pair) == rig.target.kernels
    assert kernels_of(pair.drafter) == rig.drafter.kernels


def test_no_fast_path_fell_back(pair):
    status = pair.status()
    assert status.speculation.fallbacks == []
    assert [drafter.fallbacks for drafter in status.drafters] == [[]]


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_speculation_gives_plain_sglangs_tokens(rig, pair, mode):
    with pair.speculating(mode, gamma=4):
        rig.target.free.check_alone(pair)
    with pair.speculating(mode, gamma=4):
        rig.target.free.check_together(pair)


@pytest.mark.parametrize("mode", FIXED_MODES)
def test_penalties_apply_at_every_drafted_position(rig, pair, mode):
    free, penalised = rig.target.free, rig.target.penalised
    assert [e.tokens for e in penalised.expected] != [e.tokens for e in free.expected]
    with pair.speculating(mode, gamma=4):
        penalised.check_together(pair)


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_modes_that_may_not_draft_give_plain_sglangs_tokens(rig, pair, mode):
    """With a target this small, `auto` may be right to keep to plain rounds."""
    pair.set(mode=mode)
    for case in (rig.target.free, rig.target.penalised):
        case.check_alone(pair)
        case.check_together(pair)


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_every_width_gives_plain_sglangs_tokens(rig, pair, mode):
    for width in draft_widths(pair):
        with pair.speculating(mode, gamma=width):
            rig.target.free.check_alone(pair)
        with pair.speculating(mode, gamma=width), full_batch_at(pair, width):
            rig.target.free.check_together(pair)


def test_modes_and_widths_change_in_the_middle_of_answers(rig, pair):
    settings = zip(cycle(MODES), cycle(draft_widths(pair)))
    pair.set(mode="serial", gamma=2)
    before = pair.status().totals.rounds
    with in_flight(pair, rig.target.free) as checked:
        while not checked.done():
            mode, width = next(settings)
            pair.set(mode=mode, gamma=width)
            await_rounds(pair, 2, checked)
    after = pair.status().totals.rounds
    assert [kind for kind in after if after[kind] == before[kind]] == []


def await_rounds(pair, count, checked):
    def rounds():
        return sum(pair.status().totals.rounds.values())

    goal = rounds() + count
    eventually(lambda: checked.done() or rounds() >= goal, "rounds go on")


def test_every_width_replays_graphs(rig, pair):
    pair.set(mode="off")
    assert_replays_graphs(pair, rig.target.free, 1)
    for width in draft_widths(pair):
        with pair.speculating("serial", gamma=width):
            assert_replays_graphs(pair, rig.target.free, width)


def assert_replays_graphs(pair, case, width):
    """SGLang logs whether each round replayed a graph."""
    start = len(pair.command.logs("target"))

    def logged():
        log = pair.command.logs("target")[start:]
        return re.findall(r"Decode batch.*#running-req: (\d+),.* graph: (\w+)", log)

    with full_batch_at(pair, width):
        case.answers(pair)
    eventually(lambda: str(len(PROMPTS)) in dict(logged()), "the full batch is logged")
    eager = {int(batch) for batch, replayed in logged() if replayed != "True"}
    assert not eager, f"at width {width}, batches of these sizes ran without a graph"


def test_the_drafters_own_answers_survive_drafting(rig, pair):
    drafter, own = pair.drafter, rig.drafter.free
    own.check_together(drafter)
    pair.set(mode="ordinary", gamma=4)
    with in_flight(pair, rig.target.free) as checked:
        accepted = pair.status().totals.accepted
        own.check_together(drafter)
        while not checked.done():
            own.check_together(drafter)
    assert pair.status().totals.accepted > accepted


@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_a_drafter_that_freezes_changes_no_token(rig, pair, mode):
    pair.set(mode=mode, gamma=4)
    missed = pair.status().totals.missed_replies
    with in_flight(pair, rig.target.free) as checked, pair.frozen_drafter():
        checked.result()
        assert pair.status().totals.missed_replies > missed
    with pair.speculating(mode):
        rig.target.free.check_together(pair)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gemma3_text", "--attention-backend flashinfer"),
        ("qwen3_5_text", "--mamba-ssm-dtype bfloat16"),
        ("llama4_text", "--context-length 512"),
    ],
)
def test_windows_chunks_and_states_are_verified_as_plain_sglang_decodes(tmp_path, family, flags):
    """Each start also runs the checks of the window's reach and of a rollback."""
    sizes = {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    target, drafter = family_pair(tmp_path, family, **sizes)
    prompts, tolerance = random_prompts(4, 3 * WINDOW, below=1000), TOLERANCES["bfloat16"]
    plain_flags = f"--enable-custom-logit-processor {flags}"
    with plain_server(str(target), device="cuda", overlap=False, target_args=plain_flags) as plain:
        case = Case(prompts, GREEDY, [oracle.ask(plain, p, GREEDY, tolerance) for p in prompts])
    models = ["--target", target, "--draft", drafter, "--device", "cuda"]
    with deployment(*models, "--target-args", flags) as pair, pair.speculating("serial", gamma=4):
        oracle.assert_answers(case.answers(pair), case.expected, 1.0)
