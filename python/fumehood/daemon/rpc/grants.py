"""The calls that add rights to an open sandbox, and end them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

from grpc import ServicerContext

from fumehood._base.quoting import quote
from fumehood.authority.ceilings import Ceiling
from fumehood.daemon.approval_broker import ApprovalBroker
from fumehood.daemon.grants import RIGHTS, Grants
from fumehood.daemon.rpc import messages
from fumehood.daemon.rpc.access import Access
from fumehood.daemon.rpc.status import reported
from fumehood.daemon.sandbox.live_sandbox import LiveSandbox
from fumehood.errors import PolicyError
from fumehood.policy.wire import parse_part
from fumehood.v1 import fumehood_pb2 as pb


@dataclass
class GrantCalls:
    access: Access
    grants: Grants
    approval_broker: ApprovalBroker

    def Grant(self, request: pb.GrantRequest, context: ServicerContext) -> pb.GrantResponse:
        with reported(context):
            sandbox = self.access.sandbox(context, request.sandbox_id)
            rights = parse_part(request.rights, *RIGHTS, "files.deny")
            sources, (ttl, uses) = rights.pop("files.deny", ()), messages.grant_bounds(request)
            with sandbox.rules_lock:
                if request.approval:
                    self.approval_broker.use_to_grant(request.approval, sandbox, rights, ttl, uses)
                elif token := self.access.holder(context):
                    Ceiling(token.ceiling).check_rights(rights, sandbox.config.policy)
                for source in sources:
                    _check_hidden(sandbox, source)
                grant_id = self.grants.add(sandbox, rights, ttl, uses)
            return pb.GrantResponse(grant_id=grant_id, gaps=sandbox.core.gaps)

    def Revoke(self, request: pb.RevokeRequest, context: ServicerContext) -> pb.RevokeResponse:
        with reported(context):
            self.grants.revoke(self.access.sandbox(context, request.sandbox_id), request.grant_id)
            return pb.RevokeResponse()


def _check_hidden(sandbox: LiveSandbox, glob: str) -> None:
    """For a secret's file, which the client would have denied. No mount is added this late."""
    path = re.sub(r"\[(.)\]", r"\1", glob)
    with suppress(FileNotFoundError):
        if sandbox.why("read", os.fsencode(path))["decision"] == "allowed":
            raise PolicyError(f"the sandbox can read the secret's file {quote(path)}; move it")
