"""Draws with shared noise, against SGLang's own filters. The kernel is checked against them."""

import os
import subprocess
import sys

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch

from spectre_runtime.engine.noise.host import HostNoise
from spectre_runtime.request import Sampling

SIZE, DRAWS, ALL = 24, 3000, 1 << 30
PROBS = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)).softmax(0)


def noise_for(*settings):
    noise = HostNoise()
    for row, sampling in enumerate(settings):
        noise.assign(row, sampling)
    return noise


def draws(sampling, probs=PROBS):
    return noise_for(sampling).sample(
        probs.expand(DRAWS, -1), torch.tensor([0]), torch.arange(DRAWS)
    )


@pytest.mark.parametrize("filters", [(ALL, 1, 0), (5, 1, 0), (ALL, 0.6, 0), (9, 0.9, 0.2)], ids=str)
def test_samples_follow_what_sglangs_filters_leave(filters):
    limits = [torch.tensor([value]) for value in filters]
    _, kept, tokens, _ = top_k_top_p_min_p_sampling_from_probs_torch(
        PROBS[None], *limits, True, None, None, return_filtered_probs=True
    )
    tokens, kept = tokens[kept > 0], kept[kept > 0].double()
    counts = draws(Sampling(7, 1.0, *filters)).bincount(minlength=SIZE)[tokens]
    assert counts.sum() == DRAWS
    assert chisquare(counts, kept / kept.sum() * DRAWS).pvalue > 1e-3


def test_neighbouring_places_and_seeds_are_independent():
    first, second = (draws(Sampling(n, 1.0, ALL, 1.0, 0.0), torch.ones(4) / 4) for n in (1, 2))
    for one, other in ((first[:-1], first[1:]), (first, second)):
        assert chi2_contingency((4 * one + other).bincount().view(4, 4)).pvalue > 1e-3


def test_an_equal_model_drafts_the_sample_from_a_shorter_context_or_vocabulary():
    logits, rows = PROBS.log().expand(50, -1), torch.zeros(50, dtype=torch.int64)
    sampling, positions = (
        Sampling(3, 0.7, ALL, 0.8, 0.0, start=900, draft_share=1),
        torch.arange(900, 950),
    )
    sampled = noise_for(sampling).sample((logits / 0.7).softmax(1), rows, positions).tolist()
    compressed = noise_for(sampling._replace(start=100))
    assert compressed.top_tokens(logits, rows, positions - 800)[:, 0].tolist() == sampled
    ids = PROBS.topk(SIZE - 2).indices
    reduced = logits[:, ids]
    noise_for(sampling).steer(reduced, rows, positions - 1, 1, ids)
    assert ids[reduced.argmax(1)].tolist() == sampled


@pytest.mark.extended
@pytest.mark.parametrize(("check", "interpret"), [("draws", "1"), ("compiles", "0")])
def test_the_kernel(check, interpret):
    """In a process of its own, since Triton reads this variable as it is imported."""
    command = [sys.executable, "-m", "tests.unit.engine.noise_kernel", check]
    subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": interpret}, check=True, timeout=300
    )
