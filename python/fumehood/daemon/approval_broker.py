"""Asks for approvals and applies them: to held requests, to commands and to grants."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

from fumehood.authority.approvals import Approval, ApprovalRequest, Approvals
from fumehood.authority.ceilings import Ceiling
from fumehood.authority.tokens import OWNER, Token, TokenStore
from fumehood.daemon import grants
from fumehood.daemon.network.networks import Networks
from fumehood.daemon.recorder import Recorder
from fumehood.daemon.sandbox.live_sandbox import Command, LiveSandbox
from fumehood.daemon.sandboxes import Sandboxes
from fumehood.errors import Error, InvalidRequest, NotAuthorized, NotFound, PolicyError
from fumehood.gateway.protocol import Held
from fumehood.policy import http_overrides, urlpaths
from fumehood.policy.http_requests import digest, origin
from fumehood.policy.rules import covers, parse_rule
from fumehood.policy.validate import Settings, nest
from fumehood.policy.wire import from_wire, parse, parse_part

_MAX_SHOWN = 64 << 10
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+\0[\t -~\x80-\xff]*", re.ASCII)


@dataclass
class ApprovalBroker:
    _approvals: Approvals
    _tokens: TokenStore
    _sandboxes: Sandboxes
    _networks: Networks
    _recorder: Recorder
    # The requests that wait at the gateway, by the id of their approval.
    _held: dict[str, tuple[str, ApprovalRequest]] = field(default_factory=dict)

    def ask_to_send(
        self,
        sandbox: LiveSandbox,
        method: str,
        url: str,
        headers: Sequence[tuple[str, str]],
        body: bytes,
        ttl: float,
    ) -> Approval:
        _check_lengths(URL=url)
        # Otherwise a header could pose as the body in what the approver is shown.
        if not all(_HEADER.fullmatch(f"{name}\0{value}") for name, value in headers):
            raise InvalidRequest(
                "a header cannot be sent; give a plain name and one line of Latin-1"
            )
        try:
            rule = parse_rule(f"{method} {url.partition('?')[0]}")
            target = urlpaths.normalise("/" + url.partition("://")[2].partition("/")[2])
            summary = digest(method, url, headers, body)
            methods = http_overrides.methods_of(method, target, headers)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
        decisions = {self._networks.why(sandbox, f"{it} {url}")[0] for it in methods}
        if "denied" in decisions or "held" not in decisions:
            raise InvalidRequest("no `ask` rule holds this request, so no approval applies to it")
        server = origin(rule.scheme or "https", rule.host, rule.ports[0])
        request = ApprovalRequest(
            sandbox.config.caller, sandbox.id, "request", f"{method} {target}", summary, server
        )
        return self._approvals.ask(request, _message(headers, body), ttl)

    def ask_to_run(
        self, sandbox: LiveSandbox, command: Command, rights: str, ttl: float
    ) -> Approval:
        if not (extra := _approvable(rights)):
            raise InvalidRequest("the command asks for no rights, and so needs no approval")
        from_wire(_widened(sandbox.config.policy, extra))
        request = _request_to_run(sandbox, command, json.dumps(nest(extra), sort_keys=True))
        details = json.dumps(_context(sandbox, command), indent=1)
        _check_lengths(command=request.resource, rights=request.rights, variables=details)
        return self._approvals.ask(request, details.encode(), ttl)

    def ask_to_grant(
        self, sandbox: LiveSandbox, rights: str, lasts: float | None, uses: int | None, ttl: float
    ) -> Approval:
        grants.check(extra := _approvable(rights), lasts, uses)
        request = _request_to_grant(sandbox, extra, lasts, uses)
        _check_lengths(rights=request.rights)
        return self._approvals.ask(request, b"", ttl)

    def use_to_grant(
        self,
        approval_id: str,
        sandbox: LiveSandbox,
        rights: Settings,
        lasts: float | None,
        uses: int | None,
    ) -> None:
        """The caller holds the sandbox's `rules_lock`."""
        request = _request_to_grant(sandbox, rights, lasts, uses)
        approval = self._approvals.check(approval_id, request)
        if token := self._tokens.of(approval.decider):
            self._check_ceiling(approval, token)
        self._approvals.use(approval_id, request)

    def find(self, approval_id: str, token: Token | None) -> Approval:
        approval = self._approvals.get(approval_id)
        if not (
            approval
            and (
                token is None
                or token.caller == approval.request.caller
                or self._may_decide(approval, token)
            )
        ):
            raise NotFound("there is no such approval")
        return approval

    def decide(self, approval_id: str, state: str, token: Token | None, reason: str) -> Approval:
        approval = self.find(approval_id, token)
        if token and not token.is_approver and state != "revoked":
            raise NotAuthorized("a requester's token cannot decide an approval")
        decided = self._approvals.decide(
            approval.id, state, token.caller if token else OWNER, reason
        )
        if waiting := self._held.pop(approval.id, None):
            self._answer(approval.id, *waiting)
        return decided

    def on_ask(self, held: Held) -> None:
        try:
            sandbox = self._sandboxes.get(held.sandbox_id)
            what, server = f"{held.method} {held.target}", origin(held.scheme, held.host, held.port)
            # Made here, so that it stands for what the approver is shown.
            summary = digest(held.method, server + held.target, held.headers, held.body)
            request = ApprovalRequest(
                sandbox.config.caller, sandbox.id, "request", what, summary, server
            )
            if held.approval is not None:
                self._answer(held.approval, held.id, request)
                return
            with self._approvals.changing:
                details = _message(held.headers, held.body)
                approval = self._approvals.ask(request, details, sandbox.policy.ask_timeout)
                self._held[approval.id] = held.id, request
        except (Error, ValueError) as error:
            self._networks.gateway.answer(held.id, False, str(error))

    def on_drop(self, held_id: str, reason: str) -> None:
        for approval_id, (waiting, _) in self._held.copy().items():
            if waiting == held_id and self._held.pop(approval_id, None) is not None:
                with suppress(InvalidRequest):
                    self._approvals.decide(approval_id, "expired", "", reason)

    def maintain(self) -> None:
        """Expires the pending approvals of sandboxes that have closed."""
        approvals = self._approvals
        pending, still_open = approvals.pending(), {sandbox.id for sandbox in self._sandboxes.all()}
        for approval_id in (it for it, sandbox in pending.items() if sandbox not in still_open):
            with suppress(InvalidRequest):
                approvals.decide(approval_id, "expired", "", "its sandbox has closed")

    @contextmanager
    def sibling(self, sandbox: LiveSandbox, command: Command) -> Iterator[LiveSandbox]:
        """Uses the command's approval, and gives the sandbox in which it is to run."""
        if command.terminal:
            raise InvalidRequest("an approved command takes no input, and so has no terminal")
        approvals = self._approvals
        known = approvals.get(command.approval)
        with ExitStack() as opened:
            with sandbox.rules_lock:
                request = _request_to_run(sandbox, command, known.request.rights if known else "{}")
                approval = approvals.check(command.approval, request)
                if token := self._tokens.of(approval.decider):
                    self._check_ceiling(approval, token)
                rights = parse(request.rights)
                config = replace(sandbox.config, policy=_widened(sandbox.config.policy, rights))
                sibling = opened.enter_context(self._sandboxes.sibling(sandbox, config))
                sibling.approved_rules = tuple(map(parse_rule, rights.get("network.allow", ())))
            approvals.use(command.approval, request)
            yield sibling

    def _answer(self, approval_id: str, held_id: str, request: ApprovalRequest) -> None:
        try:
            self._recorder.check_room()
            self._approvals.use(approval_id, request)
        except Error as error:
            self._networks.gateway.answer(held_id, False, str(error))
        else:
            self._networks.gateway.answer(held_id, True, "", approval_id)

    def _may_decide(self, approval: Approval, token: Token) -> bool:
        with suppress(NotAuthorized, NotFound):
            self._check_ceiling(approval, token)
            return token.is_approver
        return False

    def _check_ceiling(self, approval: Approval, token: Token) -> None:
        ceiling, request = Ceiling(token.ceiling), approval.request
        if request.action == "request":
            method, _, target = request.resource.partition(" ")
            try:
                methods = http_overrides.methods_of(method, target, _headers(approval.details))
            except ValueError:
                raise NotAuthorized("only the owner can approve a request like this") from None
            for method in methods:
                ceiling.check_request(method, request.destination + target)
        else:
            policy = self._sandboxes.get(request.sandbox_id).config.policy
            ceiling.check_rights(parse(request.rights), policy)


def _approvable(rights: str) -> Settings:
    extra = parse_part(rights, *grants.RIGHTS)
    if any("value" in keys for keys in extra.get("secrets", {}).values()):
        raise PolicyError("an approval takes only registered secrets; see `fumehood secret add`")
    return extra


def _request_to_grant(
    sandbox: LiveSandbox, rights: Settings, lasts: float | None, uses: int | None
) -> ApprovalRequest:
    span = f"for {lasts:g} s" if lasts else "until the sandbox closes"
    what = f"a grant {span}" + (f", with {uses} uses" if uses else "")
    summary = hashlib.sha256(json.dumps([lasts, uses, sandbox.config.digest]).encode()).hexdigest()
    given = json.dumps(nest(rights), sort_keys=True)
    return ApprovalRequest(sandbox.config.caller, sandbox.id, "grant", what, summary, rights=given)


def _check_lengths(**shown: str) -> None:
    for name, text in shown.items():
        if len(text) > _MAX_SHOWN:
            raise InvalidRequest(f"too long for anyone to approve; keep the {name} within 64 KiB")


def _widened(policy: str, extra: Settings) -> str:
    """The policy with the approved rights added, and without the sandbox's named home."""
    settings = {key: value for key, value in parse(policy).items() if key != "home"}
    for key, value in extra.items():
        settings[key] = (
            settings.get(key, {}) | value if key == "secrets" else settings.get(key, []) + value
        )
    # A policy may hold no rule that a wider one makes pointless.
    rules = list(dict.fromkeys(map(parse_rule, settings.get("network.allow", ()))))
    pins = settings.get("network.hosts", {})
    settings["network.allow"] = [
        rule.text
        for rule in rules
        if not (rule.detailed and any(it != rule and covers([it], rule, pins) for it in rules))
    ]
    return json.dumps(nest(settings))


def _context(sandbox: LiveSandbox, command: Command) -> dict[str, object]:
    """All that the requester chose, since a variable or a setting can make a program run others."""
    variables = sorted(sandbox.variables_for(command).items())
    return {
        "cwd": sandbox.folder_for(command),
        "user": command.user,
        "image": sandbox.policy.image,
        "env": {os.fsdecode(name): os.fsdecode(value) for name, value in variables},
        "settings": dict(sandbox.policy.caller.tool_files),
    }


def _request_to_run(sandbox: LiveSandbox, command: Command, rights: str) -> ApprovalRequest:
    argv = list(map(os.fsdecode, command.argv))
    # The policy's network rules can be replaced, and those that deny bound what was approved.
    bound = argv, _context(sandbox, command), sandbox.config.digest
    summary = hashlib.sha256(json.dumps(bound).encode()).hexdigest()
    line = shlex.join(argv).encode(errors="backslashreplace").decode()
    return ApprovalRequest(sandbox.config.caller, sandbox.id, "exec", line, summary, rights=rights)


def _message(headers: Sequence[tuple[str, str]], body: bytes) -> bytes:
    lines = "".join(f"{name}: {value}\n" for name, value in headers)
    return lines.encode("latin-1", "replace") + b"\n" + body


def _headers(message: bytes) -> list[tuple[str, str]]:
    """Reads back what `_message` wrote."""
    lines = (b"\n" + message).partition(b"\n\n")[0].decode("latin-1").split("\n")
    return [line.partition(": ")[::2] for line in lines]
