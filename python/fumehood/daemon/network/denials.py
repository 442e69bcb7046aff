"""Explains decisions about a sandbox that has network rules, and words the advice for them."""

import shlex
from contextlib import suppress
from typing import NamedTuple

from fumehood._base.reasons import Reason
from fumehood.errors import InvalidRequest
from fumehood.policy import hosts, urlpaths
from fumehood.policy.network import pin
from fumehood.policy.network_access import Destination, NetworkRules, Rejection
from fumehood.policy.rules import PORTS, parse_rule

_ADVICE = {
    Reason.NETWORK_DENY: 'remove the rule from "network.deny" to allow it',
    Reason.GRANT_ENDED: "the grant has ended, so it was cut; grant it again, and connect again",
    Reason.RULES_REPLACED: "its rules have changed, so it was cut; connect again",
    Reason.HOST_MISMATCH: "connect to the host that the request names",
    Reason.NOT_HTTP: 'if a "deny" or "ask" rule is meant for another port, write that port in it',
    Reason.UNTRUSTED_SERVER: "if you trust its issuer, name it in network.ca_file",
    Reason.CLIENT_TLS_FAILED: "have the client trust the file in SSL_CERT_FILE",
    Reason.UNSCRUBBABLE_RESPONSE: "ask for the whole response, plain or in gzip",
    Reason.UNREACHABLE: "check the name and the server, or pin it with --pin NAME=ADDRESS",
    Reason.PROXY_FAILED: "check https_proxy and http_proxy: http://[USER:PASSWORD@]HOST:PORT",
    Reason.PORT_IN_USE: "have the sandbox's own server listen on another address or port",
    Reason.NOT_PORT_OWNER: "connect as that user",
}


class Explanation(NamedTuple):
    decision: str
    rule: str
    advice: str
    reason: Reason


# For a datagram to a server that the rules allow.
ONLY_TCP = Explanation(
    "denied", "network rules cover only TCP", "send it over TCP", Reason.NO_NETWORK
)
ONLY_TCP_TO_PEERS = ONLY_TCP._replace(rule="a private network carries only TCP")


def advice_for(reason: Reason, subject: str, *, shows_address: bool = True) -> str:
    """`subject` may come from the gateway, so it is shown only if it is for one host."""
    with suppress(ValueError):
        if reason is Reason.NO_NETWORK_RULE:
            if subject.isprintable() and _is_one_host(parse_rule(subject).host):
                return f"allow it with --net {shlex.quote(subject)}"
        elif reason is Reason.PRIVATE_ADDRESS:
            name, address = pin(subject.partition("=")[::2])
            if _is_one_host(name):
                flag = f"--pin {name}={address if shows_address else 'ADDRESS'}"
                return f"if that server is meant, allow it with {flag}"
    return _ADVICE.get(reason, "")


def _is_one_host(host: str) -> bool:
    return not set(host) & set("*/@")


def denial(rejection: Rejection, subject: str) -> Explanation:
    advice = advice_for(rejection.reason, subject)
    return Explanation("denied", rejection.rule, advice, rejection.reason)


def datagram_denial(rejection: Rejection, subject: str) -> Explanation:
    """No rule lets a datagram out, so a change of the rules alone would not help."""
    found = denial(rejection, subject)
    return found._replace(advice=found.advice and f"{ONLY_TCP.advice}, and {found.advice}")


def explain(rules: NetworkRules, target: str) -> Explanation:
    """What the gateway would do with a host, or with a URL and an optional method."""
    try:
        asked = parse_rule(target.partition("?")[0], denying=True)
        if "/" in asked.host or asked.host == hosts.INTERNET:
            raise ValueError('ask about one host, as in "api.example:443" or "10.0.0.5:22"')
        port = asked.ports[-1] if asked.ports else PORTS[asked.scheme or "https"]
        if peer := rules.peer(asked.host):
            match = rules.check_peer(peer, port)
            return Explanation("allowed", match.rule, "", match.reason)
        destination = Destination(rules, asked.host, port)
        match = destination.check_connection()
        if not destination.link:
            destination.check_addresses(rules.config.network.pinned(asked.host))
        if asked.scheme:
            path = urlpaths.normalise(asked.path or "/")
            match = destination.check_request(asked.scheme, asked.method or "GET", path)
    except Rejection as rejection:
        return denial(rejection, rejection.subject)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    decision = "held" if match.reason is Reason.NETWORK_ASK else "allowed"
    return Explanation(decision, match.rule, "", match.reason)
