"""The simulation's drafter behind a real socket, served by a thread."""

import threading
import time
from contextlib import contextmanager

import zmq

from benchmarks.simulation.language import MadeUpDrafter
from benchmarks.simulation.network import TOKENIZER
from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.drafter_end import DrafterEnd
from spectre_runtime.link.protocol.messages import Device, DrafterLoad, Identity
from spectre_runtime.link.transport.sockets import DrafterSocket


@contextmanager
def socket_drafter(address, secret=None, tokenizer=TOKENIZER, agreement=0.8):
    """Gives its `DrafterEnd`."""
    identity = Identity(time.monotonic_ns(), "made up", "", Device("elsewhere", ()), 2048, 256)
    end = DrafterEnd(MadeUpDrafter(agreement, lambda *_: 0.002), identity, tokenizer, DrafterLoad)
    socket, stopped, poller = DrafterSocket(address, secret), threading.Event(), zmq.Poller()
    for source in socket.sources:
        poller.register(source, zmq.POLLIN)

    def serve():
        while not stopped.is_set():
            poller.poll(20)
            for sender, frame in socket.receive():
                end.receive(sender, frame, time.monotonic())
            while end.step(10, may_branch=False):
                pass
            end.collect_replies()
            while end.outbox:
                sender, message = end.outbox.pop(0)
                socket.send(sender, wire.encode(message))

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield end
    finally:
        stopped.set()
        thread.join(10)
        socket.socket.close()
