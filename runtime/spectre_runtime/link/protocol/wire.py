"""Frames: a version byte, a CRC-32, then one message as MessagePack. Nothing is pickled."""

from typing import Any
from zlib import crc32

import msgspec

from spectre_runtime.link.protocol.messages import ToDrafter, ToTarget

VERSION = 2  # fields are positional, so any change of a message needs a new one
MAX_FRAME_BYTES = 8 << 20
_HEADER_BYTES = 5

_encoder = msgspec.msgpack.Encoder()
_to_drafter: msgspec.msgpack.Decoder[ToDrafter] = msgspec.msgpack.Decoder(ToDrafter)
_to_target: msgspec.msgpack.Decoder[ToTarget] = msgspec.msgpack.Decoder(ToTarget)


class BadFrameError(Exception):
    pass


class VersionError(BadFrameError):
    """An intact frame of another protocol version. Every version keeps the header's layout."""

    def __init__(self, version: int) -> None:
        super().__init__(
            f"the other end speaks protocol version {version} and this one {VERSION}; "
            "install the same spectre release on both"
        )


def frame(body: bytes, version: int = VERSION) -> bytes:
    # A damaged delta that still decoded would spoil every later draft of its request.
    return bytes([version]) + crc32(body, version).to_bytes(4, "big") + body


def encode(message: ToDrafter | ToTarget) -> bytes:
    return frame(_encoder.encode(message))


def decode_for_drafter(data: bytes) -> ToDrafter:
    return _decode(data, _to_drafter)


def decode_for_target(data: bytes) -> ToTarget:
    return _decode(data, _to_target)


def _decode(data: bytes, decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if not _HEADER_BYTES < len(data) <= MAX_FRAME_BYTES:
        raise BadFrameError(f"a frame of {len(data)} bytes")
    version, body = data[0], memoryview(data)[_HEADER_BYTES:]
    if crc32(body, version) != int.from_bytes(data[1:_HEADER_BYTES], "big"):
        raise BadFrameError("a damaged frame")
    if version != VERSION:
        raise VersionError(version)
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadFrameError(str(error)) from None
