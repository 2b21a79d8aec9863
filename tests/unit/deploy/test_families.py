"""Plans for today's model families at their published sizes, on described GPUs."""

import base64
import json
import re
from pathlib import Path

import pytest

from spectre_cli.options.profile_files import built_in_profiles
from spectre_runtime.deploy.models import architecture
from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.models.names import hub_id
from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.deploy.placement.footprint import NO_WINDOW_POOL, footprint
from spectre_runtime.deploy.planning.planner import plan_drafter
from spectre_runtime.deploy.settings import DrafterSettings
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.deploy.units import GIB, MIB
from spectre_runtime.errors import SpectreError, UsageError
from tests.unit.deploy import published as p
from tests.unit.deploy.described import BLOCK_FP8, QWEN3_06B, QWEN3_32B, gpu_node, node

ROOT = Path(__file__).parents[3]
REQUESTS, SLOTS = "--max-running-requests", "--max-mamba-cache-size"
LARGE_HOST = node(memory_gib=4096)


def read_architecture(name, config):
    return architecture.read_architecture(name, {"config.json": config})


def told(worker):
    return SglangFlags(worker.command.argv)


@pytest.fixture
def sized(model):
    def make(config, arguments="", widths=(1, 4), device="cuda"):
        return footprint(open_model(model(config)), device, arguments.split(), None, widths)

    return make


@pytest.mark.parametrize("name", p.PUBLISHED)
def test_parameters_are_counted_as_published(name):
    config, billions = p.PUBLISHED[name]
    shape = read_architecture(name, config)
    counted = shape.embedding_parameters + shape.linear_parameters + shape.tower_parameters
    assert counted / 1e9 == pytest.approx(billions, rel=0.06)


@pytest.mark.parametrize(
    ("config", "arguments", "tp", "token_bytes"),
    [
        (p.GEMMA3_27B, "", 1, 62 * 16 * 128 * 4),  # SGLang keeps one pool for it
        (p.MISTRAL_7B, "", 1, 32 * 8 * 128 * 4),
        (p.GPT_OSS_120B, "", 1, 18 * 1.8 * 8 * 64 * 4),
        (p.GPT_OSS_120B, "--swa-full-tokens-ratio 0.1", 1, 18 * 1.1 * 8 * 64 * 4),
        (p.GPT_OSS_120B, NO_WINDOW_POOL, 1, 36 * 8 * 64 * 4),
        (p.LLAMA4_SCOUT, "", 8, (12 + 36 * 0.8) * 128 * 4),
        (p.GEMMA4_31B, "", 1, (10 * 4 * 512 + 50 * 0.8 * 16 * 256) * 4),
        (p.GEMMA4_31B, "", 8, (10 * 512 + 50 * 0.8 * 2 * 256) * 4),  # four heads on eight ranks
        (p.QWEN35_27B, "", 1, 16 * 4 * 256 * 4),
        (p.QWEN3_NEXT, "", 4, 12 * 256 * 4),
        (p.NEMOTRON_30B, "", 1, 6 * 2 * 128 * 4),
        (p.KIMI_LINEAR, "", 4, 7 * 576 * 2),
        (p.DEEPSEEK_V3, "", 8, 61 * 576 * 2),
        (p.DEEPSEEK_V3 | {"index_topk": 2048, "index_head_dim": 128}, "", 8, 61 * (1152 + 132)),
    ],
)
def test_kv_is_sized_for_each_kind_of_layer(sized, config, arguments, tp, token_bytes):
    assert sized(config, arguments).kv_token_per_rank(tp) == pytest.approx(token_bytes, abs=1)


def test_gemma_4s_heads_are_read_as_transformers_writes_them_too():
    text = dict(p.GEMMA4_31B["text_config"])
    full = {"head_dim": text.pop("global_head_dim")}
    full["num_key_value_heads"] = text.pop("num_global_key_value_heads")
    text["per_layer_config"] = {f"{layer:02}": full for layer in range(5, 60, 6)}
    written = read_architecture("m", p.GEMMA4_31B | {"text_config": text})
    assert written == read_architecture("m", p.GEMMA4_31B)


@pytest.mark.parametrize(
    ("config", "arguments", "state_bytes"),
    [
        (p.QWEN35_27B, "", 48 * (48 * 128 * 128 * 4 + 10240 * 3 * 2)),
        (p.QWEN35_27B, "--mamba-ssm-dtype bfloat16", 48 * (48 * 128 * 128 * 2 + 10240 * 3 * 2)),
        (p.NEMOTRON_30B, "", 23 * (64 * 64 * 128 * 4 + 6144 * 3 * 2)),
        (p.KIMI_LINEAR, "", 20 * (32 * 128 * 128 * 4 + 3 * 4096 * 3 * 2)),
    ],
)
def test_a_recurrent_state_is_sized(sized, config, arguments, state_bytes):
    assert sized(config, arguments).state_bytes == state_bytes


def test_mxfp4_quantises_only_the_experts_and_may_be_unpacked(sized):
    assert sized(p.GPT_OSS_120B).weights / GIB == pytest.approx(60.8, abs=0.3)
    assert sized(p.GPT_OSS_120B, "--ep-size 2").weights / GIB == pytest.approx(217.6, abs=1)


@pytest.mark.parametrize("machine", [gpu_node(2, 141), LARGE_HOST], ids=["cuda", "cpu"])
@pytest.mark.parametrize("config", [p.GEMMA3_270M, p.GEMMA4_E2B, p.MISTRAL_7B])
def test_only_a_drafter_does_without_the_window_pool(plan, machine, config):
    target, drafter = plan(machine, config, [config]).workers
    assert (told(target).has(NO_WINDOW_POOL), told(drafter).has(NO_WINDOW_POOL)) == (False, True)


def test_a_window_pool_holds_at_least_one_window(plan):
    tight = {"target_args": ("--swa-full-tokens-ratio", "0.01"), "context_length": 16384}
    unquantised = {k: v for k, v in p.GPT_OSS_20B.items() if k != "quantization_config"}
    windowed = unquantised | {"sliding_window": 8192}
    assert plan(LARGE_HOST, windowed, **tight).front.placement.kv_tokens > 8192 / 0.01
    with pytest.raises(UsageError, match="above 0 and at most 1"):
        plan(LARGE_HOST, windowed, target_args=("--swa-full-tokens-ratio", "nan"))


@pytest.mark.parametrize("gpus", [1, 2])
def test_states_scratch_kv_and_weights_fit_the_gpu_together(plan, sized, gpus):
    made = plan(gpu_node(gpus), p.QWEN35_27B, [p.QWEN35_08B], tp=1)
    used = 0
    for worker, config in zip(made.workers, (p.QWEN35_27B, p.QWEN35_08B), strict=True):
        model, place = sized(config), worker.placement
        requests, slots = told(worker).number(REQUESTS), told(worker).number(SLOTS)
        assert slots // 5 >= requests
        states = (slots + 1 + place.state_scratch) * model.state_bytes
        assert place.state_bytes == states
        if place.gpus[0].index == 0:
            used += model.weights + states + place.kv_tokens * model.kv_token + place.working_bytes
            used += 100 * MIB  # SGLang's cache of image features
    assert used == pytest.approx(79.2 * GIB, abs=MIB)
    assert made.front.placement.kv_tokens >= 8192 * told(made.front).number(REQUESTS)


def test_rounds_are_narrower_where_their_scratch_would_cost_requests(plan):
    short, ample = (plan(gpu_node(1, gib), p.QWEN35_27B, [p.QWEN35_08B]) for gib in (80, 512))
    assert (short.max_gamma, short.max_gamma_lowered, ample.max_gamma) == (4, True, 16)
    wide = plan(gpu_node(1), p.QWEN35_27B, [p.QWEN35_08B], max_gamma=16)
    assert told(wide.front).number(REQUESTS) < told(short.front).number(REQUESTS)
    assert plan(gpu_node(1), p.QWEN35_27B, [p.QWEN35_08B], gamma=6).max_gamma == 6


def test_a_recurrent_target_keeps_nearly_all_of_plain_sglangs_requests(dry_run):
    held = dry_run("--target Qwen3.5-27B --no-draft --head off", "1xH200")["capacity"]
    assert held["requests"] >= 0.9 * held["plain_requests"] > 40


@pytest.mark.parametrize("gpus", [2, 8])
def test_more_gpus_are_taken_for_states(plan, gpus):
    place = plan(gpu_node(gpus), p.QWEN35_27B, [p.QWEN35_08B]).front.placement
    assert (place.tp, place.state_requests >= 16) == (2, True)


@pytest.mark.parametrize("machine", [gpu_node(1, 141), gpu_node(2), LARGE_HOST])
def test_a_recurrent_drafter_has_checkpoints_beside_its_own_requests(plan, machine):
    drafter = plan(machine, p.QWEN35_27B, [p.QWEN35_08B]).workers[1]
    each = 5 if machine.gpus else 3
    drafted = drafter.placement.state_requests
    own = told(drafter).number(REQUESTS) - drafted
    assert own == (4 if drafter.placement.private else max(drafted, 4))
    assert told(drafter).number(SLOTS) == own * each + 8 * drafted


@pytest.mark.parametrize("config", [p.QWEN35_08B, p.NEMOTRON_4B])
def test_a_recurrent_drafter_runs_alone(model, port, config):
    settings = DrafterSettings(model=model(config), port=port, listen="ipc:///tmp/spectre-unused")
    drafter = plan_drafter(settings, gpu_node(1)).plan.front
    assert told(drafter).number(SLOTS) > 8 * drafter.placement.state_requests > 8 * 32


@pytest.mark.parametrize(
    ("arguments", "requests", "slots"),
    [
        (f"{REQUESTS} 3", 3, 15),
        (f"{REQUESTS} 3 --disable-radix-cache", 3, 3),
        (f"{REQUESTS} 3 --disable-overlap-schedule", 3, 9),
        (f"{SLOTS} 22", 4, 22),
    ],
)
def test_the_users_requests_and_slots_stand(plan, arguments, requests, slots):
    made = plan(gpu_node(4, 141), p.QWEN35_27B, target_args=tuple(arguments.split()))
    assert (told(made.front).number(REQUESTS), told(made.front).number(SLOTS)) == (requests, slots)
    assert (made.front.placement.tp, made.warnings) == (1, ())


def test_the_scratch_can_be_set_and_holds_one_widest_round(plan):
    def front(**settings):
        return plan(gpu_node(1, 141), p.QWEN35_27B, max_gamma=8, **settings).front.placement

    usual, large, least = front(), front(state_scratch=120), front(state_scratch=1)
    assert (large.state_scratch, least.state_scratch) == (120, 8)
    assert large.state_requests < usual.state_requests < least.state_requests


@pytest.mark.parametrize(("machine", "slots"), [(gpu_node(1, 141), 40), (LARGE_HOST, 24)])
def test_too_few_slots_narrow_no_round_and_the_advice_helps(plan, machine, slots):
    def planned(size):
        return plan(machine, p.QWEN35_08B, target_args=(REQUESTS, "8", SLOTS, str(size)))

    assert planned(9).max_gamma == 16
    assert f"raise {SLOTS} to {slots}" in planned(9).warnings[0]
    assert (planned(slots).front.placement.state_requests, planned(slots).warnings) == (8, ())


def test_more_requests_than_states_fit_get_a_warning(plan):
    made = plan(gpu_node(2), p.QWEN35_27B, tp=1, target_args=(REQUESTS, "256"))
    assert f"states of {told(made.front).number(SLOTS) // 5} requests, not 256" in made.warnings[0]
    with pytest.raises(SpectreError, match="GiB of recurrent states"):
        plan(gpu_node(2), p.QWEN35_27B, target_args=(SLOTS, "5000"))


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (p.QWEN35_27B, {"target_args": (SLOTS, "2")}, "needs 5 state slots"),
        (p.QWEN35_27B, {"target_args": ("--enable-linear-replayssm-spec",)}, "ReplaySSM"),
        (p.QWEN35_27B, {"target_args": ("--enable-streaming-session",)}, "streaming session"),
        (p.NEMOTRON_30B, {"tp": 16}, "64 Mamba-2 heads in 8 groups"),
        (p.QWEN3_NEXT | BLOCK_FP8, {"tp": 8}, "shared experts of size 512 .* 8 ranks"),
        (QWEN3_32B | {"model_type": "lfm2", "layer_types": ["conv"]}, {}, "of type lfm2"),
        (QWEN3_32B | {"cross_attention_layers": [3]}, {}, "cross-attention"),
        (QWEN3_32B | {"architectures": ["LlavaQwenForCausalLM"]}, {}, "cannot verify"),
        (QWEN3_32B | {"num_hidden_layers": 10**12}, {}, "over 4096 layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(plan, config, settings, message):
    with pytest.raises(UsageError, match=message):
        plan(gpu_node(16), config, **settings)


@pytest.mark.parametrize(
    ("config", "feature"),
    [
        (p.NEMOTRON_4B, "Mamba-2 layers"),
        (p.KIMI_LINEAR, "Kimi Delta Attention layers"),
        (p.DEEPSEEK_V3, r"latent attention \(MLA\)"),
        (p.LLAMA4_SCOUT | {"max_position_embeddings": 8192}, "experts whose inputs are weighted"),
        (p.GPT_OSS_20B, r"quantised weights \(mxfp4\)"),
    ],
)
def test_a_cpu_refuses_by_name_what_it_has_no_kernels_for(plan, config, feature):
    for pair in ((config, [QWEN3_06B]), (QWEN3_06B, [config])):
        with pytest.raises(UsageError, match=f"has {feature}, .*no CPU kernels"):
            plan(LARGE_HOST, *pair)
        assert plan(gpu_node(8, 1024), *pair).workers


def test_a_context_of_millions_is_named_as_the_reason(plan):
    with pytest.raises(SpectreError, match="context of 10,485,760: set --context-length"):
        plan(gpu_node(8), p.LLAMA4_SCOUT)


@pytest.mark.parametrize("key", ["llm_config", "text_config"])
def test_a_language_model_is_found_where_sglang_looks(key):
    nested = read_architecture("m", {"architectures": ["Qwen3ForCausalLM"], key: QWEN3_32B})
    assert nested.kv_values == read_architecture("m", QWEN3_32B).kv_values


def test_a_modelopt_checkpoint_is_sized_as_stored(model):
    folder = Path(model(QWEN3_32B, stored_bytes=33 * GIB))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    opened = open_model(str(folder))
    assert opened.architecture.quantisation == "modelopt_fp8"
    assert footprint(opened, "cuda", ("--quantization", "modelopt_fp8")).weights == 33 * GIB


def test_kv_heads_come_from_nemotron_supers_blocks_and_its_code_is_not_run(model, tmp_path):
    folder = Path(model(p.NEMOTRON_SUPER))
    (folder / "configuration_decilm.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    shape = open_model(str(folder)).architecture
    assert (shape.kv_heads, shape.kv_values) == (8, 80 * 2 * 8 * 128)
    assert not (tmp_path / "ran").exists()


def test_kimi_k3s_experts_are_sized_by_their_narrower_inputs():
    config = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    config["text_config"] = p.KIMI_LINEAR | {"routed_expert_hidden_size": 1152}
    shape = read_architecture("m", config)
    assert shape.expert_parameters == 26 * 256 * 3 * 1152 * 1024
    assert shape.state == read_architecture("m", p.KIMI_LINEAR).state


def test_mtp_layers_are_reported():
    qwen = p.QWEN35_27B | {
        "text_config": p.QWEN35_27B["text_config"] | {"mtp_num_hidden_layers": 1}
    }
    configs = (p.DEEPSEEK_V3 | {"num_nextn_predict_layers": 2}, qwen, QWEN3_32B)
    assert [read_architecture("m", config).mtp_layers for config in configs] == [2, 1, 0]


@pytest.mark.parametrize("name", ["tekken.json", "mistral.tiktoken"])
def test_tokens_in_base64_pair_with_the_same_ones_in_tokenizer_json(model, name):
    spelled = model(p.MISTRAL_7B, vocabulary={"<unk>": 0, "[INST]": 1, "Ā": 2, "Ġa": 3, "Ã": 4})
    folder = Path(model(p.MISTRAL_7B))
    (folder / "tokenizer.json").unlink()
    tokens = [base64.b64encode(token).decode() for token in (b"\0", b" a", b"\xc3", b"unused")]
    tekken = {
        "config": {"default_num_special_tokens": 2, "default_vocab_size": 5},
        "vocab": [{"rank": rank, "token_bytes": text} for rank, text in enumerate(tokens)],
    }
    rows = "\n".join(f"{text} {number}" for number, text in enumerate(tokens[:3], 2))
    (folder / name).write_text(json.dumps(tekken) if name == "tekken.json" else rows)
    ours, theirs = (read_vocabulary(open_model(str(each))) for each in (folder, spelled))
    assert (ours.tokens, ours.fingerprint()) == ({2: "Ā", 3: "Ġa", 4: "Ã"}, theirs.fingerprint())


@pytest.mark.parametrize("name", p.PUBLISHED)
def test_a_short_name_is_enough(name):
    short = name.partition("/")[2]
    assert hub_id(short) == hub_id(short.removeprefix("NVIDIA-")) == name


def test_the_plan_says_which_drafter_was_chosen_or_that_lookup_drafts(dry_run):
    chosen = "chosen Qwen/Qwen3.5-0.8B, the smallest of the target's family"
    assert chosen in dry_run("--target Qwen3.5-27B", "2xH100", as_json=False)
    assert not dry_run("--target Qwen3.5-27B --draft Qwen3.5-0.8B", "2xH100")["plan"][
        "drafter_chosen"
    ]
    alone = dry_run("--target gpt-oss-120b", "1xH100", as_json=False)
    assert "lookup on, the only draft source" in alone
    assert "No smaller model with its tokenizer" in alone


@pytest.mark.parametrize("name", [name for name in built_in_profiles() if "smol" not in name])
def test_a_profile_fits_the_gpus_that_it_names(dry_run, name):
    text = (ROOT / f"spectre_cli/profiles/{name}.toml").read_text()
    count = {"one": 1, "two": 2, "four": 4, "eight": 8}[re.search(r"(\w+) 80 GB GPU", text)[1]]
    warnings = dry_run(f"--profile {name}", f"{count}xH100")["plan"]["warnings"]
    assert [text for text in warnings if "attention chunks" not in text] == []
