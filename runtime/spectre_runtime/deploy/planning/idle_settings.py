"""Settings that were given, and that nothing in this deployment would read."""

from collections.abc import Iterator

import msgspec

from spectre_runtime.deploy.settings import ServerSettings, UpSettings

_OF_LOCAL_DRAFTERS = (
    *("draft_args", "draft_port", "draft_gpus", "draft_cpus"),
    *("int8_drafts", "native_every", "draft_kv_share"),
)
_OF_CPUS = ("cpu_kernel", "int8_drafts")


def idle_settings(settings: ServerSettings, device: str) -> Iterator[str]:
    reasons = {} if device == "cpu" else dict.fromkeys(_OF_CPUS, "on a GPU")
    if isinstance(settings, UpSettings) and not settings.draft:
        reasons |= dict.fromkeys(_OF_LOCAL_DRAFTERS, "without a local drafter")
    for field in msgspec.structs.fields(settings):
        if field.name in reasons and (value := getattr(settings, field.name)) != field.default:
            flag = f"--{'no-' * (value is False)}{field.name.replace('_', '-')}"
            yield f"{flag} has no effect {reasons[field.name]}."
