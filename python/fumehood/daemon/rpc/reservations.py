"""The call that waits for room."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from grpc import ServicerContext

from fumehood.daemon.reservations import LABEL, Reservations
from fumehood.daemon.rpc.access import Access
from fumehood.daemon.rpc.status import reported
from fumehood.v1 import fumehood_pb2 as pb

# Nothing announces that memory has become free, or that an unreserved sandbox has closed.
_POLL_SECONDS = 0.5


@dataclass
class ReservationCalls:
    access: Access
    reservations: Reservations

    def Reserve(
        self, request: pb.ReserveRequest, context: ServicerContext
    ) -> Iterator[pb.ReserveResponse]:
        with reported(context):
            self.access.require_owner(context)
            ended, said = threading.Event(), None
            if not context.add_callback(ended.set):
                return
            with self.reservations.queued(request.sandboxes, request.memory_bytes) as own:
                while (ahead := self.reservations.admit(own, _POLL_SECONDS)) is not None:
                    if ended.is_set():
                        return
                    if ahead != said:
                        yield pb.ReserveResponse(ahead=(said := ahead))
                yield pb.ReserveResponse(labels={LABEL: own.id})
                ended.wait()
