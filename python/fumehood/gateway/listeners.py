"""The listeners inside a sandbox: one for each address and port that a command connects to.

Init holds each connection to another host until `admit` has answered. So a command's own server on
a wildcard address never gets one. See rust/init/src/broker/ports.rs.
"""

import asyncio
import errno
import socket
from collections.abc import Callable, Container
from enum import Enum
from functools import partial

from fumehood._base.reasons import Reason
from fumehood.errors import Unavailable
from fumehood.gateway.access import check_name, loopback_targets
from fumehood.gateway.names import Names, in_pool
from fumehood.gateway.peers import Peers
from fumehood.gateway.record_writer import RecordWriter
from fumehood.gateway.socket_factory import SocketFactory, accept
from fumehood.gateway.streams import SocketStream
from fumehood.policy import hosts
from fumehood.policy.network_access import Destination, Match, NetworkRules, Peer, Rejection

MAX_LISTENERS = 512
# More than the listeners and the connections together, so that one is always unused.
_MAX_ROUTES = 1100


class Admission(Enum):
    """The answers that init gets."""

    ACCEPTED = b"y"
    # The audit then records the attempt.
    DENIED = b"n"
    # The call fails with ECONNREFUSED, and the gateway has recorded why.
    REFUSED = b"r"


class Listeners:
    """`on_accept` gets each new connection, with the host and the port that it is meant for.

    `connected` gives the hosts to which connections are open.
    """

    def __init__(
        self,
        factory: SocketFactory,
        rules: NetworkRules,
        names: Names,
        records: RecordWriter,
        peers: Peers,
        on_accept: Callable[[str, int, SocketStream], None],
        connected: Callable[[], Container[str]],
    ) -> None:
        self._factory, self._rules, self._names, self._records = factory, rules, names, records
        self._on_accept, self._connected, self._lock = on_accept, connected, asyncio.Lock()
        self._peers = peers
        # By address and port, least recently used first, each with the host that it is for.
        self._open: dict[tuple[str, int], tuple[str, socket.socket]] = {}
        # The addresses outside the loopback's range that have been made local, oldest first.
        self._routes: dict[str, None] = {}

    async def look_up(self, name: str) -> tuple[str, Match]:
        """Returns the name's address inside the sandbox, and a rule that allows it."""
        if peer := self._rules.peer(name):
            return peer.address, peer.match
        match = check_name(self._rules, name)
        # Such a name is meant for a service, and the internet has none.
        if self._rules.peers and "." not in name and match.rule.endswith(hosts.INTERNET):
            raise Rejection(Reason.NO_NETWORK_RULE, "in none of the sandbox's private networks")
        return self._names.address_for(name), match

    async def admit(self, address: str, port: int) -> Admission:
        """Whether a command may go on to connect."""
        if peer := self._rules.peer(address):
            return await self._admit_to_peer(peer, port)
        return Admission.ACCEPTED if await self._admit(address, port) else Admission.DENIED

    def forget(self, addresses: Container[str]) -> None:
        """For addresses that a private network has taken or given up, with their routes."""
        for place in [it for it in self._open if it[0] in addresses]:
            self._close(place)
        self._routes = {it: None for it in self._routes if it not in addresses}

    async def _admit_to_peer(self, peer: Peer, port: int) -> Admission:
        try:
            await self._peers.check(peer, port)
            if peer.is_self:
                self._records.allowed("connect", peer.target(port), peer.match)
                return Admission.ACCEPTED
            async with self._lock:
                if (place := (peer.address, port)) in self._open:
                    self._open[place] = self._open.pop(place)
                else:
                    await self._listen(peer.address, peer.address, port)
            return Admission.ACCEPTED
        except Rejection as rejection:
            self._records.rejected("connect", peer.target(port), rejection)
            return Admission.REFUSED

    async def _admit(self, address: str, port: int) -> bool:
        async with self._lock:
            host, place = self._names.name_at(address) or address, (address, port)
            if place in self._open and self._open[place][0] == host:
                # The rules are checked when the connection arrives.
                self._open[place] = self._open.pop(place)
                return True
            try:
                Destination(self._rules, host, port).check_connection()
            except Rejection:
                # An address of the pool that stands for no name is the sandbox's own.
                return in_pool(host) and not self._names.is_incomplete
            try:
                await self._listen(host, address, port)
            except Rejection as failure:
                self._records.rejected("connect", hosts.join(host, port), failure)
                return False
            return True

    async def open_loopback(self, rules: NetworkRules) -> None:
        """Listens for the rules that name the host's loopback. Init asks about none of these."""
        async with self._lock:
            for address, port in sorted(loopback_targets(rules) - self._open.keys()):
                try:
                    await self._listen(address, address, port)
                except Rejection as failure:
                    raise Unavailable(failure.rule) from None

    def close_unused_loopback(self) -> None:
        """Gives the sandbox back the ports of its loopback that no rule names any more."""
        for place in self._open.keys() - loopback_targets(self._rules):
            if _is_on_loopback(place[0]):
                self._close(place)

    def on_loopback(self, port: int) -> bool:
        return any((address, port) in self._open for address in ("127.0.0.1", "::1"))

    def close(self) -> None:
        for place in list(self._open):
            self._close(place)

    async def _listen(self, host: str, address: str, port: int) -> None:
        self._close((address, port))
        try:
            self._make_room()
            if not (hosts.is_loopback(address) or self._rules.peer(address)):
                await self._route(address)
            listener = await self._factory.listen(address, port)
        except OSError as error:
            in_use = error.errno == errno.EADDRINUSE
            rule = f"cannot listen for {hosts.join(host, port)}: {error.strerror or 'no answer'}"
            raise Rejection(Reason.PORT_IN_USE if in_use else Reason.CANNOT_LISTEN, rule) from None
        self._open[address, port] = host, listener
        accept_on(listener, partial(self._on_accept, host, port))

    async def _route(self, address: str) -> None:
        if address in self._routes:
            return
        if len(self._routes) >= _MAX_ROUTES:
            listening, connected = {place[0] for place in self._open}, self._connected()
            unused = next(it for it in self._routes if it not in listening and it not in connected)
            await self._factory.set_local(unused, False)
            del self._routes[unused]
        await self._factory.set_local(address, True)
        self._routes[address] = None

    def _make_room(self) -> None:
        if len(self._open) >= MAX_LISTENERS:
            reopened = (it for it in self._open if not _is_on_loopback(it[0]))
            if not (oldest := next(reopened, None)):
                raise OSError(errno.EMFILE, f"the rules name more than {MAX_LISTENERS} ports")
            self._close(oldest)

    def _close(self, place: tuple[str, int]) -> None:
        if place in self._open:
            close_listener(self._open.pop(place)[1])


def _is_on_loopback(address: str) -> bool:
    return hosts.is_loopback(address) and not in_pool(address)


def accept_on(listener: socket.socket, on_accept: Callable[[SocketStream], None]) -> None:
    loop = asyncio.get_running_loop()

    def resume() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener.fileno(), take)

    def take() -> None:
        try:
            on_accept(SocketStream(accept(listener)))
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:
            # Out of descriptors or memory. The listener stays readable, and the loop would spin.
            loop.remove_reader(listener.fileno())
            loop.call_later(0.1, resume)

    resume()


def close_listener(listener: socket.socket) -> None:
    asyncio.get_running_loop().remove_reader(listener.fileno())
    listener.close()
