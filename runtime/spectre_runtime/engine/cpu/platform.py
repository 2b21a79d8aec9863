"""An SGLang platform for processors. SGLang's own CPU engine needs kernels built for it."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from spectre_runtime.engine.arguments import ALGORITHM, CPU_ATTENTION
from spectre_runtime.engine.cpu.threads import one_thread, pin_scheduler
from spectre_runtime.worker_spec import DrafterSpec, current_spec


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self) -> str:
        return CPU_ATTENTION

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm == ALGORITHM

    def post_load_model(self, model: Any) -> None:
        # SGLang's layers ask for the platform as they are imported.
        from spectre_runtime.engine.cpu.decoder import shorten_forward
        from spectre_runtime.engine.cpu.int8 import int8_copy
        from spectre_runtime.engine.cpu.packing import pack_model

        spec = current_spec()
        if isinstance(spec, DrafterSpec) and spec.int8_drafts:
            with one_thread():
                model.spectre_int8 = int8_copy(model)
        pack_model(model)
        shorten_forward(model)
        pin_scheduler()
