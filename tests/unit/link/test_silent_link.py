"""Both ends on real sockets, through a relay that swallows bytes. Only the clock is made up."""

import tempfile
import time
from contextlib import ExitStack
from math import inf

import pytest
import zmq

from benchmarks.simulation.language import MadeUpDrafter
from benchmarks.simulation.network import Drafter
from benchmarks.simulation.target import Target
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.transport.sockets import DrafterSocket, TargetSockets
from spectre_runtime.tuning import Tuning
from tests.relay import Relay
from tests.servers.harness import eventually, free_port


class SocketNetwork:
    """The simulation's network. Each look at the link lets the drafter work, and real time pass."""

    def __init__(self, listen, address, secret):
        self.drafters = [Drafter(MadeUpDrafter(0.8, lambda *_: 0.002))]
        self.end = self.drafters[0].end
        self.drafter_socket = DrafterSocket(listen, secret)
        self.sockets = TargetSockets([address], secret)
        self.clock = 0.0
        self.is_silent = lambda: False
        self._awaits_reply = False
        assert self.sockets._sockets[0].poll(10_000, zmq.POLLOUT)

    def now(self):
        return self.clock

    def send(self, drafter, frame):
        self.sockets.send(drafter, frame)
        self._awaits_reply = True

    def reconnect(self, drafter):
        self.sockets.reconnect(drafter)
        self.sockets.receive(0.05)  # connecting takes real time
        assert self.sockets._sockets[0].poll(10_000, zmq.POLLOUT)

    def receive(self, timeout):
        # The clock stands still for a reply that will come, however busy the machine is.
        is_due = (timeout or self._awaits_reply) and not self.is_silent()
        self._awaits_reply = False
        for _ in range(1000 if is_due else 1):
            for sender, frame in self.drafter_socket.receive():
                self.end.receive(sender, frame, self.clock)
            while self.end.step(10, may_branch=False):
                pass
            self.end.collect_replies()
            while self.end.outbox:
                sender, message = self.end.outbox.pop(0)
                self.drafter_socket.send(sender, wire.encode(message))
            if frames := self.sockets.receive(0.001 if is_due else 0):
                return frames
        self.clock += timeout
        return []

    def close(self):
        self.drafter_socket.socket.close()
        self.sockets._sockets[0].close()


@pytest.fixture(params=["tcp", "tcp with a secret", "ipc", "direct"])
def link(request):
    with ExitStack() as stack:
        if request.param.startswith("tcp"):
            listen, relayed = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            listen, relayed = f"ipc://{folder}/drafter", f"ipc://{folder}/relay"
        relay = stack.enter_context(Relay(relayed, listen, direct=request.param == "direct"))
        network = SocketNetwork(listen, relayed, "secret" if "secret" in request.param else None)
        stack.callback(network.close)
        yield relay, network


def drafts_within(target, seconds):
    until, accepted = target.network.clock + seconds, target.totals.accepted
    while target.network.clock < until and target.totals.accepted == accepted:
        target.round()
    return target.totals.accepted > accepted


@pytest.mark.parametrize("lost", [(inf, inf), (3, 0), (0, 3)], ids=str)
def test_drafting_resumes_on_a_new_connection_and_the_old_one_is_closed(link, lost):
    relay, network = link
    target = Target(network, lambda *_: 0.05, Tuning(mode="ordinary"))
    target.admit(10, 100_000)
    eventually(lambda: drafts_within(target, 1), "it drafts", timeout_s=20)
    silenced = relay.swallow(*lost)
    network.is_silent = lambda: relay.connections[-1] in silenced
    for _ in range(4):  # for the drafts that were already on their way
        target.round()
    assert drafts_within(target, 14)
    assert len(relay.connections) > len(silenced) > 0
    assert len(network.end.peers) == 1

    replaced = time.monotonic()
    assert drafts_within(target, 5) and drafts_within(target, 5) and drafts_within(target, 5)
    connections = len(relay.connections)
    network.drafter_socket.close_silent(time.monotonic() - replaced)
    # Beside a direct connection, ZMQ's has never carried a frame, and stays.
    eventually(lambda: any(each.closed_by_drafter for each in silenced), "it is closed", 10)
    assert drafts_within(target, 5) and drafts_within(target, 5)
    assert len(relay.connections) == connections
