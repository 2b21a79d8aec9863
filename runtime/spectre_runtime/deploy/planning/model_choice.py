"""The exact models of a deployment: revisions pinned, and `--draft auto` decided."""

from msgspec.structs import replace

from spectre_runtime.deploy.models.families import is_auto, usual_drafter
from spectre_runtime.deploy.models.names import with_revision
from spectre_runtime.deploy.placement.node import Node
from spectre_runtime.deploy.planning.pair import open_supported, place_pair, read_pair
from spectre_runtime.deploy.settings import UpSettings
from spectre_runtime.errors import SpectreError, UsageError


def choose_models(settings: UpSettings, node: Node) -> tuple[UpSettings, list[str]]:
    """Settings that name each model in full, and why the target has no drafter, if so."""
    target = with_revision(settings.target, settings.revision, "--revision")
    settings = replace(settings, target=target, revision=None)
    chooses = any(map(is_auto, settings.draft))
    if settings.draft_revision and (chooses or not settings.draft):
        raise UsageError("--draft-revision pins a model that --draft names. Add --draft MODEL.")
    drafts = (with_revision(d, settings.draft_revision, "--draft-revision") for d in settings.draft)
    settings = replace(settings, draft=tuple(drafts), draft_revision=None)
    if not chooses:
        return settings, []
    if len(settings.draft) > 1:
        raise UsageError("--draft auto chooses one drafter. For several, name each of them.")
    alone = replace(settings, draft=(), draft_gpus=None, draft_cpus=None)
    model = open_supported(target, as_target=True)
    if not (drafter := usual_drafter(model)):
        why = "No smaller model with its tokenizer is known that would be fast enough."
    else:
        paired = replace(settings, draft=(drafter,))
        try:
            place_pair(node, paired, read_pair(paired)[0])
            return paired, []
        except SpectreError as error:
            why = f"{drafter} was tried: {' '.join(str(error).split())}"
    return alone, [f"{model.name} is served with no local drafter; name one with --draft. {why}"]
