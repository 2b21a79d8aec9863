"""From a sweep's measurements to the best plan for each load, and what it would deliver."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import msgspec

from spectre_runtime.estimators.acceptance import Acceptance
from spectre_runtime.estimators.costs import Curve
from spectre_runtime.link.protocol.compression import hidden_span
from spectre_runtime.spec.planner.formulas import expected_accept_length
from spectre_runtime.spec.planner.plan import SPECULATION_MARGIN, Forecast
from spectre_runtime.spec.sources.remote.auto_mode import AutoMode
from spectre_runtime.spec.sources.remote.forecast import Conditions, forecast
from spectre_runtime.telemetry.saved_costs.measurements import Costs, SweepPoint
from spectre_runtime.tuning import RoundKind, Tuning


@dataclass(frozen=True)
class Engine:
    """What the deployment knows of itself. Its curves fill in between the sweep's points."""

    costs: Costs
    widths: Sequence[int]
    ragged: bool  # each request in a pass may have its own width
    head: bool = False  # the sweep measured the target's head, and not a drafter
    shared_device: bool = False
    link_ms: float = 0.0
    draft_prefill_ms_per_token: float = 0.0


class PredictedPlan(msgspec.Struct, frozen=True):
    kind: RoundKind
    gamma: int
    tokens_per_s: float  # end to end, prefill included
    speedup: float  # over plain rounds


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    context: int
    prompt_tokens: float
    output_tokens: int
    batch: int
    agreement: float | None
    best: PredictedPlan  # the planner's choice, so what `auto` should deliver
    fixed: list[PredictedPlan]  # one kind of round at one γ, plain first


class BreakEven(msgspec.Struct, frozen=True):
    context: int
    smallest_batch: int  # that was measured
    largest_batch: int
    batch: int | None  # from which speculation no longer pays; None if it pays at the largest


def predict(sweep: Sequence[SweepPoint], engine: Engine, output_tokens: int) -> list[Prediction]:
    return [_prediction(plain, sweep, engine, output_tokens) for plain in sweep if plain.gamma == 1]


def fitted_agreement(points: Sequence[SweepPoint]) -> float | None:
    """The chance for each draft that explains every L together; one point's L is too noisy."""
    samples = [
        (point.rounds * point.batch, point.gamma, point.accept_length)
        for point in points
        if point.gamma and point.accept_length
    ]
    low, high = 0.0, 1.0
    for _ in range(20):
        guess = (low + high) / 2
        excess = sum(n * (expected_accept_length(guess, g) - length) for n, g, length in samples)
        low, high = (low, guess) if excess > 0 else (guess, high)
    return low if samples else None


def _branch_hit_rate(sweep: Sequence[SweepPoint]) -> float | None:
    """Over the points that had time for branches. The planner decides where that is."""
    rates, rollbacks = [], []
    for point in sweep:
        if point.branch_hit_rate and point.rollback_ratio:
            rates.append(point.branch_hit_rate)
            rollbacks.append(point.rollback_ratio * point.rounds * point.batch)
    return statistics.fmean(rates, rollbacks) if rates else None


def _prediction(
    plain: SweepPoint, sweep: Sequence[SweepPoint], engine: Engine, output_tokens: int
) -> Prediction:
    at_context = [point for point in sweep if point.context == plain.context]
    points = [point for point in at_context if point.batch == plain.batch]
    agreement = fitted_agreement(at_context)
    conditions = _conditions(points, engine, agreement or 0.0, output_tokens)
    baseline = forecast(conditions, "plain", 1)
    if engine.head:
        fixed = [_with_head(point, at_context) for point in points if (point.gamma or 1) > 1]
        paying = [each for each in fixed if each.rate > baseline.rate * SPECULATION_MARGIN]
        best = max(paying, key=lambda each: each.rate, default=None)
    else:
        # Fixed modes verify every draft they have, without choosing among pass sizes.
        unchosen = replace(conditions, pass_sizes=[plain.batch] if engine.ragged else [])
        kinds: list[RoundKind] = ["serial"] if engine.shared_device else ["ordinary", "parallel"]
        gammas = [point.gamma for point in points if point.gamma and point.t_draft_ms]
        fixed = [forecast(unchosen, kind, gamma) for gamma in gammas for kind in kinds]
        auto, hit_rate = AutoMode(engine.widths), _branch_hit_rate(sweep)
        best = auto.plan(conditions, hit_rate).forecast if fixed else None
    prefill_s = plain.prompt_tokens * plain.prefill_ms_per_token / 1000

    def end_to_end(steady: Forecast) -> float:
        # Prefill gives the first token. In the last round half of the drafts overshoot the end.
        overshoot = (steady.tokens / plain.batch - 1) / 2
        return output_tokens / (prefill_s + (output_tokens - 1 + overshoot) / steady.rate)

    def plan(steady: Forecast) -> PredictedPlan:
        speed = end_to_end(steady)
        return PredictedPlan(steady.kind, steady.width, speed, speed / end_to_end(baseline))

    return Prediction(
        context=plain.context,
        prompt_tokens=plain.prompt_tokens,
        output_tokens=output_tokens,
        batch=plain.batch,
        agreement=agreement,
        best=plan(best or baseline),
        fixed=[plan(steady) for steady in [baseline, *fixed]],
    )


def _with_head(point: SweepPoint, at_context: Sequence[SweepPoint]) -> Forecast:
    """The round as measured. A head's acceptance falls with position, so each γ has its own L."""
    alike = [each for each in at_context if each.gamma == point.gamma]
    lengths = [each.accept_length or 1.0 for each in alike]
    length = statistics.fmean(lengths, [each.rounds * each.batch for each in alike])
    verify, wait = (point.round_ms - point.wait_ms) / 1000, point.wait_ms / 1000
    return Forecast("serial", point.gamma or 1, point.batch * length, verify, wait)


def _conditions(
    points: Sequence[SweepPoint], engine: Engine, agreement: float, output_tokens: int
) -> Conditions:
    """The engine's curves, moved to pass through what was measured at this batch and context."""
    batch = points[0].batch
    fixed = [point for point in points if point.gamma]
    calibrated = Curve(engine.costs.verify_ms)
    ratios = {
        round(p.verified_tokens): (p.round_ms - p.wait_ms) / calibrated(p.verified_tokens)
        for p in reversed(fixed)
    }
    correction, widest = Curve(ratios), max(ratios)
    known_step = Curve(engine.costs.draft_ms or {batch: 1.0})
    steps = [point.t_draft_ms for point in fixed if point.t_draft_ms]
    step_scale = statistics.median(steps or [0.0]) / known_step(batch)
    prefill_ms = _drafted_prompt(points[0].prompt_tokens) * engine.draft_prefill_ms_per_token
    return Conditions(
        batch=batch,
        speculating=batch,
        agreement=agreement,
        verify=lambda tokens: calibrated(tokens) * correction(min(tokens, widest)) / 1000,
        draft_step=lambda sequences: known_step(sequences) * step_scale / 1000,
        link=engine.link_ms / 1000,
        shared_device=engine.shared_device,
        draft_prefill_s_per_token=prefill_ms / 1000 / max(1, output_tokens) * engine.shared_device,
        pass_sizes=calibrated.sizes if engine.ragged else (),
        low_confidence_ratio=Acceptance(max(agreement, 0.01)).low_confidence_ratio,
    )


def _drafted_prompt(tokens: float) -> float:
    """What a drafter on the target's device prefills of a prompt, after the default compression."""
    length = round(tokens)
    return tokens - len(hidden_span(Tuning(), length, length, length + 1, True) or ())


def break_evens(predictions: Sequence[Prediction]) -> list[BreakEven]:
    """`predictions` are in order of context, then batch."""
    result = []
    for context, group in groupby(predictions, key=lambda prediction: prediction.context):
        gains = [(p.batch, _best_speculation(p)) for p in group if p.fixed[1:]]
        if gains:
            result.append(BreakEven(context, gains[0][0], gains[-1][0], _last_crossing(gains)))
    return result


def _best_speculation(prediction: Prediction) -> float:
    plans = [prediction.best, *prediction.fixed]
    return max(plan.speedup for plan in plans if plan.kind != "plain")


def _last_crossing(gains: Sequence[tuple[int, float]]) -> int | None:
    if gains[-1][1] >= SPECULATION_MARGIN:
        return None
    for (paying, above), (losing, below) in reversed(list(pairwise(gains))):
        if above >= SPECULATION_MARGIN:
            share = (above - SPECULATION_MARGIN) / (above - below)
            return int(paying + share * (losing - paying)) + 1
    return gains[0][0]
