"""Narrows the caller's network rules to the hosts that a task lists."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_network
from socket import AF_INET, AF_INET6

import psutil

from fumehood.policy import hosts
from fumehood.policy.rules import covers, parse_rule

# What `@internet` leaves out. The last three are all of IPv6 that lies outside 2000::/3.
_SPECIAL = """0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16 169.254.0.0/16
    172.16.0.0/12 192.0.0.0/24 192.0.2.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24
    203.0.113.0/24 224.0.0.0/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 ::/3 4000::/2 8000::/1"""


def narrowed(allowed: Sequence[str], pinned: Collection[str], host: str) -> list[str]:
    """The rules for one name, wildcard, address or range, which allow no more than `allowed`.

    A task is hostile, so its list can take rights away, but never lead to a private address.
    """
    try:
        wanted = parse_rule(host)
    except ValueError:
        # Such as "localhost", or a range that holds the loopback.
        return []
    own = [parse_rule(it) for it in allowed]
    found, bound = [], list(own)
    if is_public_range(wanted.host):
        bound += [replace(it, host=wanted.host) for it in own if it.host == hosts.INTERNET]
    ports = {*wanted.ports, *(port for rule in own for port in rule.ports)}
    for port in sorted(ports):
        if covers(bound, replace(wanted, ports=(port,)), pinned):
            found.append(hosts.join(wanted.host, port))
    return found + [it.text for it in own if hosts.includes(wanted.host, it.host)]


def is_public_range(host: str) -> bool:
    """A rule for an address admits it even if it is special, or this machine's own."""
    if not (wanted := hosts.range_of(host)):
        return False
    links = (it for entries in psutil.net_if_addrs().values() for it in entries)
    own = (it.address.partition("%")[0] for it in links if it.family in (AF_INET, AF_INET6))
    return not any(ip_address(it) in wanted for it in own) and not any(
        wanted.overlaps(ip_network(it)) for it in _SPECIAL.split()
    )


def without_repeats(rules: Sequence[str], pinned: Collection[str]) -> list[str]:
    """A policy may hold no rule that another makes pointless."""
    parsed = list(dict.fromkeys(map(parse_rule, rules)))
    plain = [it for it in parsed if not it.detailed]
    return [it.text for it in parsed if not (it.detailed and covers(plain, it, pinned))]
