"""Decides what a sandbox may reach, from its policy, its grants, links and private networks.

The gateway enforces these decisions. The daemon makes the same ones to explain them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fumehood._base.reasons import Reason
from fumehood.policy import hosts
from fumehood.policy.http_requests import origin
from fumehood.policy.network import Network
from fumehood.policy.proxy import Proxy
from fumehood.policy.rules import PORTS, Rule
from fumehood.policy.secrets import Secret

# Each private network has a subnet of this length.
SUBNET_PREFIX = 24
# `ping` connects a UDP socket to this port to learn its own address, and sends nothing there.
PING_PROBE_PORT = 1025


class Rejection(Exception):
    """Why a look-up, a connection or a request goes no further.

    The sandbox can read `rule`, so it must never quote what a server sent. `subject` is the host,
    the request or the pin that the daemon's advice should name, and `status` is for an HTTP client.
    """

    def __init__(self, reason: Reason, rule: str, status: int = 403, *, subject: str = "") -> None:
        super().__init__(rule)
        self.reason, self.rule, self.status, self.subject = reason, rule, status, subject


@dataclass(frozen=True, slots=True)
class NetworkConfig:
    """The parts of a sandbox's policy that the gateway needs."""

    network: Network
    secrets: tuple[Secret, ...]
    proxy: Proxy
    ask_timeout: float
    hash_bodies: bool


@dataclass(eq=False, slots=True)
class RuleSet:
    """Rules that allow, with their secrets: those of the policy, of one grant or of one link."""

    source: Reason
    # A grant's id, or the id of the sandbox that a link leads to.
    id: str
    rules: tuple[Rule, ...]
    secrets: tuple[Secret, ...] = ()
    # By `time.monotonic`, which all processes share.
    expires: float | None = None
    uses_left: int | None = None

    @property
    def expired(self) -> bool:
        return self.expires is not None and time.monotonic() >= self.expires

    @property
    def label(self) -> str:
        if self.source is Reason.NETWORK_ALLOW:
            return "network.allow"
        return f"{'link' if self.source is Reason.NETWORK_LINK else 'grant'} {self.id}"


@dataclass(frozen=True, slots=True)
class Match:
    """A rule that lets traffic pass, at once or after an approval."""

    reason: Reason
    # As events name it.
    rule: str
    # None for an `ask` rule.
    rule_set: RuleSet | None = None


@dataclass(frozen=True, slots=True)
class Peer:
    """A member of a private network, as one of the members sees it. Each also sees itself."""

    sandbox_id: str
    network: str
    address: str
    names: tuple[str, ...]
    # In that network, of the member that sees this one.
    own_address: str

    @property
    def is_self(self) -> bool:
        return self.address == self.own_address

    @property
    def match(self) -> Match:
        return Match(Reason.NETWORK_LINK, f"private network {self.network}")

    def target(self, port: int) -> str:
        """As events name it."""
        return hosts.join([*self.names, self.address][0], port)


@dataclass
class NetworkRules:
    """All the rules of one sandbox. Grants are keyed by their ids, and links by their names.

    `is_local` says whether an address is the host's own. Without it, any address may be.
    """

    config: NetworkConfig
    grants: dict[str, RuleSet] = field(default_factory=dict)
    links: dict[str, RuleSet] = field(default_factory=dict)
    is_local: Callable[[str], bool] = lambda _: True
    peers: tuple[Peer, ...] = ()

    def __post_init__(self) -> None:
        config = self.config
        self._policy = RuleSet(Reason.NETWORK_ALLOW, "", config.network.allow, config.secrets)

    def set_config(self, config: NetworkConfig) -> None:
        """The policy's rule set keeps its identity, by which connections know it."""
        self.config, self._policy.rules = config, config.network.allow

    def rule_sets(self, host: str) -> list[RuleSet]:
        """The policy comes before the grants, so that no use is spent on what it allows."""
        if host in self.links:
            return [self.links[host]]
        return [self._policy, *(grant for grant in self.grants.values() if not grant.expired)]

    def peer(self, host: str) -> Peer | None:
        """The member with this name or address. It hides any other host that has them."""
        return next((it for it in self.peers if host == it.address or host in it.names), None)

    def check_peer(self, peer: Peer, port: int) -> Match:
        """Its traffic is never read, so only a `deny` rule for a whole name or port applies."""
        for rule in () if peer.is_self else self.config.network.deny:
            is_whole = not rule.detailed and rule.host != hosts.INTERNET
            if is_whole and any(rule.reaches(name, port) for name in peer.names):
                raise Rejection(Reason.NETWORK_DENY, f"network.deny: {rule.text}")
        return peer.match

    def is_on_internet(self, host: str) -> bool:
        """A name without a pin is, since it is refused if it resolves to anything else."""
        known = [host] if hosts.address_of(host) else self.config.network.pinned(host)
        is_public = all(hosts.is_public(it) and not self.is_local(it) for it in known)
        return is_public and host not in self.links


class Destination:
    """The rules for one host and port. Each check sees the grants as they are at that moment."""

    def __init__(self, rules: NetworkRules, host: str, port: int) -> None:
        self._rules, self.config, self.host, self.port = rules, rules.config, host, port
        network = self.config.network
        self._deny = [it for it in network.deny if it.reaches(host, port) and self._applies(it)]
        self._ask = [it for it in network.ask if it.restricts(host, port) and self._applies(it)]
        self.link = rules.links.get(host)
        # Those that the host has resolved to.
        self._addresses: set[str] = set()

    def check_connection(self) -> Match:
        """Returns a rule under which some traffic may pass. Raises Rejection."""
        self._check_not_denied(lambda rule: not rule.detailed)
        if match := self._first_allowing(lambda rule: True):
            return match
        for rule in () if self.link else self._ask:
            if rule.reaches(self.host, self.port):
                return Match(Reason.NETWORK_ASK, f"network.ask: {rule.text}")
        raise _no_rule(hosts.join(self.host, None if self.port in PORTS.values() else self.port))

    def check_addresses(self, addresses: Sequence[str]) -> None:
        """Adds the rules that restrict the addresses the host resolves to. Raises Rejection."""
        network = self.config.network
        self._addresses.update(addresses)
        for own, rules in ((self._deny, network.deny), (self._ask, network.ask)):
            # Those for the host itself, and for its earlier addresses, are there already.
            new = (rule for rule in rules if hosts.range_of(rule.host) and rule not in own)
            own += [rule for rule in new if any(rule.restricts(it, self.port) for it in addresses)]
        self._check_not_denied(lambda rule: not rule.detailed)

    def check_request(self, scheme: str, method: str, path: str) -> Match:
        """Returns the rule that allows or holds the request. Raises Rejection."""
        self._check_not_denied(lambda rule: rule.catches(method, path))
        match = self._first_allowing(lambda rule: rule.admits(scheme, method, path))
        for rule in self._ask:
            # On another port, or under another name, it holds only what would have been sent.
            if rule.catches(method, path) and (match or rule.reaches(self.host, self.port)):
                return Match(Reason.NETWORK_ASK, f"network.ask: {rule.text}")
        if match:
            return match
        raise _no_rule(f"{method} {origin(scheme, self.host, self.port)}{path}")

    def can_use(self, rule_set: RuleSet) -> bool:
        return rule_set.uses_left != 0

    def _allow_rules(self) -> Iterator[tuple[RuleSet, Rule]]:
        for rule_set in filter(self.can_use, self._rules.rule_sets(self.host)):
            for rule in rule_set.rules:
                if rule.reaches(self.host, self.port) and self._applies(rule):
                    yield rule_set, rule

    def _applies(self, rule: Rule) -> bool:
        return rule.host != hosts.INTERNET or self._is_on_internet

    @cached_property
    def _is_on_internet(self) -> bool:
        return self._rules.is_on_internet(self.host)

    def _first_allowing(self, applies: Callable[[Rule], bool]) -> Match | None:
        for rule_set, rule in self._allow_rules():
            if applies(rule):
                return Match(rule_set.source, f"{rule_set.label}: {rule.text}", rule_set)
        return None

    def _check_not_denied(self, applies: Callable[[Rule], bool]) -> None:
        if rule := next(filter(applies, self._deny), None):
            raise Rejection(Reason.NETWORK_DENY, f"network.deny: {rule.text}")


def _no_rule(subject: str) -> Rejection:
    return Rejection(Reason.NO_NETWORK_RULE, "outside the policy", subject=subject)
