"""Requests to the kernel about routes and sockets."""

import errno
import os
import socket
import struct
from contextlib import suppress
from ipaddress import ip_address

_NETLINK_SOCK_DIAG = 4
_NLMSG_ERROR, _SOCK_DIAG_BY_FAMILY = 2, 20
_RTM_NEWROUTE, _RTM_DELROUTE, _RTM_GETROUTE = 24, 25, 26
_RTM_NEWRULE, _RTM_DELRULE, _NLM_F_EXCL, _RTA_PREFSRC = 32, 33, 0x200, 7
_FRA_DST, _FRA_PRIORITY, _FRA_IP_PROTO, _FRA_DPORT_RANGE = 1, 6, 22, 24
_FRA_PROTOCOL, _RTPROT_KERNEL, _FR_ACT_TO_TBL, _FR_ACT_UNREACHABLE = 21, 2, 1, 7
_NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_REPLACE, _NLM_F_CREATE = 0x1, 0x4, 0x100, 0x400
_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _LOOPBACK_INDEX = 255, 4, 254, 1
_RTA_DST, _RTA_OIF, _RTN_LOCAL, _RTN_ANYCAST = 1, 4, 2, 4
# No route, and routes of the types unreachable, prohibit and blackhole.
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EACCES, errno.EINVAL)
_ALL_STATES, _NO_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_NLMSGHDR = struct.Struct("=IHHII")
_INET_DIAG_MSG = struct.Struct("=4x2s2s44x12xII")


def set_local_route(sock: socket.socket, address: str, is_present: bool, source: str = "") -> None:
    """In the network namespace in which the netlink socket was made.

    Connections to the address come from `source`, or without one from the address itself.
    """
    family, packed = _parts(address)
    kind = _RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL
    route = struct.pack("=2B2x4B4x", family, len(packed) * 8, *kind) + _attribute(_RTA_DST, packed)
    route += _attribute(_RTA_OIF, struct.pack("=I", _LOOPBACK_INDEX))
    route += _attribute(_RTA_PREFSRC, _parts(source)[1]) if source else b""
    if is_present:
        _request(sock, _RTM_NEWROUTE, route, _NLM_F_ACK | _NLM_F_CREATE | _NLM_F_REPLACE)
    else:
        _request(sock, _RTM_DELROUTE, route, _NLM_F_ACK)


def refuse_datagrams(sock: socket.socket, own: str, prefix: int, open_port: int) -> None:
    """Makes UDP fail for the other addresses of an IPv4 subnet, but to `open_port`.

    It may be repeated. The kernel's own first rule, for local routes, moves to the end.
    """
    address = _attribute(_FRA_DST, socket.inet_aton(own))
    udp = address + _attribute(_FRA_IP_PROTO, bytes([socket.IPPROTO_UDP]))
    port = _attribute(_FRA_DPORT_RANGE, struct.pack("=2H", open_port, open_port))
    for rule in (
        _rule(1, 32, address),
        _rule(1, prefix, udp + port),
        _rule(2, prefix, udp, _FR_ACT_UNREACHABLE),
        _rule(3),
    ):
        with suppress(FileExistsError):
            _request(sock, _RTM_NEWRULE, rule, _NLM_F_ACK | _NLM_F_CREATE | _NLM_F_EXCL)
    # A priority of 0 matches every rule, so the first is told from the others by its maker.
    first = _rule(0) + _attribute(_FRA_PROTOCOL, bytes([_RTPROT_KERNEL]))
    with suppress(FileNotFoundError):
        _request(sock, _RTM_DELRULE, first, _NLM_F_ACK)


def is_local(address: str) -> bool:
    """Whether a connection to the address would end on this host."""
    family, packed = _parts(address)
    rtmsg = struct.pack("=2B10x", family, len(packed) * 8)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, socket.NETLINK_ROUTE) as sock:
        try:
            route = _request(sock, _RTM_GETROUTE, rtmsg + _attribute(_RTA_DST, packed))
        except OSError as error:
            # A kernel without IPv6 knows no such request.
            if error.errno in _NO_ROUTE or (":" in address and error.errno == errno.EOPNOTSUPP):
                return False
            raise
    return route[7] in (_RTN_LOCAL, _RTN_ANYCAST)


def owner_of(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """The user of the host's TCP socket with these ends, or None if no process holds one."""
    with (
        suppress(OSError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as sock,
    ):
        return _owner(sock, local, remote, 0)
    return None


def has_listener(sock: socket.socket, address: str, port: int) -> bool:
    """Whether a TCP connection would find a server, in the namespace of this sock_diag socket."""
    return _owner(sock, (address, port), ("0.0.0.0", 0), _LOOPBACK_INDEX) is not None


def _owner(
    sock: socket.socket, local: tuple[str, int], remote: tuple[str, int], interface: int
) -> int | None:
    ports = local[1].to_bytes(2), remote[1].to_bytes(2)
    addresses = (socket.inet_aton(end[0]).ljust(16, b"\0") for end in (local, remote))
    request = struct.pack("=2B2xI", socket.AF_INET, socket.IPPROTO_TCP, _ALL_STATES)
    request += b"".join([*ports, *addresses, struct.pack("=I", interface), _NO_COOKIE])
    try:
        reply = _request(sock, _SOCK_DIAG_BY_FAMILY, request)
    except FileNotFoundError:
        return None
    *found, user, inode = _INET_DIAG_MSG.unpack_from(reply)
    # For want of a connection the kernel gives a listener on that port. And a socket that was
    # closed has no inode, and reads as root's.
    return user if inode and tuple(found) == ports else None


def _rule(
    priority: int, prefix: int = 0, tests: bytes = b"", action: int = _FR_ACT_TO_TBL
) -> bytes:
    table = _RT_TABLE_LOCAL if action == _FR_ACT_TO_TBL else 0
    head = struct.pack("=2B2xB2xB4x", socket.AF_INET, prefix, table, action)
    return head + _attribute(_FRA_PRIORITY, struct.pack("=I", priority)) + tests


def _parts(address: str) -> tuple[int, bytes]:
    return socket.AF_INET6 if ":" in address else socket.AF_INET, ip_address(address).packed


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _request(sock: socket.socket, kind: int, body: bytes, flags: int = 0) -> bytes:
    """The kernel has answered by the time that `send` returns."""
    sock.send(_NLMSGHDR.pack(_NLMSGHDR.size + len(body), kind, _NLM_F_REQUEST | flags, 0, 0) + body)
    reply = sock.recv(8192, socket.MSG_DONTWAIT)
    body = reply[_NLMSGHDR.size :]
    if _NLMSGHDR.unpack_from(reply)[1] == _NLMSG_ERROR and (
        code := -struct.unpack_from("=i", body)[0]
    ):
        raise OSError(code, os.strerror(code))
    return body
