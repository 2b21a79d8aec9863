"""The spec of a drafter that SGLang's own launcher starts. There is no supervisor to plan it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from spectre_runtime.deploy.models.hub import downloads_in
from spectre_runtime.deploy.models.names import with_revision
from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.deploy.placement.footprint import NO_WINDOW_POOL
from spectre_runtime.deploy.planning.link import check_listenable, link_address, read_secret
from spectre_runtime.deploy.planning.pair import open_supported
from spectre_runtime.deploy.settings import DrafterSettings, variables
from spectre_runtime.deploy.sglang_args.refusals import REFUSALS, check_sglang_version, refused
from spectre_runtime.errors import UsageError
from spectre_runtime.setting_types import convert, declarations
from spectre_runtime.worker_spec import LISTEN_VARIABLE, DrafterSpec


class BorrowedLink(NamedTuple):
    settings: DrafterSettings
    secret: str | None


class ServedModel(NamedTuple):
    """As the server's own flags give it."""

    path: str
    tokenizer_path: str
    name: str
    revision: str | None
    download_dir: str | None
    device: Literal["cpu", "cuda"]
    url: str
    port: int
    allows_window_pool: bool


def read_link() -> BorrowedLink:
    """Needs nothing of SGLang, so a mistake is reported before its imports."""
    check_sglang_version()
    # Its other settings, such as the port, are SGLang's flags.
    ours = [*declarations(DrafterSpec).values(), declarations(DrafterSettings)["link_secret_file"]]
    given = {
        each.name: convert(text, each.kind, each.variable)
        for each in ours
        if (text := variables().get(each.variable))
    }
    settings = DrafterSettings(model="borrowed", **given)
    secret = read_secret(settings.link_secret_file)
    protected = bool(secret) or settings.allow_insecure_link
    listen = link_address(os.environ[LISTEN_VARIABLE], LISTEN_VARIABLE, protected=protected)
    return BorrowedLink(msgspec.structs.replace(settings, listen=listen), secret)


def refuse_unsupported(server_args: object) -> None:
    """SGLang's parser fills in defaults, so only the flags that a refusal names in full count."""
    names = {each.partition("!=")[0] for refusal in REFUSALS for each in refusal.flags.split()}
    values = {flag: getattr(server_args, flag[2:].replace("-", "_"), None) for flag in names}
    given = {flag: [str(value)] for flag, value in sorted(values.items()) if value}
    if found := [f"{refusal.feature} ({flags})" for refusal, flags in refused(given, "borrowed")]:
        raise cannot_draft(" and ".join(found))


def cannot_draft(feature: str) -> UsageError:
    return UsageError(
        f"A server with {feature} cannot draft. Start it without that, or unset {LISTEN_VARIABLE}."
    )


def borrowed_spec(settings: DrafterSettings, served: ServedModel) -> DrafterSpec:
    check_listenable(settings.listen, {served.port}, LISTEN_VARIABLE)
    with downloads_in(served.download_dir):
        revision = None if os.path.isdir(served.path) else served.revision
        model = open_supported(with_revision(served.path, revision, "--revision"))
    if model.architecture.has_window_pool and served.allows_window_pool:
        raise UsageError(
            f"{model.name} keeps its sliding windows in a pool that cannot roll drafts back. "
            f"Start it with {NO_WINDOW_POOL}, or unset {LISTEN_VARIABLE}."
        )
    if served.tokenizer_path != served.path:
        if not os.path.isdir(served.tokenizer_path):
            raise cannot_draft("a --tokenizer-path that is no folder")
        model = replace(model, folder=Path(served.tokenizer_path))
    return DrafterSpec(
        model=served.name,
        device=served.device,
        run_dir="",
        tokenizer_fingerprint=read_vocabulary(model).fingerprint(),
        listen=settings.listen,
        url=served.url,
        is_borrowed=True,
        **settings.values_for(DrafterSpec),
    )
