"""Entry points. They load in every SGLang process.

They act only in those that spectre starts, and in those that SPECTRE_DRAFT_LISTEN lends to it.
"""

import os
import traceback

from spectre_runtime.engine.cpu.process import prepare_cpu_process
from spectre_runtime.engine.startup.fatal import REINSTALL, fatal
from spectre_runtime.worker_spec import LISTEN_VARIABLE, DrafterSpec, current_spec

installed = False


def is_borrowed() -> bool:
    if (spec := current_spec()) is None:
        return bool(os.environ.get(LISTEN_VARIABLE, "").strip())
    return isinstance(spec, DrafterSpec) and spec.is_borrowed


def cpu_platform() -> str | None:
    if is_borrowed():
        from spectre_runtime.engine.startup.borrowed import needs_cpu_platform

        on_cpu = needs_cpu_platform()
    else:
        on_cpu = (spec := current_spec()) is not None and spec.device == "cpu"
    return "spectre_runtime.engine.cpu.platform.CpuPlatform" if on_cpu else None


def register_hooks() -> None:
    global installed
    spec = current_spec()
    try:
        if is_borrowed():
            _install_borrowed(is_launcher=spec is None)
        elif spec is None:
            return
        else:
            from spectre_runtime.engine.startup.hooks import install

            install(spec)
    except Exception as error:
        traceback.print_exc()
        fatal(f"spectre cannot extend this SGLang ({error}). {REINSTALL}")
    installed = True


def _install_borrowed(is_launcher: bool) -> None:
    from spectre_runtime.engine.startup.borrowed import check_variables, needs_cpu_platform

    if is_launcher:
        check_variables()  # before the slow imports
    if needs_cpu_platform():
        prepare_cpu_process()
    from spectre_runtime.engine.startup.hooks import install_borrowed

    install_borrowed()
