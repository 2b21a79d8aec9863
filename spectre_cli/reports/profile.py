"""A profile as tables and plots."""

from spectre_cli.reports.drawing import print_bars, print_table
from spectre_cli.reports.figures import figure, milliseconds
from spectre_cli.reports.printing import say
from spectre_runtime.measure.profile.prediction import BreakEven, PredictedPlan, Prediction
from spectre_runtime.measure.profile.run import ProfileResult
from spectre_runtime.telemetry.saved_costs.measurements import SweepPoint

_PLOTS = {
    "T_T, ms": ("t_target_ms", ".1f"),
    "T_D, ms": ("t_draft_ms", ".1f"),
    "L": ("accept_length", ".2f"),
    "r*": ("r_star", ".2f"),
}


def print_profile(result: ProfileResult) -> None:
    say(result.heading, "bold")
    say(f"Prompts: {result.dataset}.")
    for title, (field, form) in _PLOTS.items():
        bars = [(_load(p), _width(p.gamma), getattr(p, field)) for p in result.sweep]
        print_bars(title, bars, form)
    speedups = [(_load(p), _plan(p.best), p.best.speedup) for p in result.predictions]
    print_bars("Predicted speed-up of the best plan", speedups)
    print_table("Measured, times in ms", [_measured(point) for point in result.sweep], 0)
    if result.predictions:
        title = f"Predicted end to end, for {result.predictions[0].output_tokens} new tokens"
        print_table(title, [_predicted(prediction) for prediction in result.predictions], 0)
    say()
    for break_even in result.break_even:
        say(_verdict(break_even))
    for note in result.notes:
        say(note, "yellow")
    if not result.complete:
        say("The sweep was cut short, and was not saved for `spectre up`.", "yellow")
    if result.saved_to:
        say(f"Saved for the next `spectre up` of this setup: {result.saved_to}")


def _load(point: SweepPoint | Prediction) -> str:
    return f"{point.batch} × {point.prompt_tokens:.0f} tokens"


def _width(gamma: int | None) -> str:
    return {1: "plain", None: "auto"}.get(gamma, f"γ={gamma}")


def _plan(plan: PredictedPlan) -> str:
    return "plain" if plan.kind == "plain" else f"{plan.kind} γ={plan.gamma}"


def _measured(point: SweepPoint) -> dict[str, str]:
    return {
        "prompt": f"{point.prompt_tokens:.0f}",
        "batch": str(point.batch),
        "rounds": _width(point.gamma),
        "T_D": milliseconds(point.t_draft_ms),
        "T_T": milliseconds(point.t_target_ms),
        "wait": milliseconds(point.wait_ms or None),
        "round": milliseconds(point.round_ms),
        "L": figure(point.accept_length),
        "r": figure(point.rollback_ratio),
        "r*": figure(point.r_star),
        "branch hits": figure(point.branch_hit_rate or None, ".0%"),
    }


def _predicted(prediction: Prediction) -> dict[str, str]:
    return {
        "prompt": f"{prediction.prompt_tokens:.0f}",
        "batch": str(prediction.batch),
        "best plan": _plan(prediction.best),
        "tokens/s": figure(prediction.best.tokens_per_s),
        "plain tokens/s": figure(prediction.fixed[0].tokens_per_s),
        "speed-up": figure(prediction.best.speedup, unit="×"),
    }


def _verdict(point: BreakEven) -> str:
    if point.batch is None:
        verdict = f"still pays with {point.largest_batch} at once, the most that was measured"
    elif point.batch == point.smallest_batch:
        verdict = f"does not pay even with {point.batch} at once"
    else:
        verdict = f"stops paying from about {point.batch} at once"
    where = f"At context {point.context}" if point.context else "With the prompts as given"
    return f"{where}, speculation {verdict}."
