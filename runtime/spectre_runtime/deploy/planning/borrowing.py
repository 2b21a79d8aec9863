"""The spec of a drafter that SGLang's own launcher starts. There is no supervisor to plan it."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_type_hints

import msgspec

from spectre_runtime.deploy.models.hub import downloads_in
from spectre_runtime.deploy.models.names import with_revision
from spectre_runtime.deploy.models.vocabulary import read_vocabulary
from spectre_runtime.deploy.placement.footprint import NO_WINDOW_POOL
from spectre_runtime.deploy.planning.link import (
    check_listenable,
    link_address,
    read_secret,
)
from spectre_runtime.deploy.planning.pair import open_supported
from spectre_runtime.deploy.settings import DrafterSettings
from spectre_runtime.deploy.sglang_args.refusals import check_sglang_version
from spectre_runtime.errors import UsageError
from spectre_runtime.worker_spec import LISTEN_VARIABLE, DrafterSpec

# The settings of `spectre drafter` that concern drafting. Each is read from its SPECTRE_ variable.
_SETTINGS = (
    *("link_secret_file", "allow_insecure_link"),
    *("native_every", "draft_kv_share", "fast_paths", "int8_drafts"),
)
_TRUTH = {"on": "true", "yes": "true", "off": "false", "no": "false"}

# By SGLang's option: the feature, and the values that leave it off.
_OFF = (None, False)
UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "tp_size": ("tensor parallelism", (1,)),
    "pp_size": ("pipeline parallelism", (1,)),
    "dp_size": ("data parallelism", (1,)),
    "nnodes": ("several nodes", (1,)),
    "use_ray": ("Ray", _OFF),
    "speculative_algorithm": ("speculative decoding of its own", _OFF),
    "enable_lora": ("LoRA", _OFF),
    "lora_paths": ("LoRA", (None, [])),
    "disaggregation_mode": ("prefill/decode disaggregation", ("null",)),
    "enable_pdmux": ("prefill/decode multiplexing", _OFF),
    "encoder_only": ("an encoder alone", _OFF),
    "is_embedding": ("an embedding model", _OFF),
    "dllm_algorithm": ("a diffusion model", _OFF),
    "tokenizer_worker_num": ("several tokenizer workers", (1,)),
    "grpc_mode": ("gRPC in place of HTTP", _OFF),
    "smg_grpc_mode": ("gRPC in place of HTTP", _OFF),
}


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
    settings = DrafterSettings(model="borrowed", **_given_settings())
    secret = read_secret(settings.link_secret_file)
    protected = bool(secret) or settings.allow_insecure_link
    listen = link_address(os.environ[LISTEN_VARIABLE], LISTEN_VARIABLE, protected=protected)
    return BorrowedLink(msgspec.structs.replace(settings, listen=listen), secret)


def refuse_unsupported(server_args: object) -> None:
    for option, (feature, off) in UNSUPPORTED.items():
        if getattr(server_args, option) not in off:
            raise cannot_draft(f"{feature} (--{option.replace('_', '-')})")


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
        fast_paths=settings.fast_paths,
        tokenizer_fingerprint=read_vocabulary(model).fingerprint(),
        listen=settings.listen,
        url=served.url,
        native_every=settings.native_every,
        draft_kv_share=settings.draft_kv_share,
        int8_drafts=settings.int8_drafts,
        is_borrowed=True,
    )


def _given_settings() -> dict[str, Any]:
    kinds, given = get_type_hints(DrafterSettings, include_extras=True), {}
    for name in _SETTINGS:
        variable = f"SPECTRE_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                word = _TRUTH.get(text.lower(), text) if kinds[name] is bool else text
                given[name] = msgspec.convert(word, kinds[name], strict=False)
            except msgspec.ValidationError as error:
                raise UsageError(f"{variable} cannot be {text!r:.80}. {error}.") from None
    return given
