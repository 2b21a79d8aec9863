"""No request ends the server, or touches its neighbour."""

import json

import pytest
from safetensors.numpy import load_file, save_file

from tests.servers import odd_requests
from tests.servers.harness import ONE_CORE_EACH, command, deployment, side_by_side
from tests.servers.reference import assert_greedy, random_prompts
from tests.servers.tiny_models import SHORT_VOCABULARY, tiny_model, tiny_pair
from tests.servers.tiny_vision import tiny_adapter

PROMPTS = random_prompts(4, below=SHORT_VOCABULARY)
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
FLAGS = ["--disable-radix-cache", "--enable-custom-logit-processor", "--enable-lora"]
FLAGS += ["--max-lora-rank", 8, "--lora-target-modules", "all", "--overlap"]


@pytest.fixture(scope="module")
def pair(models):
    return tiny_pair(models / "bad requests", vocabulary=SHORT_VOCABULARY)


@pytest.fixture(scope="module")
def wider_adapter(models):
    wider = tiny_model(models / "wider", heads=8, vocabulary=SHORT_VOCABULARY)
    return tiny_adapter(models / "wider adapter", wider, seed=1, rank=4)


@pytest.fixture(scope="module")
def server(pair):
    models = ["--target", pair[0], "--draft", pair[1], *ONE_CORE_EACH]
    with deployment(*models, *FLAGS, lookup=True, HF_HUB_OFFLINE="1") as running:
        yield running


@pytest.fixture
def up(server, pair):
    """It must still speculate afterwards."""
    server.set(mode="serial", gamma=4)
    yield server
    with server.speculating("serial"):
        assert_greedy(pair[0], PROMPTS[0], server.tokens(PROMPTS[0]))


def generate(server, **fields):
    return server.http.post("/generate", json={"sampling_params": GREEDY} | fields)


def test_odd_values_get_a_refusal_or_the_right_answer(up):
    assert odd_requests.faults(up, odd_requests.odd_calls(up, 600)) == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"text": "", "session_params": {"id": None}}, "no tokens"),
        ({"session_params": {"id": {"a": 1}}}, "session_params.id"),
        ({"session_params": {"id": "a", "offset": "2"}}, "session_params.offset"),
        ({"session_params": {"colour": 1}}, "colour"),
        ({"sampling_params": {"stop_regex": "("}}, "unterminated"),
        ({"sampling_params": {"n": 2**30}}, "4096"),
        ({"sampling_params": {"repetition_penalty": 1e-300}}, "repetition_penalty"),
        ({"lora_id": "absent"}, "lora_id"),
    ],
)
def test_a_bad_field_is_named(up, fields, words):
    reply = generate(up, **{"text": "Hi"} | fields)
    assert (reply.status_code, words in reply.text) == (400, True), reply.text


def test_what_fails_only_in_the_scheduler_fails_alone(up):
    session = up.http.post("/open_session", json={"capacity_of_str_len": 99}).json()
    generate(up, text="Hi", session_params={"id": session}).raise_for_status()
    replaced = generate(up, text="Hi", session_params={"id": session, "replace": True})
    assert replaced.status_code == 400


def test_extreme_biases_leave_a_token_to_sample(up):
    sampling = {"temperature": 1e-5, "max_new_tokens": 3, "logit_bias": {"77": 3e38, "78": -3e38}}
    assert generate(up, text="Hi", sampling_params=sampling).json()["output_ids"] == [77] * 3


def test_embeddings_are_answered_beside_token_ids(up, pair):
    table = load_file(pair[0] / "model.safetensors")["model.embed_tokens.weight"]

    def ask(number):
        prompt = PROMPTS[number]
        given = {"input_embeds": table[prompt].tolist()} if number % 2 else {"input_ids": prompt}
        assert_greedy(
            pair[0], prompt, generate(up, **given).raise_for_status().json()["output_ids"]
        )

    ask(1)
    with up.slowed(0.3):  # so that they wait in the queue together
        side_by_side(*(lambda number=number: ask(number) for number in range(4)))
    assert up.status().totals.plain_requests["input_embeddings"] >= 3


def test_a_scores_embeddings_are_checked_too(up):
    up.http.post("/v1/score", json=odd_requests.OVERRIDDEN).raise_for_status()
    narrow = odd_requests.OVERRIDDEN | {"query_embed_overrides": [[1.0, 2.0]]}
    reply = up.http.post("/v1/score", json=narrow)
    assert (reply.status_code, "needs 64 numbers" in reply.text) == (400, True), reply.text


@pytest.mark.parametrize("fault", ["raises", "exits", "nan", "shape", "unreadable"])
def test_a_logit_processor_that_fails_ends_only_its_own_request(up, pair, fault):
    import dill

    class Processor:
        def __call__(self, logits, params):
            for row, own in enumerate(params):
                if own["fault"] and len(own["__req__"].output_ids) >= 2:
                    if own["fault"] in ("raises", "exits"):
                        raise (SystemExit if own["fault"] == "exits" else KeyError)("on purpose")
                    logits[row] = float("nan")
                    logits = logits[:, :3] if own["fault"] == "shape" else logits
            return logits

    sound = json.dumps({"callable": dill.dumps(Processor, recurse=True).hex()})

    def ask(processor, own_fault):
        sampling = GREEDY | {"custom_params": {"fault": own_fault}}
        fields = {"custom_logit_processor": processor, "sampling_params": sampling}
        return generate(up, input_ids=PROMPTS[1], **fields)

    with up.slowed(0.03):
        failed, spared = side_by_side(
            lambda: ask("{" if fault == "unreadable" else sound, fault), lambda: ask(sound, None)
        )
    assert (failed.status_code, "custom_logit_processor failed" in failed.text) == (400, True)
    assert_greedy(pair[0], PROMPTS[1], spared.raise_for_status().json()["output_ids"])


def test_an_adapter_for_another_model_is_refused_at_its_load(up, pair, wider_adapter):
    def load(path):
        return up.http.post("/load_lora_adapter", json={"lora_name": "a", "lora_path": str(path)})

    narrower = tiny_model(pair[0].with_name("narrower"), heads=2, vocabulary=SHORT_VOCABULARY)
    for unfit in (wider_adapter, tiny_adapter(narrower / "adapter", narrower, seed=1, rank=4)):
        refusal = load(unfit)
        assert (refusal.status_code, "does not fit this model" in refusal.text) == (400, True)
    assert generate(up, text="Hi", lora_path="a").status_code == 400
    load(tiny_adapter(pair[0].with_name("fitting"), pair[0], seed=1, rank=4)).raise_for_status()
    generate(up, text="Hi", lora_path="a").raise_for_status()


@pytest.mark.extended
def test_such_an_adapter_stops_a_start_with_a_plain_message(pair, wider_adapter):
    flags = ["--target", pair[0], "--no-draft", "--device", "cpu"]
    with command("up", *flags, "--lora-paths", f"wide={wider_adapter}") as start:
        with pytest.raises(AssertionError):
            start.await_ready()
        assert start.process.returncode == 1
        assert "adapter wide does not fit this model" in " ".join(start.errors.split())


def test_a_refused_weight_update_changes_no_weight(up, pair, wider_adapter):
    def update(path):
        return up.http.post("/update_weights_from_disk", json={"model_path": str(path)})

    weights = {name: -each for name, each in load_file(pair[0] / "model.safetensors").items()}
    checkpoints = {
        "lacks 1 of": {name: each for name, each in weights.items() if name != "model.norm.weight"},
        "has the shape": weights | {"model.norm.weight": weights["lm_head.weight"]},
    }
    before, refusals = up.tokens(PROMPTS[0]), {"lacks": update(wider_adapter)}
    for cause, tensors in checkpoints.items():
        (folder := pair[0].with_name(cause)).mkdir()
        save_file(tensors, folder / "model.safetensors")
        refusals[cause] = update(folder)
    (folder / "model.safetensors").write_bytes((pair[1] / "model.safetensors").read_bytes()[:-99])
    refusals["cannot be read"] = update(folder)
    for cause, reply in refusals.items():
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
    assert up.tokens(PROMPTS[0]) == before
