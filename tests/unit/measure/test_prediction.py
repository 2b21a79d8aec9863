import pytest

from spectre_runtime.measure.profile.prediction import (
    Engine,
    break_evens,
    fitted_agreement,
    predict,
)
from spectre_runtime.spec.planner.formulas import expected_accept_length
from spectre_runtime.telemetry.saved_costs.measurements import Costs, SweepPoint

# The start-up curve is off by half, so that a prediction which ignored the sweep would show.
ENGINE = Engine(Costs(verify_ms={1: 50, 8: 50, 256: 1600}, draft_ms={1: 1}), [1, 2, 4], False)


def sweep(batches, agreement=0.8):
    """Passes take 100 ms up to 8 tokens, and grow in proportion beyond."""
    return [
        SweepPoint(
            context=0,
            prompt_tokens=50,
            batch=batch,
            gamma=gamma,
            rounds=10,
            round_ms=max(100, 12.5 * batch * gamma) + 7,
            t_target_ms=max(100, 12.5 * batch * gamma),
            wait_ms=7,
            verified_tokens=batch * gamma,
            prefill_ms_per_token=20,
            t_draft_ms=5 if gamma > 1 else None,
            accept_length=expected_accept_length(agreement, gamma) if gamma > 1 else None,
        )
        for batch in batches
        for gamma in (1, 2, 4)
    ]


def test_agreement_is_recovered_from_accept_lengths():
    assert fitted_agreement(sweep([1, 4], agreement=0.63)) == pytest.approx(0.63, abs=1e-4)
    assert fitted_agreement(sweep([1])[:1]) is None


def test_throughput_counts_prefill():
    (prediction,) = predict(sweep([1]), ENGINE, output_tokens=101)
    assert prediction.fixed[0].tokens_per_s == pytest.approx(101 / (1 + 100 * 0.1))


def test_the_best_plan_speculates_when_light_and_not_when_heavy():
    light, heavy = predict(sweep([1, 16]), ENGINE, output_tokens=128)
    assert (light.best.kind, light.best.gamma) == ("ordinary", 4)
    assert 2 < light.best.speedup < expected_accept_length(0.8, 4)
    assert (heavy.best.kind, heavy.best.speedup) == ("plain", 1)


@pytest.mark.parametrize(
    ("batches", "agreement", "expected"),
    [([1, 4], 0.8, None), ([1, 4, 8, 16], 0.8, 8), ([1, 4], 0.0, 1)],
)
def test_the_load_at_which_speculation_stops_paying(batches, agreement, expected):
    (break_even,) = break_evens(predict(sweep(batches, agreement), ENGINE, 128))
    assert break_even.batch == expected
