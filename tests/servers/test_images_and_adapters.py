"""A vision-language target with LoRA adapters, against transformers. Its drafter has no adapter."""

import base64
import json
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests import cuda_standin
from tests.cuda_standin.watching import records
from tests.differential import admin
from tests.differential.mix import Case as Calls
from tests.differential.mix import Outcome, compare
from tests.differential.servers import FLAGS, both_servers, scripted_pair
from tests.servers.harness import ONE_CORE_EACH, deployment, model_accepted
from tests.servers.odd_requests import OVERRIDDEN
from tests.servers.tiny_vision import (
    IMAGE,
    PROJECTIONS,
    data_url,
    is_greedy,
    random_image,
    tiny_adapter,
    tiny_vision_pair,
)

MODES = ["serial", "ordinary", "parallel"]
WIDE, TALL = random_image(0, rows=2, columns=5), random_image(1, rows=4, columns=3)


class Case(NamedTuple):
    text: str
    images: tuple = ()
    adapter: str | None = None


TEXTS = [Case("The river runs to the sea"), Case("One, two, three")]
PICTURES = [
    Case(f"What is in {IMAGE} here?", (WIDE,)),
    Case(f"{IMAGE} is not {IMAGE}, as it is on a hill", (TALL, WIDE)),
]
ADAPTED = [Case(TEXTS[0].text, adapter=name) for name in ("first", None, "second", "first")]


@contextmanager
def serving(folder, *flags, environment=None, **shape):
    target, drafter = tiny_vision_pair(folder, **shape)
    folder = target.parent
    first = tiny_adapter(folder / "first", target, seed=1, rank=16)
    second = tiny_adapter(folder / "second", target, seed=2, rank=4, modules=PROJECTIONS[:4])
    adapters = ["--lora-paths", f"first={first}", f"second={second}"]
    pair = ["--target", target, "--draft", drafter, *ONE_CORE_EACH]
    with deployment(*pair, *flags, *adapters, **environment or {}) as up:
        up.folder = folder
        yield up


@pytest.fixture(scope="module")
def server(models):
    with serving(models / "vision", "--overlap", "--chunked-prefill-size", 16) as running:
        yield running


@pytest.fixture
def up(server):
    server.reset()
    return server


def answers(up, cases, tokens=32):
    """In one call, so that they form one batch."""
    body = {
        "text": [case.text for case in cases],
        "lora_path": [case.adapter for case in cases],
        "cache_salt": "one client",  # so that lookup may draft from an earlier answer
        "sampling_params": {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True},
    }
    if any(case.images for case in cases):
        body["image_data"] = [list(map(data_url, case.images)) or None for case in cases]
    response = up.http.post("/generate", json=body)
    assert response.is_success, response.text
    return [reply["output_ids"] for reply in response.json()]


def is_right(up, case, answer):
    adapter = case.adapter and up.folder / case.adapter
    return is_greedy(up.folder / "target", case.text, answer, case.images, adapter)


def assert_right(up, cases, tokens=32):
    found = answers(up, cases, tokens)
    assert [is_right(up, *each) for each in zip(cases, found, strict=True)] == [True] * len(cases)
    return found


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("cases", [TEXTS, PICTURES], ids=["texts", "pictures"])
def test_requests_speculate_with_and_without_images(up, mode, cases):
    before = up.status().totals
    with up.speculating(mode, gamma=4):
        assert_right(up, cases)
    after = up.status().totals
    assert after.drafted - before.drafted > after.accepted - before.accepted
    assert not after.plain_requests
    up.await_empty_kv()


def test_embeddings_are_refused_by_a_model_that_cannot_read_them(up):
    reply = up.http.post("/v1/score", json=OVERRIDDEN)
    assert (reply.status_code, "takes no embeddings" in reply.text) == (400, True), reply.text
    assert_right(up, TEXTS)


def test_the_answer_depends_on_the_image(up):
    """So the tests above can fail."""
    (answer,) = up.plainly(lambda: assert_right(up, PICTURES[:1]))
    other = random_image(2, rows=2, columns=5)
    assert not is_right(up, PICTURES[0]._replace(images=(other,)), answer)


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_mixes_two_adapters_with_none(up, mode):
    with up.speculating(mode, gamma=4):
        found = assert_right(up, ADAPTED)
    assert len(set(map(tuple, found))) == 3


@pytest.mark.parametrize("mode", ["off", "auto", "parallel"])
def test_images_adapters_and_lookup_in_one_batch(up, mode):
    """The second image repeats the first, so lookup would find its placeholders."""
    twice = Case(f"{IMAGE} and {IMAGE}", (WIDE, WIDE), "second")
    cases = [twice, *ADAPTED[:2], PICTURES[1]._replace(adapter="first"), TEXTS[1]]
    up.set(mode=mode, lookup=True)
    assert assert_right(up, cases, 48) == answers(up, cases, 48)
    assert mode != "parallel" or up.status().totals.sources["lookup"].accepted


def test_a_retracted_request_keeps_its_image_and_its_adapter(up):
    case = PICTURES[1]._replace(adapter="first")
    body = {"text": case.text, "image_data": list(map(data_url, case.images)), "stream": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True}
    with (
        up.speculating("serial", gamma=3),
        up.slowed(0.05),
        up.http.stream("POST", "/generate", json=body | {"lora_path": case.adapter}) as stream,
    ):
        chunks = (line[6:] for line in stream.iter_lines() if line.startswith("data: {"))
        next(chunks)
        up.http.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
        up.http.post("/continue_generation", json={}).raise_for_status()
        last = json.loads(list(chunks)[-1])
    assert last["meta_info"]["num_retractions"] == 1
    assert is_right(up, case, last["output_ids"])


def test_a_chat_with_an_image_names_its_adapter_in_the_model(up):
    parts = [{"type": "image_url", "image_url": {"url": data_url(TALL)}}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    body = {"model": f"{up.model}:first", "messages": messages, "temperature": 0}
    with up.speculating("serial", gamma=3):
        options = {"max_tokens": 32, "return_token_ids": True, "ignore_eos": True}
        reply = up.http.post("/v1/chat/completions", json=body | options).raise_for_status()
    answer = reply.json()["choices"][0]["response_token_ids"]
    assert is_right(up, Case(f"{IMAGE}What is it?", (TALL,), "first"), answer)


def test_an_adapter_comes_and_goes_while_serving(up):
    folder = tiny_adapter(up.folder / "late", up.folder / "target", seed=3, rank=8)
    loading = {"lora_name": "late", "lora_path": str(folder)}
    assert up.http.post("/load_lora_adapter", json=loading).is_success
    with up.speculating("serial", gamma=4):
        assert_right(up, [TEXTS[0]._replace(adapter="late"), *ADAPTED[:2]])
    assert up.http.post("/unload_lora_adapter", json={"lora_name": "late"}).is_success


def test_an_adapter_that_cannot_be_read_leaves_the_server_up(up):
    tensors = [base64.b64encode(b"cut short").decode()]
    body = {"lora_name": "broken", "config_dict": {}, "serialized_named_tensors": tensors}
    assert up.http.post("/load_lora_adapter_from_tensors", json=body).status_code == 400
    with up.speculating("serial"):
        assert_right(up, ADAPTED[:1])


@pytest.mark.extended
def test_a_recurrent_target_takes_images_and_adapters_too(tmp_path):
    with serving(tmp_path, "--overlap", "--max-gamma", 4, family="qwen3_5") as up:
        cases = [PICTURES[1]._replace(adapter="first"), PICTURES[0], *ADAPTED[:3]]
        assert len(set(map(tuple, up.plainly(lambda: assert_right(up, cases))))) == len(cases)
        for mode in MODES:
            with up.speculating(mode, gamma=4):
                assert_right(up, cases)
        up.await_empty_kv()


@pytest.mark.extended
def test_the_adapter_routes_answer_as_in_plain_sglang(models):
    """With a text model, whose short forward path must not leave the adapters out."""
    folder = models / "adapter-routes"
    modules = (*PROJECTIONS, "lm_head")
    tiny_adapter(folder / "adapter", scripted_pair(folder)[0], 1, 8, modules, strength=0.1)
    lora = f"--enable-lora --max-lora-rank 8 --lora-target-modules {' '.join(modules)}"
    with both_servers(folder, passed_on=f"{FLAGS} {lora}") as (ours, plain):
        outcome, accepted = Outcome(), model_accepted(ours.status().totals)
        for seed, mode in enumerate(["off", *MODES]):
            ours.set(mode=mode)
            compare(ours, plain, [Calls(admin.adapters, seed)], outcome)
        assert (outcome.differences, outcome.unsteady) == ([], 0)
        assert outcome.succeeded == 4 * 9
        assert model_accepted(ours.status().totals) > accepted


@pytest.mark.extended
@pytest.mark.timeout(900)
@pytest.mark.parametrize("backend", ["csgmv", "triton"])
def test_each_widths_graphs_read_this_batchs_adapters_and_positions(tmp_path, backend):
    flags = cuda_standin.server_flags(4, "--max-running-requests 8")
    flags += ["--max-gamma", 3, "--lora-backend", backend, "--max-loras-per-batch", 3]
    environment = cuda_standin.environment(tmp_path)
    with serving(tmp_path, *flags, environment=environment, heads=2, layers=1, context=128) as up:
        status = up.status()
        assert status.speculation.fallbacks == status.drafters[0].fallbacks == []
        cases = [PICTURES[0]._replace(adapter="second"), *ADAPTED[:2]]
        up.plainly(lambda: assert_right(up, cases, 8))
        for gamma in (3, 2):
            with up.speculating("serial", gamma=gamma):
                assert_right(up, cases, 10)
    replayed = {done["width"] for done in records(tmp_path, "target") if done["replays"]}
    assert replayed == {1, 2, 3}
    assert records(tmp_path, "drafter")
