"""Makes sockets inside a sandbox's network namespace, by asking the sandbox's init for them."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress

from fumehood._base import netlink
from fumehood.gateway.names import POOL, in_pool
from fumehood.gateway.streams import SocketStream, wait_ready
from fumehood.policy import hosts

_KINDS = {
    b"t": (socket.AF_INET, socket.SOCK_STREAM),
    b"T": (socket.AF_INET6, socket.SOCK_STREAM),
    b"n": (socket.AF_NETLINK, socket.SOCK_DGRAM),
    b"d": (socket.AF_NETLINK, socket.SOCK_DGRAM),
}
_TIMEOUT = 10
_IP_FREEBIND, _IP_BIND_ADDRESS_NO_PORT = 15, 24
_TCP_REPAIR, _REPAIR_OFF_QUIETLY = 19, -1


class SocketFactory:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._lock = asyncio.Lock()
        self._diagnostics: socket.socket | None = None

    async def set_local(self, address: str, is_local: bool) -> None:
        """Adds or removes the route by which connections to the address end inside the sandbox."""
        with await self._make(b"n") as sock:
            # It can wait for a lock that all of the host's namespaces share.
            await asyncio.to_thread(netlink.set_local_route, sock, address, is_local)

    async def configure(self, change: Callable[[socket.socket], None]) -> None:
        """Calls `change` with a netlink socket for the namespace's routes."""
        with await self._make(b"n") as sock:
            await asyncio.to_thread(change, sock)

    async def has_listener(self, address: str, port: int) -> bool:
        if not self._diagnostics:
            made = await self._make(b"d")
            if self._diagnostics:
                made.close()
            self._diagnostics = self._diagnostics or made
        return netlink.has_listener(self._diagnostics, address, port)

    async def connect_from(self, source: str, address: str, port: int) -> SocketStream:
        async with asyncio.timeout(_TIMEOUT):
            sock = await self._make(b"t")
            try:
                # The port is then chosen by `connect`, which can use one for several servers.
                sock.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
                sock.bind((source, 0))
            except OSError:
                sock.close()
                raise
            return await SocketStream.connect(sock, (address, port))

    async def listen(self, address: str, port: int) -> socket.socket:
        """A command's server on a wildcard address is no obstacle."""
        kind = b"T" if ":" in address else b"t"
        # A command's server on this very address would silently lose all its connections.
        is_shared = hosts.is_loopback(address) and not in_pool(address)
        try:
            return _listening(await self._make(kind), address, port, is_shared, force=False)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or (is_shared and await self._is_free(port)):
                raise
        return _listening(await self._make(kind), address, port, is_shared, force=True)

    async def connect(self, port: int) -> SocketStream:
        """A server that listens on "localhost" may have chosen either family."""
        async with asyncio.timeout(_TIMEOUT):
            try:
                return await SocketStream.connect(await self._make(b"t"), ("127.0.0.1", port))
            except ConnectionRefusedError:
                with suppress(OSError):
                    return await SocketStream.connect(await self._make(b"T"), ("::1", port))
                raise

    async def close(self) -> None:
        with suppress(OSError):
            # Wakes whoever is waiting for an answer.
            self._sock.shutdown(socket.SHUT_RDWR)
        async with self._lock:
            self._sock.close()
            if self._diagnostics:
                self._diagnostics.close()

    async def _is_free(self, port: int) -> bool:
        """Whether no socket has the port on a wildcard address."""
        with await self._make(b"t") as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((str(POOL.network_address), port))
            return True
        return False

    async def _make(self, kind: bytes) -> socket.socket:
        async with asyncio.timeout(_TIMEOUT), self._lock:
            self._sock.send(kind)
            while True:
                await wait_ready(self._sock)
                letter, made, _, _ = socket.recv_fds(self._sock, 16, 1)
                if not made:
                    raise OSError(errno.ENETDOWN, "the sandbox made no socket")
                sock = socket.socket(fileno=made[0])
                if letter == kind and (sock.family, sock.type) == _KINDS[kind]:
                    return sock
                # The late answer to a request that was given up.
                sock.close()


def accept(listener: socket.socket) -> socket.socket:
    """A connection inherits the repair mode of a listener that was forced onto its port."""
    sock = listener.accept()[0]
    if sock.getsockopt(socket.IPPROTO_TCP, _TCP_REPAIR):
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_QUIETLY)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return sock


def _listening(
    sock: socket.socket, address: str, port: int, is_shared: bool, *, force: bool
) -> socket.socket:
    try:
        # By this, init tells a conflict with the gateway from one among the commands.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Servers that set this too then meet no conflict, and share their connections as usual.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, not is_shared)
        # IPv6 does not take a local route for an address of its own.
        sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        if force:
            # In repair mode, the kernel looks for no conflict.
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        sock.setblocking(False)
        sock.bind((address, port))
        sock.listen(1024)
    except OSError:
        sock.close()
        raise
    return sock
