"""Installing hooks through SGLang's plugin system."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from spectre_runtime.engine.seams import Hooks
from spectre_runtime.engine.startup.fatal import REINSTALL, fatal


def install_hooks(hooks: Hooks) -> None:
    for seam, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{seam}", hook, HookType.AROUND)
    HookRegistry.apply_hooks()  # it only logs a hook that it cannot apply
    if failed := [seam for seam in hooks if f"sglang.srt.{seam}" not in HookRegistry._patched]:
        fatal(f"SGLang has no {', '.join(failed)}. {REINSTALL}")
