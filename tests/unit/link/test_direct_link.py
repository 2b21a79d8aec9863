"""Frames between a target and a drafter on one machine."""

import socket
import tempfile
import time
from pathlib import Path

import pytest
import zmq

from spectre_runtime.link.protocol.wire import MAX_FRAME_BYTES
from spectre_runtime.link.transport.direct import QUEUE_FRAMES, direct_path
from spectre_runtime.link.transport.sockets import DrafterSocket, TargetSockets
from tests.servers.harness import eventually


@pytest.fixture
def address():
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        yield f"ipc://{folder}/link"


def carry(receive, other_end, count=1):
    """Neither end has a thread, so both must be called for a large frame to move."""
    frames = []
    eventually(
        lambda: (other_end(), frames.extend(receive()), len(frames) >= count)[-1],
        "the frames arrive",
        timeout_s=10,
        every_s=0,
    )
    return frames


def test_frames_of_every_size_arrive_whole_and_in_order(address):
    drafter, target = DrafterSocket(address, None), TargetSockets([address], None)
    frames = [b"a", bytes(range(256)) * (MAX_FRAME_BYTES // 256), b"", b"z" * 70_000]
    for frame in frames:
        target.send(0, frame)
    arrived = carry(drafter.receive, lambda: target.receive(0), len(frames))
    assert [frame for _, frame in arrived] == frames
    assert arrived[0][0].startswith(b"\0direct")
    for frame in frames:
        drafter.send(arrived[0][0], frame)
    assert carry(lambda: target.receive(0), drafter.receive, 4) == [(0, f) for f in frames]


def test_only_its_user_can_open_it(address):
    DrafterSocket(address, None)
    assert Path(direct_path(address)).stat().st_mode & 0o077 == 0


def test_a_target_falls_back_to_zmq_where_there_is_no_direct_socket(address):
    router = zmq.Context.instance().socket(zmq.ROUTER)
    router.bind(address)
    target = TargetSockets([address], None)
    eventually(lambda: (target.send(0, b"hello"), router.poll(10))[1], "ZMQ connects")
    sender, frame = router.recv_multipart()
    router.send_multipart([sender, b"welcome"])
    assert (frame, target.receive(10)) == (b"hello", [(0, b"welcome")])
    router.close(0)


def test_a_drafter_that_reads_nothing_holds_a_bounded_queue(address):
    drafter, target = DrafterSocket(address, None), TargetSockets([address], None)
    for number in range(3 * QUEUE_FRAMES):
        target.send(0, bytes([number]) * 500_000)
    arrived = carry(drafter.receive, lambda: target.receive(0), QUEUE_FRAMES)
    target.send(0, b"")
    while arrived[-1][1]:
        arrived += carry(drafter.receive, lambda: target.receive(0))
    numbers = [frame[0] for _, frame in arrived[:-1]]
    assert numbers == list(range(len(numbers)))
    assert len(numbers) < 2 * QUEUE_FRAMES  # the kernel's buffer holds a few more


def test_a_frame_over_the_limit_cuts_its_connection_alone(address):
    drafter, target = DrafterSocket(address, None), TargetSockets([address], None)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(10)
        stranger.connect(direct_path(address))
        stranger.sendall((MAX_FRAME_BYTES + 1).to_bytes(4, "big"))
        assert drafter.receive() + drafter.receive() == []
        assert stranger.recv(1) == b""
    target.send(0, b"hello")
    assert carry(drafter.receive, lambda: None)[0][1] == b"hello"


@pytest.mark.parametrize("spin_s", [0, 1])
def test_a_wait_ends_at_its_deadline_when_the_drafter_has_gone(address, spin_s):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(direct_path(address))
        server.listen()
        target = TargetSockets([address], None, spin_s)
        target.send(0, b"hello")
    started = time.monotonic()
    assert target.receive(0.05) == []
    assert time.monotonic() - started >= 0.05
    drafter = DrafterSocket(address, None)
    target.send(0, b"again")
    assert carry(drafter.receive, lambda: None)[0][1] == b"again"
