"""Entry points. They load in every SGLang process, and act only in those that spectre starts."""

from spectre_runtime.worker_spec import current_spec


def cpu_platform() -> str | None:
    spec = current_spec()
    if spec is None or spec.device != "cpu":
        return None
    return "spectre_runtime.engine.cpu.platform.CpuPlatform"


def register_hooks() -> None:
    spec = current_spec()
    if spec is not None:
        from spectre_runtime.engine.hooks import install

        install(spec)
