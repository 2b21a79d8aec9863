"""What `--head` and SGLang's `--speculative-*` flags ask for.

The flags that choose the head and its depth are taken out of the line, as are those that have no
effect. The rest are for SGLang's draft worker, and are passed on.
"""

from typing import NamedTuple

from msgspec.structs import replace

from spectre_runtime.deploy.models.names import with_revision
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.deploy.sglang_args.flags import SglangFlags
from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import suggestion
from spectre_runtime.tuning import GAMMA_LIMIT, MIN_GAMMA
from spectre_runtime.worker_spec import HeadAlgorithm

AUTO, OFF = "auto", "off"

_ALGORITHMS: dict[str, HeadAlgorithm | None] = {
    "EAGLE": "EAGLE",
    "EAGLE3": "EAGLE3",
    "NEXTN": "EAGLE",
    "STANDALONE": "STANDALONE",
    "NGRAM": None,  # lookup
}
_ALGORITHM, _TOPK = "--speculative-algorithm", "--speculative-eagle-topk"
_PATH, _REVISION = "--speculative-draft-model-path", "--speculative-draft-model-revision"
_STEPS, _TOKENS = "--speculative-num-steps", "--speculative-num-draft-tokens"
_NO_EFFECT = {
    "--speculative-ngram-*": "lookup has no such settings",
    "--speculative-adaptive*": "the planner always chooses the depth by load",
    "--speculative-accept-* --speculative-use-*": "verification is exact",
    "--enable-mixed-chunk": "prefills and rounds run apart",
}
_ALL = "--speculative-* --no-speculative-*"


class HeadRequest(NamedTuple):
    model: str  # or AUTO, or OFF
    algorithm: HeadAlgorithm | None  # None: whichever the model is made for
    steps: int | None
    uses_ngram: bool
    notes: list[str]


def take_speculation(settings: UpSettings) -> tuple[UpSettings, HeadRequest]:
    flags = SglangFlags(settings.target_args)
    name = (flags.text(_ALGORITHM) or "").upper()
    if name and name not in _ALGORITHMS:
        raise UsageError(
            f"{_ALGORITHM} cannot be {name!r:.80}.{suggestion(name, _ALGORITHMS, cutoff=0.6)} "
            f"Use one of: {', '.join(_ALGORITHMS)}."
        )
    notes = [
        f"No effect, since {why}: {', '.join(found)}."
        for patterns, why in _NO_EFFECT.items()
        if (found := flags.matching(patterns))
    ]
    model, algorithm = _model(settings, flags, name, notes)
    steps = _steps(settings, flags, notes) if model != OFF else None
    if name == "NGRAM" and (tokens := flags.number(_TOKENS)) and not settings.max_gamma:
        widest = max(min(tokens, GAMMA_LIMIT), settings.gamma or MIN_GAMMA)
        settings = replace(settings, max_gamma=widest)
    taken = " ".join([_ALGORITHM, _TOPK, _PATH, _REVISION, _STEPS, _TOKENS, *_NO_EFFECT])
    settings = replace(settings, target_args=flags.without(taken))
    return settings, HeadRequest(model, algorithm, steps, name == "NGRAM", notes)


def without_head(settings: UpSettings) -> tuple[UpSettings, list[str]]:
    """With no flag for SGLang's draft worker, and a note on any that were given."""
    flags = SglangFlags(settings.target_args)
    found = ", ".join(flags.matching(_ALL))
    notes = [f"No effect, since there is no head: {found}."] if found else []
    return replace(settings, target_args=flags.without(_ALL)), notes


def _model(
    settings: UpSettings, flags: SglangFlags, name: str, notes: list[str]
) -> tuple[str, HeadAlgorithm | None]:
    model, path, algorithm = settings.head.strip(), flags.text(_PATH), _ALGORITHMS.get(name)
    if model.lower() in (OFF, "false") or (model.lower() == AUTO and name == "NGRAM"):
        notes += [f"--head off overrides {_ALGORITHM}."] if algorithm else []
        return OFF, None
    if model.lower() != AUTO:
        if path:
            notes.append(f"--head overrides {_PATH}.")
            return model, None
    elif path or algorithm == "EAGLE":
        model = path or settings.target
    elif algorithm:
        raise UsageError(f"{_ALGORITHM} {name} needs a model. Name it with {_PATH}.")
    else:
        return AUTO, None
    return with_revision(model, flags.text(_REVISION), _REVISION), algorithm


def _steps(settings: UpSettings, flags: SglangFlags, notes: list[str]) -> int | None:
    if (topk := flags.number(_TOPK) or 1) > 1:
        notes.append(f"{_TOPK} {topk} is served as a chain, with one draft at each depth.")
    depths = []
    for flag, least in ((_STEPS, 1), (_TOKENS, 2)):  # the tokens include the last committed one
        if (given := flags.number(flag)) is not None:
            if given < least:
                raise UsageError(f"{flag} cannot be {given}. Use at least {least}, or --head off.")
            depths.append(given - least + 1)
    if not depths:
        return None
    most = (settings.max_gamma or GAMMA_LIMIT) - 1
    if min(depths) > most:
        notes.append(f"The head drafts at most {most} tokens, since --max-gamma is {most + 1}.")
    return min(*depths, most)
