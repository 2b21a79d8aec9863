"""Makes a server that SGLang's own launcher starts a drafter as well.

It gets only the hooks that drafting needs. The launcher's process works out the spec from the
server's flags, and its children inherit that as any worker's do.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from itertools import pairwise
from typing import Any

from spectre_runtime.engine.seams import Hooks, Seam
from spectre_runtime.engine.startup.fatal import announce, fatal
from spectre_runtime.errors import SpectreError
from spectre_runtime.worker_spec import (
    LINK_SECRET_VARIABLE,
    SPEC_VARIABLE,
    DrafterSpec,
    current_spec,
    encode_spec,
)


def needs_cpu_platform() -> bool:
    """SGLang as published cannot serve on a CPU. One that has its own way to do so keeps that."""
    has_own = (
        os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
        or len(entry_points(group="sglang.srt.platforms")) > 1
    )
    on_cpu = "--device=cpu" in sys.argv or ("--device", "cpu") in pairwise(sys.argv)
    return on_cpu and not has_own


def check_variables() -> None:
    from spectre_runtime.deploy.planning.borrowing import read_link

    with _fatal_errors():
        read_link()


@contextmanager
def _fatal_errors() -> Iterator[None]:
    try:
        yield
    except SpectreError as error:
        fatal(str(error))


def _refuse_unsupported(original: Callable[..., None], server_args: Any) -> None:
    """Every way of launching passes here, while the flags are still the user's."""
    from sglang.srt.environ import envs

    from spectre_runtime.deploy.planning.borrowing import cannot_draft, refuse_unsupported

    with _fatal_errors():
        refuse_unsupported(server_args)
        if envs.SGLANG_RUST_SERVER.get():
            raise cannot_draft("SGLANG_RUST_SERVER")
    original(server_args)


def _plan(original: Callable[..., None], server_args: Any) -> None:
    from sglang.srt.arg_groups.overrides import resolving_view

    from spectre_runtime.deploy.planning.borrowing import (
        ServedModel,
        borrowed_spec,
        cannot_draft,
        read_link,
    )

    original(server_args)
    if isinstance(current_spec(), DrafterSpec):
        return
    flags = resolving_view(server_args)
    with _fatal_errors():
        if flags.device not in ("cpu", "cuda"):
            raise cannot_draft(f"--device {flags.device}")
        served = ServedModel(
            path=flags.model_path,
            tokenizer_path=flags.tokenizer_path or flags.model_path,
            name=flags.served_model_name or flags.model_path,
            revision=flags.revision,
            download_dir=flags.download_dir,
            device="cpu" if flags.device == "cpu" else "cuda",
            url=server_args.url(),
            port=flags.port,
            allows_window_pool=not flags.disable_hybrid_swa_memory,
        )
        settings, secret = read_link()
        spec = borrowed_spec(settings, served)
    os.environ[SPEC_VARIABLE] = encode_spec(spec)
    if secret:
        os.environ[LINK_SECRET_VARIABLE] = secret
    current_spec.cache_clear()
    announce(f"this server also drafts, at {spec.listen}")


def _with_cpu_defaults(original: Callable[..., Any], argv: list[str]) -> Any:
    from spectre_runtime.engine.startup.arguments import CPU_ARGUMENTS

    return original([*CPU_ARGUMENTS, *argv])


HOOKS: Hooks = {Seam.RESOLVE_SERVER_ARGS: _refuse_unsupported, Seam.CHECK_SERVER_ARGS: _plan}
CPU_HOOKS: Hooks = {Seam.PARSE_SERVER_ARGS: _with_cpu_defaults}
