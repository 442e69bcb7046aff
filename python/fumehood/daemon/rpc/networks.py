"""The calls about a sandbox's network."""

import json
from dataclasses import dataclass

from grpc import ServicerContext

from fumehood.authority.ceilings import NETWORK_RULES, Ceiling
from fumehood.daemon.network.networks import Networks
from fumehood.daemon.recorder import Recorder, entry
from fumehood.daemon.rpc.access import Access
from fumehood.daemon.rpc.status import reported
from fumehood.errors import InvalidRequest
from fumehood.policy.validate import Settings, nest
from fumehood.policy.wire import parse, parse_part
from fumehood.v1 import fumehood_pb2 as pb


@dataclass
class NetworkCalls:
    access: Access
    networks: Networks
    recorder: Recorder

    def SetNetwork(
        self, request: pb.SetNetworkRequest, context: ServicerContext
    ) -> pb.SetNetworkResponse:
        with reported(context):
            sandbox = self.access.sandbox(context, request.sandbox_id)
            if not (given := _replacements(request.rules)):
                raise InvalidRequest("nothing is to be replaced; give allow, ask, deny or hosts")
            with sandbox.rules_lock:
                settings = parse(sandbox.config.policy) | given
                if token := self.access.holder(context):
                    added = self.networks.added_rules(sandbox)
                    Ceiling(token.ceiling).check_network(settings, added)
                self.recorder.check_room()
                # What happened under the old rules is judged by them.
                self.recorder.drain(sandbox)
                self.networks.set_rules(sandbox, json.dumps(nest(settings)))
                body = {"state": "replaced", "policy_digest": sandbox.config.digest, **nest(given)}
                self.recorder.drain(sandbox, entry("grant", sandbox, body))
            return pb.SetNetworkResponse()

    def Expose(self, request: pb.ExposeRequest, context: ServicerContext) -> pb.ExposeResponse:
        with reported(context):
            self.access.require_owner(context)
            sandbox = self.access.sandbox(context, request.sandbox_id)
            chosen = self.networks.expose(sandbox, request.port, request.host_port)
            body = {"state": "exposed" if request.port else "unexposed", "port": request.port}
            self.recorder.drain(sandbox, entry("grant", sandbox, body | {"host_port": chosen}))
            return pb.ExposeResponse(host_port=chosen)

    def Link(self, request: pb.LinkRequest, context: ServicerContext) -> pb.LinkResponse:
        with reported(context):
            sandbox = self.access.sandbox(context, request.sandbox_id)
            # A link can be undone after its target has closed.
            target = self.access.sandbox(context, request.target_id) if request.ports else sandbox
            self.networks.link(sandbox, request.name, target, ports := list(request.ports))
            linked = {"state": "linked", "target": target.id, "ports": ports}
            body = {"name": request.name, **(linked if ports else {"state": "unlinked"})}
            self.recorder.drain(sandbox, entry("grant", sandbox, body))
            return pb.LinkResponse()

    def Join(self, request: pb.JoinRequest, context: ServicerContext) -> pb.JoinResponse:
        with reported(context):
            sandbox = self.access.sandbox(context, request.sandbox_id)
            self.recorder.check_room()
            address = self.networks.join(sandbox, request.network, names := list(request.names))
            body = {"state": "joined", "name": request.network, "address": address, "names": names}
            self.recorder.drain(sandbox, entry("grant", sandbox, body))
            return pb.JoinResponse(address=address)


def _replacements(rules: str) -> Settings:
    """In a policy an empty key is the same as an absent one. Here it removes the rules."""
    given = parse_part(rules, *NETWORK_RULES)
    written = {f"network.{key}": it for key, it in (json.loads(rules).get("network") or {}).items()}
    return {key: written[key] for key in NETWORK_RULES if written.get(key) is not None} | given
