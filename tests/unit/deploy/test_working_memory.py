import pytest

from spectre_runtime.deploy.models.files import open_model
from spectre_runtime.deploy.placement import working_memory
from spectre_runtime.deploy.placement.footprint import footprint
from spectre_runtime.deploy.placement.server_options import (
    DRAFTER_CHUNK,
    BatchLimits,
    server_options,
)
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.deploy.units import GIB, MIB
from spectre_runtime.engine.startup.arguments import GPU_DRAFTER_CHUNK
from tests.unit.deploy.described import (
    QWEN3_06B,
    QWEN3_32B,
    SMOLLM2_17B,
    SMOLLM2_135M,
    gpu,
    gpu_node,
    node,
)
from tests.unit.deploy.published import GEMMA3_27B

LOGITS_ROW = 4 * 151936


def told(worker):
    return SglangFlags(worker.command.argv)


@pytest.fixture
def estimate(model):
    def make(card, widths=(1,), arguments="", tp=1, config=QWEN3_32B, of=working_memory.estimate):
        target = footprint(
            open_model(model(config)), "cuda", arguments.split(), verify_widths=widths
        )
        return of(target, card, tp, server_options(target, card, tp, BatchLimits()))

    return make


# What SGLang 0.5.23 reserves with its defaults.
@pytest.mark.parametrize(
    ("total_gib", "tp", "mib"),
    [
        (16, 1, 4064),
        (24, 1, 7280),
        (24, 4, 7888),
        (48, 2, 7376),
        (80, 1, 13904),
        (141, 8, 15312),
        (180, 1, 26832),
    ],
)
def test_sglangs_own_fraction_is_known(estimate, total_gib, tp, mib):
    fraction = estimate(gpu(0, total_gib), tp=tp, of=working_memory.sglang_fraction)
    assert fraction == round(1 - mib / 1024 / total_gib, 3)


def test_widths_pay_for_graphs_and_buffers_but_share_their_logits(estimate):
    # Two graphs at each width, of 1 and 16 requests.
    few = "--cuda-graph-bs-decode 1 16"
    page_tables = 4 * 16 * 40960 * 4
    plain, wide, both = (estimate(gpu(0), widths, few) for widths in ((1,), (1, 8), (1, 4, 8)))
    assert wide - plain == 2 * 8 * MIB + page_tables + 7 * 16 * LOGITS_ROW
    assert both - wide == 2 * 8 * MIB + page_tables


def test_flashinfer_pays_for_wrappers_and_indices_at_each_width(estimate):
    few, ampere = "--cuda-graph-bs-decode 1 16", gpu(0, capability=80)
    wide, both = (estimate(ampere, widths, few) for widths in ((1, 8), (1, 4, 8)))
    assert both - wide == (2 + 5) * 8 * MIB + 5 * 64 * 40960
    assert estimate(gpu(0), (1, 4, 8), f"{few} --attention-backend flashinfer") == both


def test_flashinfer_pays_twice_for_a_model_with_windows(estimate):
    few, ampere = "--cuda-graph-bs-decode 1 16", gpu(0, capability=80)
    wide, both = (
        estimate(ampere, widths, few, config=GEMMA3_27B) for widths in ((1, 8), (1, 4, 8))
    )
    assert both - wide == (2 + 2 * 5) * 8 * MIB + 9 * 64 * 131072


def test_without_graphs_only_activations_and_metadata_are_left(estimate):
    assert estimate(gpu(0), (1, 4, 8), "--disable-cuda-graph") == (512 + 6144 + 128) * MIB


def test_a_long_context_pays_for_its_request_table(plan):
    long = QWEN3_32B | {"max_position_embeddings": 2**20}
    usual, large, cut = (
        plan(gpu_node(2, 141), config, tp=1, target_args=("--disable-cuda-graph",), **more).front
        for config, more in ((QWEN3_32B, {}), (long, {}), (long, {"context_length": 40960}))
    )
    assert (
        large.placement.working_bytes == (0.5 + 8 + 6 + 0.125) * GIB > usual.placement.working_bytes
    )
    assert cut.placement.working_bytes == usual.placement.working_bytes


def test_one_h100_holds_the_pair_by_a_smaller_chunk_alone(plan):
    made = plan(gpu_node(1))
    assert made.front.placement.arguments == ("--chunked-prefill-size", "4096")
    assert told(made.front).number("--chunked-prefill-size") == 4096
    assert told(made.workers[1]).number("--cuda-graph-max-bs-decode") == 128
    assert not any(told(worker).has("--max-running-requests") for worker in made.workers)
    assert made.warnings == ()


def test_a_gpu_with_room_keeps_sglangs_defaults(plan):
    assert [w.placement.arguments for w in plan(gpu_node(2, 141)).workers] == [(), ()]


def test_the_fraction_leaves_the_reserve_once_the_context_exists(plan):
    target = plan(gpu_node(2), tp=1).front
    left = (79.2 - 0.5) * (1 - float(told(target).text("--mem-fraction-static")))
    assert left == pytest.approx(10 * 78.7 / 80, abs=0.05)


def test_the_users_chunk_stands_and_is_paid_for(plan):
    usual = plan(gpu_node(2), tp=1).front
    own = plan(gpu_node(2), tp=1, target_args=("--chunked-prefill=8192",)).front
    assert "--chunked-prefill-size" not in own.command.argv
    assert own.placement.working_bytes > usual.placement.working_bytes + GIB


def test_the_users_graph_sizes_are_not_overridden(plan):
    # SGLang lets a list of sizes win over a largest size, whichever comes later.
    assert told(plan(gpu_node(4, 24)).front).values("--cuda-graph-bs-decode")[-1] == "32"
    own = plan(gpu_node(4, 24), target_args=("--cuda-graph-max-bs-decode", "16")).front
    assert not told(own).has("--cuda-graph-bs-decode")


def test_a_plan_below_sglangs_reserve_is_the_last_resort_and_says_so(plan):
    cards = [gpu(index, 24, used_gib=0.6, capability=89) for index in range(8)]
    tight = plan(node(*cards[:4]))
    assert "less working memory than SGLang would reserve" in tight.warnings[0]
    assert tight.front.placement.working_bytes > 3 * GIB
    assert told(tight.front).number("--chunked-prefill-size") == 1024
    assert plan(node(*cards)).warnings == ()


def test_the_default_pair_fits_a_small_card(plan):
    assert plan(node(gpu(0, 12, capability=86)), SMOLLM2_17B, [SMOLLM2_135M]).warnings == ()


def test_a_cramped_drafter_costs_the_target_nothing(plan):
    made = plan(node(gpu(0, 141), gpu(1, 5)), draft_gpus=(1,))
    assert made.front.placement.arguments == ()
    assert made.workers[1].placement.caution


def test_two_guests_of_one_model_are_both_paid_for(plan):
    one, two = (plan(gpu_node(1, 141), drafts=[QWEN3_06B] * n) for n in (1, 2))
    assert two.front.placement.kv_tokens < one.front.placement.kv_tokens - 20000


@pytest.mark.parametrize(
    "setting",
    [{"mem_fraction_static": 0.99}, {"target_args": ("--mem-fraction-static", "0.99")}],
)
def test_a_fraction_that_leaves_too_little_stands_with_a_warning(plan, setting):
    made = plan(gpu_node(2), tp=1, **setting)
    assert told(made.front).text("--mem-fraction-static") == "0.99"
    assert "0.99 leaves" in made.warnings[0]


def test_the_chunk_shrinks_to_keep_within_the_users_fraction(plan):
    made = plan(gpu_node(2), tp=1, mem_fraction_static=0.93)
    assert (told(made.front).number("--chunked-prefill-size"), made.warnings) == (2048, ())


def test_a_drafters_chunk_is_the_one_that_the_worker_uses():
    assert DRAFTER_CHUNK == GPU_DRAFTER_CHUNK
