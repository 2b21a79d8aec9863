"""A relay for the draft link that can make its open connections silent."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass
from math import inf

from spectre_runtime.link.transport.direct import direct_path


@dataclass(eq=False)
class RelayedConnection:
    to_swallow: list[float]  # bytes on their way to the drafter, and to the target
    closed_by_drafter: bool = False


class Relay:
    """Passes `listen` on to `drafter`: two ZMQ addresses. `direct` adds the plain sockets.

    A connection that has lost bytes stays open on one side whatever the other does.
    """

    def __init__(self, listen, drafter, direct=False):
        self.connections = []
        self._routes = [(listen, drafter)]
        if direct:
            self._routes.append((f"ipc://{direct_path(listen)}", f"ipc://{direct_path(drafter)}"))
        self._silenced = set()
        self._tasks = []  # the loop itself holds them only weakly
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._listening.wait(30), "the relay could not listen"
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)

    def swallow(self, to_drafter=inf, to_target=inf):
        """Garble so many bytes of each open connection, or lose all. Returns the connections."""
        open_now = [each for each in self.connections if not each.closed_by_drafter]
        for connection in open_now:
            self._silenced.add(connection)
            connection.to_swallow = [to_drafter, to_target]
        return open_now

    async def _serve(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        servers = [await self._listen(*route) for route in self._routes]
        self._listening.set()
        await self._stop.wait()
        for server in servers:
            server.close()

    async def _listen(self, address, drafter):
        async def relay(from_target, to_target):
            self._tasks.append(asyncio.current_task())
            try:
                with suppress(OSError, asyncio.CancelledError):
                    await self._relay(from_target, to_target, drafter)
            finally:
                to_target.close()

        start = asyncio.start_server if address.startswith("tcp") else asyncio.start_unix_server
        return await start(relay, *_parts(address))

    async def _relay(self, from_target, to_target, drafter):
        tcp = drafter.startswith("tcp")
        connect = asyncio.open_connection if tcp else asyncio.open_unix_connection
        from_drafter, to_drafter = await connect(*_parts(drafter))
        connection = RelayedConnection([0, 0])
        self.connections.append(connection)

        async def carry(reader, writer, way):
            with suppress(OSError):
                while data := await reader.read(1 << 16):
                    lost = min(len(data), connection.to_swallow[way])
                    connection.to_swallow[way] -= lost
                    # Were a few bytes just dropped, the stream might find its framing again.
                    filler = b"" if connection.to_swallow[way] == inf else b"\xff" * lost
                    if not writer.is_closing():
                        writer.write(filler + data[lost:])
            connection.closed_by_drafter |= reader is from_drafter
            if connection not in self._silenced:
                writer.close()

        try:
            await asyncio.gather(
                carry(from_target, to_drafter, 0), carry(from_drafter, to_target, 1)
            )
        finally:
            to_drafter.close()


def _parts(address):
    scheme, _, rest = address.partition("://")
    host, _, port = rest.rpartition(":")
    return (host, int(port)) if scheme == "tcp" else (rest,)
