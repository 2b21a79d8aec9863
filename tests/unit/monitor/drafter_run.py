"""A drafter's real counters around a made-up model, with two targets."""

import time

from spectre_runtime.link.protocol.messages import DrafterLoad, Hello, TargetIdentity
from spectre_runtime.telemetry.drafter.snapshot import DrafterSnapshot, DraftLoad
from spectre_runtime.telemetry.drafter.stats import DrafterStats
from spectre_runtime.telemetry.window import Window
from tests.unit.link.test_drafter_end import VOCABULARY, asking, drafter, tell, work

NAMED = TargetIdentity("Qwen/Qwen3-32B", "http://127.0.0.1:30000", "node-7", replica=1)
LOAD = DrafterLoad(
    native_running=3, native_tokens_per_s=120.0, draft_kv_tokens=24, draft_time_share=0.25
)


class Served:
    """The target `named` has said who it is. The target `older` is of a release that does not."""

    def __init__(self, identity=NAMED, **options):
        self.end, _ = drafter(b"named", b"older", **options)
        tell(self.end, b"named", Hello("same", VOCABULARY, 0, [], target=identity))
        fixed = DrafterSnapshot(
            state="ready",
            time=0.0,
            model="Qwen/Qwen3-0.6B",
            url="http://127.0.0.1:30001",
            host="node-2",
            link="tcp://0.0.0.0:30100",
            kv_capacity=20_000,
            draft=DraftLoad(kv_limit=10_000),
        )
        self.native_time = Window()
        self.stats = DrafterStats(fixed, self.end, Window(), self.native_time)
        self.stats.record_load(LOAD)
        for peer in self.end.peers.values():
            peer.heard = time.monotonic()

    def draft(self, target, *requests):
        peer = self.end.peers[target]
        refused = tell(self.end, target, asking(peer.round + 1, *requests))
        for reply in (*refused, *(reply for _, reply in work(self.end))):
            self.stats.record_reply(target, reply)
        peer.heard = time.monotonic()

    def native_step(self, seconds, delay):
        self.stats.record_native_step(delay)
        self.native_time.add(seconds, time.monotonic())


def busy_snapshot(identity=NAMED):
    served = Served(identity)
    served.draft(b"named", 1, 2)
    served.draft(b"older", 1)
    served.native_step(0.020, delay=0.005)
    return served.stats.snapshot()
