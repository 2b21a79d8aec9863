"""Installing hooks through SGLang's plugin system."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from spectre_runtime.engine.seams import Hooks
from spectre_runtime.engine.startup.fatal import REINSTALL, fatal


def install_hooks(*groups: Hooks) -> None:
    """Groups may share a seam. A later call cannot add to one that is hooked already."""
    hooks = [pair for group in groups for pair in group.items()]
    for seam, hook in hooks:
        HookRegistry.register(f"sglang.srt.{seam}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()  # it only logs a hook that it cannot apply
    if failed := [seam for seam, _ in hooks if f"sglang.srt.{seam}" not in HookRegistry._patched]:
        fatal(f"SGLang has no {', '.join(failed)}. {REINSTALL}")
