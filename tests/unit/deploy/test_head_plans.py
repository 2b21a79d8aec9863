"""Which head a start takes, from `--head`, SGLang's flags or the checkpoint, and its memory."""

import json
import shlex
from pathlib import Path

import msgspec
import numpy
import pytest
from safetensors.numpy import save_file

from spectre_cli.options.settings import resolve_up
from spectre_cli.reports.plan import placement_lines
from spectre_runtime.deploy.models.files import fetch_weights
from spectre_runtime.deploy.planning.planner import plain_command, plan_up
from spectre_runtime.deploy.units import GIB
from spectre_runtime.errors import SpectreError, UsageError
from spectre_runtime.worker_spec import SPEC_VARIABLE, HeadSpec, TargetSpec
from tests.unit.deploy.described import QWEN3_06B, QWEN3_32B, gpu_node, node, shape
from tests.unit.deploy.local_hub import LocalHub
from tests.unit.deploy.published import QWEN3_NEXT, QWEN35_08B, QWEN35_27B

QWEN3 = {"model_type": "qwen3"}
LAYER = shape(5120, 1, 64, 8, 25600, head_dim=128, model_type="llama")
EAGLE = LAYER | {"architectures": ["LlamaForCausalLMEagle"]}
EAGLE3 = LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 32000}
MTP = QWEN35_27B | {"text_config": QWEN35_27B["text_config"] | {"mtp_num_hidden_layers": 1}}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4}}
PATH = "--speculative-draft-model-path"


@pytest.fixture
def local(hub):
    local = LocalHub()
    local.add("Qwen/Qwen3-0.6B", QWEN3_06B | QWEN3)
    hub(local)
    return local


@pytest.fixture
def models(model):
    def indexed(config, tensor, gigabytes=56):
        folder = model(config)
        index = {"metadata": {"total_size": gigabytes * 10**9}, "weight_map": {tensor: "1"}}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    return {
        "big": model(QWEN3_32B | QWEN3),
        "small": model(QWEN3_06B | QWEN3),
        "eagle": model(EAGLE),
        "eagle3": model(EAGLE3),
        "mtp": indexed(MTP, "mtp.fc.weight"),
        "dropped": indexed(MTP, "lm_head.weight"),
        "awq": indexed(MTP | AWQ, "mtp.fc.weight", 20),
        "next": indexed(QWEN3_NEXT, "mtp.fc.weight", 160),
    }


@pytest.fixture
def launch(models, local, port):
    def make(target, line="", on=None, **flags):
        flags = {key: models.get(value, value) for key, value in flags.items()}
        flags |= {"target": models.get(target, target), "port": port}
        settings = resolve_up(flags, None, shlex.split(line.format(**models))).settings
        return plan_up(settings, on or gpu_node(2), inspect=False)

    return make


@pytest.fixture
def up(launch):
    return lambda *given, **flags: launch(*given, **flags).plan


def head_spec(plan):
    return msgspec.json.decode(plan.front.command.variables[SPEC_VARIABLE], type=TargetSpec).head


def passed_on(plan):
    return [word for word in plan.front.command.argv if "speculative" in word]


@pytest.mark.parametrize(
    ("target", "name", "head", "algorithm"),
    [
        ("big", "eagle", "eagle", "EAGLE"),
        ("big", "EAGLE3", "eagle3", "EAGLE3"),
        ("big", "Standalone", "small", "STANDALONE"),
        ("mtp", "NEXTN", "mtp", "EAGLE"),
    ],
)
def test_sglangs_line_and_the_flag_name_the_same_head(up, models, target, name, head, algorithm):
    plan = up(target, f"--speculative-algorithm {name} {PATH} {models[head]}")
    spec = head_spec(plan)
    assert (spec.algorithm, spec.path, spec.is_bundled) == (algorithm, models[head], head == target)
    assert (len(plan.workers), plan.warnings, passed_on(plan)) == (1, (), [])
    assert head_spec(up(target, head=head)) == spec


def test_a_config_file_and_target_args_name_a_head(spectre, models, tmp_path, port):
    config = tmp_path / "sglang.yaml"
    config.write_text("speculative-algorithm: nextn\nspeculative-num-steps: 3\n")
    call = ("up", models["mtp"], "--port", port, "--dry-run", "--json", "--assume-gpus", "1xH200")
    line = "--speculative-algorithm NEXTN --speculative-num-steps 3"
    head = {"model": models["mtp"], "revision": None, "algorithm": "EAGLE", "is_bundled": True}
    for flags in (("--config", config), ("--target-args", line)):
        assert json.loads(spectre(*call, *flags)[1])["plan"]["head"] == head | {"steps": 3}


@pytest.mark.parametrize("target", ["mtp", "next"])
def test_the_checkpoints_head_needs_no_flag_and_no_drafter(up, models, target):
    plan = up(target, on=gpu_node(4))
    assert head_spec(plan) == HeadSpec(
        algorithm="EAGLE", path=models[target], is_bundled=True, steps=min(5, plan.max_gamma - 1)
    )
    assert (len(plan.workers), plan.warnings) == (1, ())
    assert "MTP, in the target's checkpoint" in placement_lines(plan)[1]


def test_a_named_drafter_serves_beside_the_head(up, model):
    plan = up("mtp", draft=model(QWEN35_08B))
    assert plan.head and len(plan.workers) == 2


def test_tensors_are_read_from_headers_and_assumed_only_without_weights(up, model, local):
    folder = model(MTP)
    assert "is assumed to hold the MTP head" in up(folder).warnings[0]
    for tensor, has_head in (("mtp.fc.weight", True), ("lm_head.weight", False)):
        save_file({tensor: numpy.zeros(1)}, Path(folder, "model.safetensors"))
        assert bool(up(folder).head) == has_head
    local.add("me/unreadable", MTP, stated_bytes=56 * 10**9)
    plan = up("me/unreadable")
    assert not plan.head and "cannot be listed" in plan.warnings[0]


@pytest.mark.parametrize(
    ("target", "line", "flags", "note"),
    [
        ("mtp", "", {"head": "OFF"}, ""),
        ("mtp", "", {"no_draft": True}, ""),
        ("dropped", "", {}, ""),
        ("awq", "", {}, "With awq weights, only --speculative-algorithm NEXTN turns it on."),
        ("mtp", "--enable-hierarchical-cache", {}, "With --enable-hierarchical-cache"),
        ("mtp", "--attention-backend torch_native", {}, "that attention backend"),
        ("mtp", "--speculative-algorithm NEXTN", {"head": "off"}, "--head off overrides"),
        ("dropped", "--speculative-moe-runner-backend triton", {}, "since there is no head"),
    ],
)
def test_a_start_goes_on_without_a_head(up, target, line, flags, note):
    plan = up(target, line, **flags)
    assert (plan.head, head_spec(plan), passed_on(plan)) == (None, None, [])
    assert note in " ".join(plan.warnings)


def test_an_automatic_head_never_costs_a_start_its_place(up):
    def starts(size, **flags):
        try:
            return up("mtp", on=gpu_node(1, size / 4), context_length=32768, **flags)
        except SpectreError:
            return None

    size = next(size for size in range(240, 320) if starts(size, head="off"))
    assert not starts(size).head and "is not used" in starts(size).warnings[0]
    crowded = starts(320, line="--max-running-requests 256")  # fewer requests are no obstacle
    assert crowded.head and "recurrent states of" in crowded.warnings[0]


@pytest.mark.parametrize(
    ("config", "algorithm", "message"),
    [
        (EAGLE | {"hidden_size": 4096}, "EAGLE", "hidden states of size 4096, not 5120"),
        (EAGLE3 | {"target_hidden_size": 4096}, "EAGLE3", "hidden states of size 4096"),
        (EAGLE | {"vocab_size": 32000}, "EAGLE", "32000 token ids, and the target 151936"),
        (
            EAGLE3 | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 30, 64]}},
            "EAGLE3",
            "reads layer 64",
        ),
        (EAGLE3, "EAGLE", "Use --speculative-algorithm EAGLE3"),
        (EAGLE, "STANDALONE", "Use --speculative-algorithm EAGLE,"),
        (QWEN3_06B | QWEN3, "NEXTN", "holds no MTP head"),
        (QWEN3_06B | QWEN3 | {"vocab_size": 152064}, "STANDALONE", "Use --draft instead"),
        (QWEN3_NEXT, "STANDALONE", "cannot roll back its state"),
        (LAYER | {"architectures": ["DFlashDraftModel"]}, "EAGLE", "a head for DFLASH"),
        (LAYER | {"architectures": ["Gemma4AssistantForCausalLM"]}, "NEXTN", "FROZEN_KV_MTP"),
    ],
)
def test_a_head_that_does_not_fit_its_target_is_refused(up, model, config, algorithm, message):
    with pytest.raises(UsageError, match=message):
        up("big", f"--speculative-algorithm {algorithm} {PATH} {model(config)}")


def test_a_standalone_model_needs_the_targets_tokenizer(up, model):
    with pytest.raises(UsageError, match="tokenizers differ"):
        up("big", head=model(QWEN3_06B | QWEN3, vocabulary={"x": 0}))


def test_a_target_for_which_sglang_chooses_multi_layer_eagle_is_refused(up, model):
    with pytest.raises(UsageError, match="multi-layer EAGLE"):
        up(model(QWEN3_32B | QWEN3 | {"architectures": ["Step3p5ForCausalLM"]}), head="eagle")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--speculative-algorithm DSPARK", "does not support DSPARK"),
        ("--speculative-algorithm uno", "does not support UNO"),
        ("--speculative-algorithm FROZEN_KV_MTP", "does not support FROZEN_KV_MTP"),
        ("--enable-multi-layer-eagle", "does not support multi-layer EAGLE"),
        ("--speculative-algorithm EGALE3", "Did you mean EAGLE3?"),
        ("--speculative-algorithm EAGLE3", "needs a model"),
        ("--speculative-algorithm NEXTN", "holds no MTP head"),
        ("--speculative-num-steps 0", "Use at least 1"),
        (PATH + " {eagle} --attention-backend torch_native", "that attention backend"),
    ],
)
def test_a_line_that_cannot_be_served_is_refused(up, line, message):
    with pytest.raises(UsageError, match=message):
        up("dropped" if "NEXTN" in line else "big", line)


@pytest.mark.parametrize(
    ("line", "flags", "steps"),
    [
        ("--speculative-num-steps 9", {}, 9),
        ("--speculative-num-steps 5 --speculative-num-draft-tokens 4", {}, 3),
        ("--speculative-num-steps 3 --speculative-num-draft-tokens 64", {}, 3),
        ("--speculative-num-steps 40", {}, 15),
        ("--speculative-num-steps 9", {"max_gamma": 4}, 3),
    ],
)
def test_rounds_are_wide_enough_for_the_steps(up, line, flags, steps):
    plan = up("mtp", line, **flags)
    assert head_spec(plan).steps == steps < plan.max_gamma


def test_flags_of_the_draft_worker_go_on_and_the_others_get_a_note(up):
    kept = ["--speculative-draft-attention-backend", "--speculative-token-map"]
    idle = [
        "--speculative-adaptive",
        "--speculative-use-rejection-sampling",
        "--enable-mixed-chunk",
    ]
    line = f"--speculative-algorithm EAGLE {kept[0]} triton {kept[1]} hot.pt {' '.join(idle)}"
    line += " --speculative-eagle-topk 4 --speculative-accept-threshold-acc 0.5"
    plan = up("big", line, head="eagle")
    assert passed_on(plan) == kept
    assert "--enable-mixed-chunk" not in plan.front.command.argv
    for noted in (*idle, "served as a chain", "--speculative-accept-threshold-acc"):
        assert noted in " ".join(plan.warnings)


def test_ngram_is_lookup(up):
    line = "--speculative-algorithm ngram --speculative-num-draft-tokens 12"
    plan = up("mtp", f"{line} --speculative-ngram-capacity 100")
    assert (plan.head, len(plan.workers), plan.max_gamma, passed_on(plan)) == (None, 1, 12, [])
    assert plan.warnings == (
        "No effect, since lookup has no such settings: --speculative-ngram-capacity.",
    )
    assert len(up("big", line, draft="small").workers) == 2


FP8_HEAD = "--speculative-draft-kv-cache-dtype fp8_e4m3"  # with which it leaves enough KV


def test_the_chosen_drafter_joins_the_target_where_it_would_share_its_gpu(up):
    plan = up("big", FP8_HEAD, on=gpu_node(1, 141))
    assert (plan.head.model, plan.head.algorithm) == ("Qwen/Qwen3-0.6B", "STANDALONE")
    assert len(plan.workers) == 1


@pytest.mark.parametrize(
    "flags",
    [
        {"on": gpu_node(2, 141)},
        {"on": node(memory_gib=512)},
        {"head": "off"},
        {"draft": "small"},
        {"draft_host": "127.0.0.1"},
        {"native_every": 3},
        {"mode": "hybrid"},
        {"line": f"{FP8_HEAD} --enable-hierarchical-cache"},
        {"line": ""},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_otherwise_the_drafter_is_a_server(up, flags):
    plan = up("big", **{"on": gpu_node(1, 141), "line": FP8_HEAD} | flags)
    assert (plan.head, len(plan.workers)) == (None, 2)


def test_a_named_head_replaces_the_default_profiles_drafter():
    assert resolve_up({"head": "me/head"}).settings.draft == ()
    assert resolve_up({"head": "off"}).settings.draft


def test_placement_counts_the_head(up):
    plain, eagle3, small = (
        up("big", on=gpu_node(1, 141), no_draft=True, head=head, max_gamma=8).front.placement
        for head in ("off", "eagle3", "small")
    )
    layer_bytes = 2 * 2 * 8 * 128  # of a token's KV

    def weights_gib(place, layers):
        kv = place.kv_tokens * layers * layer_bytes
        return (140.2 * GIB - place.working_bytes - kv) / GIB

    target = weights_gib(plain, 64)
    assert weights_gib(eagle3, 65) - target == pytest.approx(1.36, abs=0.02)  # no embeddings
    assert weights_gib(small, 64 + 28) - target == pytest.approx(1.11, abs=0.02)


def test_a_head_must_split_across_the_ranks(up, model):
    head = model(QWEN3_06B | QWEN3 | {"num_attention_heads": 14, "num_key_value_heads": 2})
    with pytest.raises(UsageError, match="has 14 attention heads"):
        up("big", on=gpu_node(4), head=head, tp=4)


def test_each_head_has_costs_of_its_own(up):
    keys = {up("big", no_draft=True, head=head).setup_key for head in ("off", "eagle", "eagle3")}
    assert len(keys) == 3
    assert up("big", no_draft=True).setup_key in keys


def test_a_head_is_pinned_and_downloaded_and_needs_no_tokenizer(launch, local, monkeypatch):
    local.add("me/head", EAGLE)
    commit = local.add("me/head", EAGLE3, "v3")
    started = launch("big", f"{PATH} me/head --speculative-draft-model-revision v3")
    head = started.models[-1]
    assert (started.plan.head.revision, started.plan.head.algorithm) == (commit, "EAGLE3")
    fetch_weights(head, print)
    assert Path(head_spec(started.plan).path, "model.safetensors").read_text() == commit
    (head.folder / "tokenizer.json").unlink()
    monkeypatch.setattr("spectre_runtime.deploy.models.hub.listing", lambda *_: [])  # as offline
    assert launch("big", head="me/head@v3").plan.head.revision == commit
    assert not (head.folder / "tokenizer.json").exists()


def test_the_baseline_does_not_speculate(model, tmp_path):
    line = ["--speculative-algorithm", "EAGLE", "--speculative-token-map", "hot.pt"]
    small = QWEN3_06B | QWEN3
    flags = {"target": model(small), "head": model(EAGLE | {"hidden_size": 1024}), "device": "cpu"}
    command = plain_command(resolve_up(flags, None, line).settings, tmp_path)
    assert "speculative" not in " ".join(command.argv[3:]).replace(str(tmp_path), "")
