"""A TCP proxy on loopback that holds every request back, and counts the bytes of the replies."""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

_BLOCK_BYTES = 2**20


class Proxy(NamedTuple):
    port: int
    replied: Any
    """Shared memory whose `value` is the bytes that the server has sent."""


@contextmanager
def delaying(server_port: int, seconds: float) -> Iterator[Proxy]:
    context = multiprocessing.get_context("spawn")
    replied = context.RawValue("q")
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = context.Process(target=_serve, args=(listener, server_port, seconds, replied), daemon=True)
        process.start()
        try:
            yield Proxy(listener.getsockname()[1], replied)
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, server_port: int, seconds: float, replied: Any) -> None:
    async def forward(source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_request: bool) -> None:
        """Each block is delayed from its own arrival, so the delay does not limit the bandwidth."""
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            while block := await source.read(_BLOCK_BYTES):
                if is_request:
                    loop.call_later(seconds, sink.write, block)
                else:
                    replied.value += len(block)
                    sink.write(block)
                await sink.drain()
        loop.call_later(2 * seconds, sink.close)

    async def connect(requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies, server = await asyncio.open_connection("127.0.0.1", server_port, limit=_BLOCK_BYTES)
        await asyncio.gather(forward(requests, server, True), forward(replies, client, False))

    async def main() -> None:
        server = await asyncio.start_server(connect, sock=listener, limit=_BLOCK_BYTES, backlog=1024)
        await server.serve_forever()

    asyncio.run(main())
