"""Carries TCP between the members of a private network.

Each member's namespace has a local route for every member's address. A connection to another
member ends at the gateway, which makes the same connection inside that member's namespace: from the
caller's address to the member's own. So a server sees who calls, and one that listens only on
127.0.0.1 cannot be reached, as under Docker.
"""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from fumehood._base import netlink
from fumehood.errors import Unavailable, UnsupportedHost
from fumehood.gateway.dialer import unreachable
from fumehood.gateway.record_writer import RecordWriter
from fumehood.gateway.socket_factory import SocketFactory
from fumehood.gateway.streams import SocketStream, relay
from fumehood.policy.network_access import (
    PING_PROBE_PORT,
    SUBNET_PREFIX,
    NetworkRules,
    Peer,
    Rejection,
)

# Gives the namespace of the sandbox with this id, while it has one.
NamespaceOf = Callable[[str], SocketFactory | None]


class PeerTunnel(NamedTuple):
    peer: Peer
    port: int


class Peers:
    """For one sandbox."""

    def __init__(
        self, rules: NetworkRules, records: RecordWriter, namespace_of: NamespaceOf
    ) -> None:
        self._rules, self._records, self._namespace_of = rules, records, namespace_of

    async def route(
        self, factory: SocketFactory, earlier: Sequence[Peer], peers: Sequence[Peer]
    ) -> None:
        def change(sock: socket.socket) -> None:
            for address in gone:
                with suppress(ProcessLookupError):
                    netlink.set_local_route(sock, address, False)
            # The others' routes name the sandbox's own address, which must be local by then.
            for peer in sorted(new, key=lambda it: not it.is_self):
                if peer.is_self:
                    # A datagram would otherwise arrive at the sender's own server on that port.
                    netlink.refuse_datagrams(sock, peer.address, SUBNET_PREFIX, PING_PROBE_PORT)
                netlink.set_local_route(sock, peer.address, True, peer.own_address)

        known = {it.address for it in earlier}
        gone = known - {it.address for it in peers}
        new = [it for it in peers if it.address not in known]
        try:
            if gone or new:
                await factory.configure(change)
        except OSError as error:
            cause = error.strerror or "no answer"
            raise Unavailable(f"cannot route to the private network: {cause}") from None

    async def check(self, peer: Peer, port: int) -> None:
        """Raises Rejection unless a connection would be accepted."""
        self._rules.check_peer(peer, port)
        try:
            if not await self._namespace(peer).has_listener(peer.address, port):
                raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        except OSError as error:
            raise _unreachable(peer, port, error) from None

    def may_go_on(self, tunnel: PeerTunnel) -> bool:
        peer = self._rules.peer(tunnel.peer.address)
        with suppress(Rejection):
            is_same = peer is not None and peer.sandbox_id == tunnel.peer.sandbox_id
            return bool(peer and is_same and self._rules.check_peer(peer, tunnel.port))
        return False

    async def relay(self, tunnel: PeerTunnel, client: SocketStream) -> None:
        """The caller must reset the client unless this returns."""
        peer, port = tunnel
        try:
            self._records.allowed("connect", peer.target(port), self._rules.check_peer(peer, port))
            try:
                namespace = self._namespace(peer)
                server = await namespace.connect_from(peer.own_address, peer.address, port)
            except OSError as error:
                raise _unreachable(peer, port, error) from None
        except Rejection as rejection:
            self._records.rejected("connect", peer.target(port), rejection)
            raise ConnectionResetError from None
        try:
            await relay(client, server)
            server.close()
        finally:
            server.close(reset=True)

    def _namespace(self, peer: Peer) -> SocketFactory:
        if not (factory := self._namespace_of(peer.sandbox_id)):
            raise OSError(errno.EHOSTUNREACH, "the sandbox is gone")
        return factory


def check_diagnostics() -> None:
    """Without the kernel's module, every port would seem to have no server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if netlink.owner_of(listener.getsockname(), ("0.0.0.0", 0)) is None:
            raise UnsupportedHost(
                "the kernel does not tell which ports have a server, which a private network "
                "needs; load the module tcp_diag"
            )


def _unreachable(peer: Peer, port: int, error: OSError) -> Rejection:
    return unreachable(f"{peer.target(port)}: {error.strerror or 'no answer'}")
