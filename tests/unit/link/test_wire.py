import tracemalloc
from collections import Counter
from random import Random

import pytest

from spectre_runtime.link.protocol import wire
from spectre_runtime.link.protocol.messages import (
    Accepted,
    Chain,
    Device,
    Draft,
    DrafterLoad,
    Drafts,
    ExpressDrafts,
    Hello,
    Identity,
    Order,
    Refusal,
    Release,
    Stage,
    StandBy,
    Sync,
    Update,
    Welcome,
    Work,
)
from spectre_runtime.request import Sampling

TO_DRAFTER = [
    Hello("tokenizer", 50_000, 3, [1, 2]),
    Sync(
        4,
        [Update(1, 0, [5, 600, 70_000], 3, Sampling(1 << 52, 0.6, 20, 0.95, 0.0, 3))],
        Order(wait=True, ahead=4),
    ),
    Release([1, 2]),
    StandBy(5, [1, 2], [3, 70], 3, 0.2, Order().odds),
    Accepted(5, [1, 4], [600, 70_000]),
]
TO_TARGET = [
    Welcome(Identity(1, "model", "url", Device("node", ("cpu0",)), 2048, 256), DrafterLoad()),
    Refusal("no"),
    Drafts(4, Stage.DONE, [Draft(1, 3, [Chain([8, 9], [9, 2])])], [2], [3], Work([(1, 0.02)])),
    ExpressDrafts(5, [[8, 9], [600, 7]], 0.004),
]
# MessagePack headers that claim gigabytes, and one that nests without end.
GREEDY = [bytes([kind]) + b"\xff" * 4 for kind in (0xDD, 0xDF, 0xDB, 0xC6, 0xC9)] + [b"\x91" * 3000]


def test_messages_survive_the_wire():
    assert [wire.decode_for_drafter(wire.encode(m)) for m in TO_DRAFTER] == TO_DRAFTER
    assert [wire.decode_for_target(wire.encode(m)) for m in TO_TARGET] == TO_TARGET


def test_a_frame_of_version_one_is_refused_with_the_remedy():
    with pytest.raises(wire.VersionError, match=r"version 1 .* install the same spectre release"):
        wire.decode_for_drafter(bytes.fromhex("014bb339c09203920102"))


@pytest.mark.parametrize(
    "message",
    [
        Drafts(1, Stage.DONE, [], [], [], Work([(1, float("nan"))])),
        Drafts(1, Stage.DONE, [Draft(1, 1, [Chain([-1], [0])])], [], [], Work()),
        Drafts(1, Stage.DONE, [Draft(1, 1, [Chain([1], [10])])], [], [], Work()),
        Drafts(1, Stage.DONE, [], list(range(2000)), [], Work()),
        Release([1]),
    ],
)
def test_values_beyond_their_limits_are_refused(message):
    with pytest.raises(wire.BadFrameError):
        wire.decode_for_target(wire.encode(message))


def mutated(random, bodies):
    body = bytearray(random.choice(bodies))
    at, how = random.randrange(len(body)), random.randrange(5)
    if how == 0:
        return random.randbytes(random.randrange(40))
    if how == 1:
        del body[at:]
    elif how == 2:
        body[at : at + 1] = random.choice(GREEDY)
    else:
        body[at] = random.randrange(256)
    return wire.frame(bytes(body))  # with a right checksum, so that it reaches the decoder


def test_a_hundred_thousand_fuzzed_frames_decode_or_are_refused():
    random = Random(0)
    ends = [
        (decode, [wire.encode(message)[5:] for message in messages])
        for decode, messages in (
            (wire.decode_for_drafter, TO_DRAFTER),
            (wire.decode_for_target, TO_TARGET),
        )
    ]
    # Tracing is slow, so a frame that comes up again is not decoded again.
    frames = Counter((decode, mutated(random, bodies)) for decode, bodies in ends * 50_000)
    refused = 0
    tracemalloc.start()
    try:
        for (decode, frame), times in frames.items():
            try:
                decode(frame)
            except wire.BadFrameError:
                refused += times
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 50_000 < refused < 99_000
    assert peak < wire.MAX_FRAME_BYTES
